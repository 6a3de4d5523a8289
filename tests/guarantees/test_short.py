"""uneven="short": all ranks take as many steps, and every row is a real one."""

import json
from itertools import islice

import numpy as np
import pytest
from helpers import described, labels, make_manifest, make_shards, script, torchrun

from webloader import LoaderError, MultiWebLoader, StateError, WebLoader

TENS = {"fields": "cls", "batch_size": 10}


def counted(folder, *counts):
    return make_manifest(make_shards(folder, counts, members=described), counts)


def ranks(urls, world_size, **options):
    return [WebLoader(urls, rank=rank, world_size=world_size, **TENS | options) for rank in range(world_size)]


@pytest.mark.parametrize(
    ("samples", "sizes"), [(41, [[10, 10, 1], [10, 1, 9]]), (42, [[10, 10, 1]] * 2), (3, [[2], [1]])]
)
def test_a_rank_that_runs_short_spreads_its_last_rows(tmp_path, samples, sizes):
    loaders = ranks(counted(tmp_path, 2, samples - 2), 2)
    batches = [[batch.tolist() for (batch,) in loader] for loader in loaders]
    assert [list(map(len, own)) for own in batches] == sizes and {len(loader) for loader in loaders} == {len(sizes[0])}
    assert [label for own in batches for batch in own for label in batch] == list(range(samples))
    assert [loader.stats().padded for loader in loaders] == [0, 0]


def test_collate_and_workers_see_the_spread_batches(tmp_path):
    options = {"rank": 1, "world_size": 2, "processes": 2, "collate": lambda rows: {"sum": sum(n for (n,) in rows)}}
    with MultiWebLoader(counted(tmp_path, 41), **TENS, **options) as loader:
        assert [batch["sum"] for batch in loader] == [sum(range(21, 31)), 31, sum(range(32, 41))]


def test_a_batch_has_no_rows_only_when_there_are_none_to_spread(tmp_path):
    fields = {"label": "cls", "key": "__key__", "tokens": "npy"}
    _, loader = ranks(counted(tmp_path, 3), 2, fields=fields, batch_size=1, converters="torch")
    first, empty = loader
    assert (first["key"], empty["key"], empty["label"].shape, empty["tokens"].ndim) == (["00002"], [], (0,), 2)
    assert (loader.origins, loader.padding, loader.stats().samples) == ([], 0, 1)


def test_a_batch_that_cannot_be_emptied_is_refused(tmp_path):
    with pytest.raises(LoaderError, match=r'cannot make an empty set.*uneven="allow"'):
        list(ranks(counted(tmp_path, 3), 2, batch_size=1, collate=set)[1])


def test_single_samples_are_never_repeated(tmp_path):
    assert [list(own) for own in ranks(counted(tmp_path, 3), 2, batch_size=None)] == [[(0,), (1,)], [(2,)]]


@pytest.mark.filterwarnings("ignore:With .* streams on")
def test_ranks_that_share_streams_count_what_is_left_out_once(tmp_path):
    loaders = ranks(counted(tmp_path, 30, 33), 3, streams=2, exclude=["00001", "00040"], partial_batches=False)
    assert sum(len(labels(loader)) for loader in loaders) == 60
    assert [sum(getattr(loader.stats(), name) for loader in loaders) for name in ("filtered", "dropped")] == [2, 1]


def test_a_shuffled_loader_pads(tmp_path):
    assert [len(labels(own)) for own in ranks(counted(tmp_path, 41), 2, shuffle=20)] == [30, 30]


@pytest.mark.filterwarnings("ignore:With .* streams on")
@pytest.mark.parametrize("before", ["pad", None])
@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_state_from_any_step_goes_on_with_only_real_rows(tmp_path, before, world_size, steps):
    urls, seen, states = counted(tmp_path, 20, 21), [], []
    for loader in ranks(urls, 2, uneven=before):
        seen += [n for (batch,) in islice(loader, steps) for n in batch[: len(batch) - loader.padding].tolist()]
        states.append(json.loads(json.dumps(loader.state_dict())))
    for loader in ranks(urls, world_size):
        loader.load_state_dict(states)
        loader.set_epoch(0)
        seen += labels(loader)
    assert sorted(seen) == list(range(41))


def test_the_batch_size_cannot_change_while_rows_are_being_spread(tmp_path):
    loaders = ranks(urls := counted(tmp_path, 41), 2)
    states = [(list(islice(loader, 2)), loader.state_dict())[1] for loader in loaders]
    with pytest.raises(StateError, match="spreading their last rows"):
        ranks(urls, 2, batch_size=5)[1].load_state_dict(states)


def test_rows_that_were_held_back_come_after_an_error_that_passes(tmp_path):
    urls, seen = make_shards(tmp_path, [30, 23], members=described), []
    failing = WebLoader(urls, streams=2, transforms=lambda n: n // (n != 25), **TENS)
    with pytest.raises(LoaderError, match="00025"):
        for batch in failing:
            seen, state = seen + labels([batch]), failing.state_dict()
    (mended := WebLoader(urls, **TENS)).load_state_dict(state)
    assert sorted(seen + labels(mended)) == list(range(53))


def test_they_come_too_where_the_counts_promised_more_steps(tmp_path):
    urls, bad = counted(tmp_path, 31, 31), {1, *range(32, 38)}
    options = {"errors": "skip", "transforms": lambda n: n // (n not in bad)}
    loaders = ranks(urls, 2, **options)
    seen = labels(batch for loader in loaders for batch in islice(loader, 2))
    (alone := WebLoader(urls, **TENS | options)).load_state_dict([loader.state_dict() for loader in loaders])
    assert sorted(seen + labels(alone)) == sorted(set(range(62)) - bad)


@pytest.mark.parametrize("errors", ["raise", "skip"])
def test_ranks_that_know_no_counts_agree_on_it_between_collectives(tmp_path, errors):
    options = TENS | {"errors": errors}
    code = f"""
        import json, torch, torch.distributed as dist
        from webloader import MultiWebLoader
        dist.init_process_group("gloo")
        loader = MultiWebLoader({make_shards(tmp_path, [71, 12], members=described)}, processes=1, **{options})
        for epoch in range(2):
            steps = []
            for (batch,) in loader:
                dist.all_gather_object(both := [None, None], batch.tolist())
                steps.append(both)
        if dist.get_rank() == 0:
            print(json.dumps(steps))
        dist.destroy_process_group()
    """
    steps = json.loads(torchrun(2, script(tmp_path, code)[1]).stdout.splitlines()[-1])
    assert [len(second) for _, second in steps] == [2, 1, 1, 1, 1, 1, 1, 4]
    assert np.concatenate([step[rank] for rank in range(2) for step in steps]).tolist() == list(range(83))
