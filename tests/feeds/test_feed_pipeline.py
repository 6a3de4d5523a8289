"""Pipeline and its external sources."""

import threading
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from helpers import SAMPLE, eventually
from torch.utils.dlpack import to_dlpack

from webloader import LoaderError, Pipeline, SampleInfo, WebLoader, fn

BATCHES = [np.arange(2 * n, 2 * n + 2, dtype=np.int16) for n in range(3)]
VALUES = [[0, 1], [2, 3], [4, 5]]
GPU = pytest.param("gpu", marks=pytest.mark.cuda)


def pipeline(*nodes, batch_size=2, **options):
    pipe = Pipeline(batch_size, **options)
    pipe.set_outputs(*nodes)
    pipe.build()
    return pipe


def values(pipe, count=None):
    outputs = pipe if count is None else (pipe.run() for _ in range(count))
    return [output[0].as_array().tolist() for output in outputs]


def generate():
    yield from BATCHES


def by_number(n):
    return BATCHES[n] if n < 3 else next(iter(()))


def by_sample(info):
    return np.int16(info.idx_in_epoch) if info.idx_in_epoch < 6 else next(iter(()))


class Restarting:
    def __iter__(self):
        self.left = list(BATCHES)
        return self

    def __next__(self):
        return self.left.pop(0) if self.left else next(iter(()))


AGAIN = {
    "list": (BATCHES, True),
    "generator function": (generate, True),
    "iterator that restarts": (Restarting(), True),
    "callable with a number": (by_number, True),
    "samples": (list(np.arange(6, dtype=np.int16)), False),
    "callable with SampleInfo": (by_sample, False),
}
again = pytest.mark.parametrize(("source", "batch"), AGAIN.values(), ids=AGAIN)


@again
def test_a_source_ends_until_reset(source, batch):
    pipe = pipeline(fn.external_source(source, batch=batch), prefetch_queue_depth=3)
    for _ in range(2):
        assert values(pipe, 3) == VALUES
        for _ in range(2):
            with pytest.raises(StopIteration):
                pipe.run()
        pipe.reset()
    assert pipe.run()[0].as_array().dtype == np.int16


@again
@pytest.mark.parametrize("cycle", [True, "quiet"])
def test_cycling_quietly(source, batch, cycle):
    assert values(pipeline(fn.external_source(source, batch=batch, cycle=cycle)), 8) == (VALUES * 3)[:8]


def test_after_cycle_raise_every_source_starts_from_its_beginning():
    longer = fn.external_source(BATCHES * 2 + BATCHES[:1], cycle="raise")
    pipe = pipeline(longer, fn.external_source(BATCHES[:2], cycle="raise"), fn.external_source(generate, cycle=True))
    for _ in range(3):
        assert [[batch.as_array().tolist() for batch in outputs] for outputs in pipe] == [
            [VALUES[0]] * 3,
            [VALUES[1]] * 3,
        ]


@pytest.mark.parametrize("make", [generate, lambda: iter(BATCHES)])
def test_one_shot_iterators_work_but_cannot_cycle(make):
    assert values(pipeline(fn.external_source(make()))) == VALUES
    assert values(pipeline(fn.external_source(make().__next__))) == VALUES
    with pytest.raises(TypeError, match="start again"):
        fn.external_source(make(), cycle=True)


def test_sample_info_and_a_short_last_batch():
    seen = []
    pipe = pipeline(fn.external_source(lambda info: seen.append(info) or by_sample(info), batch=False), batch_size=4)
    assert values(pipe) == values(pipe) == [[0, 1, 2, 3], [4, 5]]
    assert (seen[5], seen[-2]) == (SampleInfo(5, 1, 1, 0), SampleInfo(5, 1, 1, 1))


def test_a_webloader_is_a_source_with_several_outputs():
    loader = WebLoader(SAMPLE, fields="png cls", batch_size=40)
    outputs = list(pipeline(*fn.external_source(loader, 2), batch_size=40))
    assert [len(images) for images, _ in outputs] == [40, 40, 10]
    for (images, classes), (pixels, numbers) in zip(outputs, loader, strict=True):
        assert np.array_equal(images.as_array(), pixels) and torch.equal(classes.as_tensor(), torch.tensor(numbers))


def test_samples_may_differ_in_shape_and_keep_their_dtype():
    (batch,) = pipeline(fn.external_source([[np.ones((1, 2), np.uint16), torch.zeros(3, dtype=torch.uint16)]])).run()
    assert (len(batch), batch[0].tolist(), batch.at(1).tolist(), batch.as_cpu()[1].dtype) == (
        2,
        [[1, 1]],
        [0] * 3,
        np.uint16,
    )
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        batch.as_array()


