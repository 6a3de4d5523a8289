"""`webloader repack`: every sample once, with its bytes, in an order that owes nothing to the input's."""

import gzip
import io
import os
import signal
import sys
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from commands import command, facts, refusal
from helpers import by_tarfile, encoded, entry, make_manifest, picture, run, tar_bytes, write_tar
from PIL import Image, ImageOps

from webloader import WebLoader
from webloader.cli import destination


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pairs(ids, tag=""):
    return [(f"{n}.{field}", f"{tag}{n} {field}".encode() * (n % 90)) for n in ids for field in ("txt", "a.BIN")]


def contents(*paths):
    """Each sample's members by its key, which must be unique."""
    samples = by_tarfile(*paths)
    found = {sample.pop("__key__"): {f: data for f, data in sample.items() if f != "__url__"} for sample in samples}
    assert len(found) == len(samples)
    return found


def test_compressed_remote_unsorted_and_joined_shards_become_plain_sorted_ones(web):
    write_tar("all.tar", pairs(range(100)))
    write_tar("a.tgz", pairs(range(20)))
    write_tar("b.tar", sorted(pairs(range(20, 40)), key=lambda member: member[0][-1]))
    write_tar("c.tgz", [("./._40.txt", b"?"), ("NEWS", b"?"), *reversed(pairs(range(40, 70)))])
    Path("d.tar").write_bytes(tar_bytes(pairs(range(70, 80))) + tar_bytes(pairs(range(80, 100))))
    report = facts("repack", "a.tgz", "b.tar", f"{web.url}/c.tgz", "d.tar", "out/x-%d.tar", "--maxcount", 40)
    assert contents(*report["shards"]) == contents("all.tar")
    assert sorted(os.listdir("out")) == ["x-0.tar", "x-1.tar", "x-2.tar", "x.json"]
    assert report["left_out"] == [f"{web.url}/c.tgz/NEWS"]
    loader = WebLoader("out/x.json", decode=False)
    assert len(loader) == len(list(loader)) == 100


