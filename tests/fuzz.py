"""Coverage-guided fuzzing of the walker: `make fuzz`.

Whatever the bytes, reading must end with samples or a refusal, and the short cut must change nothing.
"""

import sys
import tarfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["webloader"]):
    from walking import groups, with_checksums

from helpers import entry, tar_bytes


def check(data):
    for variant, fields in (data, None), (with_checksums(data), "cls txt?"):
        assert groups(variant, fields) == groups(variant, fields, bulk=False)


def seed(folder):
    folder.mkdir(exist_ok=True)
    regular = [(f"./{n}.{field}", b"1") for n in range(5) for field in ("cls", "txt")]
    odd = [("é" * 60 + ".cls", b"1"), entry("d", tarfile.DIRTYPE), entry("1.cls", tarfile.SYMTYPE, "x" * 120)]
    for format in tarfile.GNU_FORMAT, tarfile.PAX_FORMAT:
        for number, members in enumerate([regular, odd, regular[::2] + regular[1::2]]):
            data = tar_bytes(members, format, mtime=1.5)
            (folder / f"seed-{format}-{number}").write_bytes(data[: len(data.rstrip(b"\0")) + 1536 & -512])


if __name__ == "__main__":
    seed(corpus := Path(".fuzz"))
    atheris.Setup([*sys.argv, f"-artifact_prefix={corpus}/", "-timeout=5", "-max_len=24000", str(corpus)], check)
    atheris.Fuzz()
