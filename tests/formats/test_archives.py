"""Archives as people really make them: read like clean ones, or refused with the cause."""

import bz2
import gzip
import io
import lzma
import os
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import by_tarfile, entry, labels, npy, numbered, patched, run, tar_bytes, write_tar

from webloader import MultiWebLoader, SampleError, ShardError, WebLoader
from webloader.storage.compression import zstd

CLEAN = [("0.cls", b"0"), ("0.txt", b"zero"), ("1.cls", b"1"), ("1.txt", b"one")]
EXPECTED = [("0", 0, "zero"), ("1", 1, "one")]


def read(urls, **options):
    return list(WebLoader(urls, fields="__key__ cls txt", **options))


def saved(tmp_path, data):
    (tmp_path / "x.tar").write_bytes(data)
    return str(tmp_path / "x.tar")


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_every_format_with_long_names_and_fractional_times(tmp_path, suffix, format):
    prefix = "d" * 120 + "/" + "k" * 75
    path = write_tar(tmp_path / f"x{suffix}", [(prefix + n, d) for n, d in CLEAN], format=format, mtime=1.5)
    assert read(path) == [(prefix + key, *rest) for key, *rest in EXPECTED]


def test_base_256_sizes_and_signed_checksums(tmp_path):
    data = patched(tar_bytes(CLEAN), 124, b"\x80" + (1).to_bytes(11))
    assert read(saved(tmp_path, patched(data, 265, "é".encode(), header=1024, signed=True))) == EXPECTED


@pytest.mark.parametrize("format", ["ustar", "posix", "gnu", "v7"])
@pytest.mark.parametrize("compress", [[], ["-z"]])
def test_archives_of_the_real_tar_program(tmp_path, format, compress):
    (folder := tmp_path / "data").mkdir()
    (folder / "empty.d").mkdir()
    for name, data in numbered(range(60)):
        (folder / name).write_bytes(data)
    # Unsorted, as the file system lists them.
    run("tar", f"--format={format}", *compress, "-cf", tmp_path / "x.tar", "-C", folder, ".")
    found = sorted(WebLoader(tmp_path / "x.tar", fields="__key__ cls png", decode=False))
    assert found == sorted((s["__key__"], s["cls"], s["png"]) for s in by_tarfile(tmp_path / "x.tar"))
    assert [key for key, _, _ in found] == [f"{n:05d}" for n in range(60)]


@pytest.mark.parametrize("blocks", [1, 20, 128, 2048])
def test_the_real_tar_programs_padding_is_no_damage(tmp_path, blocks):
    (tmp_path / "0.cls").write_text("7")
    run("tar", f"--blocking-factor={blocks}", "-cf", "once.tar", "0.cls", cwd=tmp_path)
    assert list(WebLoader(saved(tmp_path, (tmp_path / "once.tar").read_bytes() * 2), fields="cls")) == [(7,), (7,)]


def test_a_sparse_file_of_the_real_tar_program_is_refused(tmp_path):
    with open(tmp_path / "0.bin", "wb") as file:
        file.truncate(1 << 20)
    for format in "gnu", "posix":
        run("tar", "--sparse", f"--format={format}", "-cf", "x.tar", "0.bin", cwd=tmp_path)
        with pytest.raises(ShardError, match="--sparse"):
            list(WebLoader(tmp_path / "x.tar"))


@pytest.mark.parametrize(
    "clutter", ["._0.cls", ".DS_Store", "__MACOSX/._0.txt", "__MACOSX/0.txt", "README", "sub/Thumbs.db", "./.hidden"]
)
def test_clutter_splits_no_sample(tmp_path, clutter):
    path = write_tar(tmp_path / "x.tar", [CLEAN[0], (clutter, b"?"), entry("v1.0", tarfile.DIRTYPE), *CLEAN[1:]])
    assert read(path) == EXPECTED
    assert [sorted(sample) for sample in WebLoader(path)] == [["__key__", "__url__", "cls", "txt"]] * 2


def test_a_key_ends_at_the_first_dot_of_the_last_part(tmp_path):
    path = write_tar(tmp_path / "x.tar", [("v1.0/a.left.txt", b"L"), ("v1.0/a.Right.TXT", b"R")])
    assert list(WebLoader(path)) == [{"__key__": "v1.0/a", "__url__": path, "left.txt": "L", "right.txt": "R"}]
    assert list(WebLoader(path, fields="RIGHT.txt Left.Txt")) == [("R", "L")]


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_names_in_any_script_or_encoding(tmp_path, format):
    keys = ["café au lait", "写真/一", os.fsdecode(b"caf\xe9")]
    path = write_tar(tmp_path / "x.tar", [(f"{key}.cls", b"1") for key in keys], format=format)
    assert [key for (key,) in MultiWebLoader(path, fields="__key__", processes=1)] == keys


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstd.compress, lzma.compress, bz2.compress])
def test_any_compression_under_any_name_in_pieces_or_joined(tmp_path, compress):
    data = tar_bytes(CLEAN)
    assert read(saved(tmp_path, compress(data))) == EXPECTED
    assert read(saved(tmp_path, compress(data[:700]) + compress(data[700:]))) == EXPECTED
    assert read(saved(tmp_path, compress(data) * 2)) == EXPECTED * 2