def test_the_shuffle_is_global_uniform_and_fixed_by_the_seed():
    shards = [write_tar(f"{n}.tar", [(f"{n * 100 + i}.txt", b"") for i in range(100)]) for n in range(10)]
    first, again, other = (
        facts("repack", *shards, f"{name}/%d.tar", "--seed", seed) for name, seed in zip("abc", (1, 1, 2), strict=True)
    )
    stored = [Path(report["shards"][0]).read_bytes() for report in (first, again, other)]
    assert stored[0] == stored[1] != stored[2]
    order = np.array([int(key) for key in contents(*first["shards"])])
    expected = 1000 / 100
    for rows, columns in (order // 100, np.arange(1000) // 100), (order // 100, np.roll(order, 1) // 100):
        counts = np.bincount(rows * 10 + columns, minlength=100)
        assert 45 < ((counts - expected) ** 2 / expected).sum() < 130  # chi-squared, with 81 degrees of freedom


def test_repeated_keys_get_new_ones_that_displace_no_other():
    shards = [write_tar(f"{tag}.tar", pairs([1, 2], tag)) for tag in "abc"] + [write_tar("d.tar", [("1~2.txt", b"d")])]
    report = facts("repack", *shards, "out/%d.tar")
    found = {key: members["txt"][:2] for key, members in contents(*report["shards"]).items()}
    assert found == {"1": b"a1", "1~3": b"b1", "1~4": b"c1", "2": b"a2", "2~2": b"b2", "2~3": b"c2", "1~2": b"d"}
    assert report["renamed"] == ["1~3", "1~4", "2~2", "2~3"]
    assert "new key" in command("repack", *shards, "out/%d.tar", "--overwrite")[1]


def test_odd_names_links_and_a_tar_that_is_a_field_keep_their_bytes(suffix):
    frames = tar_bytes(pairs([1]))
    odd = [("/abs/a.txt", b"a"), (os.fsdecode(b"caf\xe9.txt.gz"), b"no gzip"), ("b.tar", frames), ("b.json", b"{}")]
    write_tar(f"x{suffix}", [*odd, entry("c.txt", tarfile.LNKTYPE, "b.json")])
    write_tar("expected.tar", [*odd, ("c.txt", b"{}")])
    assert contents(*facts("repack", f"x{suffix}", "out/%d.tar")["shards"]) == contents("expected.tar")


def tar_of_tars(suffix=".tar"):
    dogs, cats = ([(f"{kind}_{n}.JPEG", kind.encode()) for n in range(3)] for kind in ("dog", "cat"))
    inner = [
        ("all/dog.tar", tar_bytes([*dogs, ("boxes.txt", b"?")])),
        ("all/St. cat.tgz", gzip.compress(tar_bytes(cats))),
    ]
    return write_tar(f"x{suffix}", [("README.md", b"?"), *inner])


def test_a_tar_of_tars_has_a_class_for_each_in_sorted_order(suffix):
    report = facts("repack", tar_of_tars(suffix), "out/train-%d.tar")
    classes = {"cat": b"0", "dog": b"1"}
    expected = {f"{kind}_{n}": {"JPEG": kind.encode(), "cls": cls} for kind, cls in classes.items() for n in range(3)}
    assert contents(*report["shards"]) == expected
    assert Path("out/train.classes.txt").read_text() == "St. cat\ndog\n"
    assert report["left_out"] == [f"x{suffix}/README.md", f"x{suffix}/all/dog.tar/boxes.txt"]


def test_inner_tars_are_numbered_by_a_list_or_not_at_all():
    Path("list.txt").write_text("dog\nSt. cat\n")
    listed = contents(*facts("repack", tar_of_tars(), "a/%d.tar", "--classes", "list.txt")["shards"])
    assert (listed["dog_0"]["cls"], listed["cat_0"]["cls"]) == (b"0", b"1")
    assert facts("repack", "x.tar", "b/%d.tar", "--no-classes")["fields"] == {"jpeg": 6, "md": 1, "txt": 1}
    write_tar("shards.tar", [("0.tar", tar_bytes([("a.cls", b"7")]))])
    assert contents(*facts("repack", "shards.tar", "c/%d.tar")["shards"]) == {"a": {"cls": b"7"}}
    assert "tar of tars" in refusal("repack", "shards.tar", "d/%d.tar", "--classes", "list.txt")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (tar_bytes(pairs([1, 2]))[:2048], "x.tar, byte 2048: the shard is cut short"),
        (gzip.compress(tar_bytes(pairs([1, 2])))[:-9], "x.tar: its gzip data is cut short"),
        (tar_bytes([*pairs([1, 2]), ("1.TXT", b"?")]), "key '1', field 'txt': the member occurs a second time"),
        (tar_bytes([entry("1.txt", tarfile.SYMTYPE, "gone")]), "link to 'gone'"),
        (tar_bytes([("cat.tar", tar_bytes(pairs([1]))[:1000])]), "x.tar/cat.tar, byte 1024"),
        (tar_bytes([]), "no samples"),
    ],
    ids=["cut", "cut gzip", "twice", "link", "inner", "empty"],
)
def test_what_cannot_be_read_whole_stops_it_before_anything_is_written(data, cause):
    Path("x.tar").write_bytes(data)
    assert cause in refusal("repack", "x.tar", "out/%d.tar")
    assert os.listdir() == ["x.tar"]


def test_a_shard_must_have_the_samples_that_its_manifest_counts():
    manifest = make_manifest([write_tar("x.tar", pairs([1, 2]))], [3])
    assert "counts 3 samples, but it has 2" in refusal("repack", manifest, "out/%d.tar")


def test_nothing_is_replaced_unasked_and_the_input_never():
    facts("repack", write_tar("x.tar", pairs(range(4))), "a/t-%d.tar", "--maxcount", 2)
    os.symlink("a", "alias")
    before = {path: path.read_bytes() for path in Path("a").iterdir()}
    assert "--overwrite" in refusal("repack", "x.tar", "a/t-%d.tar")
    for urls, pattern in ("a", "a/t-%d.tar"), ("alias/t-1.tar", "a/t-%d.tar"), ("a/t.json", "alias/t_%d.tar"):
        assert "would be replaced" in refusal("repack", urls, pattern, "--overwrite")
    assert {path: path.read_bytes() for path in Path("a").iterdir()} == before
    facts("repack", "x.tar", "a/t-%d.tar", "--overwrite")
    assert sorted(os.listdir("a")) == ["t-0.tar", "t.json"]


