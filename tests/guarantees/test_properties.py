"""The guarantees, on random combinations of all the choices. EXAMPLES=1000 tries more of them."""

import os
from collections import Counter

import numpy as np
import pytest
from helpers import document
from hypothesis import Phase, example, given, settings, strategies as st
from jobs import BATCHING, BLOCKS, PLAIN, WEIGHTS, in_turn, jobs, launch, names, numbers, oracle, picky, run, values

COSTLY = "With .* streams on|Most of this rank|max_memory|The epoch (ended|gave no)|These (shards cannot|Parquet)"
pytestmark = pytest.mark.filterwarnings(f"ignore:{COSTLY}", "ignore:Source .* gave stream")
examples = settings(max_examples=int(os.environ.get("EXAMPLES", 20)), phases=[Phase.generate])  # shrinking is slow
stops = st.lists(st.tuples(st.integers(1, 5), st.integers(0, 4)), min_size=2, max_size=4)  # world size, steps


def check_rows(job, batch):
    assert 0 <= batch.padding <= len(batch.rows)
    assert job["kind"] == "fit" or len(batch.rows) <= BATCHING[job["kind"]].get("batch_size", 1)
    if job["kind"] == "pack":
        assert {f"{token // 100:05d}" for (token,) in batch.rows if token >= 0} <= set(batch.keys)
        return
    labels = [label for label, _ in batch.rows]
    assert batch.keys == [f"{n:05d}" for n in labels]
    assert batch.captions == [f"caption {n}" if job["join"] and n % 3 else None for n in labels]
    if job["kind"] == "buckets":
        assert len({n % 3 for n in labels}) == bool(labels)
    if job["kind"] == "budget":
        assert len(labels) * max((len(document(n)) for n in labels), default=0) <= 30


def source_of(label):
    return "ab"[label >= 1000]


@examples
@given(job=jobs(epochs=[1, 2]), world_size=st.integers(1, 4))
def test_an_epoch_delivers_each_sample_once_and_accounts_for_the_rest(data, job, world_size):
    ranks = launch(data, job, world_size)
    for rank in ranks:
        for batch in rank.batches:
            check_rows(job, batch)
        padding, stats = sum(batch.padding for batch in rank.batches), rank.stats
        assert stats.batches == len(rank.batches)
        if job["kind"] != "fit":
            assert (stats.padded, stats.samples) == (padding, sum(len(batch.rows) for batch in rank.batches) - padding)
        assert rank.length in (None, len(rank.batches))
        assert not padding or job["uneven"] == "pad" or job["errors"] == "replace"
        if job["mixed"] and job["kind"] != "pack":
            counted = Counter({name: source["samples"] for name, source in rank.stats.sources.items()})
            assert +counted == Counter(map(source_of, values(rank.batches).elements()))
    assert job["uneven"] == "allow" or len({len(rank.batches) for rank in ranks}) == 1

    delivered, expected = values(in_turn(ranks)), oracle(job)
    if job["uneven"] == "drop":
        most = sum(rank.stats.dropped for rank in ranks) * (9 if job["kind"] == "fit" else 1)
        assert delivered <= expected and (expected - delivered).total() <= most
        return
    assert delivered == expected
    assert {int(error.key[:5]) for rank in ranks for error in rank.stats.skipped} == set(numbers(job, "bad"))
    filtered = sum(rank.stats.filtered for rank in ranks)
    assert job["expand"] or filtered == len(numbers(job, "filtered")) * job["epochs"]


@examples
@given(job=jobs(), stops=stops)
@example(job=PLAIN | {"kind": "buckets", "errors": "skip", "epochs": None}, stops=[(5, 4), (1, 0)])
def test_any_ranks_give_the_same_batches_however_often_the_run_is_resized(data, job, stops):
    seen, states = [], None
    for number, (world_size, steps) in enumerate(stops, 1):
        batches, states = run(data, job, world_size, states, None if job["epochs"] and number == len(stops) else steps)
        seen += batches
    unbroken, _ = run(data, job, 1, None, None if job["epochs"] else len(seen))
    if not job["epochs"]:
        assert seen == unbroken
    elif job["uneven"] == "allow":  # ranks whose streams end early are no longer in step
        assert sorted(map(repr, seen)) == sorted(map(repr, unbroken))
    elif job["uneven"] != "short":  # the ends differ by the padding or dropping that the world size needs
        common = min(len(seen), len(unbroken))
        assert seen[: common - 1] == unbroken[: common - 1] and abs(len(seen) - len(unbroken)) < 6
        assert seen[common - 1].values == unbroken[common - 1].values
    if job["epochs"]:
        assert values(seen) == oracle(job) if job["uneven"] != "drop" else values(seen) <= oracle(job)


