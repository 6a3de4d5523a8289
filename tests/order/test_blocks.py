"""`shuffle=Blocks(...)` and `streams="ranks"`. The property tests try them with every other choice."""

import json
import os
import random
from collections import Counter
from itertools import count, islice, repeat
from unittest import mock

import numpy as np
import pytest
from commands import facts
from helpers import labels, make_shards, real_labels, stream, workers
from resuming import CROPPED, check_resume

from webloader import Blocks, Buckets, MultiWebLoader, Pack, ShardError, Source, StateError, WebLoader
from webloader.storage.readahead import Silent

COUNTS = [700, 0, 333, 5, 962]
EVERY = list(range(sum(COUNTS)))
SAMPLE = 3072  # bytes in the archive
OPTIONS = {"fields": "bin cls", "shuffle": Blocks(400, 8 * SAMPLE), "batch_size": 20}


def members(ids, size=1500):
    return (member for n in ids for member in ((f"{n}.bin", random.Random(n).randbytes(size)), (f"{n}.cls", b"%d" % n)))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("blocks"), COUNTS, members=members)


def published(web, suffix, counts=COUNTS, size=1500):
    shards = make_shards(web.folder, counts, suffix, lambda ids: members(ids, size))
    facts("index", *shards, "-o", web.folder / "all.json", "--offsets", "--processes", 1)
    return f"{web.url}/all.json", shards


def ranks(urls, world_size, states=None, **options):
    loaders = [WebLoader(urls, rank=rank, world_size=world_size, **OPTIONS | options) for rank in range(world_size)]
    for loader in loaders if states else ():
        loader.load_state_dict(json.loads(json.dumps(states)))
    return loaders


def test_each_pass_has_every_sample_in_a_new_order(plain):
    loader = WebLoader(plain, epochs=2, **OPTIONS)
    first, second = labels(loader), labels(loader)
    passes = [first[:2000], first[2000:], second[:2000]]
    assert [sorted(one) for one in passes] == [EVERY] * 3 and len(set(map(tuple, passes))) == 3 and len(loader) == 200


