"""The command, run as users run it."""

import errno
import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from commands import command, facts, folder
from helpers import IMAGENET, SAMPLE, encoded, labels, make_shards, noise, npy, numbered, run, tar_bytes, write_tar
from PIL import Image

from webloader import ShardError, Source, WebLoader

COMMAND = [sys.executable, "-m", "webloader"]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_info_describes_fields_and_its_call_runs():
    members = [(f"{n}.{'png' if n % 2 else 'jpg'}", encoded(noise(8 + n, 9, 3))) for n in range(4)]
    members += [(f"{n}.npy", npy(np.zeros(5, np.int32))) for n in range(4)] + [("0.txt", b"rare")]
    report = facts("info", write_tar("x.tar", sorted(members)))
    fields = {name: (field["count"], list(field["types"]), field["shapes"]) for name, field in report["fields"].items()}
    assert fields == {
        "jpg": (2, ["image"], [[8, 9], [10, 9]]),
        "png": (2, ["image"], [[9, 9], [11, 9]]),
        "npy": (4, ["int32"], [[5]]),
        "txt": (1, ["str"], []),
    }
    assert report["fields"]["npy"]["bytes"] == {"min": 148, "mean": 148, "max": 148}
    exec(report["code"], scope := {})
    with scope["loader"] as loader:
        ((images, arrays, texts),) = loader
    assert (images.shape, arrays.shape, set(texts)) == ((4, 3, 224, 224), (4, 5), {"rare", None})


def test_info_suggests_a_folders_manifest_and_does_not_hide_that_there_are_two():
    folder(["0.txt", "1.txt"])
    facts("pack", "in", "out/train-%d.tar")
    Path("out/notes.json").write_text("[]")
    exec(facts("info", "out")["code"], scope := {})
    assert len(scope["loader"]) == 1
    facts("pack", "in", "out/val-%d.tar")
    assert "pass one of ['out/train.json', 'out/val.json']" in facts("info", "out")["code"]


def pairs(count):
    picture = encoded(noise(8, 8, 3))
    return [(f"./{n}.{field}", data) for n in range(count) for field, data in (("png", picture), ("json", b"%d" % n))]


def suggested(report):
    """What the printed call loads, with no worker to start."""
    exec(report["code"].replace("MultiWebLoader", "WebLoader"), scope := {})
    return list(scope["loader"])


@pytest.mark.parametrize("samples", [1, 5, 1000])
@pytest.mark.parametrize("order", ["random", "by field", "one late"])
def test_info_keeps_the_pairs_of_an_unsorted_shard(suffix, order, samples):
    orders = {
        "random": np.random.default_rng(0).permutation(60),
        "by field": [*range(0, 60, 2), *range(1, 60, 2)],
        "one late": [*range(1, 60), 0],
    }
    members = pairs(30)
    report = facts("info", write_tar(f"x{suffix}", [members[n] for n in orders[order]]), "--samples", samples)
    ((images, numbers),) = suggested(report)
    assert (len(images), sorted(numbers.tolist())) == (30, list(range(30)))
    assert report["unsorted"] and report["errors"] == [] and "skip" not in report["code"]


def test_info_keeps_unsorted_pairs_in_two_formats_beside_a_gap_and_a_stray():
    members = [(name.replace("png", "jpg") if "1" in name else name, data) for name, data in pairs(30)]
    write_tar("x.tar", [*members[::2], ("README.md", b"?"), *members[1:-1:2]])
    ((images, numbers),) = suggested(facts("info", "x.tar"))
    assert (len(images), sorted(numbers.tolist())) == (29, list(range(29)))
    assert "webloader repack" in command("info", "x.tar")[1]


def test_info_names_repack_for_a_tar_of_tars():
    assert "webloader repack" in command("info", write_tar("x.tar", [("cat.tar", tar_bytes(pairs(1)))]))[1]


@pytest.mark.parametrize(("field", "kind"), [("jfif", "JPEG"), ("jpe", "JPEG"), ("left.pnm", "PPM"), ("avif", "AVIF")])
def test_info_decodes_and_crops_pictures_that_the_loader_leaves_as_bytes(field, kind):
    write_tar("x.tar", [(f"{n}.{field}", encoded(noise(16 + n, 16, 3), kind)) for n in range(2)])
    ((images,),) = suggested(facts("info", "x.tar"))
    assert sorted(images.shape) == [2, 3, 224, 224]
    assert facts("bench", "x.tar", "--processes", 0, "--seconds", 0.01)["runs"][0]["errors"] == []


