"""Short epochs that go on through the data, and the warning for those that do not."""

import itertools
import json

import pytest
from helpers import described, labels, make_shards, workers

from webloader import MultiWebLoader, WebLoader

SHORT = {"fields": "cls", "batch_size": 5, "shuffle": 20, "epochs": None, "batches": 8}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("rewind"), [40] * 10, ".tgz", described)


def endless(shards, steps):
    return labels(WebLoader(shards, **SHORT | {"batches": steps}))


@pytest.mark.parametrize("processes", [0, 2])
def test_each_iteration_goes_on_where_the_last_one_stopped_and_opens_no_shard_again(shards, processes, caplog):
    with MultiWebLoader(shards, rewind=False, processes=processes, verbose=True, **SHORT) as loader:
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
    first, second = (WebLoader(shards, rewind=False, **SHORT) for _ in range(2))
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


def test_short_epochs_that_keep_to_the_heads_of_shards_warn(shards):
    loader = WebLoader(shards, **SHORT)
    list(loader)
    with pytest.warns(RuntimeWarning, match=r"only their first samples ever come.*rewind=False"):
        list(loader)
    for options in {"batches": 90}, {"shuffle": 0}:
        list(loader := WebLoader(shards, **SHORT | options)), list(loader)


def test_a_finite_loader_cannot_go_on(shards):
    with pytest.raises(ValueError, match=r"rewind=False.*epochs=None"):
        WebLoader(shards, rewind=False)