@examples
@given(job=jobs(epochs=[1]), stops=stops, changes=st.lists(st.integers(2, 9), min_size=4, max_size=4))
def test_the_batch_size_may_change_with_nothing_lost_or_repeated(data, job, stops, changes):
    job |= {"kind": job["kind"].replace("unbatched", "fixed"), "uneven": "pad"}
    seen, states = [], None
    for number, ((world_size, steps), size) in enumerate(zip(stops, changes, strict=False), 1):
        steps = None if number == len(stops) else steps % 2
        batches, states = run(data, job, world_size, states, steps, batch_size=size)
        assert job["kind"] == "fit" or all(len(batch.rows) <= size for batch in batches)
        seen += batches
    assert values(seen) == oracle(job)


@examples
@given(job=jobs(epochs=[None]), old=st.integers(1, 4), new=st.integers(1, 4))
def test_one_ranks_state_is_enough_where_the_others_follow_from_it(data, job, old, new):
    _, states = run(data, job, old, None, 3)
    assert run(data, job, new, states[-1], 3)[0] == run(data, job, new, states, 3)[0]


@examples
@given(job=jobs(epochs=[None]))
def test_an_endless_mix_keeps_its_shares_and_each_source_goes_round_whole(data, job):
    job |= {"kind": "fixed", "mixed": True, "streams": 1, "errors": "raise", "pipeline": False}
    job |= {"exclude": False, "expand": False, "schedule": False}
    labels = [label for batch in run(data, job, 1, None, 70)[0] for label in batch.values]
    for name in names(job):
        is_own = np.array([source_of(label) == name for label in labels])
        assert np.ptp(np.cumsum([0, *(is_own - WEIGHTS[name] / 3)])) <= 2
        own, whole = np.array(labels)[is_own].tolist(), [n for n in numbers(job, "good") if source_of(n) == name]
        assert sorted(own[: len(whole)]) == sorted(own[len(whole) : 2 * len(whole)]) == whole


@examples
@given(job=jobs(epochs=[None]), stops=stops)
def test_epochs_that_do_not_rewind_are_one_stream_across_any_resize(data, job, stops):
    seen, states = [], None
    for epoch, (world_size, steps) in enumerate(stops):
        batches, states = run(data, job, world_size, states, steps, epoch=epoch, batches=3, rewind=False)
        assert len(batches) == min(steps, 3) * world_size
        seen += batches
    first = next((epoch for epoch, (_, steps) in enumerate(stops) if steps), 0)  # whose order goes on
    assert seen == run(data, job, 1, None, len(seen), epoch=first)[0]


@examples
@given(job=jobs(epochs=[1, 2], shuffles=["all", BLOCKS, BLOCKS]), stops=stops, changes=st.booleans())
@example(job=PLAIN | {"kind": "fit", "mixed": True, "shuffle": BLOCKS}, stops=[(2, 1), (3, 1), (1, 0)], changes=False)
def test_what_is_unread_is_dealt_again_to_any_number_of_ranks(data, job, stops, changes):
    job["uneven"] = job["uneven"].replace("short", "pad")
    seen, states, more = [], None, {}
    for number, (world_size, steps) in enumerate(stops, 1):
        if changes and job["kind"] != "unbatched" and job["uneven"] == "pad":
            more = {"batch_size": BATCHING[job["kind"]]["batch_size"] + number % 3}
        last = number == len(stops)
        streams = job["streams"] if number == 1 and job["shuffle"] == BLOCKS and job["uneven"] != "allow" else "ranks"
        ranks = launch(data, job, world_size, states, None if last else steps, streams=streams, **more)
        assert job["uneven"] == "allow" or len({len(rank.batches) for rank in ranks}) == 1
        seen, states = seen + in_turn(ranks), [rank.state for rank in ranks]
        if all(state["finished"] for state in states):
            break
    assert values(seen) == oracle(job) if job["uneven"] != "drop" else values(seen) <= oracle(job)