def test_sources_are_called_only_in_run_on_this_thread_and_a_little_ahead():
    calls = []
    pipe = pipeline(
        fn.external_source(lambda: calls.append(threading.current_thread()) or BATCHES[0]), prefetch_queue_depth=3
    )
    assert calls == []
    assert values(pipe, 2) == [[0, 1]] * 2
    assert calls == [threading.current_thread()] * 4


@pytest.mark.parametrize("form", [lambda tensor: tensor, to_dlpack], ids=["tensor", "capsule"])
@pytest.mark.parametrize("output", ["cpu", GPU])
@pytest.mark.parametrize("batch", [True, False])
@pytest.mark.parametrize("named", [True, False])
def test_a_source_that_changes_one_tensor_in_place_under_its_own_stream(device, output, form, batch, named):
    own = torch.cuda.Stream() if device == "cuda" else None

    def under_own(wanted):
        return torch.cuda.stream(own) if own and wanted else nullcontext()

    def source():
        with under_own(True):
            if own:
                torch.cuda._sleep(5_000_000)
            buffer.add_(1)
        return [form(buffer)] if batch else form(buffer)

    with under_own(True):
        buffer = torch.zeros(100_000, device=device)
    node = fn.external_source(source, batch=batch, device=output, cuda_stream=own if named else None)
    pipe = pipeline(node, batch_size=1, device_id=0)
    with under_own(not named):
        outputs = [pipe.run()[0].as_tensor() for _ in range(6)]
        assert [tensor.unique().tolist() for tensor in outputs] == [[n] for n in range(1, 7)]
    assert {(tensor.dtype, tensor.is_cuda) for tensor in outputs} == {(torch.float32, output == "gpu")}


@pytest.mark.cuda
@pytest.mark.parametrize("output", ["cpu", "gpu"])
@pytest.mark.parametrize("form", [lambda array: array, lambda array: array.__dlpack__()], ids=["array", "capsule"])
def test_a_cupy_source_under_its_own_stream(output, form):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        buffer = cupy.zeros(1_000_000, cupy.int32)
        pipe = pipeline(fn.external_source(lambda: [form(buffer.__iadd__(1))], device=output), device_id=0)
        assert [np.unique(pipe.run()[0].as_array()).tolist() for _ in range(6)] == [[n] for n in range(1, 7)]


def test_a_device_id_touches_cuda_only_for_a_gpu_output():
    assert values(pipeline(fn.external_source(BATCHES), device_id=99)) == VALUES
    with pytest.raises(LoaderError, match="cuda:99"):
        pipeline(fn.external_source(BATCHES, device="gpu"), device_id=99)


def test_python_function_maps_samples_on_the_pipelines_threads():
    before, both = set(threading.enumerate()), threading.Barrier(2)

    def doubled(sample):
        both.wait(30)  # which needs two threads
        sample *= 2
        return sample

    source = fn.external_source(BATCHES)
    total = fn.python_function(fn.python_function(source, function=doubled), source, function=lambda a, b: a + b + 0.5)
    outputs = [[batch.as_array().tolist() for batch in batches] for batches in pipeline(total, source, num_threads=2)]
    assert outputs == [[[3 * n + 0.5 for n in batch], batch] for batch in VALUES]
    assert eventually(lambda: set(threading.enumerate()) <= before)


@pytest.mark.parametrize(
    ("bad", "error", "words"),
    [
        (np.zeros((3, 1)), ValueError, "gave 3 samples.*batch_size=2"),
        ([], ValueError, "gave 0 samples"),
        ([np.zeros(1, np.int32), np.zeros(1, np.float32)], TypeError, "mixes.*float32.*int32"),
        (["text"], TypeError, "not str"),
    ],
)
def test_a_bad_batch_is_an_error_in_its_turn(bad, error, words):
    pipe = pipeline(fn.external_source([BATCHES[0], bad]))
    assert values(pipe, 1) == VALUES[:1]
    with pytest.raises(error, match=words):
        pipe.run()


def test_misuse_is_explained():
    with pytest.raises(ValueError, match="num_outputs=2"):
        pipeline(*fn.external_source(BATCHES, 2)).run()
    with pytest.raises(ZeroDivisionError):
        pipeline(fn.python_function(fn.external_source(BATCHES), function=lambda _: 1 / 0)).run()
    with pytest.raises(RuntimeError, match="set_outputs"):
        Pipeline(2).run()
