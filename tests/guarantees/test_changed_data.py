"""A run goes on exactly or raises, whatever has happened to its shards since it stopped."""

import functools
import json
import os
import random
import shutil
from itertools import islice

import pytest
from commands import facts
from helpers import labels, write_tar

from webloader import Blocks, Buckets, Budget, ShardError, Source, StateError, WebLoader

SHUFFLES = [0, 60, Blocks(50, 4096), "all"]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def labelled(name, numbers):
    return write_tar(name, [(f"{n:05d}.cls", b"%05d" % n) for n in numbers])


def advance(make, states, steps, world_size=1):
    """The labels of so many steps on each rank, and the ranks' states after them."""
    seen, after = [], []
    for rank in range(world_size):
        with make(rank=rank, world_size=world_size) as loader:
            if states:
                loader.load_state_dict(states)
            seen += labels(islice(loader, steps))
            after.append(json.loads(json.dumps(loader.state_dict())))
    return seen, after


@pytest.mark.parametrize("steps", [3, 6])
@pytest.mark.parametrize("shuffle", SHUFFLES, ids=str)
def test_another_shard_of_the_same_size_is_refused_and_the_same_bytes_are_not(shuffle, steps):
    make = functools.partial(WebLoader, labelled("x.tar", range(200)), fields="cls", shuffle=shuffle, batch_size=10)
    seen, states = advance(make, None, steps)
    os.replace(shutil.copy("x.tar", "copy"), "x.tar")
    assert sorted(seen + advance(make, states, None)[0]) == list(range(200))
    labelled("x.tar", random.Random(1).sample(range(200), 200))
    with pytest.raises(StateError, match="Restore"):
        advance(make, states, None)


@pytest.mark.parametrize("batching", [None, Buckets(lambda sample: sample["cls"] % 7)], ids=["plain", "buckets"])
@pytest.mark.parametrize("change", ["goes", "returns"])
def test_a_skipped_shard_that_goes_or_returns_never_shifts_the_others(batching, change):
    paths = [labelled(f"{n}.tar", range(50 * n, 50 * n + 50)) for n in range(4)]
    options = {"fields": "cls", "shuffle": 120, "batch_size": 10, "errors": "skip", "batching": batching}
    names = ("1.tar", "away")[:: 1 if change == "goes" else -1]
    if change == "returns":
        os.rename("1.tar", "away")
    _, states = advance(make := functools.partial(WebLoader, paths, **options), None, 5)
    os.rename(*names)
    with pytest.raises(StateError, match="A shard has changed, gone or come back"):
        advance(make, states, None)


@pytest.mark.parametrize("shuffle", [30, Blocks(30, 2048)], ids=str)
def test_other_items_from_expand_are_refused(shuffle):
    path = labelled("x.tar", range(90))

    def make(items):
        source = Source(path, expand=lambda sample: [{}] * (2 if sample["cls"] % 4 else items))
        return functools.partial(WebLoader, source, fields="cls", shuffle=shuffle, batch_size=7)

    seen, states = advance(make(2), None, 3)
    assert sorted(seen + advance(make(2), states, None)[0]) == sorted([*range(90)] * 2)
    with pytest.raises(StateError, match="expand does not give"):
        advance(make(3), states, None)


@pytest.mark.parametrize("numbers", [range(70), range(99, -1, -1)], ids=["shorter", "reversed"])
def test_short_epochs_do_not_go_on_through_a_shard_that_has_changed(numbers):
    paths = [labelled(f"{n}.tar", range(100 * n, 100 * n + 100)) for n in range(2)]
    loader = WebLoader(paths, 5, epochs=None, fields="cls", shuffle="all", batch_size=10)
    assert len(labels(islice(loader, 4))) == 40
    labelled(paths[0], numbers)
    for _ in range(2):
        with pytest.raises(StateError, match="have changed since this order began"):
            list(loader)


