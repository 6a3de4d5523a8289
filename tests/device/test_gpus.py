"""Which GPU is used, on which stream, and how often the host waits. Stand-ins test what they can without one."""

import threading
import warnings

import numpy as np
import pytest
import torch
from helpers import run, script

from webloader import AsyncDataLoader, Pipeline, async_gpu_transfer, fn, sync_gpu_transfer, to_tensor_generator, totorch
from webloader.device import devices

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.fixture
def local_rank_one(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    devices._warn_once.cache_clear()


def pretend(monkeypatch, module, **results):
    for name, result in results.items():
        monkeypatch.setattr(module, name, lambda result=result: result)


@pytest.mark.parametrize(
    ("device", "count", "current", "warns"),
    [(None, 2, 0, True), ("cuda", 2, 0, True), ("cuda:0", 2, 0, False), (None, 2, 1, False), (None, 1, 0, False)],
)
def test_a_rank_that_never_chose_its_gpu_is_warned_once(monkeypatch, local_rank_one, device, count, current, warns):
    found = {"current_accelerator": torch.device("cuda"), "device_count": count, "current_device_index": current}
    pretend(monkeypatch, torch.accelerator, is_available=True, **found)
    async_gpu_transfer(device)  # a trainer may still choose
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert devices.find_device(device) == devices.find_device(device) == torch.device("cuda", current)
    assert ["set_device_index(1)" in str(warning.message) for warning in caught] == [True] * warns


@pytest.mark.cuda
@two_gpus
def test_a_rank_on_the_first_gpu_is_warned_and_one_on_its_own_is_not(local_rank_one):
    with torch.cuda.device(1):
        assert next(async_gpu_transfer()([np.ones(1)])).device.index == 1
    with pytest.warns(RuntimeWarning, match="set_device_index"):
        assert next(async_gpu_transfer()([np.ones(1)])).device.index == 0


def test_every_thread_starts_on_the_callers_gpu(monkeypatch):
    selected, seen = threading.local(), []
    pretend(monkeypatch, torch.cuda, is_initialized=True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(selected, "index", 0))
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(selected, "index", index))

    def note(*_):
        seen.append((threading.current_thread(), torch.cuda.current_device()))
        return np.ones(1)

    torch.cuda.set_device(3)
    list(to_tensor_generator(map(note, [0])))
    with AsyncDataLoader(lambda size: [note, note()], 2) as loader:
        next(loader)
    pipe = Pipeline(1)
    pipe.set_outputs(fn.python_function(fn.external_source([np.ones(1)]), function=note))
    pipe.run()
    assert [index for _, index in set(seen)] == [3] * 4


@pytest.mark.cuda
@two_gpus
@pytest.mark.parametrize("choice", ["torch.cuda.set_device(1); device = 'cuda'", "device = 'cuda:1'"])
def test_nothing_creates_a_context_on_another_gpu(tmp_path, choice):
    code = f"""
        import numpy as np, torch
        from webloader import *
        {choice}
        batches = [np.ones((2, 3))] * 4
        list(sync_gpu_transfer(device)(batches)), list(async_gpu_transfer(device)(batches))
        list(to_tensor_generator(batches, device))
        with AsyncDataLoader(lambda size: batches, 4, device) as loader:
            next(loader)
        pipe = Pipeline(2, device_id=1)
        pipe.set_outputs(fn.python_function(fn.external_source(batches, device="gpu"), function=torch.neg))
        list(pipe)
        print([torch._C._cuda_hasPrimaryContext(index) for index in (0, 1)])
    """
    assert run(*script(tmp_path, code)).stdout == "[False, True]\n"


@pytest.mark.cuda
def test_a_batch_that_is_still_being_made_on_a_side_stream_is_awaited():
    def source():
        for n in range(4):
            batch = torch.zeros(100_000, device="cuda")
            torch.cuda._sleep(20_000_000)
            yield batch.add_(n)

    batches = async_gpu_transfer()(source())
    for n in range(4):
        with torch.cuda.stream(torch.cuda.Stream()):
            assert next(batches).unique().tolist() == [n]


@pytest.mark.cuda
@pytest.mark.parametrize("library", ["address", "cupy"])
def test_the_null_stream_is_the_default_stream(library):
    null = 0 if library == "address" else pytest.importorskip("cupy").cuda.Stream.null
    buffer = torch.zeros(100_000, device="cuda")

    def source():
        with torch.cuda.stream(torch.cuda.default_stream()):
            torch.cuda._sleep(20_000_000)
            return [buffer.add_(1)]

    pipe = Pipeline(1)
    pipe.set_outputs(fn.external_source(source, device="gpu", cuda_stream=null))
    with torch.cuda.stream(torch.cuda.Stream()):
        assert [pipe.run()[0].as_tensor().unique().tolist() for _ in range(6)] == [[n] for n in range(1, 7)]


@pytest.mark.cuda
@pytest.mark.parametrize(("made_on", "waits"), [("cpu", 0), ("cuda", 1)])
def test_a_pipeline_waits_for_the_gpu_at_most_once_a_batch(made_on, waits):
    samples = [torch.full((4,), n, device=made_on) for n in range(8)]
    left, right = fn.external_source(lambda: (samples, samples), 2, device="gpu")
    pipe = Pipeline(8, prefetch_queue_depth=1)
    pipe.set_outputs(fn.python_function(left, right, function=torch.add))
    pipe.run()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            (sums,) = pipe.run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) <= waits
    assert sums.as_array().tolist() == [[2 * n] * 4 for n in range(8)]


@pytest.mark.parametrize("move", [sync_gpu_transfer, async_gpu_transfer, totorch])
@pytest.mark.parametrize("device", ["mps", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_doubles_are_narrowed_only_on_apple_gpus(monkeypatch, device, move):
    if device == "mps" and not torch.backends.mps.is_available():
        found = {"current_accelerator": torch.device("mps"), "device_count": 1, "current_device_index": 0}
        pretend(monkeypatch, torch.accelerator, is_available=True, **found)
        monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device, dtype: tensor.type(dtype))
    batch = [torch.ones(1, dtype=torch.float64), torch.ones(1, dtype=torch.int64)]
    moved = map(totorch(device=None), batch) if move is totorch else move()(batch)
    assert [tensor.dtype for tensor in moved] == [torch.float32 if device == "mps" else torch.float64, torch.int64]