@pytest.mark.parametrize("world_size", [1, 5])
def test_a_window_is_made_of_whole_blocks_from_all_over(plain, world_size):
    window = labels(islice(ranks(plain, world_size)[-1], 20))
    runs = np.split(numbers := np.sort(window), np.flatnonzero(np.diff(numbers) > 1) + 1)
    assert 30 < len(runs) < 56 and len({n // 200 for n in window}) >= 9
    assert len({n // 8 for n in window[:20]}) >= 14


def test_any_stretch_draws_evenly_on_the_shards(plain):
    loader, early = WebLoader(plain, **OPTIONS | {"fields": "cls"}), Counter()
    for _ in range(60):
        early.update(np.searchsorted(np.cumsum(COUNTS), labels(islice(loader, 20)), "right").tolist())
    assert [early[shard] / 60 / 400 for shard in (0, 2, 4)] == pytest.approx([0.35, 0.1665, 0.481], abs=0.025)
    assert 0 < early[3] < 5 * 30


def test_the_order_does_not_depend_on_where_the_shards_lie(plain, web, suffix):
    manifest, _ = published(web, suffix)
    assert stream(MultiWebLoader(manifest, processes=2, **OPTIONS)) == stream(WebLoader(plain, **OPTIONS))


def test_an_epoch_fetches_the_data_about_once_and_a_resume_only_the_rest(web, suffix):
    manifest, shards = published(web, suffix, [260, 250], 50_000)
    options, size = OPTIONS | {"shuffle": Blocks(100), "batch_size": 17}, sum(map(os.path.getsize, shards))
    states = [loader.state_dict() for loader in [WebLoader(manifest, **options)] for _ in loader]
    assert size * 0.95 < sum(web.sent) < size * 1.15 and len(web.requests) < 120
    web.sent.clear()
    (loader := WebLoader(manifest, **options)).load_state_dict(states[26])
    assert len(labels(loader)) == 51 and sum(web.sent) < size * 0.25


@pytest.mark.parametrize("options", [{}, {"select": lambda s: s["cls"] % 3}, {"errors": "skip", "epochs": 2}])
def test_blocks_resume_at_every_step(shards, options):
    check_resume(shards, **CROPPED | {"shuffle": Blocks(30, 12_000), "batch_size": 9} | options)


@pytest.mark.parametrize("uneven", ["pad", "drop", "allow"])
def test_lengths_are_exact(plain, uneven):
    loaders = ranks(plain, 7, uneven=uneven, epochs=2, fields="cls")
    seen = Counter(n for loader in loaders for n in real_labels(loader))
    assert all(loader.stats().batches == len(loader) for loader in loaders) and max(seen.values()) == 2
    assert seen.total() == 4000 - sum(loader.stats().dropped for loader in loaders)


def test_faults_of_the_line_and_kills_change_nothing(plain, web):
    manifest, _ = published(web, ".tgz")
    rng, seen = random.Random(0), []
    web.faults = (rng.choice([None, None, None, "503", 3001]) for _ in count())
    with MultiWebLoader(manifest, processes=1, **OPTIONS) as loader:
        for step, batch in enumerate(loader):
            seen += labels([batch])
            if step in (5, 40):
                workers()[0].kill()
    assert seen == labels(WebLoader(plain, **OPTIONS))


def test_a_damaged_block_is_a_bad_stretch(web):
    manifest, shards = published(web, ".tar")
    with open(shards[0], "r+b") as file:
        file.seek(16 * SAMPLE)
        file.write(bytes(3 * SAMPLE))
    with pytest.raises(ShardError, match=r"shard-000.*checksum is wrong"):
        list(WebLoader(manifest, **OPTIONS))
    for errors in "skip", "replace":
        assert sorted(real_labels(loader := WebLoader(manifest, errors=errors, **OPTIONS))) == EVERY[:16] + EVERY[19:]
        assert sorted(error.key for error in loader.stats().skipped) == ["16", "17", "18"]


def test_the_window_keeps_within_max_memory(web):
    manifest, _ = published(web, ".tar")
    with pytest.warns(RuntimeWarning, match="closes the shuffle window at 8[45] of 400"):
        next(batches := iter(WebLoader(manifest, max_memory=1 << 19, **OPTIONS)))
    index = sum(path.stat().st_size for path in web.folder.glob("all.offsets/*"))
    assert sum(web.sent) - index < 1 << 19 and len(list(batches)) == 99


@pytest.mark.parametrize("shuffle", [OPTIONS["shuffle"], "all"])
def test_a_resized_run_has_exact_lengths_and_every_sample_once(plain, shuffle):
    seen, states = [], None
    for world_size, steps in (8, 3), (7, 2), (3, 4), (11, None):
        loaders = ranks(plain, world_size, states, streams="ranks", shuffle=shuffle, fields="cls")
        for loader in loaders:
            before = loader.state_dict()["step"]
            for (batch,) in islice(loader, steps):
                seen += batch[: len(batch) - loader.padding].tolist()
        states = [loader.state_dict() for loader in loaders]
    assert sorted(seen) == EVERY and {state["step"] for state in states} == {len(loader)} and before > 0
    assert (
        sorted(
            n
            for loader in ranks(plain, 2, states, streams="ranks", shuffle=shuffle, fields="cls")
            for n in real_labels(loader)
        )
        == EVERY
    )


def test_a_rank_fetches_its_own_share_after_a_resize(web):
    manifest, shards = published(web, ".tar")
    options = {"streams": "ranks", "shuffle": Blocks(32, 8 * SAMPLE)}
    loaders = ranks(shards, 8, **options)
    assert all(len(list(islice(loader, 2))) == 2 for loader in loaders)
    for loader in ranks(manifest, 7, [loader.state_dict() for loader in loaders], **options)[::3]:
        web.sent.clear()
        assert len(real_labels(loader)) == 240 and sum(web.sent) < (1.15 * 240 + 2 * 32) * SAMPLE


def test_a_half_used_task_keeps_its_random_choices(plain):
    """Each document has a random length, so decoding it under another seed would lose or repeat tokens."""

    def document(label):
        length = random.randrange(1, 9)
        return [label * 100 + length * 10 + place for place in range(length)]

    options = {"fields": "cls", "transforms": document, "batching": Pack(1), "streams": "ranks", "uneven": "allow"}
    tokens, states = [], None
    for world_size, steps in (4, 3), (2, 1), (3, 2), (1, None):
        loaders = ranks(plain, world_size, states, **options)
        tokens += [
            token for loader in loaders for batch in islice(loader, steps) for token in batch[0].ravel().tolist()
        ]
        states = [loader.state_dict() for loader in loaders]
    lengths = {token // 100: token // 10 % 10 for token in tokens}
    assert sorted(tokens) == [n * 100 + lengths[n] * 10 + place for n in EVERY for place in range(lengths[n])]


def test_a_source_may_leave_and_return_across_resizes(plain):
    sources = {"a": Source(plain[:3]), "b": Source(plain[3:])}
    options = {"fields": "cls", "batching": Buckets(lambda s: s["cls"] % 7), "streams": "ranks", "uneven": "allow"}
    seen, states = [], None
    for world_size, names, steps in (3, "ab", 2), (2, "a", 3), (4, "ab", None):
        loaders = ranks({name: sources[name] for name in names}, world_size, states, **options)
        seen += [n for loader in loaders for n in labels(islice(loader, steps))]
        states = [loader.state_dict() for loader in loaders]
    assert sorted(seen) == EVERY


def test_mistakes_are_named(plain):
    for options, problem in [
        ({"shuffle": Blocks}, r"Blocks\(\)"),
        ({"shuffle": 100, "streams": "ranks"}, "needs shuffle=True"),
        ({"streams": "ranks", "uneven": "short"}, 'Use "pad"'),
        ({"streams": "rank"}, "streams='rank'"),
    ]:
        with pytest.raises(ValueError, match=problem):
            WebLoader(plain, **OPTIONS | options)
    with pytest.raises(ValueError, match="window=0"):
        Blocks(0)
    next(iter(loader := ranks(plain, 2, streams="ranks")[0]))
    with pytest.raises(StateError, match="states of all ranks"):
        ranks(plain, 3, [loader.state_dict()], streams="ranks")
    with pytest.raises(StateError, match=r"shuffle='Blocks\(400"):
        ranks(plain, 2, [loader.state_dict()], shuffle=Blocks())
    with pytest.warns(RuntimeWarning, match='streams="ranks"'):
        next(iter(ranks(plain, 3, streams=2)[0]))


def test_a_dead_server_is_waited_for_once_and_not_for_each_block(web):
    manifest, _ = published(web, ".tar")
    next(batches := iter(WebLoader(manifest, timeout=0.5, **OPTIONS | {"shuffle": Blocks(400, SAMPLE)})))
    web.faults = repeat("503")
    with mock.patch("webloader.storage.readahead.Silent", wraps=Silent) as timeouts, pytest.raises(ShardError):
        list(batches)
    assert 0 < timeouts.call_count < 9


def test_a_sample_that_failed_to_come_once_shifts_no_other_on_resuming(web):
    manifest, shards = published(web, ".tar")
    options = OPTIONS | {"errors": "skip", "batching": Buckets(lambda s: s["cls"] % 9), "shuffle": Blocks(50, SAMPLE)}
    os.rename(shards[2], f"{shards[2]}.away")
    seen = labels(islice(first := WebLoader(manifest, **options), 4))
    os.rename(f"{shards[2]}.away", shards[2])
    (second := WebLoader(manifest, **options)).load_state_dict(first.state_dict())
    seen += labels(second)
    assert len(set(seen)) == len(seen) and set(EVERY) - set(seen) <= set(range(700, 1033))


def test_blocks_of_far_larger_samples_are_left_to_the_workers(web):
    large = make_shards(web.folder / "large", [64], ".tar", lambda ids: members(ids, 200_000), 2000)
    facts(
        "index", *make_shards(web.folder, COUNTS, members=members), *large, "-o", web.folder / "all.json", "--offsets"
    )
    options = OPTIONS | {"shuffle": Blocks(64, 1 << 19), "batch_size": 1, "max_memory": 1 << 22}
    steps = []
    for _ in WebLoader(f"{web.url}/all.json", **options):
        steps.append(sum(web.sent))
    assert len(steps) == 2064 and np.diff([0, *steps]).max() < 1 << 22


@pytest.mark.filterwarnings("ignore:max_memory closes")
def test_the_items_that_expand_gives_count_against_max_memory(shards):
    source = Source(shards, expand=lambda sample: [{"start": n} for n in range(200)])
    loader = WebLoader(source, fields="cls start", shuffle=Blocks(), batch_size=500, max_memory=1 << 21)
    assert 1 < len(set(next(iter(loader))[0].tolist())) <= 8 and len(labels(loader)) == 100 * 200
