"""Converters, transfer pipes and normalize. Each test with `device` runs on the CPU, and on a GPU if there is one."""

import collections
import dataclasses
import gc
import signal
import threading
import time

import numpy as np
import pytest
import torch
from helpers import SAMPLE, encoded, frozen, labels, noise, npy, run, script, stream, write_tar

from webloader import (
    LoaderError,
    MultiWebLoader,
    WebLoader,
    async_gpu_transfer,
    normalize,
    sync_gpu_transfer,
    tonumpy,
    totorch,
)
from webloader.device import devices
from webloader.device.transfer import Mover, copy_without_spinning

pytestmark = pytest.mark.filterwarnings("ignore:No GPU was found")

DEFAULT = "cuda" if torch.cuda.is_available() else "cpu"
pipes = pytest.mark.parametrize("pipe", [sync_gpu_transfer, async_gpu_transfer])


@pytest.mark.parametrize(
    ("options", "where"),
    [
        ({"converters": "torch", "use_torch_mp": True}, "cpu"),
        ({"converters": "torch_cuda"}, DEFAULT),
        ({"converters": "torch_numpy", "multi_pipe": "async_gpu_transfer"}, DEFAULT),
        ({"converters": [totorch(), totorch()], "multi_pipe": sync_gpu_transfer}, DEFAULT),
    ],
)
def test_converters_give_contiguous_tensors(options, where):
    expected = WebLoader(SAMPLE, fields="png cls", batch_size=32)
    loader = MultiWebLoader(SAMPLE, fields="png cls", batch_size=32, processes=1, **options)
    for (images, classes), (pixels, numbers) in zip(loader, expected, strict=True):
        assert (images.dtype, classes.dtype, images.device.type) == (torch.float32, torch.int64, where)
        assert images.is_contiguous() and np.array_equal(images.cpu(), pixels.transpose(0, 3, 1, 2))
        assert classes.tolist() == numbers.tolist()


@pytest.mark.parametrize("fields", ["png npy gray.png", None])
def test_named_converters_move_channels_in_images_only(tmp_path, fields):
    sample = {"png": encoded(noise(5, 6, 3)), "npy": npy(np.zeros((7, 4))), "gray.png": encoded(noise(5, 3))}
    path = write_tar(tmp_path / "x.tar", [(f"{n}.{field}", data) for n in range(2) for field, data in sample.items()])
    (batch,) = WebLoader(
        path, fields=fields, batch_size=2, decode="rgb8", decoders={"gray.png": "gray"}, converters="torch"
    )
    found = [(tuple(value.shape), value.dtype) for value in (batch if fields else [batch[name] for name in sample])]
    assert found == [((2, 3, 5, 6), torch.uint8), ((2, 7, 4), torch.float32), ((2, 5, 3), torch.float32)]


def test_a_lone_converter_reaches_into_dicts_and_lists():
    options = {"fields": "cls", "batch_size": 2, "collate": lambda items: {"a": [np.array(item) for item in items]}}
    assert stream(WebLoader(SAMPLE, 1, converters="torch", **options)) == stream(
        [{"a": [torch.tensor([0]), torch.tensor([1])]}]
    )
    assert list(WebLoader(SAMPLE, 1, converters=np.ndarray.tolist, **options)) == [{"a": [[0], [1]]}]


def test_the_numpy_converter_undoes_a_torch_transform():
    to_chw = [lambda image: torch.from_numpy(image).permute(2, 0, 1), None]
    loader = MultiWebLoader(SAMPLE, fields="png cls", batch_size=45, transforms=to_chw, converters="numpy", processes=0)
    assert stream(loader) == stream(WebLoader(SAMPLE, fields="png cls", batch_size=45))


@pytest.mark.parametrize(
    ("stored", "dtype"),
    [
        ("f8", torch.float32),
        ("f2", torch.float32),
        (">i2", torch.int64),
        ("u4", torch.int64),
        ("u1", torch.uint8),
        ("?", torch.bool),
    ],
)
def test_totorch_and_back(device, stored, dtype):
    array = noise(2, 5, 6, 3).astype(stored)
    tensor = totorch(device=device)(array)
    assert (tensor.dtype, tensor.shape, tensor.device.type) == (dtype, (2, 3, 5, 6), device)
    assert np.array_equal(tonumpy()(tensor), array)
    assert totorch(transpose=False)(array[0]).shape == (5, 6, 3)