def test_a_shards_end_ends_a_sample_and_an_empty_one_has_none(tmp_path, suffix):
    shards = [write_tar(tmp_path / f"{n}{suffix}", members) for n, members in enumerate([CLEAN[:2], [], CLEAN])]
    assert read(shards) == [EXPECTED[0], *EXPECTED]


def test_scattered_members_make_whole_samples(tmp_path, suffix):
    path = write_tar(tmp_path / f"x{suffix}", sorted(CLEAN, key=lambda member: member[0][2:]))
    assert read(path) == EXPECTED


@pytest.mark.parametrize("fields", [None, "cls txt?", "cls;txt"])
def test_a_member_after_its_sample_has_left_is_never_a_silent_fragment(tmp_path, suffix, fields):
    path = write_tar(tmp_path / f"x{suffix}", sorted(CLEAN, key=lambda member: member[0][2:]))
    with pytest.raises(SampleError, match=r"key '0', field 'txt'.*tar --sort=name"):
        list(WebLoader(path, fields=fields))


def test_scattered_members_past_the_memory_bound_name_the_remedy(tmp_path):
    path = write_tar(tmp_path / "x.tgz", sorted(numbered(range(50)), key=lambda member: member[0][-3:], reverse=True))
    assert labels(WebLoader(path, fields="png cls", batch_size=5)) == list(range(50))
    with pytest.raises(SampleError, match=r"tar --sort=name.*max_memory"):
        list(WebLoader(path, fields="png cls", max_memory=100_000))


def test_no_cut_is_a_silent_short_read(tmp_path, suffix):
    whole = tar_bytes(CLEAN, mtime=1.5)
    data_end = len(whole.rstrip(b"\0")) + 511 & -512
    data, needed = (whole, data_end + 512) if suffix == ".tar" else (gzip.compress(whole), None)
    path = saved(tmp_path, data[:needed])
    assert read(path) == EXPECTED
    loader = WebLoader(path, fields="__key__ cls txt?")
    for length in reversed(range(needed or len(data))):
        os.truncate(path, length)
        seen = []
        with pytest.raises(ShardError):
            seen += loader
        assert seen == EXPECTED[: len(seen)]


@pytest.mark.parametrize(
    ("damage", "offset", "cause"),
    [
        (lambda data: data[:2048], 2048, "cut short"),
        (lambda data: data[:1537], 2048, "cut short"),
        (lambda data: b"", 0, "empty"),
        (lambda data: data[:2048] + b"2" + data[2049:], 2048, "checksum"),
        (lambda data: data[:2048] + bytes(512) + data[2560:], 2048, "zeros"),
        (lambda data: data[:2048] + bytes(100_352), 2048, "zeros"),
        (lambda data: data[:1024] + bytes(2048) + data[3072:], 1024, "zeros"),
        (lambda data: patched(data, 124, b"-0000000001", 2048), 2048, "size"),
        (lambda data: data + b"junk" * 200, 10240, "checksum"),
        (lambda data: gzip.compress(data)[:-8] + bytes(8), 4096, "gzip data is damaged"),
        (lambda data: lzma.compress(data) + b"junk" * 9, 4096, "xz data is damaged"),
    ],
)
def test_damage_is_refused_with_its_place(tmp_path, damage, offset, cause):
    path = saved(tmp_path, damage(tar_bytes(CLEAN)))
    with pytest.raises(ShardError, match=f"{cause}.* again") as caught:
        read(path)
    assert caught.value.url == path
    assert (caught.value.offset or 0) <= offset if "damaged" in cause else caught.value.offset == offset


def zipped():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("0.cls", "0")
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"<!DOCTYPE html><title>404</title>" * 40, "<!DOCTYPE html>"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (zipped(), "PK.*zip"),
    ],
    ids=["html", "lfs", "zip"],
)
def test_what_is_not_a_tar_says_how_it_starts(tmp_path, data, words):
    with pytest.raises(ShardError, match=f"not a tar archive: it starts with .*{words}"):
        read(saved(tmp_path, data))


def test_a_missing_field_names_those_present(tmp_path):
    with pytest.raises(SampleError, match=r"no field 'txt' \(it has 'cls', 'json'\)") as caught:
        read(write_tar(tmp_path / "x.tar", [*CLEAN[:3], ("1.json", b"1")]))
    assert (caught.value.key, caught.value.field) == ("1", "txt")
    with pytest.raises(SampleError, match=r"key 'take 2'.*it has '0.jpg'.*first dot"):
        list(WebLoader(write_tar(tmp_path / "x.tar", [("take 2.0.jpg", b"")]), fields="jpg"))


