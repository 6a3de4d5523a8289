"""Run the command in this process, which spares each test the start of an interpreter."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

from webloader.cli import main


def command(*arguments):
    """The exit status, stdout and stderr."""
    with (
        mock.patch("sys.argv", ["webloader", *map(str, arguments)]),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as caught,
    ):
        main()
    return caught.value.code or 0, out.getvalue(), err.getvalue()


def facts(*arguments):
    status, out, err = command(*arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def refusal(*arguments):
    status, out, err = command(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    return err


def folder(names):
    """Files that each hold their own name."""
    for name in names:
        (path := Path("in", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
