"""Short epochs go on through the data."""

import itertools
import json

import pytest
from helpers import described, labels, make_manifest, make_shards, workers

from webloader import MultiWebLoader, WebLoader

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
