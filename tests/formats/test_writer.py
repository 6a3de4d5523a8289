"""Written shards are ordinary archives, the same each time, and whole or absent."""

import errno
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import by_tarfile, frozen, noise, picture, run, script, tar_bytes
from PIL import Image

from webloader import ShardWriter, TarWriter, WebLoader

SAMPLE = {
    "png": noise(5, 6, 3),
    "cls": 7,
    "txt": "é",
    "json": {"a": [1, 2.5]},
    "mp": [1, "b"],
    "npy": np.arange(4, dtype=np.int16),
    "npz": {"x": np.ones(2)},
    "note.txt.gz": "zipped",
    "wav": b"RIFF",
    "pyd": {1, 2},
}


def write(path, keys=("a", "long/" + "é" * 99)):
    with TarWriter(path) as writer:
        for key in keys:
            writer.write({"__key__": key, **SAMPLE})
    return Path(path).read_bytes()


@pytest.mark.parametrize(
    ("name", "magic"),
    [
        ("x.tar", b"a.cls"),
        ("x.tgz", b"\x1f\x8b"),
        ("x.tar.zst", b"\x28\xb5"),
        ("x.tar.xz", b"\xfd7z"),
        ("x.tar.bz2", b"BZh"),
    ],
)
def test_values_come_back_and_the_bytes_never_differ(tmp_path, monkeypatch, name, magic):
    first = write(tmp_path / name)
    monkeypatch.setattr(time, "time", lambda: 2e9)
    assert first.startswith(magic) and write(tmp_path / "new" / f"y{name}") == first
    samples = list(WebLoader(tmp_path / name, decode="rgb8", allow_pickle=True))
    assert [frozen({field: sample[field] for field in SAMPLE}) for sample in samples] == [frozen(SAMPLE)] * 2


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore::ResourceWarning")
def test_tar_and_webdataset_read_it(tmp_path, suffix):
    import webdataset

    write(path := tmp_path / f"x{suffix}", keys=["a", "b"])
    assert run("tar", "-tf", path).stdout.split() == [f"{key}.{field}" for key in "ab" for field in sorted(SAMPLE)]
    samples = list(webdataset.WebDataset(str(path), shardshuffle=False).decode("rgb8"))
    fields = ["png", "cls", "txt", "json", "mp", "npy", "note.txt.gz"]
    assert [frozen([sample[f] for f in fields]) for sample in samples] == [frozen([SAMPLE[f] for f in fields])] * 2


@pytest.mark.parametrize("size", [0, 1, 512, 2560, 70_000])
def test_the_bytes_are_those_that_tarfile_writes(tmp_path, size):
    keys = ["a", "d/" + "k" * 94, "k" * 97, "é", os.fsdecode(b"\xe9")]
    for count in range(len(keys) + 1):
        with TarWriter(tmp_path / "x.tar", overwrite=True) as writer:
            for key in keys[:count]:
                writer.write({"__key__": key, "bin": b"?" * size})
        assert (tmp_path / "x.tar").read_bytes() == tar_bytes((f"{key}.bin", b"?" * size) for key in keys[:count])


def test_images_may_be_floats_or_pil_and_tensors_are_saved(tmp_path):
    import torch

    pixels = picture(200, 200)
    with TarWriter(tmp_path / "x.tar") as writer:
        writer.write(
            {"__key__": 0, "png": pixels / 255, "jpg": Image.fromarray(pixels), "pt": torch.ones(2), "txt": None}
        )
    (sample,) = WebLoader(tmp_path / "x.tar", decode="rgb8")
    assert np.array_equal(sample["png"], pixels) and np.abs(sample["jpg"].astype(int) - pixels).mean() < 12
    assert sample["pt"].tolist() == [1, 1] and "txt" not in sample


