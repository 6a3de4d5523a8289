"""Coverage-guided fuzzing of the kernels, and of the stored formats: `make fuzz`.

Whatever the bytes, reading must end with samples or a refusal, and no kernel may change anything.
"""

import gzip
import json
import sys
import tarfile
import tempfile
import warnings
import zlib
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path

import atheris
import numpy as np

TARGET = sys.argv.pop(1)

# For a kernel, it is the coverage of the C that guides the search.
with atheris.instrument_imports(include=["webloader"] if TARGET == "formats" else ["nothing"]):
    import pictures
    from helpers import described, entry, make_shards, tar_bytes
    from walking import groups, with_checksums

    from webloader import Buckets, LoaderError, StateError, WebLoader, kernels
    from webloader.decode import png
    from webloader.index.building import index_shard
    from webloader.index.format import Index, Summary, decode_head, decode_page, head_size, section_offsets
    from webloader.index.tables import IndexedTables, Lookup
    from webloader.samples.fields import Selection
    from webloader.sources.partners import read_members
    from webloader.state.formats import digest
    from webloader.storage.access import Access
    from webloader.storage.compression import Corrupt, inflate_from_block, likely_blocks
    from webloader.storage.excerpts import Fetcher
    from webloader.storage.files import OpenFiles

SCRATCH = tempfile.TemporaryDirectory()
REGULAR = [(f"./{n}.{field}", b"1") for n in range(5) for field in ("cls", "txt")]
SHARDS = make_shards(SCRATCH.name, [9, 20], members=described)


def check_jpeg(data):
    """The first two bytes choose the crop. Only what the kernel accepts can differ from the Python path."""
    crop, data = pictures.SeededCrop(list(data[:2]), 6 if data[:1] < b"\x80" else 70), data[2:]
    nothing = np.empty((0, 0, 3), np.uint8), np.empty((0, 0, 1), np.uint8)
    if any(kernels.native.decode_jpeg(data, 1, 0, 0, out) for out in nothing):
        pictures.check_both_paths(data, "rgb8", crop)


def check_png(data):
    """The input is a PNG whose stream is not yet deflated and whose checksums are left out, or else any file."""
    if data[:1] == b"#":
        header, palette, rows = [*data[1:].split(b"|#|", 2), b"", b""][:3]
        chunks = [(b"IHDR", header), (b"PLTE", palette), (b"IDAT", zlib.compress(rows, 1)), (b"IEND", b"")]
        data = b"".join([png.SIGNATURE[:8], *(pictures.chunk(*chunk) for chunk in chunks if chunk != (b"PLTE", b""))])
    if data.startswith(png.SIGNATURE) and len(data) >= png.HEADER_SIZE and max(png.shape(data)) < 2000:
        for channels, mode in (1, "gray8"), (3, "rgb8"), (4, "rgba8"):
            if png.decode(data, channels) is not None:
                assert pictures.check_both_paths(data, mode)


def check_tar(data):
    options = {"chunk": [None, 5000, 1 << 20][len(data) % 3], "last_dot": len(data) % 5 == 0}
    data, fields = with_checksums(data), [None, "cls txt?"][len(data) % 2]
    assert groups(data, fields, **options) == groups(data, fields, **options, kernel=False)


def check_walker(data):
    for variant, fields in (data, None), (with_checksums(data), "cls txt?"):
        assert groups(variant, fields) == groups(variant, fields, kernel=False)


MAGIC = b"webloader index part\n"


def part_of(data):
    (path := Path(SCRATCH.name, "fuzzed")).write_bytes(data)
    return str(path), index_shard(str(path), str(path.stat().st_mtime_ns), Access(), int, last_dot=False, portable=True)


