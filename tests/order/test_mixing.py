"""Sources: their shares in a mix, and their subsets."""

import json
import random
from itertools import islice

import numpy as np
import pytest
from helpers import (
    described,
    labels,
    make_manifest,
    make_shards,
    real_labels,
    record,
    write_tar,
)
from hypothesis import given, settings, strategies as st
from resuming import check_resume

from webloader import (
    Blocks,
    Buckets,
    Budget,
    Fit,
    LoaderError,
    MultiWebLoader,
    Pack,
    SampleError,
    Source,
    StateError,
    WebLoader,
)
from webloader.order.mix import Shares, whole_weights

SIZES = {"a": [30, 20, 10], "b": [7, 6], "c": [25]}
NUMBERS = {name: list(range(1000 * n, 1000 * n + sum(SIZES[name]))) for n, name in enumerate(SIZES)}


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    return {
        name: make_shards(folder / name, SIZES[name], ".tgz" if name == "b" else ".tar", described, NUMBERS[name][0])
        for name in SIZES
    }


def mix(sets, **weights):
    return {name: Source(sets[name], weight=weight) for name, weight in weights.items()}


def whole(sets, names):
    return {name: sets[name] for name in names}


def of(name, numbers):
    return [n for n in numbers if n in NUMBERS[name]]