def test_a_shard_appears_only_when_complete(tmp_path):
    with pytest.raises(KeyError), ShardWriter(tmp_path / "%d.tar", maxcount=2) as writer:
        for n in range(3):
            writer.write({"__key__": n, "cls": n})
        assert [path.name for path in tmp_path.glob("*.tar")] == ["0.tar"]
        raise KeyError
    assert os.listdir(tmp_path) == ["0.tar"]


@pytest.mark.parametrize(
    ("limits", "counts"), [({"maxcount": 4}, [4, 4, 2]), ({"maxsize": 5 * 1536}, [5, 5]), ({"maxsize": 1}, [1] * 10)]
)
def test_shards_roll_over(tmp_path, limits, counts):
    with ShardWriter(tmp_path / "%02d.tar", **limits) as writer:
        for n in range(10):
            writer.write({"__key__": n, "bin": bytes(1000)})
    assert {str(path): len(by_tarfile(path)) for path in sorted(tmp_path.iterdir())} == writer.counts
    assert list(writer.counts.values()) == counts


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        ({"cls": 1}, "__key__"),
        ({"__key__": "a.b", "cls": 1}, "no dot"),
        ({"__key__": "../b", "cls": 1}, "relative"),
        ({"__key__": "ok", "cls": 2}, "already"),
        ({"__key__": "b"}, "needs fields"),
        ({"__key__": "b", "txt": "", "TXT": ""}, "differ"),
        ({"__key__": "b", "cls": 1, "wav": 1.5}, "'wav' cannot hold a float"),
        ({"__key__": "b", "png": np.full((2, 2), 9.0)}, r"outside \[0, 1\]"),
    ],
)
def test_a_sample_that_would_not_read_back_is_refused_whole(tmp_path, sample, words):
    with TarWriter(tmp_path / "x.tar") as writer:
        writer.write({"__key__": "ok", "cls": 1})
        with pytest.raises(ValueError, match=words):
            writer.write(sample)
    assert [sample["__key__"] for sample in by_tarfile(tmp_path / "x.tar")] == ["ok"]


@pytest.fixture(params=["hard links", "no hard links"])
def any_file_system(request, monkeypatch):
    def refuse(*paths, **options):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    if request.param == "no hard links":
        monkeypatch.setattr(os, "link", refuse)


def rivals(path):
    writers = [TarWriter(path, overwrite=True) for _ in range(2)]
    for key, writer in zip("ab", writers, strict=True):
        writer.write({"__key__": key, "cls": 1})
    return writers


@pytest.mark.parametrize("earlier", [False, True], ids=["new name", "old name"])
def test_the_second_of_two_writers_with_one_name_fails(tmp_path, any_file_system, earlier):
    if earlier:
        write(tmp_path / "x.tar")
    first, second = rivals(tmp_path / "x.tar")
    first.close()
    with pytest.raises(FileExistsError, match=r"x\.tar appeared.*rank"):
        second.close()
    assert [sample["__key__"] for sample in by_tarfile(*tmp_path.iterdir())] == ["a"]


def test_a_writer_that_closes_between_anothers_look_and_its_rename_fails(tmp_path, any_file_system, monkeypatch):
    write(tmp_path / "x.tar")
    first, second = rivals(tmp_path / "x.tar")

    def overtaken(*paths):
        monkeypatch.setattr(os, "replace", os.rename)
        with pytest.raises(FileExistsError, match="Another writer"):
            second.close()
        os.rename(*paths)

    monkeypatch.setattr(os, "replace", overtaken)
    first.close()
    assert [sample["__key__"] for sample in by_tarfile(*tmp_path.iterdir())] == ["a"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has files without a name")
def test_a_killed_writer_leaves_nothing(tmp_path):
    code = f"""
        import os, webloader
        writer = webloader.TarWriter({str(tmp_path / "out/y.tar")!r})
        writer.write({{"__key__": "0", "bin": bytes(1 << 20)}})
        os.kill(os.getpid(), 9)
    """
    assert run(*script(tmp_path, code), check=False).returncode == -9 and os.listdir(tmp_path / "out") == []
