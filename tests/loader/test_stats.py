"""`stats()` counts, and names the slow stage."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from commands import facts
from helpers import eventually, make_shards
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


@pytest.mark.parametrize(("processes", "shuffle"), [(0, 0), (1, 0), (0, "all"), (2, "all")])
def test_traffic_is_what_the_server_saw(web, tmp_path, processes, shuffle):
    facts("index", *make_shards(tmp_path, [20, 20]), "-o", tmp_path / "all.json", "--offsets", "--processes", 1)
    options = {"fields": "png", "shuffle": shuffle, "processes": processes, "cache_dir": tmp_path / "cache"}
    loader = MultiWebLoader(f"{web.url}/all.json", **options)
    web.requests.clear(), web.sent.clear()
    web.faults = iter(["503"])
    list(loader)
    stats = loader.stats()
    # A refusal closes idle connections, so another request may fail before it reaches the server.
    assert stats.fetched == sum(web.sent) and 0 <= stats.requests - len(web.requests) < stats.retries
    list(loader), loader.close()
    checks = 0 if shuffle else 2  # of one byte each. An index holds its shards' versions.
    assert (loader.stats().fetched, loader.stats().requests) == (checks, checks) and loader.stats().cache_hits >= 2


def test_batches_that_wait_are_counted_while_the_loop_is_away(shards):
    with MultiWebLoader(shards, processes=1, queue_size=3, epochs=None, **OPTIONS) as loader:
        batches = iter(loader)
        assert eventually(lambda: next(batches) and (time.sleep(0.1) or loader.stats().ready >= 2))
        flat = loader.stats().as_dict()
        assert 2 <= flat["ready"] <= 3 and flat["samples"] == 10 * flat["batches"] and flat["seconds/decode"] > 0
        assert all(type(value) in (int, float) for value in flat.values())


@pytest.mark.parametrize("processes", [0, 1])
def test_an_outage_is_logged_and_named_while_it_lasts(web, tmp_path, processes, caplog, monkeypatch):
    class Impatient:
        """Thirty seconds are too long for a test, also in the reader."""

        def __reduce__(self):
            return exec, ("import webloader.storage.readahead as r; r.OUTAGE = 0.3",)

    monkeypatch.setattr("webloader.storage.readahead.OUTAGE", 0.3)
    make_shards(tmp_path, [20])
    web.faults, url = itertools.repeat("503"), f"{web.url}/shard-000.tar"
    loader = MultiWebLoader(f"{url}?token=secret", processes=processes, storage_options={"x": Impatient()}, **OPTIONS)
    with ThreadPoolExecutor(1) as thread:
        batches = thread.submit(list, loader)
        named, stats = (
            eventually(lambda: url in loader.stats().advice and "keeps waiting" in caplog.text),
            loader.stats(),
        )
        web.faults = iter(())
        assert named and "HTTP 503" in stats.advice and stats.retries > 1 and stats.seconds["wait"] > 0.3
        assert len(batches.result()) == 2 and "outage" not in loader.stats().advice
    assert caplog.text.count("keeps waiting") == 1 and "secret" not in caplog.text + stats.advice
