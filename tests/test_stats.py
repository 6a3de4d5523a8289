"""`stats()` counts, and names the slow stage."""

import time

import pytest
from servers import Web, serving

from webloader import MultiWebLoader, WebLoader

OPTIONS = {"fields": "cls", "batch_size": 10}


def test_counts_describe_the_latest_iteration(shards):
    loader = WebLoader(shards, fields="cls", batch_size=30)
    assert loader.stats().samples == 0
    list(loader), list(loader)
    stats = loader.stats()
    assert (stats.samples, stats.batches, stats.skipped, stats.padded, stats.dropped, stats.restarts) == (
        100,
        4,
        [],
        0,
        0,
        0,
    )
    assert all(stats.seconds[stage] > 0 for stage in ("read", "decode", "wait", "convert", "consumer"))
    assert str(stats).startswith("100 samples in 4 batches") and str(stats).endswith(
        f"{stats.bottleneck}. {stats.advice}"
    )


@pytest.mark.parametrize("processes", [0, 2])
class TestBottleneck:
    def test_a_slow_source(self, shards, processes):
        with serving(Web("/")) as web:
            web.latency = 1
            list(loader := MultiWebLoader(web.url + shards[0], processes=processes, **OPTIONS))
        assert loader.stats().bottleneck == "read" and "cache_dir" in loader.stats().advice

    def test_a_slow_transform(self, shards, processes):
        list(loader := MultiWebLoader(shards, transforms=lambda n: time.sleep(0.01), processes=processes, **OPTIONS))
        assert loader.stats().bottleneck == "decode" and "processes" in loader.stats().advice

    def test_a_slow_consumer(self, shards, processes):
        for _ in (loader := MultiWebLoader(shards, processes=processes, **OPTIONS)):
            time.sleep(0.07)
        assert loader.stats().bottleneck == "consumer" and "keeps up" in loader.stats().advice