@settings(max_examples=25)
@given(weights=st.lists(st.integers(1, 9) | st.floats(0.01, 3), min_size=2, max_size=10), size=st.integers(1, 40))
def test_every_stretch_is_within_two_samples_of_the_shares(sets, weights, size):
    sources = {str(n): Source(sets["c"], weight=weight) for n, weight in enumerate(weights)}
    loader = WebLoader(sources, 400 // size, epochs=None, fields="__source__", batch_size=size)
    turns = np.array([int(name) for (names,) in loader for name in names])
    for source, share in enumerate(np.array(weights) / sum(weights)):
        assert np.ptp(np.cumsum([0, *((turns == source) - share)])) < 2.01


def test_each_source_of_an_endless_mix_goes_round_at_its_own_pace(sets, web, tmp_path):
    make_shards(tmp_path, SIZES["c"], members=described, first=2000)
    sources = mix(sets, a=1, b=2) | {"c": f"{web.url}/shard-000.tar"}
    loader = MultiWebLoader(sources, 30, epochs=None, fields="cls", shuffle=16, batch_size=16, processes=2)
    seen = labels(loader)
    for name, numbers in NUMBERS.items():
        passes = list(zip(*[iter(of(name, seen))] * len(numbers), strict=False))
        assert [sorted(one) for one in passes] == [numbers] * len(passes) and passes[0] != passes[1]
    assert {name: facts["samples"] for name, facts in loader.stats().sources.items()} == {"a": 120, "b": 240, "c": 120}
    assert loader.stats().sources["b"]["passes"] == 240 // 13


def test_a_finite_mix_reads_each_source_so_many_times_and_has_a_length(sets):
    sources = {name: make_manifest(sets[name], SIZES[name]) for name in sets}
    loader = WebLoader(sources, epochs=2, fields="cls", shuffle=9, batch_size=10)
    seen = labels(loader)
    assert sorted(seen) == sorted([n for numbers in NUMBERS.values() for n in numbers] * 2)
    assert len(loader) == 20 and [len(of(name, seen[-49:])) for name in sets] == pytest.approx([30, 6.5, 12.5], abs=2)
    assert next(iter(WebLoader(sources)))["__source__"] == "a"


def test_a_sources_functions_run_before_the_loaders(sets):
    sources = {"a": Source(sets["a"], select=lambda s: s["cls"] < 9, map=lambda s: {"n": -s["cls"]})}
    sources["b"] = Source(sets["b"], map=lambda s: {"n": s["cls"] - 1000})
    loader = WebLoader(sources, select=lambda s: s["cls"] % 4 == 0, map=lambda s: {"m": s["n"] + 1}, fields="m")
    assert sorted(m for (m,) in loader) == [-7, -3, 1, 1, 5, 9, 13]


@pytest.mark.parametrize("options", [{}, {"errors": "skip"}, {"batch_size": None}, {"epochs": None, "batches": 30}])
def test_a_mix_resumes_at_every_step(sets, options):
    sources = mix(sets, b=2, c=3) if "epochs" in options else whole(sets, "bc")
    check_resume(sources, **{"fields": "cls", "shuffle": 8, "batch_size": 5} | options)


@pytest.mark.parametrize(
    "options",
    [
        {"fields": "cls"},
        {"fields": "cls", "pipeline": lambda samples: (s for s in samples for _ in range(s["cls"] % 3))},
        {"fields": "cls", "batching": Buckets(lambda s: s["cls"] % 3)},
        {"fields": "npy", "batching": Pack(1)},
    ],
    ids=["plain", "pipeline", "buckets", "packed"],
)
@pytest.mark.parametrize("step", [1, 4])
def test_sources_may_come_and_go_on_resuming(sets, options, step):
    def values(loader, count=None):
        return [int(value) for batch in islice(loader, count) for value in batch[0].ravel()]

    options = {"shuffle": 8, "batch_size": 5, **options}
    loader = WebLoader(whole(sets, "ab"), **options)
    before, resumed = values(loader, step), WebLoader(whole(sets, "ca"), **options)
    resumed.load_state_dict(loader.state_dict())
    after, of_b = values(resumed), values(WebLoader(sets["b"], **options | {"batch_size": 1}))
    expected = values(WebLoader(sets["a"] + sets["c"], **options | {"batch_size": 1}))
    assert sorted([value for value in before if value not in of_b] + after) == sorted(expected)


def test_weights_may_change_on_resuming(sets):
    options = {"fields": "cls", "shuffle": 8, "batch_size": 5, "epochs": None}
    first, second = (WebLoader(sources, **options) for sources in (mix(sets, a=1, b=1), mix(sets, c=1, a=4)))
    before = labels(islice(first, 4))
    second.load_state_dict(first.state_dict())
    after = labels(islice(second, 20))
    assert len(of("c", after[:20])) == 4 and sorted(of("a", before + after)[:60]) == NUMBERS["a"]


def test_a_source_that_returns_goes_on_where_it_left_and_one_that_changed_is_refused(sets):
    seen, state = [], None
    for sources in whole(sets, "ac"), whole(sets, "a"):
        loader = WebLoader(sources, fields="cls", batch_size=4, shuffle=5)
        state and loader.load_state_dict(state)
        seen, state = seen + labels(islice(loader, 3)), loader.state_dict()
    with pytest.raises(StateError, match="source 'c''s shards="):
        WebLoader({"a": sets["a"], "c": sets["b"]}, fields="cls", batch_size=4, shuffle=5).load_state_dict(state)
    loader = WebLoader(whole(sets, "ac"), fields="cls", batch_size=4, shuffle=5)
    loader.load_state_dict(state)
    assert sorted(seen + labels(loader)) == NUMBERS["a"] + NUMBERS["c"]


def without_tenths(number):
    return number + 0 // (number % 10)


IN_PROGRESS = {
    "skip": {"fields": "cls", "transforms": without_tenths, "errors": "skip", "max_errors": 1000},
    "pipeline": {"fields": "cls", "pipeline": lambda samples: (s for s in samples for _ in range(s["cls"] % 3))},
    "buckets": {"fields": "cls", "batching": Buckets(lambda s: s["cls"] % 3)},
    "budget": {"fields": "cls", "batching": Budget(20, lambda s: s["json"]["length"])},
    "packed": {"fields": "npy", "batching": Pack(1)},
}


@pytest.mark.parametrize("mode", IN_PROGRESS)
@pytest.mark.parametrize(("shuffle", "fixed_runs"), [(8, 6), ("all", 6), *((Blocks(16), runs) for runs in (6, 3, 0))])
def test_sources_that_leave_and_return_with_samples_in_progress_give_each_once(sets, mode, shuffle, fixed_runs):
    """Of six runs, so many have two streams, and the later ones have one for each rank."""

    def values(batches):
        return [int(value) for batch in batches for value in batch[0].ravel()]

    options = {"batch_size": 3, "uneven": "allow", **IN_PROGRESS[mode]}
    expected = sorted(values(WebLoader(sets["a"] + sets["b"] + sets["c"], **options)))
    for rng in map(random.Random, range(8)):
        seen, states = [], None
        for run, names in enumerate(["abc", *rng.choices(["a", "ab", "ca", "bc", "abc"], k=4), "cab"]):
            streams = 2 if run < fixed_runs else "ranks"
            size = rng.randint(1, 3 if streams == "ranks" else 2)
            ranks = [{"rank": rank, "world_size": size, "streams": streams} for rank in range(size)]
            loaders = [WebLoader(whole(sets, names), shuffle=shuffle, **rank, **options) for rank in ranks]
            steps = None if names == "cab" else rng.randint(states is None, 2)
            for loader in loaders:
                states and loader.load_state_dict(states)
                seen += values(islice(loader, steps))
            states = json.loads(json.dumps([loader.state_dict() for loader in loaders]))
        assert sorted(seen) == expected


@pytest.mark.filterwarnings("ignore:With 1 streams")
def test_ranks_that_share_single_samples_count_through_a_task_that_a_source_has_left(sets):
    options = {"fields": "cls", "shuffle": 8, "streams": 1, "uneven": "allow"}
    for step in range(1, 17):
        seen, states = [], None
        for names, size, steps in ("ab", 1, step), ("a", 6, 1), ("ab", 6, 2), ("ba", 6, None):
            loaders = [WebLoader(whole(sets, names), rank=rank, world_size=size, **options) for rank in range(size)]
            for loader in loaders:
                states and loader.load_state_dict(states)
                seen += [label for (label,) in islice(loader, steps)]
            states = [loader.state_dict() for loader in loaders]
        assert sorted(seen) == NUMBERS["a"] + NUMBERS["b"]


def test_repeats_for_bad_samples_cost_no_good_one_when_a_source_leaves(sets):
    good = {*NUMBERS["a"], *NUMBERS["b"], *NUMBERS["c"][5:]}
    options = {"fields": "cls", "transforms": lambda n: n // (n in good), "errors": "replace", "max_errors": 1000}
    for step in range(12, 17):
        seen, state = set(), None
        for names, steps in ("abc", step), ("a", 1), ("abc", None):
            loader = WebLoader(whole(sets, names), **options)
            state and loader.load_state_dict(state)
            seen, state = seen | {label for (label,) in islice(loader, steps)}, loader.state_dict()
        assert seen == good


def test_under_fit_a_source_leaves_once_it_has_been_paused(sets):
    def resumed(state, **weights):
        fit = {"batching": Fit(12, buffer=16), "collate": lambda rows: [int(own[1]) for row in rows for own in row]}
        loader = WebLoader(mix(sets, **weights), fields="npy cls", batch_size=1, epochs=None, **fit)
        state and loader.load_state_dict(state)
        return loader

    first = resumed(None, a=1, c=1)
    seen = next(iter(first))
    with pytest.raises(StateError, match="weight=0"):
        next(iter(resumed(first.state_dict(), a=1)))
    paused = resumed(first.state_dict(), a=1, c=0)
    seen += [n for batch in islice(paused, 12) for n in batch]
    seen += [n for batch in islice(resumed(paused.state_dict(), a=1), 40) for n in batch]
    assert sorted(of("c", seen)) == NUMBERS["c"][:8] and set(of("a", seen)) == set(NUMBERS["a"])
    with pytest.raises(ValueError, match="every source has weight 0"):
        resumed(None, a=0, c=0)


def test_a_source_may_return_as_one_leaves_whose_shards_have_the_same_names(tmp_path):
    alike = {name: make_shards(tmp_path / name, [9], first=10 * n) for n, name in enumerate("abc")}
    seen, state = [], None
    for names, steps in ("abc", 1), ("ab", 1), ("ac", 1), ("abc", None):
        loader = WebLoader(whole(alike, names), fields="cls", batch_size=3)
        state and loader.load_state_dict(state)
        seen, state = seen + labels(islice(loader, steps)), loader.state_dict()
    assert sorted(seen) == [n for n in range(29) if n % 10 < 9]


def test_a_renamed_source_is_refused(sets):
    next(iter(loader := WebLoader(whole(sets, "ac"), fields="cls", batch_size=4)))
    renamed = WebLoader({"A": sets["a"], "c": sets["c"]}, fields="cls", batch_size=4)
    with pytest.raises(StateError, match=r"'A'.*'a'"):
        renamed.load_state_dict(loader.state_dict())


@pytest.mark.parametrize("epochs", [1, None])
@pytest.mark.parametrize("shuffle", [0, "all"])
def test_a_source_that_gives_no_sample_is_a_prompt_error(sets, epochs, shuffle):
    sources = {"a": sets["a"], "none": Source(sets["c"], select=lambda s: False)}
    with pytest.raises(LoaderError, match="Source 'none' gives no sample"):
        next(iter(WebLoader(sources, epochs=epochs, shuffle=shuffle, fields="cls", batch_size=4)))


@pytest.mark.parametrize("options", [{"weight": -1}, {"weight": float("nan")}, {"subset": (0.5, 0.5)}, {"key": "dot"}])
def test_a_wrong_source_is_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}="):
        Source("x.tar", **options)


def test_subsets_split_by_key_however_the_samples_are_packed(tmp_path):
    one, other = (
        make_shards(tmp_path / name, sizes, members=described) for name, sizes in [("a", [900]), ("b", [1, 899])]
    )
    low, high = (
        labels(WebLoader(Source(one, subset=ends), fields="cls", batch_size=64)) for ends in [(0, 0.1), (0.1, 1)]
    )
    assert sorted(low + high) == list(range(900)) and 65 < len(low) < 115
    assert low[:4] == [18, 21, 29, 32]  # users' splits must never change
    assert sorted(labels(WebLoader(Source(other, subset=(0, 0.1)), fields="cls", batch_size=9, shuffle="all"))) == low


@pytest.mark.parametrize("shuffle", [0, "all"])
def test_a_key_may_end_at_the_last_dot(tmp_path, shuffle):
    members = [(f"v1.0/take 2.{n}.{field}", b"%d" % n) for n in range(30) for field in ("cls", "txt")]
    loader = WebLoader(
        Source(write_tar(tmp_path / "x.tar", members), key="last_dot"), fields="cls txt __key__", shuffle=shuffle
    )
    assert sorted(loader) == [(n, str(n), f"v1.0/take 2.{n}") for n in range(30)]


def test_the_state_of_ten_sources_holds_only_places(tmp_path):
    shards = make_shards(tmp_path, [60] * 70, members=described)
    options = {"fields": "cls", "shuffle": 2000, "batch_size": 64, "batching": Buckets(lambda s: s["cls"] % 30)}
    sources = {f"source {n}": Source(shards, weight=1 + n / 7) for n in range(10)}
    assert len(json.dumps(record(WebLoader(sources, 60, epochs=None, **options))[1][-1])) < 16_000


@pytest.mark.filterwarnings("ignore:Source 'few' gave stream")
@pytest.mark.parametrize("shuffle", [0, "all"])
def test_a_stream_that_has_nothing_of_one_source_is_padded_from_the_others(sets, shuffle):
    sources = {"a": sets["a"], "few": Source(sets["c"], select=lambda s: s["cls"] == 2000)}
    loader = WebLoader(sources, fields="cls", batch_size=8, streams=3, shuffle=shuffle, uneven="pad")
    assert sorted(real_labels(loader)) == [*range(60), 2000] and loader.stats().padded


def irregular(count):
    draw = random.Random(count)
    return [int(10 ** draw.uniform(3, 9)) ** 0.7 for _ in range(count)]


@pytest.mark.parametrize("weights", [irregular(1000), irregular(80), [1, 3e-7, 2**-60], [1281167, 11060223, 400001]])
def test_any_weights_keep_their_shares(weights):
    whole = whole_weights(weights)
    draws = Shares(whole, dict.fromkeys(range(len(whole)), 0)).draw(20_000)
    for source, weight in enumerate(weights):
        assert np.ptp(np.cumsum([0, *((draws == source) - weight / sum(weights))])[:: 1 + len(weights) // 100]) <= 2
        assert whole[source] / sum(whole) == pytest.approx(weight / sum(weights), abs=1e-11)


@settings(max_examples=100)
@given(
    weights=st.lists(st.integers(1, 9) | st.floats(1e-4, 10), min_size=2, max_size=12),
    counts=st.lists(st.integers(0, 400), max_size=5),
)
def test_passing_over_draws_ends_where_making_them_does(weights, counts):
    making = Shares(whole_weights(weights), dict.fromkeys(range(len(weights)), 0))
    passing = making.copy()
    for count in counts:
        made = np.bincount(making.draw(count), minlength=len(weights)).tolist()
        assert (list(passing.skip(count).values()), passing.served) == (made, making.served)


def test_the_state_of_500_sources_is_small(data):
    mix = {f"{n}": Source(data["b"][0], weight=weight) for n, weight in enumerate(irregular(500))}
    next(iter(loader := WebLoader(mix, fields="cls", batch_size=8, epochs=None)))
    assert len(json.dumps(loader.state_dict())) < 500 * 350


@pytest.mark.parametrize("errors", ["skip", "replace"])
@pytest.mark.parametrize("options", [{"epochs": None}, {"epochs": None, "shuffle": "all", "streams": 2}, {}])
def test_a_source_whose_samples_all_fail_in_a_worker_is_an_error(data, errors, options):
    mix = {"a": data["a"], "b": Source(data["b"][1], map=lambda sample: 1 / 0)}
    with pytest.raises(SampleError, match="No sample at all can be delivered from source 'b'"):
        list(WebLoader(mix, 10_000, fields="cls", batch_size=8, errors=errors, **options))


def test_a_small_filtered_source_goes_on_on_many_ranks(data):
    mix = {"a": data["a"], "b": Source(data["b"], select=lambda s: s["cls"] % 20 == 0)}
    options = {"fields": "cls", "shuffle": "all", "batch_size": 8, "epochs": None, "rank": 5, "world_size": 64}
    assert len(labels(WebLoader(mix, 40, **options))) == 320


@pytest.mark.parametrize("before", ["a", "ab"])
def test_the_only_source_with_a_map_may_come_and_go(data, before):
    def loader(names):
        sources = {"a": data["a"], "b": Source(data["b"], map=dict)}
        return WebLoader(
            {name: sources[name] for name in names}, fields="cls", batch_size=4, shuffle=60, max_memory=1 << 14
        )

    with pytest.warns(RuntimeWarning, match="closes the shuffle window"):
        seen = labels(islice(first := loader(before), 7))
        (second := loader("ab" if before == "a" else "a")).load_state_dict(first.state_dict())
        assert sorted(n for n in seen + labels(second) if n < 1000) == list(range(80))


def test_a_select_that_is_added_in_mid_epoch_is_named_with_the_way_out(data):
    next(iter(first := WebLoader(data["a"], fields="cls")))
    with pytest.raises(StateError, match=r"as select.*exclude"):
        WebLoader(data["a"], fields="cls", select=bool).load_state_dict(first.state_dict())


def reading_ahead(samples):
    return [sample for sample in list(samples) if sample["cls"] % 7]


def test_a_pipeline_that_reads_ahead_keeps_each_outputs_origin(data):
    options = {"fields": "cls", "batch_size": 8, "pipeline": reading_ahead}
    loader = WebLoader({name: data[name] for name in "ab"}, **options)
    for (numbers,) in loader:
        assert [("b.tar" in url, int(key)) for url, key in loader.origins] == [(n >= 1000, n) for n in numbers]
    assert {name: source["samples"] for name, source in loader.stats().sources.items()} == {"a": 68, "b": 38}


def test_outputs_without_a_key_have_an_origin_only_if_nothing_was_read_ahead(data):
    def loader(read):
        return WebLoader(
            data["b"], fields="n __key__", batch_size=4, pipeline=lambda all: ({"n": s["cls"]} for s in read(all))
        )

    numbers, keys = next(iter(lazy := loader(iter)))
    assert [int(key) for _, key in lazy.origins] == numbers.tolist() == list(map(int, keys))
    _, keys = next(iter(eager := loader(list)))
    with pytest.warns(RuntimeWarning, match="origin is unknown"):
        assert eager.origins == [(None, None)] * 4 and keys == [None] * 4