@pytest.mark.parametrize("manifest", [False, True])
def test_an_index_serves_no_other_shard_of_the_same_size_and_time(manifest):
    def write(first):
        labelled("x.tar", range(first, first + 40))
        os.utime("x.tar", (10**9, 10**9))

    def read():
        return sorted(WebLoader("x.json" if manifest else "x.tar", fields="__key__ cls", shuffle="all"))

    write(100)
    if manifest:
        facts("index", "x.tar", "--offsets", "-o", "x.json")
    assert read()[0] == ("00100", 100)
    write(200)
    assert read() == [(f"{n:05d}", n) for n in range(200, 240)]
    if manifest:
        assert facts("index", "x.tar", "--offsets", "-o", "x.json", "--overwrite")["done_before"] == 0


@pytest.mark.parametrize("cut", ["1.tar", "more-1.tar"])
@pytest.mark.parametrize("shuffle", [20, Blocks(20, 2048), "all"], ids=str)
def test_a_cut_shard_or_partner_is_one_loss_and_leaves_no_sample_without_its_members(shuffle, cut):
    ranges = [range(40 * n, 40 * n + 40) for n in range(3)]
    paths = [labelled(f"{n}.tar", own) for n, own in enumerate(ranges)]
    partners = [write_tar(f"more-{n}.tar", [(f"{i:05d}.txt", b"x") for i in own]) for n, own in enumerate(ranges)]
    os.truncate(cut, 20_001)
    loader = WebLoader(Source(paths, join=partners), fields="txt? cls", shuffle=shuffle, errors="skip")
    rows = list(loader)
    assert sorted(n for _, n in rows if n // 40 != 1) == [*ranges[0], *ranges[2]]
    assert {text for text, _ in rows} == {"x"} and len(rows) < 101 and len(loader.stats().skipped) == 1
    with pytest.raises(ShardError, match="cut short"):
        list(WebLoader(Source(paths, join=partners), fields="txt? cls", shuffle=shuffle))


@pytest.mark.parametrize("shuffle", [100, Blocks(100, 4096), "all"], ids=str)
def test_a_remote_shard_that_is_gone_is_one_loss(web, shuffle):
    facts("index", labelled("0.tar", range(40)), labelled("1.tar", range(40, 500)), "--offsets", "-o", "x.json")
    os.remove("0.tar")
    loader = WebLoader(f"{web.url}/x.json", fields="cls", shuffle=shuffle, batch_size=50, errors="skip", max_errors=1)
    assert sorted(labels(loader)) == list(range(40, 500))
    assert [error.url for error in loader.stats().skipped] == [f"{web.url}/0.tar"]


def test_a_key_stands_for_others_only_where_expand_made_them():
    path = write_tar("x.tar", [("take.cls", b"1"), ("take#2.cls", b"2"), ("other.cls", b"3")])
    assert labels(WebLoader(path, fields="cls", exclude=["take"], batch_size=9)) == [2, 3]
    twice = Source(path, expand=lambda sample: [{}, {}])
    assert labels(WebLoader(twice, fields="cls", exclude=["take", "other#0"], batch_size=9)) == [2, 2, 3]


def test_a_schedule_keeps_its_count_through_a_new_deal():
    early = Source(labelled("early.tar", range(900)), weight={0: 1, 600: 0})
    late = Source(labelled("late.tar", range(1000, 3000)), weight={0: 0, 600: 1})
    options = {"fields": "cls", "epochs": None, "shuffle": Blocks(100), "streams": "ranks"}
    make = functools.partial(WebLoader, {"a": early, "b": late}, batching=Budget(10, lambda sample: 1), **options)
    seen, states = advance(make, None, 2, world_size=2)
    seen += advance(make, states, 50, world_size=3)[0]
    assert sum(label < 1000 for label in seen) == 600


@pytest.mark.parametrize("batching", [None, Buckets(lambda sample: sample["cls"] % 9)], ids=["plain", "buckets"])
def test_states_stay_small_however_often_a_run_is_dealt_again(batching):
    options = {"fields": "cls", "shuffle": Blocks(30, 4096), "streams": "ranks", "epochs": None, "batching": batching}
    make = functools.partial(WebLoader, labelled("x.tar", range(9000)), 3, batch_size=8, **options)
    seen, states, sizes = [], None, []
    for world_size in [2, 5, 3] * 15:
        got, states = advance(make, states, None, world_size)
        seen += got
        sizes.append(sum(len(state["position"]) for state in states))
    assert len(set(seen)) == len(seen) and sizes[-1] < 1.5 * sizes[5]
