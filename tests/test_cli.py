"""The command, run as users run it."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import IMAGENET, SAMPLE, by_tarfile, encoded, labels, make_shards, noise, npy, numbered, run, write_tar
from PIL import Image

from webloader import WebLoader

COMMAND = [sys.executable, "-m", "webloader"]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def facts(*arguments, check=True):
    return json.loads(run(*COMMAND, *arguments, "--json", check=check).stdout)


def folder(names):
    """Files that each hold their own name."""
    for name in names:
        (path := Path("in", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)


def packed(report):
    return [{f: v.decode() for f, v in s.items() if not f.startswith("__")} for s in by_tarfile(*report["shards"])]


def test_pack_makes_shuffled_shards_of_classes_with_their_bytes_unchanged():
    odd = ["a b.JPG", "take 2.0.jpeg", "take 2_0.jpg", "x.jpg", "x.png", "deep/er.jpg"]
    names = [f"{kind}/{name}" for kind in ("cat", "St. Bernard") for name in [*odd, *(f"{n}.jpg" for n in range(20))]]
    folder([*names, "README.md", "cat/.DS_Store", "cat/._x.jpg", "cat/NOTES"])
    report = facts("pack", "in", "out/train-%03d.tar", "--maxcount", 20)
    found = [(sample.get("jpg") or sample["png"], sample["cls"]) for sample in packed(report)]
    assert found != sorted(found) == sorted((name, "1" if name.startswith("cat") else "0") for name in names)
    assert report["shards"] == [f"out/train-00{n}.tar" for n in range(3)]
    assert report["left_out"] == ["README.md", "cat/NOTES"]
    assert Path("out/train.classes.txt").read_text() == "St. Bernard\ncat\n"
    os.rename("out", "moved")
    loader = WebLoader("moved/train.json", fields="jpg;png cls", decode=False)
    assert len(loader) == len(list(loader)) == 52


@pytest.mark.parametrize(
    "samples",
    [
        [{"jpg": "my cat.v1.JPG", "txt": "my cat.v1.txt"}, {"jpg": "my cat.v2.jpg", "txt": "my cat.v2.TXT"}],
        [{"jpg": f"{n}.jpg", "mask.png": f"{n}.mask.png"} for n in range(3)],
        [{"jpg": f"{kind}.{n}.jpg"} for kind in ("cat", "dog") for n in range(2)],
    ],
)
def test_pack_joins_files_that_share_a_stem(samples):
    folder(name for sample in samples for name in sample.values())
    assert sorted(packed(facts("pack", "in", "%d.tar")), key=lambda sample: sample["jpg"]) == samples


def test_pack_numbers_classes_as_a_given_list_does():
    folder(["dog/0.jpg"])
    Path("classes.txt").write_text("cat\r\ndog\r\n", "utf-8-sig")
    assert packed(facts("pack", "in", "a-%d.tar", "--classes", "classes.txt")) == [{"cls": "1", "jpg": "dog/0.jpg"}]
    assert packed(facts("pack", "in", "b-%d.tar", "--no-classes")) == [{"jpg": "dog/0.jpg"}]


def test_pack_overwrites_nothing_unasked_and_leaves_no_stale_shard():
    folder(f"{n}.txt" for n in range(6))
    facts("pack", "in", "out-%d.tar", "--maxcount", 2)
    os.remove("out-0.tar"), os.remove("out.json")
    before = Path("out-1.tar").read_bytes()
    assert "--overwrite" in run(*COMMAND, "pack", "in", "out-%d.tar", check=False).stderr
    assert Path("out-1.tar").read_bytes() == before
    facts("pack", "in", "out-%d.tar", "--overwrite")
    assert sorted(os.listdir()) == ["in", "out-0.tar", "out.json"]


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
        ["bench", SAMPLE, "--batch-size", "0"],
        ["unpack"],
    ],
    ids=" ".join,
)
def test_a_mistake_is_one_line(arguments):
    result = run(*COMMAND, *arguments, check=False)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert result.stderr.startswith("webloader: ") and os.listdir() == []


@pytest.mark.parametrize("command", ["info", "check"])
def test_names_are_text_and_a_terminal_gets_a_progress_bar(command):
    write_tar("x.tar", [("\x1b[31m[bold]\n.\x1b]0;title\x07.cls", b"?"), ("1.cls", b"1")])
    ours, theirs = pty.openpty()
    output = subprocess.run([*COMMAND, command, "x.tar"], stdout=subprocess.PIPE, stderr=theirs, timeout=60).stdout
    os.write(theirs, b".")
    shown = os.read(ours, 10_000)
    os.close(ours), os.close(theirs)
    assert rb"\x1b]0;title\x07" in output and b"\x1b" not in output
    assert (b"Checking" in shown) == (command == "check")
