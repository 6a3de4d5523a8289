"""A run gives the same batches on any number of ranks, and goes on with them on any other. Ranks are simulated."""

import itertools
import json
import logging
import os

import pytest
from helpers import ROOT, described, frozen, labels, make_shards, real_labels, workers
from jobs import BATCHING, PLAIN, build

from webloader import Buckets, Budget, LoaderError, MultiWebLoader, Pack, SampleError, ShardError, StateError, WebLoader
from webloader.workers import pool as cores

pytestmark = pytest.mark.filterwarnings("ignore:With .* streams on", "ignore:Most of this rank")


@pytest.mark.parametrize("kind", BATCHING)
def test_workers_and_kills_change_nothing(data, kind):
    job = PLAIN | {"kind": kind, "mixed": True, "select": True, "shuffle": 9, "epochs": 3}
    job["errors"] = "skip" if kind in ("fixed", "budget") else "replace"
    seen = []
    with build(data, job, MultiWebLoader, streams=3, processes=2) as loader:
        for batch in loader:
            seen.append(frozen(batch))
            for worker in workers() if len(seen) == 5 else ():
                worker.kill()
    assert seen == list(map(frozen, build(data, job, streams=3))) and loader.stats().restarts == 3


@pytest.mark.parametrize("uneven", ["pad", "drop"])
def test_streams_on_one_rank_are_the_batches_of_as_many_ranks(data, uneven):
    options = {"fields": "cls", "batch_size": 6, "shuffle": 9, "uneven": uneven}
    ranks = [list(WebLoader(data["counted a"], rank=rank, world_size=3, **options)) for rank in range(3)]
    loader = WebLoader(data["counted a"], streams=3, **options)
    assert frozen(list(loader)) == frozen([batch for turn in zip(*ranks, strict=True) for batch in turn])
    assert len(loader) == 3 * len(ranks[0])
    uncounted = WebLoader(data["a"], streams=3, **options)
    assert len(set(real_labels(uncounted))) + uncounted.stats().dropped == 80 and uncounted.stats().batches % 3 == 0


def test_where_the_others_do_not_follow_the_error_says_how_to_gather_them(data):
    options = {"fields": "cls", "batch_size": 4, "epochs": None, "world_size": 2}
    loader = WebLoader({"a": data["a"], "b": data["b"]}, rank=0, **options)
    next(iter(loader))
    with pytest.raises(StateError, match=r"stream 1 does not follow.*all_gather_object"):
        WebLoader({"a": data["a"]}, rank=1, **options).load_state_dict(loader.state_dict())


def test_sharing_or_holding_many_streams_is_one_warning(data):
    loader = WebLoader(data["a"], 2, epochs=None, fields="cls", batch_size=2, streams=4, rank=0, world_size=3)
    with pytest.warns(RuntimeWarning, match=r"reads 3 times.*holds 4 streams.*\[1, 2, 4\]") as caught:
        list(loader), list(loader)
    assert len(caught) == 1


def test_version_1_states_resume_on_another_size(monkeypatch):
    monkeypatch.chdir(ROOT / "tests/legacy/fixtures")
    with open("state-v1.json") as file:
        fixture = json.load(file)
    loader = WebLoader(**fixture["arguments"] | {"rank": 0, "world_size": 1})
    loader.load_state_dict(fixture["state"])
    assert labels(list(loader)[1::2]) == fixture["rest"]


def test_longer_ranks_go_on_from_a_state_at_another_ranks_last_batch(tmp_path):
    def on(rank):
        return WebLoader(
            make_shards(tmp_path, [4, 9, 4]), fields="cls", batch_size=2, rank=rank, world_size=3, uneven="allow"
        )

    first, longer, equal = on(0), on(1), on(2)
    list(first)
    for loader in longer, equal:
        loader.load_state_dict(first.state_dict())
    assert (
        labels(longer) == [8, 9, 10, 11, 12] and labels(equal) == [13, 14, 15, 16] and equal.state_dict()["epoch"] == 1
    )


def test_a_rank_reads_at_most_two_shards_beyond_its_share(tmp_path):
    shards, counts = make_shards(tmp_path, [10] * 23, members=described), []
    for rank in range(16):
        urls = [url for (url,) in WebLoader(shards, fields="__url__", rank=rank, world_size=16, uneven="allow")]
        assert len(set(urls)) <= 3
        counts.append(len(urls))
    assert sum(counts) == 230 and max(counts) - min(counts) <= 3


def test_drop_with_counts_and_a_filter_never_repeats(data):
    options = {"fields": "cls", "batch_size": 4, "rank": 0, "world_size": 2, "select": lambda s: s["cls"] % 5 == 0}
    with pytest.raises(LoaderError, match="Start a process group"):
        list(WebLoader(data["counted a"], uneven="drop", **options))
    with pytest.warns(RuntimeWarning, match="Most of this rank's epoch was padding"):
        assert real_labels(WebLoader(data["counted a"], uneven="pad", **options)) == list(range(0, 40, 5))


