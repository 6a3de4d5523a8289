"""A true shuffle and random access on remote shards, and the command that indexes them."""

import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
from commands import command, facts, refusal
from helpers import ROOT, by_tarfile, eventually, labels, make_shards, numbered, real_labels, stream, write_tar
from servers import Cutter, serving

from webloader import Buckets, MultiWebLoader, ShardDataset, ShardError, Source, WebLoader

ALL = {"fields": "png cls", "shuffle": "all", "batch_size": 8}
COUNTS = [150, 0, 37]
pytestmark = pytest.mark.filterwarnings("ignore:.*times over")
EVERY = list(range(sum(COUNTS)))


@pytest.fixture(autouse=True)
def in_the_served_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))


@pytest.fixture
def local(suffix):
    """Indexed where they were made, and then copied with other times, as an upload is."""
    shards = make_shards("made", COUNTS, suffix)
    facts("index", "made", "-o", "made/train.json", "--offsets", "--processes", 1)
    shutil.copytree("made", "data", copy_function=shutil.copyfile)
    return shards


@pytest.fixture
def manifest(local, web):
    return f"{web.url}/data/train.json"


def asked(web, ending=("tar", "tgz")):
    return [headers["Range"] for path, headers in web.requests if path.partition("?")[0].endswith(ending)]


def test_the_batches_are_those_of_local_plain_tars(manifest, web):
    expected = stream(WebLoader(make_shards("plain", COUNTS), epochs=2, **ALL))
    assert stream(MultiWebLoader(manifest, epochs=2, processes=2, **ALL)) == expected
    assert len(asked(web)) <= 2 * len(EVERY) + 1 and all(asked(web))


@pytest.mark.parametrize(
    "options",
    [
        {"select": lambda sample: sample["cls"] % 3},
        {"batching": Buckets(lambda sample: (sample.shape("png"), sample["cls"] % 2))},
        {"map": dict, "errors": "replace"},
    ],
)
def test_functions_of_the_sample_see_its_members(manifest, local, options):
    assert stream(MultiWebLoader(manifest, processes=1, **ALL | options)) == stream(WebLoader(local, **ALL | options))


def test_partner_shards_may_be_remote(manifest, web):
    make_shards("notes", COUNTS, ".tgz", lambda ids: ((f"{n:05d}.txt", b"the note of %d" % n) for n in ids if n % 4))
    facts("index", "notes", "-o", "notes/all.json", "--offsets", "--processes", 1)
    loader = WebLoader(Source(manifest, join=f"{web.url}/notes/all.json"), fields="cls txt?", shuffle="all")
    assert sorted(loader) == [(n, f"the note of {n}" if n % 4 else None) for n in EVERY]


def test_a_dataset_and_show_fetch_only_what_they_need(manifest, local, web):
    dataset = ShardDataset(manifest, decode=False)
    assert len(dataset) == len(EVERY) and asked(web, ("index", "tar", "tgz")) == []
    assert dataset[160]["png"] == by_tarfile(*local)[160]["png"]
    assert not any("shard-000" in path for path, _ in web.requests) and len(asked(web)) <= 2
    assert dataset["00149"]["cls"] == b"149"
    assert facts("show", manifest, "-o", "x.png", "--key", "00151")["keys"] == ["00151"]


def test_faults_of_the_line_change_nothing(manifest, local, web):
    expected, rng = stream(WebLoader(local, **ALL)), random.Random(0)
    web.faults = (rng.choice([None, None, None, "503", 300, 1001]) for _ in itertools.count())
    assert stream(WebLoader(manifest, **ALL)) == expected
    web.faults = iter(())
    with serving(Cutter(web.server_port, 200_000)) as cutter:
        assert stream(WebLoader(manifest.replace(web.url, cutter.url), **ALL)) == expected and cutter.cuts


