"""Ranks take the same number of steps, and every sample counts once."""

import json
from collections import Counter

import numpy as np
import pytest
from helpers import ROOT, document, labels, make_manifest, make_shards, script, torchrun
from many_ranks import Ranks, steps_of

from webloader import LoaderError, WebLoader
from webloader.ranks.agreement import Agreement, History

pytestmark = [pytest.mark.xdist_group("ranks"), pytest.mark.slow]

ALL = list(range(23))
SURVIVORS = {"broken": [n for n in ALL if n not in (12, 15)], "filtered": [n for n in ALL if n // 10 != 1 or n % 2]}
SURVIVORS["all"] = SURVIVORS["broken"]


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """By scenario, the reports of three real ranks."""
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(3, ROOT / "tests/support/ranks_job.py", folder)
    reports = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]
    return {name: [report[name] for report in reports] for name in reports[0]}


def real(ranks):
    return sorted(n for rank in ranks for n in rank["real"])


def assert_in_step(ranks):
    assert [rank.get("error") for rank in ranks] == [None] * 3
    assert [rank["sizes"] for rank in ranks] == [[4] * len(ranks[0]["sizes"])] * 3


@pytest.mark.parametrize(
    "name", ["uneven", "one", "empty", "broken", "filtered", "workers", "2 streams", "6 streams", "all"]
)
def test_pad_counts_every_sample_once(ran, name):
    ranks = ran[f"{name} pad"]
    assert_in_step(ranks)
    assert real(ranks) == SURVIVORS.get(name, ALL)
    sources = [real(ranks) if name in ("2 streams", "all") else rank["real"] for rank in ranks]
    assert all(
        r["padded"] == len(r["padding"]) and set(r["padding"]) <= set(own)
        for r, own in zip(ranks, sources, strict=True)
    )
    assert min(rank["padded"] for rank in ranks) < 4


@pytest.mark.parametrize("name", ["uneven", "one", "empty", "broken", "filtered", "2 streams"])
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


@pytest.mark.parametrize("uneven", ["pad", "drop"])
@pytest.mark.parametrize("name", ["buckets", "budget", "pack"])
def test_filtered_mixes_that_are_bucketed_or_packed_stay_in_step(ran, name, uneven):
    ranks, numbers = ran[f"{name} {uneven}"], [*range(0, 50, 2), *range(9, 39)]
    expected = Counter(np.concatenate(list(map(document, numbers))).tolist() if name == "pack" else numbers)
    assert len({len(rank["sizes"]) for rank in ranks}) == 1 and not any("error" in rank for rank in ranks)
    assert name == "budget" or {size for rank in ranks for size in rank["sizes"]} == {4}
    assert Counter(real(ranks)) <= expected
    assert len(real(ranks)) + sum(rank["dropped"] for rank in ranks) * (uneven == "drop") == expected.total()


def test_training_on_4_3_2_and_6_ranks_sees_the_batches_of_an_unbroken_run(tmp_path):
    make_shards(tmp_path / "a", [30, 25, 41, 9, 15]), make_shards(tmp_path / "b", [12] * 3, first=500)
    torchrun(6, ROOT / "tests/support/elastic_job.py", tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["seen"][0] == report["seen"][1] and len(report["seen"][0]) == 96
    np.testing.assert_allclose(*report["weights"], atol=1e-6)
    assert report["steps"] == [16] * 3 + [6] * 3


def test_a_ranks_requests_do_not_grow_with_the_world_and_keys_not_with_epochs():
    from torch.distributed import TCPStore

    store = TCPStore("127.0.0.1", 0, is_master=True)
    ranks, keys = Ranks([store], 100), []
    for _ in range(4):
        ranks.meet()
        assert ranks.step(late=0.05) < 40 and ranks.step(late=0.05) <= 2
        ranks.leave()
        keys.append(store.num_keys())
    assert keys[1] == keys[3] and max(history.store.most_keys for history in ranks.histories[1:]) <= 3


@pytest.mark.parametrize("fewest", range(7))
def test_ranks_that_vote_ahead_stop_at_the_first_step_that_one_lacks(fewest):
    from torch.distributed import HashStore

    ranks = Ranks([HashStore()], 4)
    ranks.meet()
    assert ranks.each(lambda rank: len(list(steps_of(ranks.agreements[rank], fewest + 2 * rank)))) == [fewest] * 4


def test_the_failure_of_a_process_that_shares_a_rank_reaches_those_who_wait():
    from torch.distributed import HashStore

    ranks = Ranks([store := HashStore()], 2)
    ranks.meet()
    peer = Agreement(History(store), 2, 1, 2, 5, lambda: None)
    peer.meet({"epoch": 0})
    peer.leave(ValueError("no luck"))
    ranks.agreements[0].vote()
    with pytest.raises(LoaderError, match="Rank 1 failed: no luck"):
        ranks.agreements[0].all_voted(0)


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
        ("other batch size", "rank 0 has batch_size=2, rank 2 has batch_size=3"),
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
    assert [4 * rank["steps"] + rank["dropped"] for rank in ran["one leaves"][::2]] == [69, 69]


def test_peers_may_share_a_rank_and_one_rank_may_load_alone(ran):
    ranks = ran["shared rank"]
    assert ranks[0] == ranks[1] and real(ranks[1:]) == ALL
    assert ran["one rank's own"][0] == {"steps": 6, "dropped": 0}


@pytest.mark.parametrize(
    "name", ["resumed pad", "resumed drop", "resumed in padding", "resumed 2 streams drop", "resumed 6 streams pad"]
)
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
        list(WebLoader(shards, fields="cls", batch_size=4, rank=0, world_size=2))
    assert len(list(WebLoader(shards, 7, epochs=None, rank=0, world_size=2))) == 7
