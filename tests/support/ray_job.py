"""Run by test_ray.py, with only loopback. The driver's node has no core for workers, and a second node has four."""

import json
import os
import signal
import subprocess
import sys
import time
from itertools import islice

import psutil
import pytest
import ray
from commands import command, facts
from helpers import ROOT, SAMPLE, alive, eventually, labels, make_shards, run, script, stream, torchrun, write_tar
from isolated import check_isolated
from jobs import BLOCKS, PLAIN, build
from ray.cluster_utils import Cluster

from webloader import MultiWebLoader, RandomResizedCrop, SampleError, WebLoader, WorkerError
from webloader.ray import Workers
from webloader.ray.pool import on_every_core

OPTIONS = {"fields": "png cls", "batch_size": 8, "shuffle": 30, "transforms": [RandomResizedCrop(64), None]}
LABELS = {"fields": "cls", "batch_size": 10}
NODE = {"num_cpus": 4, "object_store_memory": 100 << 20}


def actors():
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            found += [process] * process.cmdline()[0].startswith("ray::Actor")
        except (psutil.Error, IndexError):
            continue
    return found


@pytest.fixture(scope="module")
def cluster():
    check_isolated()
    failures = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 4}
    head = {**NODE, "num_cpus": 0, "include_dashboard": False, "_system_config": failures}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    cluster.add_node(**NODE)
    os.environ["RAY_ADDRESS"] = cluster.address
    yield cluster
    ray.shutdown()
    cluster.shutdown()


@pytest.fixture(autouse=True)
def no_worker_is_left():
    yield
    assert eventually(lambda: not actors(), 20)


def test_no_cluster_is_an_error_and_none_is_started(shards, monkeypatch):
    check_isolated()
    for address in "auto", "127.0.0.1:9", "local":
        monkeypatch.setenv("RAY_ADDRESS", address)
        with pytest.raises(WorkerError, match="ray start"):
            list(MultiWebLoader(shards, processes=Workers(1)))
    assert not ray.is_initialized() and not psutil.Process().children()
    for count, options, name in (0, {}, "count"), (1, {"max_restarts": 1}, "max_restarts"), (1, {"cpus": 1}, "cpus"):
        with pytest.raises(ValueError, match=name):
            Workers(count, **options)


def test_a_failure_to_connect_leaves_the_handler_of_sigterm(cluster, shards, monkeypatch):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "not JSON")  # ray.init reads it after it has set its own handler
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(WorkerError, match="JSONDecodeError"):
        list(MultiWebLoader(shards, processes=Workers(1)))
    assert signal.getsignal(signal.SIGTERM) is handler


def test_batches_are_the_same_and_writable_and_a_state_moves(cluster, shards):
    expected, local = stream(WebLoader(shards, **OPTIONS)), WebLoader(shards, **OPTIONS)
    list(islice(local, 3))
    with MultiWebLoader(shards, processes=Workers(2), **OPTIONS) as loader:
        loader.load_state_dict(local.state_dict())
        batches = list(islice(loader, 5))
        local.load_state_dict(loader.state_dict())
        assert stream(batches) + stream(local) == expected[3:]
        batches[0][0][...] = 0
        assert stream(loader) == stream(local) and loader.stats().processes == 2


def test_batches_arrive_in_the_layout_that_torch_wants(cluster, shards):
    with MultiWebLoader(shards, processes=Workers(1), converters="torch", **OPTIONS) as loader:
        batches = list(loader)
    assert stream(batches) == stream(WebLoader(shards, converters="torch", **OPTIONS)) and batches[0][0].is_contiguous()


def test_a_mix_of_compressed_shards_with_joins_bad_samples_and_packing(cluster, data):
    job = PLAIN | {"kind": "pack", "mixed": True, "suffix": ".tgz", "shuffle": BLOCKS, "errors": "skip", "join": "both"}
    with build(data, job, MultiWebLoader, processes=Workers(1), pipeline=None, transforms=None, map=None) as loader:
        assert stream(loader) == stream(build(data, job, transforms=None, map=None))


def test_workers_need_neither_the_drivers_files_nor_its_environment(cluster, web, tmp_path, monkeypatch):
    (hidden := tmp_path / "hidden").mkdir()
    local = [*make_shards(hidden, [20]), *make_shards(hidden, [20], ".tgz", first=20)]
    facts("index", *make_shards(tmp_path, [20], first=40), "-o", tmp_path / "all.json", "--offsets", "--processes", 1)
    monkeypatch.setenv("DRIVERS_SECRET", "1")

    def guarded(sample, folder=str(hidden)):
        def refuse(event, arguments):
            assert not (event == "open" and folder in str(arguments[0]))

        assert "DRIVERS_SECRET" not in os.environ
        sys.addaudithook(refuse)
        return sample

    sources, headers = {"here": local, "there": f"{web.url}/all.json"}, {"headers": {"X-Token": "1"}}
    options = {"fields": "png cls", "shuffle": "all", "batch_size": 6, "storage_options": headers}
    with MultiWebLoader(sources, processes=Workers(1), map=guarded, **options) as loader:
        web.requests.clear()
        found = stream(loader)
        assert loader.stats().requests == len(web.requests) > 5 and all(sent["X-Token"] for _, sent in web.requests)
        assert found == stream(WebLoader(sources, **options))


