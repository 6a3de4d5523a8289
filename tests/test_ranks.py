"""Ranks take the same number of steps, and every sample counts once."""

import json

import pytest
from helpers import ROOT, labels, make_manifest, make_shards, script, torchrun

from webloader import LoaderError, WebLoader

pytestmark = pytest.mark.xdist_group("ranks")

ALL = list(range(23))
SURVIVORS = {"broken": [n for n in ALL if n not in (12, 15)], "filtered": [n for n in ALL if n // 10 != 1 or n % 2]}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """By scenario, the reports of three real ranks."""
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(3, ROOT / "tests/ranks_job.py", folder)
    reports = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]
    return {name: [report[name] for report in reports] for name in reports[0]}


def real(ranks):
    return sorted(n for rank in ranks for n in rank["real"])


def assert_in_step(ranks):
    assert [rank.get("error") for rank in ranks] == [None] * 3
    assert [rank["sizes"] for rank in ranks] == [[4] * len(ranks[0]["sizes"])] * 3


@pytest.mark.parametrize("name", ["uneven", "one", "empty", "broken", "filtered", "workers"])
def test_pad_counts_every_sample_once(ran, name):
    ranks = ran[f"{name} pad"]
    assert_in_step(ranks)
    assert real(ranks) == SURVIVORS.get(name, ALL)
    assert all(rank["padded"] == len(rank["padding"]) and set(rank["padding"]) <= set(rank["real"]) for rank in ranks)
    assert min(rank["padded"] for rank in ranks) < 4


@pytest.mark.parametrize("name", ["uneven", "one", "empty", "broken", "filtered"])
def test_drop_reports_what_it_dropped(ran, name):
    ranks = ran[f"{name} drop"]
    assert_in_step(ranks)
    assert len(set(real(ranks))) == len(real(ranks))
    assert len(real(ranks)) + sum(rank["dropped"] for rank in ranks) == len(SURVIVORS.get(name, ALL))
    assert min(rank["dropped"] for rank in ranks) < 4


@pytest.mark.parametrize(("uneven", "steps"), [("pad", 4), ("drop", 3)])
def test_len_is_what_the_loop_yields_in_every_rank_and_epoch(ran, uneven, steps):
    for ranks in zip(*ran[f"counted {uneven}"], strict=True):
        assert [(rank["len"], len(rank["sizes"])) for rank in ranks] == [(steps, steps)] * 3
        assert real(ranks) == sorted(ALL * 2) if uneven == "pad" else sum(rank["dropped"] for rank in ranks) == 10


def test_a_filter_in_one_rank_with_a_manifest(ran):
    assert_in_step(ran["counted filtered"])
    assert real(ran["counted filtered"]) == [n for n in ALL if not 8 <= n < 16 or n % 2]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("barren pad", "Rank 1 would have no sample"),
        ("barren drop", "Rank 1 would have no sample"),
        ("tiny pad", "Rank 2 would have no sample"),
        ("other shards", "rank 2 has shards='2 from"),
        ("other epoch", "rank 0 has epoch=0, rank 1 has epoch=7"),
        ("one fails", "a stage broke"),
    ],
)
def test_a_fault_raises_on_every_rank(ran, name, words):
    assert all(words in rank["error"] for rank in ran[name])


def test_a_rank_that_never_arrives_is_named(ran):
    assert all("Waited 1 s for rank 2" in rank["error"] for rank in ran["absent"][:2])


def test_leaving_early_releases_the_others(ran):
    assert [len(rank["sizes"]) for rank in ran["left early"]] == [1] * 3
    assert all(1 <= rank["steps"] < 10 for rank in ran["one leaves"])


def test_peers_may_share_a_rank_and_one_rank_may_load_alone(ran):
    ranks = ran["shared rank"]
    assert ranks[0] == ranks[1] and real(ranks[1:]) == ALL
    assert ran["one rank's own"][0] == {"steps": 6}


@pytest.mark.parametrize("name", ["resumed pad", "resumed drop", "resumed in padding"])
def test_ranks_resume_at_every_step(ran, name):
    assert all(len(rank) > 2 and all(rank) for rank in ran[name])


def test_a_restart_does_not_read_the_last_attempts_words(tmp_path):
    code = f"""
        import os, sys, time, torch.distributed as dist
        from webloader import WebLoader
        attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
        os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
        dist.init_process_group("gloo")
        loader = WebLoader({make_shards(tmp_path, [9, 2])}, fields="cls", batch_size=2, timeout=30)
        loader.set_epoch(attempt)
        time.sleep(attempt * rank)
        steps = len(list(loader))
        print(steps, flush=True) if attempt else sys.exit(1)
    """
    assert torchrun(2, script(tmp_path, code)[1], restarts=1).stdout.replace("\n", "") == "55"


def test_counts_alone_keep_ranks_in_step(tmp_path, monkeypatch):
    manifest, seen = make_manifest(make_shards(tmp_path, [10, 10, 3]), [10, 10, 3]), []
    for rank in range(4):
        monkeypatch.setenv("RANK", str(rank)), monkeypatch.setenv("WORLD_SIZE", "4")
        loader = WebLoader(manifest, fields="cls", batch_size=5, shuffle=4)
        batches = [[batch[: 5 - loader.padding]] for (batch,) in loader]
        assert len(batches) == len(loader) == 2
        seen += labels(batches)
    assert sorted(seen) == ALL


def test_with_neither_counts_nor_a_group_the_remedy_is_named(shards):
    with pytest.raises(LoaderError, match='uneven="allow"'):
        list(WebLoader(shards, rank=0, world_size=2))
    assert len(list(WebLoader(shards, 7, epochs=None, rank=0, world_size=2))) == 7
