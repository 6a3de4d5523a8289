"""Short epochs go on through the data."""

import itertools
import json

import pytest
from helpers import described, labels, make_manifest, make_shards, script, torchrun, workers

from webloader import MultiWebLoader, Source, StateError, WebLoader

SHORT = {"fields": "cls", "batch_size": 5, "shuffle": 20, "epochs": None, "batches": 8}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("rewind"), [40] * 10, ".tgz", described)


def endless(shards, steps):
    return labels(WebLoader(shards, **SHORT | {"batches": steps}))


@pytest.mark.parametrize("processes", [0, 2])
def test_each_iteration_goes_on_where_the_last_one_stopped_and_opens_no_shard_again(shards, processes, caplog):
    with MultiWebLoader(shards, processes=processes, verbose=True, **SHORT) as loader:
        seen = []
        for epoch in range(10):
            seen += labels(loader)
            assert (loader.state_dict()["epoch"], loader.stats().samples, len(loader)) == (epoch, 40, 8)
    assert sorted(seen) == list(range(400))
    assert sum("opening" in line for line in caplog.messages) <= 20  # this pass, and the start of the next
    assert seen == endless(shards, 80)


def test_a_loop_that_is_left_early_or_closed_loses_nothing(shards):
    loader, seen = MultiWebLoader(shards, rewind=False, processes=1, multi_pipe=ahead, **SHORT), []
    for epoch, steps in enumerate([3, 8, 7, 8, 0, 8]):
        loader.set_epoch(epoch)
        seen += labels(itertools.islice(loader, steps))
        if epoch == 3:
            loader.close()
    assert seen == endless(shards, 34)
    del loader
    assert not workers()


def ahead(batches):
    for batch, _ in itertools.pairwise(itertools.chain(batches, [None])):
        yield batch


@pytest.mark.parametrize("step", [3, 8, 11, 16])
def test_a_state_from_any_epoch_goes_on(shards, step):
    first, second = (WebLoader(shards, **SHORT) for _ in range(2))
    seen = labels(itertools.islice(itertools.chain(first, first), step))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    while len(seen) < 120:
        seen += labels(second)
    assert seen == endless(shards, 24) and second.state_dict()["epoch"] == 2


def test_a_function_that_changes_between_epochs_reaches_the_workers(shards):
    offset = [0]
    with MultiWebLoader(shards, rewind=False, processes=1, transforms=lambda n: n + offset[0], **SHORT) as loader:
        first = labels(loader)
        offset[0] = 1000
        assert first + [n - 1000 for n in labels(loader)] == endless(shards, 16)


@pytest.mark.parametrize("options", [{"rewind": True}, {"epochs": 1}], ids=str)
def test_an_unshuffled_loader_starts_again_if_it_is_finite_or_told_to(shards, options):
    loader = WebLoader(shards, **SHORT | {"shuffle": 0} | options)
    assert labels(loader) == labels(loader) == list(range(40))