@pytest.mark.parametrize(("fault", "cause"), [(lambda: os._exit(3), "status 3"), (lambda: time.sleep(99), "timeout")])
def test_a_sample_that_ends_or_stalls_its_worker_is_named(cluster, shards, fault, cause):
    options = {"transforms": lambda n: fault() if n == 42 else n, "timeout": 1, **LABELS}
    with MultiWebLoader(shards, processes=Workers(1), errors="skip", **options) as loader:
        assert labels(loader) == [n for n in range(100) if n != 42]
        (error,) = loader.stats().skipped
        assert type(error) is SampleError and error.key == "00042" and cause in str(error)
        assert loader.stats().restarts == 3


def test_too_few_resources_and_a_missing_module_are_named(cluster, shards, tmp_path, monkeypatch):
    with pytest.raises(WorkerError, match=r"room for 0 of 2 workers.*'decoder': 1"):
        list(MultiWebLoader(shards, processes=Workers(2, resources={"decoder": 1}), timeout=2))
    (tmp_path / "only_here.py").write_text("def transform(n): return n")
    monkeypatch.syspath_prepend(tmp_path)
    loader = MultiWebLoader(shards, processes=Workers(1), transforms=__import__("only_here").transform)
    with loader, pytest.raises(WorkerError, match=r"only_here.*imported"):
        list(loader)


def test_a_driver_keeps_its_handler_of_sigterm_and_no_actor_outlives_it(cluster, shards, tmp_path):
    """The driver speaks through files, since Ray writes the cluster's news to its output at any time."""
    code = f"""
        import pathlib, signal, time, webloader
        signal.signal(signal.SIGTERM, lambda *_: pathlib.Path("handled").touch())
        batches = iter(webloader.MultiWebLoader({shards}, processes=webloader.ray.Workers(1)))
        next(batches)
        pathlib.Path("reading").touch()
        while True:
            time.sleep(0.1)
    """
    with subprocess.Popen(script(tmp_path, code), cwd=tmp_path) as driver:
        try:
            assert eventually((tmp_path / "reading").exists, 100)
            (actor,) = actors()
            family = [actor, *actor.children()]
            driver.terminate()
            assert eventually((tmp_path / "handled").exists) and driver.poll() is None
        finally:
            driver.kill()
    assert len(family) == 2
    assert eventually(lambda: not any(map(alive, family)), 20)


def test_index_and_check_on_the_cluster_say_what_they_say_here(cluster, tmp_path, monkeypatch):
    def with_news(*arguments):
        print("A node has joined.")  # as Ray's threads may at any time
        return on_every_core(*arguments)

    monkeypatch.setattr("webloader.ray.pool.on_every_core", with_news)
    shards = [
        *make_shards(tmp_path, [9, 7], ".tgz"),
        write_tar(tmp_path / "bad.tar", [("0.png", b"?"), ("1.cls", b"1")]),
    ]
    ray_options = "--ray", cluster.address, "--processes", 2
    assert facts("index", *shards, "-o", tmp_path / "all.json", "--offsets", *ray_options)["samples"] == 18
    assert len(WebLoader(tmp_path / "all.json", shuffle="all")) == 18
    there, here = (command("check", tmp_path / "all.json", "--json", *more) for more in (ray_options, ()))
    assert there[:2] == here[:2] and here[0] == len(json.loads(here[1])["errors"]) == 1
    assert "A node has joined." in there[2]


def test_the_example_under_torchrun(cluster, tmp_path):
    output = torchrun(2, ROOT / "examples/ray_torchrun.py", SAMPLE, cwd=tmp_path, timeout=120).stdout
    assert "90 samples" in output


def test_the_example_under_ray_train_goes_on_from_its_checkpoint(cluster, tmp_path):
    output = run(sys.executable, ROOT / "examples/ray_train.py", SAMPLE, tmp_path, cwd=tmp_path, timeout=200).stdout
    assert "90 samples, of which 90 differ, in 2 attempts" in output


def test_a_dead_actor_a_frozen_one_and_a_dead_node_cost_only_time(cluster, shards, monkeypatch):
    monkeypatch.setattr("webloader.ray.pool._LEAST_SILENCE", 3)
    doomed = cluster.add_node(**NODE | {"num_cpus": 1}, resources={"decoder": 1})
    cluster.add_node(**NODE | {"num_cpus": 2}, resources={"decoder": 2})
    options, seen = OPTIONS | {"epochs": 8}, []
    with MultiWebLoader(shards, processes=Workers(3, resources={"decoder": 1}), timeout=3, **options) as loader:
        for step, batch in enumerate(loader):
            seen += stream([batch])
            if step in (5, 25):
                max(actors(), key=lambda actor: -actor.create_time()).send_signal(
                    signal.SIGKILL if step == 5 else signal.SIGSTOP
                )
            elif step == 50:
                cluster.remove_node(doomed, allow_graceful=False)
        assert seen == stream(WebLoader(shards, **options)) and loader.stats().restarts >= 2
