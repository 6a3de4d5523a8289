"""A state of any release delivers each unread sample once."""

import contextlib
import json
import logging
import lzma
from collections import Counter

import pytest
from helpers import ROOT
from stopped_runs import RUNS, advance, write_shards

POINTS = json.loads(lzma.decompress((ROOT / "tests/legacy/fixtures/stopped-runs.json.xz").read_bytes()))
ALL = [100 * shard + n for shard in range(7) for n in range(14 + 5 * shard)]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(scope="module", autouse=True)
def among_the_shards(tmp_path_factory):
    logging.disable()
    with contextlib.chdir(tmp_path_factory.mktemp("stopped")):
        write_shards()
        yield
    logging.disable(logging.NOTSET)


def expected(name):
    if "end marks" in name:  # the first release lost the last sample of such a shard
        return [n for n in ALL if n + 1 in ALL]
    if "wildcard" in name:
        return [n for n in ALL if n % 100 % 9 != 4]
    return [n for n in ALL for _ in range(n % 3 if "items" in name else 2 if "two passes" in name else 1)]


@pytest.mark.parametrize("name", [name for name in RUNS if name != "short buckets"])
@pytest.mark.parametrize("ranks", ["the same", "others"])
def test_each_unread_sample_comes_once_also_after_a_second_stop(name, ranks):
    for point in POINTS[name]:
        world_size = RUNS[name][1] + (ranks == "others")
        seen, states = advance(name, world_size, point["states"], 1)
        seen += advance(name, RUNS[name][1], states, None)[0]
        assert Counter(point["seen"] + seen) == Counter(expected(name))


def test_ranks_that_shared_a_stream_of_buckets_repeat_nothing():
    for point in POINTS["short buckets"][:3]:
        seen = point["seen"] + advance("short buckets", 3, point["states"], 2)[0]
        assert len(set(seen)) == len(seen) > len(point["seen"])