def test_totorch_passes_other_values_and_keeps_a_chosen_precision():
    assert [totorch()(value) for value in ("a", 3, None)] == ["a", 3, None]
    assert totorch(torch.float64)(np.array([0.1])).item() == 0.1


@dataclasses.dataclass(frozen=True)
class Boxes:
    corners: object


@pipes
def test_pipes_move_everything_and_keep_dtype_and_shape(device, pipe):
    pair = collections.namedtuple("pair", "left right")
    batch = {
        "a": pair(np.ones((2, 3), np.float64)[:, ::-1], [torch.ones(4, dtype=torch.int16), "text"]),
        "b": Boxes(noise(2)),
    }
    (moved,) = pipe(device)([batch])
    tensors = moved["a"].left, moved["a"].right[0], moved["b"].corners
    assert [(t.dtype, t.shape) for t in tensors] == [(torch.float64, (2, 3)), (torch.int16, (4,)), (torch.uint8, (2,))]
    assert {t.device.type for t in tensors} == {device} and moved["a"].right[1] == "text"


@pytest.mark.parametrize(("pipe", "ahead"), [(sync_gpu_transfer, 0), (async_gpu_transfer, 2)])
def test_pipes_look_ahead_as_stated_and_deliver_before_an_error(device, pipe, ahead):
    taken, seen = [], []

    def batches():
        for n in range(5):
            taken.append(n)
            yield np.array(n)
        raise KeyError

    with pytest.raises(KeyError):
        seen += ((batch.item(), taken[-1]) for batch in pipe(device)(batches()))
    assert seen == [(n, min(n + ahead, 4)) for n in range(5)]


@pipes
def test_no_buffer_is_reused_too_early_under_a_slow_consumer(shards, device, pipe):
    options = {"fields": "png", "decode": "rgb8", "batch_size": 10, "epochs": 6, "shuffle": 30}
    options["transforms"] = lambda image: np.tile(image, (16, 16, 1))
    sums = []
    for (images,) in MultiWebLoader(shards, processes=2, multi_pipe=pipe(device), **options):
        # On a GPU the host runs ahead and lets go of the batch long before the device reads it.
        torch.cuda._sleep(20_000_000) if device == "cuda" else time.sleep(0.005)
        sums.append(images.sum((1, 2, 3)))
    assert torch.stack(sums).tolist() == [images.sum((1, 2, 3)).tolist() for (images,) in WebLoader(shards, **options)]


def transfer_threads():
    return [thread for thread in threading.enumerate() if thread.name == "webloader-transfer"]


@pytest.fixture
def copying_threads(monkeypatch):
    """Makes each copy slow, and a real one on the CPU too. Lists the thread that made each."""
    threads, move = [], Mover._move

    def slowly(mover, copies, value):
        threads.append(threading.current_thread())
        time.sleep(0.005)
        return move(mover, copies, value.copy())

    monkeypatch.setattr(Mover, "_move", slowly)
    return threads


def test_copies_leave_the_loops_thread_while_the_source_stays_and_may_reuse_its_buffer(device, copying_threads):
    def source(buffer):
        for n in range(8):
            assert threading.current_thread() is threading.main_thread()
            buffer[:] = n
            yield buffer

    assert [batch.tolist() for batch in async_gpu_transfer(device, 3)(source(np.zeros(1)))] == [[n] for n in range(8)]
    assert len(copying_threads) == 8 and threading.main_thread() not in copying_threads


def test_a_copy_that_fails_raises_in_its_turn(device):
    batches = async_gpu_transfer(device)([np.ones(1), np.ones(1, np.longdouble), np.ones(1)])
    assert next(batches).item() == 1
    with pytest.raises(TypeError, match="longdouble"):
        next(batches)
    assert transfer_threads() == []


