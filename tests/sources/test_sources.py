"""Schedules, `expand`, `exclude`, several joins, and what a sample knows of itself."""

import json
from collections import Counter
from itertools import islice

import pytest
from commands import facts
from helpers import labels, make_shards, real_labels, write_tar

from webloader import Blocks, Buckets, LoaderError, MultiWebLoader, SampleError, ShardDataset, Source, WebLoader

ENDLESS = {"fields": "cls", "epochs": None, "batch_size": 10}


def scheduled(data, a, b, **options):
    return WebLoader({"a": Source(data["a"], weight=a), "b": Source(data["b"], weight=b)}, **ENDLESS | options)


@pytest.mark.parametrize("shuffle", [9, "all", Blocks(9, 9999)])
@pytest.mark.parametrize("world_size", [1, 2])
def test_weights_change_after_so_many_samples_of_all_ranks(data, shuffle, world_size):
    options = {"shuffle": shuffle, "world_size": world_size}
    ranks = [scheduled(data, {0: 4, 200: 0, 400: 1}, 1, rank=rank, **options) for rank in range(world_size)]
    steps = list(zip(*(islice(loader, 60 // world_size) for loader in ranks), strict=True))
    from_a = [sum(n < 1000 for n in labels(step)) for step in steps]
    assert from_a == [count * world_size for count in (8, 0, 5) for _ in range(20 // world_size)]


def test_a_schedule_goes_on_through_resizes_and_epochs_that_do_not_rewind(data):
    options = {"shuffle": Blocks(9, 9999), "streams": "ranks", "rewind": False, "batches": 2}
    seen, states = [], None
    for world_size in 3, 2, 5:
        ranks = [
            scheduled(data, {0: 1, 100: 0}, {0: 0, 100: 1}, rank=r, world_size=world_size, **options)
            for r in range(world_size)
        ]
        for loader in ranks if states else ():
            loader.load_state_dict(states)
        seen.append({n // 1000 for loader in ranks for n in labels(loader)})
        states = [loader.state_dict() for loader in ranks]
    assert seen == [{0}, {0}, {1}]


def test_a_schedule_needs_an_endless_loader(data):
    with pytest.raises(ValueError, match="epochs=None"):
        scheduled(data, {0: 1, 20: 0}, None, epochs=1)


@pytest.mark.parametrize("weight", [{5: 1}, {0: -1}, {0: 1, 2.5: 1}, {0: "1"}])
def test_a_wrong_schedule_is_refused(weight):
    with pytest.raises((ValueError, TypeError), match="weight"):
        Source("x.tar", weight=weight)


def recordings(ids):
    return (member for n in ids for member in ((f"{n}.bin", bytes([n]) * 9000), (f"{n}.cls", b"%d" % n)))


def clips(sample):
    return [{"start": start} for start in range(sample["cls"] % 2 * 20)]


@pytest.mark.parametrize("shuffle", [400, Blocks(40, 1)])
def test_expanded_samples_are_shuffled_and_fetched_once(web, shuffle):
    shards = make_shards(web.folder, [20, 20], members=recordings)
    facts("index", *shards, "-o", web.folder / "all.json", "--offsets", "--processes", 1)
    source = Source(f"{web.url}/all.json", expand=clips, select=lambda sample: sample["cls"] != 3)
    loader = MultiWebLoader(source, fields="__key__ bin start cls", shuffle=shuffle, batch_size=16, processes=1)
    batches = list(loader)
    rows = sorted((n, start, key, data[0]) for batch in batches for key, data, start, n in zip(*batch, strict=True))
    assert rows == [(n, start, f"{n}#{start}", n) for n in range(1, 40, 2) if n != 3 for start in range(20)]
    assert min(len(set(batch[-1])) for batch in batches[:-1]) >= 7 and loader.stats().filtered == 21
    assert sum(web.sent) < 40 * 11_500


def test_each_of_a_keys_rows_makes_a_sample(shards, tmp_path):
    rows = [{"key": f"{n:05d}", "txt": f"{n} part {part}"} for part in range(3) for n in range(90) if part <= n % 3]
    (table := tmp_path / "segments.json").write_text("\n".join(map(json.dumps, rows)))
    loader = WebLoader(Source(shards, join=table, expand="join"), fields="__key__ txt cls", shuffle=30)
    assert sorted(loader) == sorted((f"{r['key']}#{r['txt'][-1]}", r["txt"], int(r["key"])) for r in rows)
    assert loader.stats().unmatched == loader.stats().filtered == 10


def test_mistakes_with_expand_are_named(shards):
    with pytest.raises(ValueError, match="Blocks"):
        WebLoader(Source(shards, expand=clips), shuffle="all")
    with pytest.raises(ValueError, match="needs one joined table"):
        WebLoader(Source(shards, expand="join"))
    for function in dict, lambda sample: None, lambda sample: [sample], lambda sample: [{"__key__": "x"}]:
        for shuffle in 5, Blocks():
            with pytest.raises(SampleError, match="expand failed"):
                list(WebLoader(Source(shards, expand=function), shuffle=shuffle))


@pytest.mark.parametrize("shuffle", [0, "all"])
def test_several_joins_have_prefixes(data, shuffle):
    joins = {"Old": data["a", "shards"], "meta": data["a", "table"], "": data["a", "table"]}
    loader = WebLoader(Source(data["a"], join=joins), fields="cls old.txt? meta.txt? txt?", shuffle=shuffle)
    assert sorted(loader) == [(n, *[f"caption {n}" if n % 3 else None] * 3) for n in range(80)]
    assert loader.stats().unmatched == 27
    with pytest.raises(ValueError, match="on="):
        WebLoader(Source(data["a"], join=joins, on={"old": "name"}))


@pytest.mark.parametrize("shuffle", [20, "all", Blocks(20, 9999)])
@pytest.mark.parametrize("streams", [None, 1])
@pytest.mark.filterwarnings("ignore:With 1 streams")
def test_ranks_go_on_without_the_samples_of_a_spike(data, shuffle, streams):
    def ranks(states=None, **more):
        options = {"fields": "cls", "shuffle": shuffle, "batch_size": 4, "world_size": 2, "streams": streams} | more
        loaders = [WebLoader(data["counted a"], rank=rank, **options) for rank in range(2)]
        for loader in loaders if states else ():
            loader.load_state_dict(states)
        return loaders

    first = ranks()
    seen = [n for loader in first for n in labels(islice(loader, 3))]
    states = [loader.state_dict() for loader in first]
    bad = labels(islice(again := ranks(states)[1], 2))[4:]
    resumed = ranks(states, exclude=again.origins)
    seen += [n for loader in resumed for n in real_labels(loader)]
    assert sorted(seen) == sorted(set(range(80)) - set(bad)) and sum(loader.stats().filtered for loader in resumed) == 4


@pytest.mark.parametrize("options", [{}, {"batch_size": 3}, {"batch_size": 3, "batching": Buckets(len)}])
def test_a_bad_sample_that_is_excluded_raises_nothing(tmp_path, options):
    shard = write_tar(tmp_path / "x.tar", [(f"{n}.cls", b"?" if n == 4 else b"%d" % n) for n in range(7)])
    loader = WebLoader(shard, fields="cls", exclude={"4", "6"}, collate=list if options else None, **options)
    assert [n for item in loader for (n,) in (item if options else [item])] == [0, 1, 2, 3, 5]
    assert loader.stats().filtered == 2
    with pytest.raises(LoaderError, match="spin"):
        list(WebLoader(shard, fields="cls", exclude=list("0123456"), epochs=None, **options))


def test_mistakes_with_exclude_are_named(shards):
    for exclude in "00001", [1], (shards[0], "00001"), [("elsewhere.tar", "00001")], [(None, None)]:
        with pytest.raises((TypeError, ValueError), match="exclude"):
            WebLoader(shards, exclude=exclude)


def test_a_samples_seed_follows_from_its_own_name_and_pass(shards):
    def seeds(epoch=0, make=WebLoader, **options):
        loader = make(shards, map=lambda s: {"row": (s["cls"], s.seed, s.epoch)}, fields="row", epochs=2, **options)
        loader.set_epoch(epoch)
        return Counter(row for (row,) in loader)

    first = seeds()
    assert len({seed for _, seed, _ in first}) == 200 and first == seeds(make=MultiWebLoader, processes=1, shuffle=9)
    assert first == seeds(shuffle="all") == seeds(shuffle=Blocks(9, 9999))
    assert {epoch for *_, epoch in seeds(3)} == {3} and not first & seeds(seed=1)
    assert ShardDataset(shards, map=lambda s: {"row": (s["cls"], s.seed, s.epoch)})[7]["row"] in first


def test_a_sample_takes_alternatives_wherever_it_takes_a_field(shards):
    def answers(s):
        return {"found": (s["id;cls"], "jpg;png" in s, "a;b" in s, s.shape("jpg;PNG"), s.size("id;cls"))}

    assert next(iter(WebLoader(shards, map=answers)))["found"] == (0, True, False, (20, 20), 1)