@pytest.mark.parametrize("shuffle", [20, True])
@pytest.mark.parametrize("world_size", [1, 2])
def test_a_shuffled_loader_that_batches_cuts_short_goes_on_into_its_next_order(shards, shuffle, world_size):
    options = SHORT | {"epochs": 1, "shuffle": shuffle, "batches": 30 // world_size, "world_size": world_size}
    ranks = [WebLoader(make_manifest(shards, [40] * 10), rank=rank, **options) for rank in range(world_size)]
    epochs = [list(zip(*ranks, strict=True)) for _ in range(6)]
    assert {len(steps) for steps in epochs} == {len(ranks[0])} == {30 // world_size}
    seen = labels(batch for steps in epochs for step in steps for batch in step)
    assert sorted(seen[:400]) == sorted(seen[400:800]) == list(range(400)) and seen[:400] != seen[400:800]


@pytest.mark.parametrize("step", [30, 70, 80, 81, 90, 100])
def test_such_a_loader_resumes_on_either_side_of_an_orders_end(shards, step):
    first, second, unbroken = (WebLoader(shards, **SHORT | {"epochs": 1, "batches": 30}) for _ in range(3))
    seen = labels(itertools.islice(itertools.chain(*[first] * 5), step))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    while len(seen) < 750:
        seen += labels(second)
    assert seen == labels(itertools.chain(*[unbroken] * 5))


@pytest.mark.parametrize("shuffle", [0, 20])
def test_a_fresh_loader_at_a_later_epoch_is_where_the_earlier_ones_would_have_left_it(shards, shuffle):
    fresh, unbroken = (WebLoader(shards, **SHORT | {"shuffle": shuffle}) for _ in range(2))
    fresh.set_epoch(5)
    with pytest.warns(RuntimeWarning, match="reads past 40 batches"):
        assert labels(fresh) + labels(fresh) == labels(itertools.chain(*[unbroken] * 7))[200:]


def test_a_finite_loader_cannot_go_on(shards):
    with pytest.raises(ValueError, match=r"rewind=False.*epochs=None"):
        WebLoader(shards, rewind=False)


def ranks(urls, world_size, states=None, **options):
    loaders = [WebLoader(urls, rank=rank, world_size=world_size, **SHORT | options) for rank in range(world_size)]
    for loader in loaders if states else ():
        loader.load_state_dict(states)
    return loaders


@pytest.mark.filterwarnings("ignore:With .* streams on")
@pytest.mark.parametrize("shuffle", [20, True])
@pytest.mark.parametrize(("before", "after", "step"), [(1, 2, 8), (2, 1, 8), (2, 1, 7), (2, 1, 3)])
def test_a_finite_order_goes_on_across_a_resize(shards, shuffle, before, after, step):
    urls, options = make_manifest(shards, [40] * 10), {"epochs": 1, "shuffle": shuffle}
    loaders = ranks(urls, before, **options)
    seen = labels(batch for loader in loaders for batch in itertools.islice(loader, step))
    loaders = ranks(urls, after, [loader.state_dict() for loader in loaders], **options)
    while len(seen) < 400:
        seen += labels(batch for step in zip(*loaders, strict=True) for batch in step)
    assert sorted(seen[:400]) == list(range(400))


@pytest.mark.filterwarnings("ignore:With .* streams on")
def test_the_length_holds_where_a_resize_makes_the_order_shorter_than_batches(shards):
    urls, options = make_manifest(shards, [40] * 10), {"epochs": 1, "batches": 60}
    list(first := WebLoader(urls, **SHORT | options)), list(first)
    loader, _ = ranks(urls, 2, first.state_dict(), **options)
    assert [len(list(loader)) for _ in range(3)] == [len(loader)] * 3 == [40] * 3


@pytest.mark.parametrize("epoch", [5, 13])
@pytest.mark.parametrize("counted", [True, False])
def test_a_fresh_finite_loader_catches_up_too(tmp_path, epoch, counted):
    urls = make_shards(tmp_path, [200] * 2, members=described)
    urls = make_manifest(urls, [200] * 2) if counted else urls
    fresh, unbroken = (WebLoader(urls, **SHORT | {"epochs": 1}) for _ in range(2))
    fresh.set_epoch(epoch)
    with pytest.warns(RuntimeWarning, match="reads past"):
        assert labels(fresh) == labels(itertools.chain(*[unbroken] * (epoch + 1)))[-40:]


def test_no_rank_starts_afresh_for_want_of_its_state(shards):
    def mix(weight):
        return {"a": Source(shards[:6], weight=weight), "b": shards[6:]}

    list(first := ranks(mix(1), 2)[0])
    with pytest.raises(StateError, match="every rank"):
        ranks(mix(3), 2)[1].load_state_dict(first.state_dict())


@pytest.mark.filterwarnings("ignore:To begin at epoch")
def test_ranks_that_are_in_different_orders_start_afresh_on_a_resize(tmp_path):
    urls = make_shards(tmp_path, [60, 20], members=described)
    options = {"epochs": 1, "batches": 3, "uneven": "allow", "streams": 2}
    states = [(list(loader), list(loader), loader.state_dict())[-1] for loader in ranks(urls, 2, **options)]
    (resumed,), (fresh,) = ranks(urls, 1, states, **options), ranks(urls, 1, **options)
    fresh.set_epoch(2)
    assert labels(resumed) == labels(fresh)


def test_with_a_group_loops_may_be_left_and_what_is_dropped_is_counted(tmp_path):
    code = f"""
        import itertools, warnings, torch.distributed as dist
        from webloader import WebLoader
        dist.init_process_group("gloo")
        warnings.simplefilter("ignore")
        rank, urls = dist.get_rank(), {make_shards(tmp_path, [71, 22], members=described)}
        options = dict(fields="cls", batch_size=5, shuffle=20, timeout=30)

        endless = WebLoader(urls, epochs=None, **options)
        assert [len(list(itertools.islice(endless, 3 + rank))) for _ in range(2)] == [3 + rank] * 2

        dropping = WebLoader(urls, 3, uneven="drop", **options)
        list(dropping), list(dropping)
        dist.all_gather_object(dropped := [0, 0], dropping.stats().dropped)
        assert sum(dropped) == 93 - 40

        left = WebLoader(urls, 9, uneven="drop", **options | dict(batch_size=1))
        list(left)
        assert len(list(itertools.islice(left, 1 if rank else None))) < 9
        dist.barrier()
        dist.destroy_process_group()
    """
    torchrun(2, script(tmp_path, code)[1])