def test_a_server_that_stalls_is_given_up(manifest, web):
    batches = iter(WebLoader(manifest, timeout=0.3, **ALL))
    next(batches)
    web.faults = itertools.repeat("503")
    with pytest.raises(ShardError, match=r"no data for 0\.3 s \(HTTP 503"):
        list(batches)


def test_a_shard_that_was_replaced_is_named_without_its_secret(manifest, suffix):
    relabelled = ((name, b"999" if name == "00160.cls" else data) for name, data in numbered(range(150, 187)))
    write_tar(f"data/shard-002{suffix}", relabelled)
    with pytest.raises(ShardError, match=r"shard-002.*not what its index describes") as caught:
        list(WebLoader(f"{manifest}?token=" + "SECRET", **ALL))
    assert "SECRET" not in "".join(traceback.format_exception_only(caught.value))
    found = real_labels(loader := WebLoader(manifest, errors="replace", **ALL))
    assert 160 not in found and sorted([*found, *(int(error.key) for error in loader.stats().skipped)]) == EVERY


@pytest.mark.parametrize("at", [30, 400, None])
def test_a_damaged_part_is_built_again_or_named(manifest, at):
    (part,) = Path("data/train.offsets").glob("*-000.*")
    data = part.read_bytes()
    part.unlink() if at is None else part.write_bytes(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
    with pytest.raises(ShardError, match=r"shard-000.*its index .*cannot be used"):
        list(WebLoader(manifest, errors="skip", **ALL))
    shutil.rmtree("made/train.offsets")
    shutil.copytree("data/train.offsets", "made/train.offsets")
    for place in "made", "data":  # in the copy, every part is stale too
        assert sorted(labels(WebLoader(f"{place}/train.json", **ALL))) == EVERY
    assert facts("index", "made", "-o", "made/train.json", "--offsets", "--overwrite")["done_before"] == 2


def test_remote_shards_are_never_indexed_unasked(local, web):
    with pytest.raises(ShardError, match=r"webloader index '.*\{000..002\}.*' --offsets -o") as caught:
        WebLoader(f"{web.url}/data/shard-{{000..002}}.tar?" + "SECRET", **ALL)
    assert web.requests == [] and "SECRET" not in str(caught.value)
    with pytest.raises(ShardError, match="--offsets --key last_dot"):
        ShardDataset(f"{web.url}/data/train.json", key="last_dot")


def test_the_cache_keeps_what_was_fetched(manifest, web):
    expected = stream(WebLoader(manifest, cache_dir="cache", **ALL))
    web.requests.clear()
    assert stream(MultiWebLoader(manifest, cache_dir="cache", processes=1, **ALL)) == expected
    assert [path for path, _ in web.requests] == ["/data/train.json"]
    for path in Path("cache/v2").glob("*.shard"):
        path.write_bytes(path.read_bytes()[:9000].replace(b"PNG", b"GNP"))
    assert stream(WebLoader(manifest, cache_dir="cache", **ALL)) == expected
    assert stream(WebLoader(manifest, cache_dir="small", cache_size=200_000, **ALL)) == expected
    assert 0 < sum(path.stat().st_blocks * 512 for path in Path("small/v2").glob("*.shard")) <= 250_000


def test_a_server_with_no_ranges_and_a_command_are_read_whole(manifest, local, web):
    expected, web.ranges = stream(WebLoader(local, **ALL)), False
    for urls in manifest, [f"pipe:cat {shard}" for shard in local]:
        assert stream(MultiWebLoader(urls, processes=1, **ALL)) == expected
        with pytest.raises(ShardError, match=r"(no ranges|a command), so it must be held whole.*webloader repack"):
            list(WebLoader(urls, max_memory=1 << 18, **ALL))
    assert len(asked(web)) < 8


def test_a_state_survives_a_move_to_a_server(manifest):
    expected = labels(WebLoader("made/train.json", **ALL))
    seen = labels(itertools.islice(first := WebLoader("made/train.json", **ALL), 5))
    (second := WebLoader(manifest, **ALL)).load_state_dict(first.state_dict())
    assert seen + labels(second) == expected


@pytest.mark.parametrize("flags", [[], ["--offsets"]])
def test_a_run_does_only_what_is_not_done(web, flags):
    shards = make_shards("data", [5, 6, 7, 8], ".tgz")
    arguments = "index", f"{web.url}/data/shard-{{000..004}}.tgz", "-o", "out/all.json", "--processes", 2, *flags
    assert "4 shards is kept" in refusal(*arguments) and not Path("out/all.json").exists()
    write_tar("data/shard-004.tgz", numbered(range(26, 30)))
    write_tar(shards[0], numbered(range(100, 103)))
    web.requests.clear()
    assert facts(*arguments)["samples"] == 28
    assert sorted(path[-5] for path, headers in web.requests if headers["Range"] != "bytes=0-0") == ["0", "4"]
    loader = WebLoader("out/all.json", **ALL | {"shuffle": "all" if flags else 0})
    assert sorted(labels(loader)) == [*range(5, 30), 100, 101, 102] and len(loader) == 4


@pytest.mark.parametrize("flags", [[], ["--offsets"]])
def test_parts_split_the_work_over_machines(flags, monkeypatch):
    make_shards("data", [3] * 5)
    for part in range(2):
        monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath(f"machine-{part}"))
        assert facts("index", "data", "-o", "all.json", "--part", f"{part}/2", *flags)["shards"] == 3 - part
    assert not Path("all.json").exists()
    assert facts("index", "data", "-o", "all.json", *flags)["done_before"] == 5 and len(WebLoader("all.json")) == 15
    assert "must be I/N" in refusal("index", "data", "-o", "all.json", "--part", "2/2")


