import gc
import multiprocessing
import os
import signal
import sys
from contextlib import suppress

import pytest
from helpers import make_shards, own_processes
from servers import Web, serving

with suppress(ImportError):  # the CUDA tests run without it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "quick", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
    )
    settings.load_profile("quick")

# Nothing may leave this machine: no proxy, no real credentials, no metadata service.
for name in [name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("AWS_")]:
    del os.environ[name]
os.environ |= {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_GCE_CHECK": "true",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "OMP_NUM_THREADS": "1",
}

# A shell starts background jobs with SIGINT ignored. Children inherit that, unless a handler is set here.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_make_parametrize_id(val):
    return "bytes" if isinstance(val, bytes) else None


def pytest_collection_modifyitems(items):
    """The longest tests start first, so that none is left to run alone at the end."""
    items.sort(key=lambda item: item.get_closest_marker("timeout") is None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def no_worker_is_left():
    yield
    # Left to the collector, each of a DataLoader's workers holds up some thread of a later test for five seconds.
    assert not multiprocessing.active_children()
    assert sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_FIFO  # which would starve later tests
    if own_processes():
        gc.collect()  # a caught exception's traceback may still refer to the loader
        assert not own_processes()


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    """Samples 0 to 99 in five plain shards, one of them empty."""
    return make_shards(tmp_path_factory.mktemp("shards"), [30, 7, 0, 41, 22])


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """The sources of `jobs`."""
    from jobs import make_data

    return make_data(tmp_path_factory.mktemp("jobs"))


@pytest.fixture
def web(tmp_path):
    with serving(Web(tmp_path)) as server:
        yield server


@pytest.fixture(params=[".tar", ".tgz"])
def suffix(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param