@pytest.mark.parametrize("ending", ["exhausted", "closed", "dropped", "next epoch", "Ctrl-C"])
def test_the_transfer_thread_ends_with_its_iteration(shards, device, copying_threads, ending):
    loader = WebLoader(shards, fields="cls", batch_size=10, multi_pipe=async_gpu_transfer(device))
    gc.disable()
    try:
        next(batches := iter(loader))
        (thread,) = transfer_threads()
        if ending == "exhausted":
            list(batches)
        elif ending == "closed":
            loader.close()
        elif ending == "dropped":
            del batches
        elif ending == "Ctrl-C":
            with pytest.raises(KeyboardInterrupt), pytest.MonkeyPatch.context() as patch:
                patch.setattr(Mover, "_move", lambda *_: signal.raise_signal(signal.SIGINT))
                list(batches)
        assert ending == "next epoch" or not thread.is_alive()
        assert labels(loader) == list(range(100)) and transfer_threads() == []
    finally:
        gc.enable()


def test_a_transfer_outlasts_the_main_thread_refuses_a_fork_and_lets_the_process_exit(tmp_path):
    code = """
        import itertools, os, threading, torch
        from webloader import LoaderError, async_gpu_transfer
        batches = async_gpu_transfer("cpu")(itertools.repeat(torch.ones(1)))
        next(batches)
        if os.fork() == 0:
            try:
                list(batches)
            except LoaderError:
                print("refused", flush=True)
            os._exit(0)
        os.wait()
        def train():
            threading.main_thread().join()
            print(sum(itertools.islice(batches, 5)).item())
        threading.Thread(target=train).start()
    """
    assert run(*script(tmp_path, code)).stdout.split() == ["refused", "5.0"]


def test_a_named_device_that_is_absent_raises():
    with pytest.raises(LoaderError, match="'cuda:99' is not available"):
        async_gpu_transfer("cuda:99")


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without a GPU")
def test_with_no_gpu_there_is_one_warning():
    devices._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="No GPU") as caught:
        list(WebLoader(SAMPLE, fields="cls", batch_size=9, converters="torch_cuda", multi_pipe="sync_gpu_transfer"))
    assert len(caught) == 1


@pytest.mark.parametrize("decode", ["rgb8", "rgb"])
@pytest.mark.parametrize("converters", ["torch_np", None])
def test_normalize_equals_torchvision(shards, device, decode, converters):
    from torchvision.transforms import functional

    mean, std, options = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), {"fields": "cls png", "batch_size": 10}
    stages = [async_gpu_transfer(device), normalize(mean, std, field=1)]
    ((classes, images),) = WebLoader(shards, 1, decode=decode, converters=converters, multi_pipe=stages, **options)
    ((_, plain),) = WebLoader(shards, 1, converters="torch", **options)
    assert (images.device.type, classes.tolist()) == (device, list(range(10)))
    torch.testing.assert_close(
        images.cpu() if converters else images.cpu().movedim(-1, 1), functional.normalize(plain, mean, std)
    )


def test_normalize_takes_dicts_grey_images_and_a_dtype():
    (batch,) = normalize(0.5, 0.5, torch.float16, "png")([{"png": np.array([[[0, 255]]], np.uint8), "cls": 1}])
    assert frozen(batch) == frozen({"png": torch.tensor([[[-1.0, 1.0]]]).half(), "cls": 1})
    with pytest.raises(ValueError, match="3 means"):
        list(normalize((0, 0, 0), 1)([np.zeros((2, 5, 5), np.uint8)]))


def test_the_copy_into_pinned_memory_keeps_every_kind_of_tensor():
    sources = [
        torch.rand(4, 3, 5).permute(2, 0, 1),
        torch.rand(6).bfloat16()[::2],
        torch.tensor(True),
        torch.empty(0, 2),
    ]
    for source in *sources, torch.rand(3, dtype=torch.complex64).conj(), torch.rand(2, requires_grad=True):
        assert torch.equal(copy_without_spinning(torch.empty_like(source), source), source)


def test_a_large_batch_is_copied_whole_by_several_threads():
    source = torch.arange(3 * 2000 * 2001, dtype=torch.int32).view(3, 2000, 2001).permute(0, 2, 1)
    assert torch.equal(copy_without_spinning(torch.zeros_like(source), source), source)


@pytest.mark.cuda
def test_a_graph_is_captured_while_the_next_batch_is_pinned():
    batches = (torch.full((1 << 20, 16 + n), n) for n in range(6))  # each needs a new pinned block
    for number, batch in enumerate(async_gpu_transfer("cuda")(batches)):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            time.sleep(0.2)
            total = batch[0, 0] + 1
        graph.replay()
        assert total.item() == number + 1
