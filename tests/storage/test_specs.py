"""What `urls` may be."""

import json
import os
from pathlib import Path

import pytest
from helpers import make_manifest, make_shards, run, write_tar

from webloader import ShardError, WebLoader
from webloader.storage.specs import expand


def names(urls):
    return [Path(url).name for (url,) in WebLoader(urls, fields="__url__")]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [*(f"x-{n:03d}.tar" for n in range(11)), "a.tgz", "b.tar.gz"]:
        write_tar(name, [("0.cls", b"0")])
    Path("notes.txt").write_text("not a shard")
    Path("._a.tgz").write_text("from a Mac")
    return tmp_path


@pytest.mark.parametrize(
    ("urls", "expected"),
    [
        ("x-{008..010}.tar", ["x-008.tar", "x-009.tar", "x-010.tar"]),
        ("x-0{10..09}.tar", ["x-010.tar", "x-009.tar"]),
        ("{b.tar.gz,x-00{1,0}.tar}", ["b.tar.gz", "x-001.tar", "x-000.tar"]),
        ("x-@010.tar", [f"x-00{n}.tar" for n in range(10)]),
        ("x-0[01]0.tar", ["x-000.tar", "x-010.tar"]),
        (["*gz", Path("a.tgz")], ["a.tgz", "b.tar.gz", "a.tgz"]),
        (".", ["a.tgz", "b.tar.gz", *(f"x-{n:03d}.tar" for n in range(11))]),
    ],
)
def test_patterns_expand_in_order(folder, urls, expected):
    assert names(urls) == expected


@pytest.mark.parametrize("name", ["a#b.tar", "a?b.tar", "50%20.tar", "me@010.tar", "[1].tar", "{a,b}.tar", "é 漢.tar"])
def test_a_real_path_is_taken_literally(tmp_path, name):
    (folder := tmp_path / "run[1]").mkdir()
    path = write_tar(folder / name, [("0.cls", b"0")])
    assert names(path) == names(f"{folder}/*.tar") == names(Path(path).as_uri()) == [name]


def test_relative_paths_survive_a_change_of_directory(folder):
    loader = WebLoader("a.tgz", fields="cls")
    os.chdir("/")
    assert list(loader) == [(0,)]


@pytest.mark.parametrize(("urls", "remedy"), [("nope.tar", "Check the path"), ("y-*.tar", "Check the pattern")])
def test_nothing_there_is_an_error(folder, urls, remedy):
    with pytest.raises(ShardError, match=remedy) as caught:
        list(WebLoader(urls))
    assert caught.value.url == urls


@pytest.mark.parametrize(
    "pattern", ["{a,b{1..3}}-{11..9}", "{a,{b,{c,d{0..1}}}}", "x{,a,}y", "{{a,b}}", "{x}{a,b}", "{a,b", "{x,{a,b}y"]
)
def test_braces_expand_as_in_bash(pattern):
    assert expand(pattern) == run("bash", "-c", f"echo {pattern}").stdout.split()


@pytest.mark.parametrize("text", ["{a..c}.tar", "{1..9..2}.tar", r"pipe:awk '{print}' a\b }"])
def test_other_braces_are_left_alone(text):
    assert expand(text) == [text]


def test_a_long_list_is_counted_exactly():
    listed = [f"{n}.tar" for n in range(20_000)]
    assert expand("{" + ",".join(listed) + ",x{0..999}}") == listed + [f"x{n}" for n in range(1000)]


@pytest.mark.parametrize(
    ("urls", "limit"),
    [("x-{0..99999999999}.tar", "10,000,000"), ("{a,b}" * 5000, "10,000,000"), ("{a," * 5000 + "}" * 5000, "32 deep")],
    ids=["range", "product", "nesting"],
)
def test_an_absurd_pattern_is_refused(urls, limit):
    with pytest.raises(ValueError, match=f"more than {limit}"):
        WebLoader(urls)


def test_a_listed_file_is_never_a_command(folder):
    write_tar("pipe:touch ran.tar", [("0.cls", b"0")])
    assert names("pi*.tar") == names(Path("pipe:touch ran.tar")) == ["pipe:touch ran.tar"]
    Path("sizes.json").write_text(json.dumps({"pipe:touch ran.tar": 1}))
    with pytest.raises(ShardError, match="only when the program passes"):
        WebLoader("sizes.json")
    assert not Path("ran.tar").exists()


def test_both_kinds_of_manifest_give_a_length_without_reading_shards(tmp_path):
    wids = {"wids_version": 1, "shardlist": [{"url": f"{n}.tar", "nsamples": 10, "filesize": 1} for n in range(3)]}
    (tmp_path / "shardindex.json").write_text(json.dumps(wids), "utf-8-sig")
    assert len(WebLoader(tmp_path / "shardindex.json", batch_size=4)) == 8
    assert len(WebLoader(make_manifest([tmp_path / "0.tar"], [9]), batch_size=4, partial_batches=False)) == 2


def test_counts_are_never_picked_up_unasked(tmp_path):
    make_manifest(make_shards(tmp_path, [2]), [2])
    with pytest.raises(TypeError, match="webloader index"):
        len(WebLoader(tmp_path))


@pytest.mark.parametrize("text", ["<html>", "[]", "{}", '{"a.tar": "ten"}', '{"wids_version": 2, "shardlist": []}'])
def test_a_bad_manifest_is_named(tmp_path, text):
    (tmp_path / "m.json").write_text(text)
    with pytest.raises(ShardError, match=r"m\.json: not a manifest"):
        WebLoader(tmp_path / "m.json")


@pytest.mark.parametrize("errors", ["raise", "skip"])
@pytest.mark.parametrize("claimed", [0, 4, 6])
def test_a_wrong_count_raises_naming_the_shard(tmp_path, claimed, errors):
    shards = make_shards(tmp_path, [3, 5, 3])
    with pytest.raises(ShardError, match=f"counts {claimed} samples") as caught:
        list(WebLoader(make_manifest(shards, [3, claimed, 3]), errors=errors))
    assert caught.value.url == shards[1]