def test_a_killed_run_keeps_its_work(web):
    make_shards("data", [5] * 6)
    web.faults = itertools.chain([None] * 7, itertools.repeat("stall"))
    arguments = ["index", f"{web.url}/data/shard-{{000..005}}.tar", "-o", "all.json", "--offsets", "--processes", "1"]
    with subprocess.Popen([sys.executable, "-m", "webloader", *arguments]) as process:
        assert eventually(lambda: len(web.requests) > 7)
        process.kill()
    web.faults = iter(())
    assert len(os.listdir("all.offsets")) == 3 == facts(*arguments)["done_before"]


def test_a_damaged_shard_gets_no_part():
    os.truncate(make_shards("data", [9, 9])[0], 5000)
    status, _, message = command("index", "data", "-o", "all.json", "--offsets")
    assert status == 2 and "cut short" in message and len(os.listdir("all.offsets")) == 1


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_index_still_opens(web, version):
    shutil.copytree(ROOT / "tests/legacy/fixtures", "old")
    expected = by_tarfile("old/0.tgz", "old/1.tar")
    found = list(ShardDataset(f"{web.url}/old/indexed-v{version}.json", decode=False))
    assert [sample | {"__url__": ""} for sample in found] == [sample | {"__url__": ""} for sample in expected]
    assert json.loads(Path("old/indexed-v2.json").read_text())["wids_version"] == 1
    rows = ShardDataset(f"{web.url}/old/lines-v3.json", fields="__key__ text")
    assert list(rows) == [("2.jsonl.gz/0", "first"), ("own", "second")]


def test_blocks_fetch_their_partners_in_runs_too(web):
    for name in "bin", "txt":
        shard = write_tar(f"{name}.tar", [(f"{n:03d}.{name}", b"%20d" % n) for n in range(400)])
        facts("index", shard, "--offsets", "-o", f"{name}.json")
    loader = WebLoader(Source(f"{web.url}/bin.json", join=f"{web.url}/txt.json"), fields="bin txt", shuffle=True)
    assert sorted((int(data), int(text)) for data, text in loader) == [(n, n) for n in range(400)]
    assert [path for path, _ in web.requests].count("/txt.tar") <= 3