def test_info_names_a_decoder_for_other_usual_extensions():
    members = [(f"0.{field}", b"1") for field in "transcript jsn ten tb xyz".split()]
    write_tar("x.tar", [*members, ("0.jp2", encoded(noise(8, 8, 3), "JPEG2000")), ("0.bin", b"\0")])
    decoders = {"xyz": "text", "jp2": "rgb8", "transcript": "text", "jsn": "json", "ten": "ten", "tb": "ten"}
    assert eval(re.search(r"decoders=(.*),", facts("info", "x.tar")["code"])[1]) == decoders


def test_a_damaged_picture_is_a_warning_to_info_show_and_bench():
    write_tar("x.tar", [("bad.png", b"?"), ("bad.cls", b"9"), *numbered(range(3))])
    info, sheet = facts("info", "x.tar"), facts("show", "x.tar", "-o", "new/sheet.png")
    (timed,) = facts("bench", "x.tar", "--processes", 0, "--seconds", 0.05, "--batch-size", 2)["runs"]
    for report in info, sheet, timed:
        (error,) = report["errors"]
        assert error.startswith("x.tar, key 'bad', field 'png'") and "errors=" not in error
    exec(info["code"], scope := {})
    with scope["loader"] as loader:
        assert sorted(labels(loader)) == [0, 1, 2]
    assert len(sheet["keys"]) == 3 and Path("new/sheet.png").exists()


def test_index_writes_the_manifest_that_gives_len(tmp_path):
    make_shards(tmp_path, [300, 0, 5], members=lambda ids: numbered(ids, 2))
    write_tar("unsorted.tgz", sorted(numbered(range(305, 310)), key=lambda member: member[0][-3:]))
    assert facts("index", ".", "-o", "meta/index.json")["samples"] == 310
    loader = WebLoader("meta/index.json", fields="png cls", batch_size=1, decode=False, converters=[None, np.int64])
    assert len(loader) == 310 and labels(loader) == list(range(310))


def test_check_lists_each_bad_shard_and_sample():
    assert facts("check", SAMPLE) == {"samples": 90, "errors": []}
    write_tar("a.tar", [("0.png", b"?"), ("1.cls", b"cat"), *numbered([2])])
    Path("b.tar").write_text("<html>")
    result = run(*COMMAND, "check", "*.tar", "--json", check=False)
    found = [(error["url"], error["key"], error["field"]) for error in json.loads(result.stdout)["errors"]]
    assert (result.returncode, result.stderr) == (1, "")
    assert found == [("a.tar", "0", "png"), ("a.tar", "1", "cls"), ("b.tar", None, None)]


def test_show_draws_the_pictures_and_their_text():
    colours = [(255, 0, 0), (0, 0, 255)]
    members = [
        m
        for n, c in enumerate(colours)
        for m in [(f"{n}.png", encoded(Image.new("RGB", (9, 9), c))), (f"{n}.txt", b"long " * 99)]
    ]
    assert facts("show", write_tar("x.tar", members), "-o", "sheet.png")["keys"] == ["0", "1"]
    with Image.open("sheet.png") as sheet:
        assert [sheet.getpixel((x, 80)) for x in (80, 250)] == colours
        assert np.asarray(sheet.convert("L"))[170:].min() < 100


def test_bench_tries_each_process_count():
    runs = facts("bench", IMAGENET, "--processes", 0, "--processes", 1, "--seconds", 0.1, "--batch-size", 8)["runs"]
    assert [run["processes"] for run in runs] == [0, 1]
    assert all(run["samples_per_second"] > 0 and run["bottleneck"] in ("read", "decode") for run in runs)


@pytest.mark.parametrize(
    "arguments",
    [
        ["info", "nope.tar"],
        ["check", "*.tgz"],
        ["index", "nope.tar", "-o", "x.json"],
        ["index", SAMPLE, "-o", "x.txt"],
        ["check", SAMPLE, "--fields", "png,cls"],
        ["show", SAMPLE],
        ["show", SAMPLE, "-o", "x.what"],
        ["pack", ".", "out.tar"],
        ["pack", ".", "out-%d.tar"],
        ["repack", "nope.tar", "out/%d.tar"],
        ["bench", SAMPLE, "--batch-size", "0"],
        ["unpack"],
    ],
    ids=" ".join,
)
def test_a_mistake_is_one_line(arguments):
    result = run(*COMMAND, *arguments, check=False)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert result.stderr.startswith("webloader: ") and os.listdir() == []


@pytest.mark.parametrize("name", ["info", "check"])
def test_names_are_text_and_a_terminal_gets_a_progress_bar(name):
    write_tar("x.tar", [("\x1b[31m[bold]\n.\x1b]0;title\x07.cls", b"?"), ("1.cls", b"1")])
    ours, theirs = pty.openpty()
    output = subprocess.run([*COMMAND, name, "x.tar"], stdout=subprocess.PIPE, stderr=theirs, timeout=60).stdout
    os.write(theirs, b".")
    shown = os.read(ours, 10_000)
    os.close(ours), os.close(theirs)
    assert rb"\x1b]0;title\x07" in output and b"\x1b" not in output
    assert (b"Checking" in shown) == (name == "check")


