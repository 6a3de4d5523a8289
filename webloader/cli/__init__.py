"""The `webloader` command."""

from __future__ import annotations

import logging
import sys

import click

from ..errors import LoaderError
from .bench import bench
from .check import check
from .index import index
from .info import info
from .output import plain
from .pack import pack
from .repack import repack
from .show import show


@click.group(
    commands=[pack, repack, info, index, check, show, bench], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="webloader")
def group() -> None:
    """Make, inspect and time shards: tar, Parquet or JSON Lines.

    URLS are paths, URLs, globs, folders or manifests, as the loader takes them.
    """


def main() -> None:
    logging.getLogger("webloader").addHandler(logging.NullHandler())  # the commands report losses themselves
    try:
        sys.exit(group.main(prog_name="webloader", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)
    except (click.ClickException, LoaderError, OSError, ValueError) as error:
        message = error.format_message() if isinstance(error, click.ClickException) else str(error)
        click.echo(f"webloader: {plain(message)}", err=True)
        sys.exit(2)