@settings(examples, max_examples=examples.max_examples // 2)  # its runs are the longest
@given(job=jobs(epochs=[None], shuffles=["all", BLOCKS]), stops=stops)
def test_a_run_that_was_dealt_again_resumes_exactly(data, job, stops):
    job["uneven"] = job["uneven"].replace("short", "pad")
    states = None
    for world_size, steps in stops:
        before, (_, states) = states, run(data, job, world_size, states, steps, streams="ranks")
    unbroken, _ = run(data, job, world_size, before, steps + 3, streams="ranks")
    assert run(data, job, world_size, states, 3, streams="ranks")[0] == unbroken[steps * world_size :]


@examples
@given(job=jobs(epochs=[1]), steps=st.integers(0, 6), excluded=st.sets(st.integers(0, 79), min_size=1, max_size=30))
def test_a_run_goes_on_without_excluded_samples_and_with_the_others_in_their_order(data, job, steps, excluded):
    job |= {"exclude": False, "streams": 1, "uneven": "allow"}
    _, states = run(data, job, 1, None, steps)
    keys = [f"{n:05d}" for n in excluded]
    middle, later = run(data, job, 1, states, 2, exclude=keys)

    def kept(batches, without=excluded):
        return [
            v for batch in batches for v in batch.values if (v // 100 if job["kind"] == "pack" else v) not in without
        ]

    rest, both = run(data, job, 1, states)[0], middle + run(data, job, 1, later, exclude=keys)[0]
    assert kept(both, ()) == kept(rest) and kept(middle + run(data, job, 1, later)[0]) == kept(rest)


def with_its_pass(sample):
    """A sample's seed differs from pass to pass, so no label should come twice."""
    return {**sample, "cls": sample["cls"] + 10_000 * sample.seed}


anything = st.fixed_dictionaries(
    {"world_size": st.integers(1, 4), "steps": st.integers(0, 3), "batch_size": st.integers(2, 5)}
    | {"weights": st.fixed_dictionaries({"a": st.integers(1, 3), "b": st.integers(1, 3)})}
)


@examples
@given(job=jobs(epochs=[None]), stages=st.lists(anything, min_size=2, max_size=4), by_ranks=st.booleans())
@example(
    job=PLAIN | {"kind": "fit", "epochs": None},
    stages=[{"world_size": 1, "steps": 1, "batch_size": 2, "weights": {"a": a, "b": 1}} for a in (1, 2)],
    by_ranks=False,
)
def test_ranks_batch_size_and_weights_may_all_change_with_no_sample_repeated_or_lost(data, job, stages, by_ranks):
    job |= {"mixed": True, "errors": job["errors"].replace("replace", "skip"), "uneven": "pad", "schedule": False}
    job["kind"] = job["kind"].replace("pack", "fit").replace("unbatched", "fixed")
    more = {"streams": "ranks"} if by_ranks and job["shuffle"] in ("all", BLOCKS) else {}
    more["map"] = with_its_pass if job["errors"] == "raise" else lambda sample: with_its_pass(picky(sample))
    job["pipeline"] = False  # which goes by the label
    if job["kind"] == "budget":  # it would otherwise sort more samples at a time than this run delivers
        job["shuffle"] = {0: 9, "all": BLOCKS}.get(job["shuffle"], job["shuffle"])
    seen, states = [], None
    for stage in [*stages, {"world_size": 1, "steps": 60, "batch_size": 8, "weights": WEIGHTS}]:
        batches, states = run(data, job, states=states, **stage, **more)
        seen += batches
    assert max(values(seen).values()) == 1
    assert {label % 10_000 for label in values(seen)} == set(numbers(job, "good"))