def test_an_input_with_a_far_higher_number_is_not_replaced_either(monkeypatch):
    monkeypatch.setattr("webloader.formats.writer._LONGEST_GAP", 2)
    before = Path(write_tar("x-3.tar", pairs(range(5)))).read_bytes()
    assert "x-3.tar exists" in refusal("repack", "x-3.tar", "x-%d.tar", "--maxcount", 1, "--overwrite")
    assert Path("x-3.tar").read_bytes() == before


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_no_manifest_and_no_scratch_file(monkeypatch, ending):
    def interrupted(items, label, length):
        for number, item in enumerate(items):
            if number == 3:
                assert signal.getsignal(ending) != signal.SIG_DFL
                signal.raise_signal(ending)
            yield item

    arguments = "repack", write_tar("x.tgz", pairs(range(6))), "out/t-%d.tar", "--maxcount", 2, "--overwrite"
    facts(*arguments)
    monkeypatch.setattr(destination, "progress", interrupted)
    assert command(*arguments)[0] == 128 + ending
    assert sorted(os.listdir("out")) == ["t-0.tar", "t-1.tar", "t-2.tar"]


def test_many_shards_need_few_descriptors():
    for n in range(120):
        write_tar(f"{n}.{'tgz' if n % 2 else 'tar'}", pairs([n]))
    run("sh", "-c", 'ulimit -n 24 && exec "$0" -m webloader repack . out/%d.tar --maxcount 3', sys.executable)
    assert len(contents(*Path("out").glob("*.tar"))) == 120


def test_memory_does_not_hold_the_data():
    write_tar("x.tgz", [(f"{n}.bin", bytes(1 << 19)) for n in range(128)])
    tracemalloc.start()
    try:
        facts("repack", "x.tgz", "out/%d.tar")
        assert tracemalloc.get_traced_memory()[1] < 24 << 20
    finally:
        tracemalloc.stop()


def test_shorter_side_shrinks_large_jpegs_and_loses_nothing_else():
    wide, exif = Image.fromarray(picture(300, 400)), Image.Exif()
    exif[0x0112] = 6
    large = {
        "wide": encoded(wide, "JPEG", exif=exif, icc_profile=b"profile"),
        "tall": encoded(picture(401, 100), "JPEG"),
        "gray": encoded(wide.convert("L"), "JPEG"),
        "cmyk": encoded(wide.convert("CMYK"), "JPEG"),
    }
    kept = [("cut.jpg", large["tall"][:2000]), ("small.jpg", encoded(picture(60, 90), "JPEG")), *pairs(range(200))]
    kept += [("wide.mask.png", encoded(wide))]
    write_tar("x.tar", [*kept, *((f"{key}.JPEG", data) for key, data in large.items())])
    report = facts("repack", "x.tar", "a/%d.tar", "--shorter-side", 60)
    found = contents(*report["shards"])
    assert list(found) == list(contents(*facts("repack", "x.tar", "b/%d.tar")["shards"]))
    images = {key: Image.open(io.BytesIO(found[key].pop("JPEG"))) for key in large}
    assert {key: members for key, members in found.items() if members} == contents(write_tar("kept.tar", kept))
    assert sorted(note.split()[0] for note in report["not_shrunk"]) == ["cut.jpg", "wide.mask.png"]
    assert [note.split()[0] for note in report["not_shrunk"] if "no longer lines up" in note] == ["wide.mask.png"]
    for key, image in images.items():
        assert (image.format, image.size) == ("JPEG", {"tall": (60, 240), "wide": (60, 80)}.get(key, (80, 60)))
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(large[key])))
        expected = upright.convert(image.mode).resize(image.size, Image.BILINEAR)
        assert np.abs(np.asarray(image, int) - np.asarray(expected)).mean() < 6
    assert (images["wide"].getexif().get(0x0112), images["wide"].info["icc_profile"]) == (None, b"profile")
    assert images["gray"].mode == "L"
