"""Compressed shards are entered in the middle, whoever compressed them."""

import bz2
import gzip
import io
import lzma
import os
import random
import shutil
import subprocess
import tarfile
import warnings
import zlib
from functools import cache
from pathlib import Path

import pytest
from commands import facts
from helpers import ROOT, by_tarfile, encoded, labels, picture, run, tar_bytes
from hypothesis import given, settings, strategies as st
from zlib_ng import gzip_ng

from webloader import SampleError, ShardDataset, ShardError, TarWriter, WebLoader
from webloader.index.building import index_shard
from webloader.index.format import decode_head
from webloader.storage.access import Access
from webloader.storage.compression import entered, zstd

COUNT = 96


@cache
def samples():
    """Photographs, noise that is stored as it is, text that refers far back, and stored blocks that are only data."""
    rng, photo = random.Random(0), encoded(picture(300, 400), "JPEG", quality=95)
    words = [rng.randbytes(4).hex() for _ in range(3000)]
    makers = [
        lambda: photo[rng.randrange(999) :],
        lambda: rng.randbytes(70_000),
        lambda: " ".join(rng.choices(words, k=6000)).encode(),
        lambda: zlib.compress(rng.randbytes(90_000), 0),
    ]
    return [{"__key__": f"{n:03d}", "bin": makers[n // 5 % 4](), "cls": b"%d" % n} for n in range(COUNT)]


@cache
def archive():
    return tar_bytes((f"{s['__key__']}.{field}", s[field]) for s in samples() for field in ("bin", "cls"))


def program(*command):
    def compress(data):
        if not shutil.which(command[0]):
            pytest.skip(f"needs {command[0]}")
        return subprocess.run(command, input=data, capture_output=True, check=True).stdout

    return compress


def in_pieces(compress, size):
    return lambda data: b"".join(compress(data[at : at + size]) for at in range(0, len(data), size))


ENTERED = {
    **{f"python -{level}": lambda data, level=level: gzip.compress(data, level) for level in (0, 1, 6, 9)},
    "zlib-ng -6": lambda data: gzip_ng.compress(data, 6),
    "gzip -1": program("gzip", "-1"),
    "gzip -9": program("gzip", "-9"),
    "pigz": program("pigz"),
    "pigz -i": program("pigz", "-i"),
    "two members": in_pieces(gzip.compress, 3_000_001),
    "many members": in_pieces(gzip.compress, 65_280),
    "zstd frames": in_pieces(zstd.compress, 700_001),
    "bzip2 streams": in_pieces(lambda data: bz2.compress(data, 1), 900_000),
}
WHOLE = {
    "one zstd frame": zstd.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "fixed codes": lambda data: (z := zlib.compressobj(1, wbits=31, strategy=zlib.Z_FIXED)).compress(data) + z.flush(),
    "twice": lambda data: gzip.compress(gzip.compress(data, 1), 1),
}


def points_in(path):
    return decode_head(index_shard(str(path), "", Access(), lambda: None, last_dot=False, portable=True)).points


def read_singly(path, step=1):
    dataset = ShardDataset(path, decode=False, fields={"__key__": "__key__", "bin": "bin", "cls": "cls"})
    return [dataset[n] for n in range(0, len(dataset), step)]


@pytest.mark.parametrize("bit", range(8))
def test_a_block_is_entered_at_any_bit(bit):
    stream = zlib.compress(text := b"some text, some more text" * 9, wbits=-15)
    shifted = (int.from_bytes(stream, "little") << bit | (1 << bit) - 1).to_bytes(len(stream) + 1, "little")
    assert entered(shifted[0], bit, b"").decompress(shifted[1:]) == text


@pytest.mark.parametrize("name", ENTERED)
def test_each_sample_is_read_from_a_point_near_it(tmp_path, name):
    (path := tmp_path / "x.tar").write_bytes(ENTERED[name](archive()))
    step = 7 if name.startswith("bzip2") else 1
    assert read_singly(path, step) == samples()[::step] and points_in(path) >= len(archive()) // 1_400_000


@pytest.mark.parametrize("name", WHOLE)
def test_a_shard_that_cannot_be_entered_is_held_or_refused(tmp_path, name):
    text = [
        (f"{n:03d}.{field}", b"%d " % n * size) for n in range(COUNT) for field, size in (("cls", 1), ("txt", 12_000))
    ]
    (path := tmp_path / "x.tar").write_bytes(WHOLE[name](tar_bytes(text)))
    options = {"fields": "txt cls", "shuffle": "all", "batch_size": 8}
    rows = [row for batch in WebLoader(path, **options) for row in zip(*batch, strict=True)]
    assert sorted(rows, key=lambda row: row[1]) == [(f"{n} " * 12_000, n) for n in range(COUNT)]
    with pytest.raises(ShardError, match=r"no seek points.*webloader repack"):
        list(WebLoader(path, max_memory=1 << 22, errors="skip", **options))


@pytest.mark.parametrize("suffix", [".tgz", ".tar.zst"])
def test_writers_leave_points_that_other_readers_pass_over(tmp_path, suffix):
    with TarWriter(path := tmp_path / f"x{suffix}") as writer:
        for sample in samples():
            writer.write(sample)
    assert read_singly(path) == samples() and points_in(path) >= len(archive()) // 1_200_000
    if suffix == ".tgz" or shutil.which("zstd"):
        assert len(run("tar", "-tf", path).stdout.split()) == 2 * COUNT
    if suffix == ".tgz":
        import webdataset

        with tarfile.open(fileobj=io.BytesIO(path.read_bytes()), mode="r|*") as tar:
            assert [tar.extractfile(member).read() for member in tar][::2] == [s["bin"] for s in samples()]
        with warnings.catch_warnings(action="ignore"):  # it leaves its file open
            assert [s["bin"] for s in webdataset.WebDataset(str(path), shardshuffle=False)] == [
                s["bin"] for s in samples()
            ]


def test_repack_gives_a_shard_points(tmp_path):
    (tmp_path / "x.tar.zst").write_bytes(zstd.compress(archive()))
    (path,) = facts("repack", tmp_path / "x.tar.zst", tmp_path / "out/%d.tgz")["shards"]
    assert points_in(path) > 4 and sorted(s["bin"] for s in by_tarfile(path)) == sorted(s["bin"] for s in samples())


@pytest.mark.filterwarnings("ignore:.*times over")
def test_changed_bytes_lose_their_own_samples_and_no_others(tmp_path):
    (path := tmp_path / "x.tgz").write_bytes(stored := gzip.compress(archive(), 1))
    assert len(WebLoader(path, shuffle="all")) == COUNT
    status = path.stat()
    path.write_bytes(stored[:2_000_000] + bytes(9) + stored[2_000_009:])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    options = {"fields": "bin cls", "shuffle": "all", "batch_size": 4}
    with pytest.raises(ShardError, match=r"x\.tgz, byte \d+: it is not what its index describes"):
        list(WebLoader(path, **options))
    loader = WebLoader(path, errors="skip", **options)
    rows = [row for batch in loader for row in zip(*batch, strict=True)]
    assert all(data == samples()[n]["bin"] for data, n in rows)
    lost = [int(error.key) for error in loader.stats().skipped if isinstance(error, SampleError)]
    assert sorted([*lost, *(n for _, n in rows)]) == list(range(COUNT)) and 0 < len(lost) < 20


@pytest.mark.filterwarnings("ignore:.*times over")
def test_a_cut_shard_is_damage_after_its_sound_samples(tmp_path):
    (path := tmp_path / "x.tgz").write_bytes(gzip.compress(archive(), 1)[:3_000_000])
    with pytest.raises(ShardError, match="cut short"):
        len(WebLoader(path, shuffle="all"))
    found = sorted(labels(loader := WebLoader(path, fields="bin cls", shuffle="all", batch_size=4, errors="skip")))
    assert found == list(range(len(found))) and len(found) > 40 and len(loader.stats().skipped) == 1


def test_small_samples_warn_once_of_their_cost(tmp_path):
    rng = random.Random(0)
    Path(path := tmp_path / "x.tgz").write_bytes(
        gzip.compress(tar_bytes((f"{n}.bin", rng.randbytes(3000)) for n in range(900)))
    )
    with pytest.warns(RuntimeWarning, match=r"inflated \d\d\d? times over.*Blocks") as caught:
        assert len(list(WebLoader(path, shuffle="all", batch_size=100))) == 9
    assert len(caught) == 1


def test_an_unsorted_compressed_shard_reads_whole(tmp_path):
    members = [(f"{s['__key__']}.{field}", s[field] * 5) for field in ("cls", "bin") for s in samples()[:12]]
    (path := tmp_path / "x.tgz").write_bytes(gzip.compress(tar_bytes(members), 1))
    assert [(s["bin"], s["cls"]) for s in read_singly(path)] == [(s["bin"] * 5, s["cls"] * 5) for s in samples()[:12]]


def sparse(lengths):
    """Each member is mostly zeros, as masks and padding are, and some have noise too."""
    rng = random.Random(0)
    return [bytes(zeros) + rng.randbytes(8 + noise) + bytes(zeros) for zeros, noise in lengths]


def sparse_shard(members, level=6):
    return gzip.compress(tar_bytes((f"{n:03d}.bin", data) for n, data in enumerate(members)), level, mtime=0)


@settings(max_examples=8)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 400_000), st.sampled_from([0, 0, 900, 40_000])), min_size=1, max_size=5),
    level=st.sampled_from([1, 6]),
)
def test_points_in_very_compressible_data_are_right(tmp_path_factory, lengths, level):
    members = sparse(([(300_000, 0), *lengths] * 25)[:50])
    (path := tmp_path_factory.mktemp("sparse") / "x.tgz").write_bytes(sparse_shard(members, level))
    dataset = ShardDataset(path, fields="bin", decode=False)
    assert [n for n in range(0, len(members), 3) if dataset[n] != (members[n],)] == []


@pytest.mark.parametrize("where", ["local", "remote"])
def test_an_index_of_format_2_with_misplaced_points_still_gives_every_sample(tmp_path, web, caplog, where):
    shutil.copytree(ROOT / "tests/legacy/fixtures/sparse", tmp_path, dirs_exist_ok=True)
    os.utime(tmp_path / "masks.tgz", ns=(10**18, 10**18))  # as when it was indexed
    dataset = ShardDataset(f"{web.url if where == 'remote' else tmp_path}/masks.json", fields="bin", decode=False)
    members = sparse([(300_000, 0)] * 60)
    assert [n for n in range(0, 60, 3) if dataset[n] != (members[n],)] == []
    assert ("built again" in caplog.text) == (where == "local")