def check_index(data):
    """It gives the members that a walk of a sound shard gives, plain or compressed."""
    data = with_checksums(data)
    path, part = part_of(gzip.compress(data, 1) if len(data) % 3 else data)
    with suppress(LoaderError), closing(OpenFiles()) as files:
        index = Index([path], [Summary.of(part, part)])
        tables = IndexedTables(index, Lookup(Selection(None, 1 << 12), Fetcher(Access()), files, 1 << 30, int))
        table, walked = tables.fetched(tables[np.arange(len(index))]), groups(data)
        if all(len(group) == 2 and isinstance(group[0], tuple) and isinstance(group[0][0], tuple) for group in walked):
            expected = [
                (key, dict(zip(fields, [cell[2] for cell in cells], strict=True))) for (fields, key, cells), _ in walked
            ]
            assert [(row[1], read_members(row, files)) for row in table.rows()] == expected
            assert all(number in tables.find(key) for number, key in enumerate(table.keys))


def check_part(data):
    """As if its checksums were right. The head comes as text, since few changes to a compressed one would get far."""
    text, _, sections = data[1:].partition(b"\n")
    packed = zlib.compress(text)
    with suppress(ValueError):
        head = decode_head(MAGIC + len(packed).to_bytes(4, "little") + packed)
        for number, offset in enumerate(section_offsets(head, 0)[:-2]):
            decode_page(sections[offset : offset + head.sizes[number]], head, number)


def check_deflate(data):
    for bit in likely_blocks(data):
        with suppress(Corrupt):
            next(inflate_from_block(bit % 8, bytes(1 << 15), iter([data[bit // 8 :]])), None)
    part_of(data)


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


def check_formats(data):
    if data[:1] in b"{[":
        check_state(data)
    elif data[:1] == b"#":
        check_part(data)
    elif data[:2] == b"\x1f\x8b":
        check_deflate(data)
    else:
        check_walker(data), check_index(data)


def seed_jpeg(folder):
    for number in range(200):
        rng = np.random.default_rng(number)
        (folder / f"seed-{number}").write_bytes(rng.bytes(2) + pictures.jpeg(rng, 70))


def seed_png(folder):
    for number in range(100):
        data = pictures.png(np.random.default_rng(number))
        (folder / f"seed-{number}").write_bytes(data)
        bodies = defaultdict(bytes)
        for kind, chunk in png.chunks(data):
            bodies[kind] += chunk[8:-4]
        parts = bodies[b"IHDR"], bodies[b"PLTE"], zlib.decompress(bodies[b"IDAT"])
        (folder / f"seed-open-{number}").write_bytes(b"#" + b"|#|".join(parts))


def seed_formats(folder):
    seed_tar(folder)
    (folder / "seed-state").write_text(json.dumps(STATE))
    for number, stored in enumerate([tar_bytes(REGULAR), gzip.compress(tar_bytes(REGULAR))]):
        part = part_of(stored)[1]
        text = zlib.decompress(part[len(MAGIC) + 4 : head_size(part)])
        (folder / f"seed-part-{number}").write_bytes(b"#" + text + b"\n" + part[head_size(part) :])
    (folder / "seed-gzip").write_bytes(stored)


def seed_tar(folder):
    odd = [("é" * 60 + ".cls", b"1"), entry("d", tarfile.DIRTYPE), entry("1.cls", tarfile.SYMTYPE, "x" * 120)]
    for format in tarfile.GNU_FORMAT, tarfile.PAX_FORMAT:
        for number, members in enumerate([REGULAR, odd, REGULAR[::2] + REGULAR[1::2], REGULAR[:4] + odd + REGULAR[5:]]):
            data = tar_bytes(members, format, mtime=1.5)
            (folder / f"seed-{format}-{number}").write_bytes(data[: len(data.rstrip(b"\0")) + 1536 & -512])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    assert kernels.instructions, "the kernels were not built"
    (corpus := Path(".fuzz", TARGET)).mkdir(parents=True, exist_ok=True)
    globals()[f"seed_{TARGET}"](corpus)

    def check(data):
        kernels.native.choose_instructions(zlib.crc32(data) % 3 == 0)
        globals()[f"check_{TARGET}"](data)

    atheris.Setup([*sys.argv, f"-artifact_prefix={corpus}/", "-timeout=5", "-max_len=24000", str(corpus)], check)
    atheris.Fuzz()