def dotted():
    return write_tar("x.tar", [(f"take {n // 3}.{n % 3}.cls", b"%d" % n) for n in range(12)])


@pytest.mark.parametrize("arguments", [["index", "-o", "x.json"], ["check"], ["info"], ["repack", "out/%d.tar"]])
def test_keys_may_end_at_the_last_dot(arguments):
    assert facts(arguments[0], dotted(), *arguments[1:], "--key", "last_dot")["samples"] == 12


def test_a_count_of_other_keys_names_the_flag():
    assert facts("index", dotted(), "-o", "x.json")["samples"] == 4
    with pytest.raises(ShardError, match="--key last_dot"):
        list(WebLoader(Source("x.json", key="last_dot")))


def test_check_names_what_it_cannot_decode():
    write_tar("x.tar", [("0.cls", b"1"), ("0.xyz", b"")])
    assert facts("check", "x.tar")["not_decoded"] == ["xyz"]


def test_check_reports_both_sides_of_a_join():
    write_tar("x.tar", numbered(range(4), 2))
    Path("t.csv").write_text("key,txt\n00001,a\n00002,b\n00003 ,c\n00009,d\n")
    report = facts("check", "x.tar", "--join", "t.csv")
    assert (report["unmatched"], report["unused_rows"]) == (2, 2) and "'00003 '" in report["warnings"][0]


def test_info_does_not_take_video2datasets_count_of_videos_for_clips():
    os.mkdir("clips")
    write_tar("clips/00000.tar", numbered(range(5), 2))
    Path("clips/00000_stats.json").write_text(json.dumps({"count": 2, "successes": 2, "failed_to_subsample": 0}))
    assert sorted(labels(suggested(facts("info", "clips")))) == list(range(5))


def test_info_suggests_no_video_decoder_that_could_read_none_of_its_members():
    write_tar("x.tar", [(f"{n}.{field}", b"%d" % n) for n in range(5) for field in ("mp4", "cls")])
    report = facts("info", "x.tar")
    assert "Video" not in report["code"] and sorted(labels(suggested(report))) == list(range(5))


def test_a_full_disk_leaves_the_earlier_manifest():
    facts("index", SAMPLE, "-o", "x.json")
    before = Path("x.json").read_bytes()
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        assert command("index", IMAGENET, "-o", "x.json", "--overwrite")[0] == 2
    assert os.listdir() == ["x.json"] and Path("x.json").read_bytes() == before


@pytest.mark.parametrize(("choice", "shown"), [("portable", "portable."), ("off", "none. Install")])
def test_bench_says_which_kernels_run(choice, shown):
    command = "bench", SAMPLE, "--processes", 0, "--seconds", 0.01
    said = run(sys.executable, "-m", "webloader", *command, env=os.environ | {"WEBLOADER_KERNELS": choice}).stdout
    assert f"Kernels: {shown}" in said


def blocks(n, values, dtype=np.uint8):
    return np.kron(np.random.default_rng(n).choice(values, (6, 8 + n)), np.ones((9, 9))).astype(dtype)


@pytest.mark.parametrize(
    ("field", "values", "dtype"),
    [
        ("mask.png", [0, 7, 21], np.uint8),
        ("png", [0, 7, 21], np.uint8),
        ("d.png", [0, 700, 40_000], np.uint16),
        ("depth.tif", [0, 0.5, 80], np.float32),
    ],
)
def test_the_call_keeps_classes_and_depths_and_lines_them_up_with_the_photo(field, values, dtype):
    def members(n):
        photo = np.dstack([(blocks(n, values, dtype) == 0) * np.uint8(255)] * 3)
        kind = "TIFF" if field.endswith("tif") else "PNG"
        return [
            (f"{n}.jpg", encoded(photo, "JPEG", quality=95)),
            (f"{n}.{field}", encoded(blocks(n, values, dtype), kind)),
        ]

    write_tar("x.tar", [member for n in range(4) for member in members(n)])
    ((photos, maps),) = suggested(facts("info", "x.tar"))
    assert maps.shape == (4, 224, 224) and set(maps.unique().tolist()) == set(values)
    assert ((photos[:, 0] > 0.5) == (maps == 0)).float().mean() > 0.93


def test_the_call_gives_a_pair_of_photos_one_box():
    write_tar(
        "x.tar", [(f"{n}.{field}", encoded(noise(40 + n, 50, 3))) for n in range(3) for field in ("in.png", "out.png")]
    )
    ((first, second),) = suggested(facts("info", "x.tar"))
    assert first.shape == (3, 3, 224, 224) and first.equal(second)
