"""`derive` writes partner shards: once, on any ranks, and across a kill."""

import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import make_shards, noise, numbered, script, write_rows, write_tar

from webloader import SampleError, ShardError, Source, WebLoader, derive

OPTIONS = {"batch_size": 4, "fields": "png cls", "decode": "gray8", "processes": 0}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def described(batch):
    return {"txt": [f"number {n}" for n in batch[-1]]}


def texts(urls, **options):
    return sorted(WebLoader(Source(urls, join="out"), fields="cls txt?", **options))


@pytest.mark.parametrize("shuffle", [0, True])
def test_every_kind_of_value_joins_back(shuffle, capsys):
    def function(batch):
        n = torch.tensor(batch[1])
        vectors = (n[:, None] * torch.ones(3, requires_grad=True)).bfloat16()
        return {
            "emb.npy": vectors,
            "Score.json": n / 2,
            "next.cls": n + 1,
            "own.pt": vectors,
            "txt": [None, *"abc"][: len(n)],
        }

    derive(shards := make_shards("in", [5, 0, 6], ".tgz"), "out", function, **OPTIONS | {"processes": 1})
    assert sorted(os.listdir("out")) == [f"shard-00{n}.tar" for n in range(3)]
    assert "3 of 3 shards, 11 samples" in capsys.readouterr().err
    rows = WebLoader(Source(shards, join="out"), fields="cls emb.npy score.json next.cls own.pt txt?", shuffle=shuffle)
    found = sorted(
        (n, a.tolist(), score, following, b.untyped_storage().size(), text) for n, a, score, following, b, text in rows
    )
    assert found == [(n, [n] * 3, n / 2, n + 1, 6, [None, *"abc"][n % 4]) for n in range(11)]


def test_results_find_their_shards_by_name_in_any_order():
    shards = [write_tar(f"{name}.tar", numbered([n])) for n, name in enumerate(["z", "s10", "s2", "a"])]
    derive(shards, "out", described, **OPTIONS)
    assert texts(shards) == texts("*.tar") == [(n, f"number {n}") for n in range(4)]
    assert texts("s2.tar") == [(2, "number 2")]


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl"])
def test_rows_keep_their_keys_when_only_some_files_are_missing(suffix):
    files = [write_rows(f"in/{part}/0{suffix}", [{"cls": 5 * part + n} for n in range(5)]) for part in range(3)]
    derive(files, "out", described, batch_size=4, fields="cls", processes=0)
    Path("out/1--0.tar").unlink()
    with pytest.raises(ValueError, match="let derive finish"):
        texts(files)
    seen = []
    derive(
        files, "out", lambda batch: seen.extend(batch[0]) or described(batch), batch_size=4, fields="cls", processes=0
    )
    assert seen == [5, 6, 7, 8, 9] and texts(files, shuffle=True) == [(n, f"number {n}") for n in range(15)]


@pytest.mark.parametrize("errors", ["skip", "replace"])
def test_samples_that_are_bad_or_left_out_get_nothing(errors):
    shard = write_tar("a.tar", [(name, b"?" if name == "00002.png" else data) for name, data in numbered(range(7))])
    derive(Source(shard, select=lambda sample: sample["cls"] != 5), "out", described, errors=errors, **OPTIONS)
    assert texts(shard) == [(n, None if n in (2, 5) else f"number {n}") for n in range(7)]


@pytest.mark.parametrize(("errors", "done"), [("raise", [0]), ("skip", [0, 2])])
def test_a_shard_that_fails_is_not_marked_as_done(errors, done):
    shards = make_shards("in", [8, 8, 8])
    Path(shards[1]).write_bytes(Path(shards[1]).read_bytes()[:-12_000])
    with pytest.raises(ShardError):
        derive(shards, "out", described, errors=errors, **OPTIONS)
    assert sorted(Path("out").glob("*.tar")) == [Path(f"out/shard-00{n}.tar") for n in done]


def test_a_rank_that_is_alone_does_all_the_shares():
    derive(shards := make_shards("in", [3] * 5), "out", described, rank=1, world_size=3, **OPTIONS)
    assert texts(shards) == [(n, f"number {n}") for n in range(15)]


def test_ranks_share_the_work_and_a_killed_one_is_made_up_for(tmp_path):
    shards = make_shards("in", [8] * 6)
    code = """
        import os, sys, time, webloader
        rank, done = int(sys.argv[1]), []
        def function(batch):
            open(f"began-{rank}", "w").close()
            while not os.path.exists(f"began-{1 - rank}"):
                time.sleep(0.01)
            if rank == 1 and len(done) == 12:
                os.kill(os.getpid(), 9)
            done.extend(batch[0].tolist())
            return {"txt": [f"number {n}" for n in batch[0]]}
        webloader.derive("in", "out", function, batch_size=4, fields="cls", rank=rank, world_size=2, processes=0)
        print(sorted({n // 8 for n in done}), len(done))
    """
    command = script(tmp_path, code)
    with subprocess.Popen([*command, "1"]) as killed:
        assert subprocess.check_output([*command, "0"], text=True, timeout=60) == "[0, 2, 3, 4, 5] 40\n"
    assert killed.returncode == -signal.SIGKILL and texts(shards) == [(n, f"number {n}") for n in range(48)]


@pytest.mark.parametrize(
    ("out", "function", "options", "words"),
    [
        ("in", described, {}, "folder of their own"),
        ("out", described, {"shuffle": True}, "Leave out shuffle"),
        ("out", lambda batch: batch[0], {}, "must return a dict"),
        ("out", lambda batch: {"txt": "four"}, {}, "one value for each"),
        ("out", lambda batch: {"emb.npy": noise(3, 2)}, {}, "one value for each"),
        ("out", lambda batch: {"score": np.ones(4)}, {}, "as in 'score.json'"),
        ("out", lambda batch: {"cls": np.ones(4)}, {}, "key '00000'.*cannot be written"),
    ],
)
def test_a_mistake_is_named(out, function, options, words):
    with pytest.raises((ValueError, TypeError, SampleError), match=words):
        derive(make_shards("in", [4]), out, function, **OPTIONS | options)
    assert not list(Path().glob("out/*.tar"))


def test_results_are_never_taken_for_those_of_another_file_of_the_same_name(capsys):
    train, test = (
        write_rows(f"{name}/0.parquet", [{"cls": first + n} for n in range(5)]) for name, first in [("a", 0), ("b", 5)]
    )
    for _ in range(2):
        derive(train, "out", described, batch_size=4, fields="cls", processes=0)
    assert "has results for every shard" in capsys.readouterr().err
    with pytest.raises(ValueError, match="derived from another file"):
        derive(test, "out", described, batch_size=4, fields="cls", processes=0)
    with pytest.raises(ValueError, match="derived from another file"):
        texts(test)
