"""How an archive may end: padded, joined to another, torn, cut or split."""

import io
import os
import tarfile
from pathlib import Path

import pytest
from helpers import noise, run, tar_bytes
from walking import in_memory

from webloader import ShardError, WebLoader
from webloader.formats.tar_headers import Damaged, MissingEnd, walk
from webloader.storage.access import Access
from webloader.storage.files import File, FileBuffer, OpenFiles
from webloader.storage.sequential import SequentialBuffer


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def by_tar(blocks, count=3, size=700):
    names = [f"{n}.bin" for n in range(count)]
    for n, name in enumerate(names):
        Path(name).write_bytes(noise(size, seed=n).tobytes())
    run("tar", f"-b{blocks}", "-cf", "made.tar", *names)
    return Path("made.tar").read_bytes()


def keys(data):
    Path("x.tar").write_bytes(data)
    return [int(key) for key, _ in WebLoader("x.tar", fields="__key__ bin")]


@pytest.mark.parametrize("blocks", [3, 7, 21, 126, 200, 1000, 2047, 4096])
@pytest.mark.parametrize("count", [3, 100])
def test_any_blocking_factor_alone_or_joined(blocks, count):
    data = by_tar(blocks, count)
    assert keys(data) == list(range(count))
    assert keys(data * 2) == list(range(count)) * 2


def test_joined_archives_may_differ_in_blocking_factor_and_be_entered_anywhere():
    data = tar_bytes([("0.bin", b"?")]) + by_tar(126) + by_tar(20) + by_tar(200) + by_tar(33)
    with tarfile.open(fileobj=io.BytesIO(data), ignore_zeros=True) as tar:
        starts = [member.offset for member in tar]
    for first in range(len(starts)):
        assert [
            start for start, name, *_ in walk(in_memory(data), starts[first], None if starts[first] else 0) if name
        ] == starts[first:]


@pytest.mark.parametrize(
    "torn",
    [
        lambda data: data[:3072] + bytes(len(data) - 3072),
        lambda data: data[:3072] + bytes(50_000),
        lambda data: data[: 1536 * 700] + bytes(512 * 101),  # 2,201 blocks, whose divisors are 31 and 71
        lambda data: bytes(200 * 512),
    ],
    ids=["longer than a record", "no whole block", "no whole record", "nothing but zeros"],
)
def test_zeros_that_no_blocking_factor_explains_are_damage(torn):
    data = tar_bytes([(f"{n}.bin", b"?" * 700) for n in range(800)], tarfile.GNU_FORMAT)
    with pytest.raises(Damaged, match="zeros where members should be"):
        list(walk(in_memory(torn(data))))


def test_a_pax_size_may_have_leading_zeros():
    header = tarfile.TarInfo("0.txt")
    header.pax_headers = {"size": "5".zfill(5000)}
    data = header.tobuf() + b"hello".ljust(3 * 512, b"\0")
    Path("x.tar").write_bytes(data)
    assert list(WebLoader("x.tar", fields="txt")) == [("hello",)]


@pytest.mark.parametrize("reads", [False, True], ids=["skipping", "reading"])
@pytest.mark.parametrize("stream", [False, True], ids=["file", "stream"])
def test_only_a_cut_between_whole_members_is_a_missing_end(stream, reads):
    data = tar_bytes([("0.txt", b"a" * 512), ("1.txt", b""), ("2.bin", b"b" * 20_000), ("3.txt", b"c")], mtime=1.5)
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        ends = [member.offset_data + member.size + -member.size % 512 for member in tar]
    found = []
    for length in sorted({*range(0, ends[-1], 512), *(end + step for end in ends for step in (-1, 0, 1))}):
        Path("x.tar").write_bytes(data[:length])
        source = (
            SequentialBuffer("x.tar", Access(), 0, False, 1 << 20, int)
            if stream
            else FileBuffer(File.of("x.tar", os.stat("x.tar")), OpenFiles(), int)
        )
        with pytest.raises(Damaged) as caught:
            for _, _, offset, size, _ in walk(source):
                source.read(offset, size * reads)
        source.close()
        found += [length] * isinstance(caught.value, MissingEnd)
    assert found == ends


@pytest.mark.parametrize("size", [3000, 4096, 10_000])
@pytest.mark.parametrize("content", [b"x" * 4200, bytes(2000) + b"x" * 2200])
def test_every_part_of_a_split_tar_names_cat(size, content):
    data = tar_bytes([(f"{n}.bin", content) for n in range(8)])
    for start in range(0, 7 * 5120 - size, size):
        with pytest.raises(ShardError, match=r"part of a split tar.*`cat "):
            keys(data[start : start + size])