@pytest.mark.parametrize("options", [{"partial_batches": False}, {"batching": Pack(1000)}])
def test_an_epoch_too_short_for_one_batch_is_a_warning(data, options):
    with pytest.warns(RuntimeWarning, match="gave no batch"):
        assert list(WebLoader(data["b"], fields="npy", batch_size=50, **options)) == []


@pytest.mark.parametrize("name", ["SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
def test_several_tasks_without_a_rank_are_refused(data, monkeypatch, name):
    monkeypatch.setenv(name, "4"), monkeypatch.setenv("SLURM_STEP_ID", "0")
    with pytest.raises(LoaderError, match=f"{name} is 4.*every task would read everything"):
        list(WebLoader(data["b"]))
    assert len(list(WebLoader(data["b"], world_size=1))) == 45


@pytest.mark.parametrize(
    ("bound", "files", "expected"),
    [
        (12, {}, 12),
        (96, {}, 12),
        (48, {"cpu.max": "1600000 100000"}, 2),
        (96, {"cpu/cpu.cfs_quota_us": "2400000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        (96, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 12),
    ],
)
def test_only_shared_cores_are_divided_between_ranks(tmp_path, monkeypatch, bound, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_CGROUP", tmp_path), monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    (
        monkeypatch.setattr("os.cpu_count", lambda: 96),
        monkeypatch.setattr("os.sched_getaffinity", lambda _: range(bound), raising=False),
    )
    assert cores.default_processes() == expected


@pytest.mark.parametrize("kind", ["unbatched", "buckets", "pack"])
@pytest.mark.parametrize("errors", ["raise", "skip"])
def test_a_shard_that_is_lost_before_a_resume_is_not_lost_silently(tmp_path, kind, errors):
    shards = make_shards(tmp_path, [300, 20], members=described)
    loader = WebLoader(shards, errors=errors, **BATCHING[kind])
    next(iter(loader)), os.remove(shards[0]), loader.load_state_dict(loader.state_dict())
    with pytest.raises(ShardError if errors == "raise" else StateError, match=r"No such file|has changed, gone"):
        list(loader)


def test_a_replay_gets_past_any_number_of_errors(tmp_path):
    options = {"fields": "cls", "batch_size": 8, "errors": "skip", "max_errors": None}
    options |= {"select": lambda s: 1 // (s["cls"] % 8 == 0), "batching": Buckets(lambda s: s["cls"] == 0)}
    loader = WebLoader(
        make_shards(tmp_path, [4000], members=lambda ids: ((f"{n}.cls", b"%d" % n) for n in ids)), **options
    )
    logging.disable()
    try:
        seen = labels(itertools.islice(loader, 50))
        loader.load_state_dict(loader.state_dict())
        assert sorted(seen + labels(loader)) == list(range(0, 4000, 8))
    finally:
        logging.disable(logging.NOTSET)


def test_a_true_shuffle_refuses_a_state_after_its_shards_changed(tmp_path):
    loader = WebLoader(make_shards(tmp_path, [9, 9], members=described), fields="cls", shuffle="all", batch_size=2)
    next(iter(loader))
    state = loader.state_dict()
    make_shards(tmp_path, [9, 12], members=described)
    with pytest.raises(StateError, match=r"held 18 samples.*hold 21 samples"):
        loader.load_state_dict(state)


def test_the_order_of_a_mixs_dict_does_not_matter(data):
    ways = [{name: data[name] for name in names} for names in ("ab", "ba")]
    assert len({tuple(labels(WebLoader(urls, fields="cls", batch_size=3))) for urls in ways}) == 1


def test_counts_do_not_cut_an_epoch_short_after_a_source_has_left(data):
    options = {"fields": "cls", "batch_size": 4, "streams": 2}
    loader = WebLoader({name: data[f"counted {name}"] for name in "ab"}, **options)
    seen, resumed = labels(itertools.islice(loader, 16)), WebLoader({"a": data["counted a"]}, **options)
    resumed.load_state_dict(loader.state_dict())
    assert sorted([n for n in seen if n < 1000] + real_labels(resumed)) == list(range(80))


def test_a_new_batch_size_is_refused_while_consumed_and_open_batches_of_a_stream_alternate(data):
    options = {"fields": "cls", "uneven": "allow", "streams": 2}
    ranks = [WebLoader(data["a"], batch_size=4, rank=rank, world_size=3, **options) for rank in range(3)]
    for loader, steps in zip(ranks, (1, 5, 1), strict=True):
        list(itertools.islice(loader, steps))
    alone = WebLoader(data["a"], batch_size=4, **options)
    alone.load_state_dict([loader.state_dict() for loader in ranks])
    with pytest.raises(StateError, match="stopped at different points"):
        WebLoader(data["a"], batch_size=6, **options).load_state_dict(alone.state_dict())


def test_an_error_in_one_stream_does_not_overtake_the_batches_before_it(data):
    loader, seen = (
        WebLoader(
            data["counted a"],
            fields="cls",
            batch_size=4,
            streams=4,
            uneven="drop",
            select=lambda s: s["cls"] != 64 or 1 / 0,
        ),
        [],
    )
    with pytest.raises(SampleError, match="key '00064'"):
        seen += loader
    assert len(seen) == 7


def test_states_from_different_steps_are_refused(data):
    options = {"fields": "cls", "batch_size": 4, "world_size": 2}
    ranks = [WebLoader(data["counted a"], rank=rank, **options) for rank in range(2)]
    for loader, steps in zip(ranks, (1, 3), strict=True):
        list(itertools.islice(loader, steps))
    with pytest.raises(StateError, match="saved at different steps"):
        WebLoader(data["counted a"], fields="cls", batch_size=4).load_state_dict([r.state_dict() for r in ranks])


def test_after_a_resize_the_steps_taken_and_left_add_up_to_the_length(data):
    options = {"fields": "cls", "batch_size": 4, "streams": 1}
    list(itertools.islice(first := WebLoader(data["counted a"], **options), 2))
    resumed = WebLoader(data["counted a"], rank=0, world_size=3, **options)
    resumed.load_state_dict(first.state_dict())
    assert (resumed.state_dict()["step"], len(list(resumed)), len(resumed)) == (1, 6, 7)


def test_only_one_of_the_ranks_that_share_a_stream_reports_its_end(data):
    options = {"fields": "cls", "batch_size": 7, "streams": 1, "world_size": 3, "partial_batches": False}
    ranks = [WebLoader(data["a"], rank=rank, uneven="allow", **options) for rank in range(3)]
    assert sum(len(labels(loader)) for loader in ranks) == 77
    assert sorted(loader.stats().dropped for loader in ranks) == [0, 0, 3]


def test_a_budgets_batches_come_in_another_order_in_each_epoch_and_stream(tmp_path):
    def lengths(epoch, rank):
        options = {"batching": Budget(11, lambda s: s["json"]["length"]), "world_size": 2, "uneven": "allow"}
        loader = WebLoader(twice, fields="cls", rank=rank, **options)
        loader.set_epoch(epoch)
        return tuple(labels(loader))

    twice = make_shards(tmp_path, [40], members=described) * 2
    assert len({lengths(0, 0), lengths(1, 0), lengths(0, 1)}) == 3


def test_a_document_that_is_cut_between_batches_counts_once(data):
    loader = WebLoader({name: data[name] for name in "ab"}, fields="npy", batching=Pack(1), batch_size=4)
    list(loader)
    assert {name: source["samples"] for name, source in loader.stats().sources.items()} == {"a": 80, "b": 45}


def test_only_one_of_the_ranks_that_share_a_stream_lists_the_loss_at_its_end(data):
    options = {"fields": "cls", "batch_size": 5, "streams": 1, "world_size": 3, "errors": "replace", "uneven": "allow"}
    ranks = [WebLoader([*data["b"], "absent.tar"], rank=rank, **options) for rank in range(3)]
    assert sum(len(labels(loader)) for loader in ranks) == 45
    assert sorted(len(loader.stats().skipped) for loader in ranks) == [0, 0, 1]


@pytest.mark.parametrize("errors", ["raise", "skip"])
def test_a_rare_bucket_comes_alike_on_one_rank_and_on_two(data, errors):
    options = {
        "fields": "cls",
        "batch_size": 4,
        "streams": 1,
        "uneven": "drop",
        "errors": errors,
        "max_memory": 1 << 15,
    }
    options |= {"epochs": None, "batching": Buckets(lambda s: s["cls"] if s["cls"] % 10 == 0 else 1)}
    with pytest.warns(RuntimeWarning, match="cannot hold the buckets"):
        one = list(WebLoader(data["a"], 60, **options))
        two = [list(WebLoader(data["a"], 30, rank=rank, world_size=2, **options)) for rank in range(2)]
    assert frozen([batch for step in zip(*two, strict=True) for batch in step]) == frozen(one)
    assert {len(batch) for (batch,) in one} > {4}


def test_a_world_size_without_a_rank_is_refused(data, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4"), monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(LoaderError, match=r"WORLD_SIZE is 4.*every task would read everything"):
        list(WebLoader(data["b"]))