def test_a_member_twice_names_both_offsets(tmp_path):
    with pytest.raises(SampleError, match=r"key '0', field 'cls'.*twice, at bytes 0 and 2048"):
        read(write_tar(tmp_path / "x.tar", [*CLEAN[:2], ("0.CLS", b"9")]))


def test_links_are_resolved_inside_a_local_plain_tar_only(tmp_path):
    (folder := tmp_path / "data/sub").mkdir(parents=True)
    (folder / "1.txt").write_text("shared")
    os.link(folder / "1.txt", folder / "2.txt")
    os.symlink("../sub/2.txt", folder / "0.txt")
    for name, flags in ("x.tar", "-cf"), ("x.tgz", "-czf"):
        run("tar", flags, tmp_path / name, "-C", folder.parent, *(f"./sub/{n}.txt" for n in range(3)))
    assert list(WebLoader(tmp_path / "x.tar", fields="txt")) == [("shared",)] * 3
    with pytest.raises(SampleError, match=r"link to '../sub/2.txt'.*--dereference"):
        list(WebLoader(tmp_path / "x.tgz", fields="txt"))


def test_a_link_stays_within_its_own_archive(tmp_path):
    second = [("0.txt", b"second"), entry("1.txt", tarfile.LNKTYPE, "0.txt")]
    path = saved(tmp_path, tar_bytes([("0.txt", b"first")]) + tar_bytes(second))
    assert list(WebLoader(path, fields="txt")) == [("first",), ("second",), ("second",)]


@pytest.mark.parametrize("target", [__file__, "0.txt"], ids=["host", "loop"])
def test_a_link_is_never_followed_onto_the_host(tmp_path, target):
    path = write_tar(tmp_path / "x.tar", [CLEAN[0], entry("0.txt", tarfile.SYMTYPE, target)])
    with pytest.raises(SampleError, match=f"link to '{target}'"):
        read(path)
    assert list(WebLoader(path, fields="cls")) == [(0,)]


def test_a_member_past_the_limit_costs_only_its_sample(tmp_path, suffix):
    path = write_tar(tmp_path / f"x{suffix}", [("a.txt", b"x" * 101), ("a.cls", b"5"), *CLEAN])
    with pytest.raises(SampleError, match="101 bytes, over max_member_size=100"):
        read(path, max_member_size=100)
    loader = WebLoader(path, fields="__key__ cls txt", max_member_size=100, errors="skip")
    assert list(loader) == EXPECTED
    assert [error.key for error in loader.stats().skipped] == ["a"]


def test_endless_names_and_header_chains_are_refused(tmp_path):
    with pytest.raises(ShardError, match="longer than 4096"):
        read(write_tar(tmp_path / "x.tar", [("n" * 5000 + ".cls", b"1")]))
    with pytest.raises(ShardError, match="1,048,576 bytes of extended headers"):
        read(saved(tmp_path, tar_bytes(CLEAN, mtime=1.5)[:1024] * 2000))


@pytest.mark.parametrize("batch_size", [70, 200])
def test_batches_may_span_more_shards_than_stay_open_and_none_is_left_open(tmp_path, batch_size):
    paths = [write_tar(tmp_path / f"{n}.tar", [(f"{n}.npy", npy(np.full(300, n)))]) for n in range(200)]
    before = psutil.Process().num_fds()
    loader = WebLoader(paths, fields="npy", batch_size=batch_size, epochs=2)
    found = []
    for (batch,) in loader:
        found += batch[:, -1].tolist()
        assert psutil.Process().num_fds() < before + 100
    assert found == list(range(200)) * 2 and psutil.Process().num_fds() <= before


def test_a_file_replaced_during_the_epoch_is_noticed(tmp_path):
    path = write_tar(tmp_path / "x.tar", numbered(range(50)))
    batches = iter(WebLoader(path, fields="png cls", batch_size=2))
    next(batches)
    Path(write_tar(tmp_path / "new.tar", numbered(range(1, 60)))).replace(path)
    with pytest.raises(ShardError, match="changed while it was being read"):
        list(batches)


def test_a_key_that_comes_again_is_known_among_the_older_ones_too(tmp_path, monkeypatch):
    monkeypatch.setattr("webloader.formats.tar_samples._KEYS_REMEMBERED", 6)
    members = [(f"{n}.cls", b"1") for n in [*range(10), 0]]
    with pytest.raises(SampleError, match=r"key '0'.*comes after its sample has left"):
        list(WebLoader(write_tar(tmp_path / "a.tar", members), fields="cls"))


@pytest.mark.parametrize("lacking", [0, 5])
def test_a_sample_that_lacks_a_wildcard_field_is_an_error_at_once(tmp_path, lacking):
    members = [(f"{n}.{field}", b"1") for n in range(500) for field in ("cls", "0.txt")[: 1 + (n != lacking)]]
    seen = []
    with pytest.raises(SampleError, match=rf"key '{lacking}'.*no field '\*\.txt'"):
        seen += WebLoader(write_tar(tmp_path / "a.tar", members), fields="*.txt cls")
    assert len(seen) == (lacking or 2)
