"""Every sample once, in an order that only the arguments decide."""

import random

import numpy as np
import pytest
from helpers import labels, make_manifest, make_shards, stream
from hypothesis import given, settings, strategies as st

from webloader import MultiWebLoader, RandomResizedCrop, WebLoader

SHUFFLED = {"fields": "png cls", "shuffle": 24, "batch_size": 7, "transforms": [RandomResizedCrop(8, flip=0.5), None]}


def just_labels(ids):
    return [(f"{n}.cls", b"%d" % n) for n in ids]


@pytest.mark.parametrize(("processes", "queue_size"), [(1, 1), (3, None)])
def test_stream_does_not_depend_on_worker_count(shards, processes, queue_size):
    assert sorted(labels(WebLoader(shards, **SHUFFLED))) == list(range(100))
    loader = MultiWebLoader(shards, processes=processes, queue_size=queue_size, **SHUFFLED)
    assert stream(loader) == stream(WebLoader(shards, **SHUFFLED))


def test_random_functions_repeat_even_if_they_import_torch_themselves(shards):
    def draw(_):
        import torch

        return random.random(), np.random.rand(), torch.rand(1).item()

    options = {"fields": "cls", "transforms": draw}
    expected = list(WebLoader(shards, **options))
    assert list(MultiWebLoader(shards, processes=1, **options)) == expected
    assert len({number for (draws,) in expected for number in draws}) == 300


def test_seed_and_epoch_choose_the_order(shards):
    loader = WebLoader(shards, **SHUFFLED)
    first, second = labels(loader), labels(loader)
    assert len({tuple(first), tuple(second), tuple(labels(WebLoader(shards, seed=1, **SHUFFLED)))}) == 3
    loader.set_epoch(1)
    assert labels(loader) == second
    loader.sampler.set_epoch(0)
    iter(loader)  # a spare one begins no epoch
    assert labels(loader) == first


def test_compression_does_not_change_the_order(tmp_path):
    plain, packed = (make_shards(tmp_path, [70, 5, 300], suffix, just_labels) for suffix in (".tar", ".tgz"))
    options = {"fields": "cls", "shuffle": 100, "batch_size": 9}
    assert labels(WebLoader(plain, **options)) == labels(WebLoader(packed, **options))


def test_shardshuffle_alone_keeps_each_shard_in_order(tmp_path):
    shards = make_shards(tmp_path, [4] * 10, members=just_labels)
    batches = [batch.tolist() for (batch,) in WebLoader(shards, fields="cls", shardshuffle=True, batch_size=4)]
    assert batches != sorted(batches) == np.arange(40).reshape(10, 4).tolist()


@pytest.mark.parametrize(("shuffle", "mixed"), [(256, 16), (1024, 64)])
def test_a_batch_mixes_many_shards(tmp_path, shuffle, mixed):
    shards = make_shards(tmp_path, [50] * 70, members=just_labels)
    batch = labels(WebLoader(shards, 1, fields="cls", shuffle=shuffle, batch_size=shuffle // 2))
    assert len({n // 50 for n in batch}) == mixed


def test_the_memory_bound_closes_a_window_early(tmp_path):
    shard = make_shards(tmp_path, [400], members=lambda ids: ((f"{n}.cls", b"%-999d" % n) for n in ids))
    with pytest.warns(
        RuntimeWarning, match="closes the shuffle window at 2. of 400 samples.*Raise max_memory"
    ) as caught:
        order = labels(WebLoader(shard, fields="cls", shuffle=400, batch_size=10, max_memory=56_000))
    assert len(caught) == 1
    assert order != sorted(order) == list(range(400))
    assert max(abs(place - n) for place, n in enumerate(order)) < 25  # half of the bound holds 20 samples


@settings(max_examples=60)
@given(
    counts=st.lists(st.integers(0, 30), min_size=1, max_size=20).filter(any),
    shuffle=st.sampled_from([0, 1, 5, 64]),
    batch_size=st.integers(1, 20),
    passes=st.integers(1, 3),
    world_size=st.integers(1, 4),
    counted=st.booleans(),
)
def test_each_pass_has_every_sample_once(tmp_path_factory, counts, shuffle, batch_size, passes, world_size, counted):
    shards = make_shards(tmp_path_factory.mktemp("order"), counts, members=just_labels)
    urls = make_manifest(shards, counts) if counted else shards
    options = {"fields": "cls", "shuffle": shuffle, "batch_size": batch_size, "epochs": passes, "uneven": "allow"}
    seen = []
    for rank in range(world_size):
        loader = WebLoader(urls, rank=rank, world_size=world_size, **options)
        batches = list(loader)
        assert all(len(batch) == batch_size for (batch,) in batches[:-1])
        assert not counted or len(loader) == len(batches)
        seen += labels(batches)
    assert sorted(seen) == sorted(list(range(sum(counts))) * passes)
    if world_size == 1:
        assert sorted(seen[: sum(counts)]) == list(range(sum(counts)))
