"""Coverage-guided fuzzing of the walker, the index and the state: `make fuzz`.

Whatever the bytes, reading must end with samples or a refusal, and no short cut may change anything.
"""

import io
import json
import os
import sys
import tarfile
import tempfile
import warnings
from contextlib import closing, suppress
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["webloader"]):
    from walking import groups, with_checksums

    from webloader import Buckets, LoaderError, StateError, WebLoader
    from webloader.index.format import Index, IndexedTables, write_index
    from webloader.index.shards import index_shard
    from webloader.sources.partners import read_members
    from webloader.state.formats import digest
    from webloader.storage.files import File, OpenFiles
    from webloader.tar.fields import Selection

from helpers import described, entry, make_shards, tar_bytes

SCRATCH = tempfile.TemporaryDirectory()
SHARDS = make_shards(SCRATCH.name, [9, 20], members=described)


def check_walker(data):
    for variant, fields in (data, None), (with_checksums(data), "cls txt?"):
        assert groups(variant, fields) == groups(variant, fields, bulk=False)


def check_index(data):
    """It gives the members that a walk of a sound shard gives, and a changed byte in it is noticed."""
    (path := Path(SCRATCH.name, "fuzzed")).write_bytes(data := with_checksums(data))
    file, stored = File.of(str(path), os.stat(path)), io.BytesIO()
    with suppress(LoaderError), closing(OpenFiles()) as files:
        write_index(stored, [file], [index_shard("x", file, False, int)])
        index = Index(stored.getvalue(), ["x"], [file])
        table = IndexedTables(index, Selection(None, 1 << 12))[np.arange(len(index))]
        walked = groups(data)
        if all(len(group) == 2 and isinstance(group[0], tuple) and isinstance(group[0][0], tuple) for group in walked):
            expected = [
                (key, dict(zip(fields, [cell[2] for cell in cells], strict=True))) for (fields, key, cells), _ in walked
            ]
            assert [(row[1], read_members(row, files)) for row in table.rows()] == expected
            assert all(number in index.find(key) for number, key in enumerate(table.keys))
        damaged = bytearray(stored.getvalue())
        damaged[sum(data) % len(damaged)] ^= 1 + len(data) % 255
        with suppress(ValueError):
            Index(bytes(damaged), ["x"], [file])
            raise AssertionError("the damage passed")


def loader(**ranks):
    options = {"fields": "cls", "epochs": None, "shuffle": 4, "batch_size": 2, "batching": Buckets(len)}
    return WebLoader({"a": SHARDS[0], "b": SHARDS[1]}, **options, **ranks)


next(iter(SAVED := loader()))
STATE = SAVED.state_dict()


def check_state(data):
    """A changed state is refused. With its checksum mended, it is loaded or refused with a StateError."""
    with suppress(ValueError, RecursionError):
        document = json.loads(data)
        with suppress(StateError):
            loader().load_state_dict(document)
            assert document in (STATE, [STATE])
        if isinstance(document, dict):
            document.pop("checksum", None)
            with suppress(StateError):
                loader(rank=1, world_size=2).load_state_dict({**document, "checksum": digest(document)})


def check(data):
    if data[:1] in b"{[":
        check_state(data)
    else:
        check_walker(data), check_index(data)


def seed(folder):
    folder.mkdir(exist_ok=True)
    (folder / "seed-state").write_text(json.dumps(STATE))
    regular = [(f"./{n}.{field}", b"1") for n in range(5) for field in ("cls", "txt")]
    odd = [("é" * 60 + ".cls", b"1"), entry("d", tarfile.DIRTYPE), entry("1.cls", tarfile.SYMTYPE, "x" * 120)]
    for format in tarfile.GNU_FORMAT, tarfile.PAX_FORMAT:
        for number, members in enumerate([regular, odd, regular[::2] + regular[1::2]]):
            data = tar_bytes(members, format, mtime=1.5)
            (folder / f"seed-{format}-{number}").write_bytes(data[: len(data.rstrip(b"\0")) + 1536 & -512])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    seed(corpus := Path(".fuzz"))
    atheris.Setup([*sys.argv, f"-artifact_prefix={corpus}/", "-timeout=5", "-max_len=24000", str(corpus)], check)
    atheris.Fuzz()
