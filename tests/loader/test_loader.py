"""From shards to batches: what the arguments do."""

import io
import logging
import pickle
import random
import sys

import numpy as np
import pytest
from helpers import IMAGENET, ROOT, SAMPLE, by_tarfile, labels, noise, npy, run, script, stream, workers, write_tar
from PIL import Image

import webloader
from webloader import LoaderError, MultiWebLoader, SampleError, WebLoader, WorkerError, loader_test, normalize


def test_the_demo_gives_tensors():
    *lines, last = run(sys.executable, "examples/demo.py", cwd=ROOT).stdout.splitlines()
    assert last in ("kernels: avx2", "kernels: portable")
    expected = [f"torch.float32 ({n}, 3, 28, 28) torch.int64 ({n},)" for n in (32, 32, 26)]
    assert [line.rpartition(" ")[0] for line in lines] == expected


def test_batches_hold_what_pillow_decodes():
    batches = list(MultiWebLoader(SAMPLE, fields="png cls", batch_size=32, converters="torch_np", processes=2))
    samples = by_tarfile(SAMPLE)
    expected = np.array([Image.open(io.BytesIO(sample["png"])).convert("RGB") for sample in samples], np.float32) / 255
    assert np.array_equal(np.concatenate([images for images, _ in batches]), expected.transpose(0, 3, 1, 2))
    assert labels(batches) == [int(sample["cls"]) for sample in samples]
    assert all(images.dtype == np.float32 and images.flags.c_contiguous for images, _ in batches)


def test_batches_limits_all_workers_together():
    keys = [
        key for (batch,) in MultiWebLoader(SAMPLE, 2, fields="__key__", batch_size=32, processes=4) for key in batch
    ]
    assert len(keys) == len(set(keys)) == 64


def test_a_shard_listed_four_times_is_read_four_times():
    keys = [key for key, _ in MultiWebLoader([IMAGENET] * 4, fields="__key__ png", processes=2)]
    assert keys == [sample["__key__"] for sample in by_tarfile(IMAGENET)] * 4
    assert len(keys) == 188
    assert len(labels(MultiWebLoader([IMAGENET] * 4, 3, fields="cls", batch_size=8, processes=2))) == 24


@pytest.mark.parametrize(("partial", "sizes"), [(True, [10] * 9 + [4]), (False, [10] * 9)])
def test_batches_run_across_passes(partial, sizes):
    loader = WebLoader(IMAGENET, epochs=2, fields="cls", batch_size=10, partial_batches=partial)
    assert [len(batch) for (batch,) in loader] == sizes
    assert loader.stats().dropped == 94 - sum(sizes)


def test_endless_passes_have_the_length_of_batches(shards):
    loader = WebLoader(shards, 25, epochs=None, fields="cls", batch_size=10)
    assert labels(loader) == [n % 100 for n in range(250)]
    assert len(loader) == 25


def test_without_fields_items_are_dicts():
    assert list(WebLoader(IMAGENET, decode=False)) == by_tarfile(IMAGENET)
    batch = next(iter(WebLoader(SAMPLE, batch_size=5)))
    assert (batch["__key__"], batch["__url__"]) == (["00", "01", "02", "03", "04"], [SAMPLE] * 5)
    assert (batch["png"].shape, batch["cls"].tolist()) == ((5, 28, 28, 3), [0, 1, 2, 3, 4])


def test_fields_choose_alternatives_and_never_decode_the_rest(tmp_path):
    members = [("a.text", b"one"), ("a.txt", b"first"), ("a.jpg", b"broken"), ("b.text", b"two"), ("b.cls", b"7")]
    path = write_tar(tmp_path / "x.tar", members)
    expected = [("first", None, "a", path), ("two", 7, "b", path)]
    assert list(WebLoader(path, fields="txt;text cls? __key__ __url__")) == expected
    assert list(WebLoader(path, fields=["txt;text", "cls?"], batch_size=2)) == [(["first", "two"], [None, 7])]


def test_values_are_stacked_by_their_type(tmp_path):
    members = [(f"{n}.{field}", data) for n in range(2) for field, data in [("json", b"0.5"), ("x.json", b'{"a": 1}')]]
    ((floats, dicts),) = WebLoader(write_tar(tmp_path / "x.tar", members), fields="json x.json", batch_size=2)
    assert (floats.dtype, floats.tolist(), dicts) == (np.float64, [0.5, 0.5], [{"a": 1}] * 2)


@pytest.mark.parametrize("errors", ["raise", "skip"])
def test_unequal_shapes_name_both_samples(errors):
    first, second = (np.asarray(Image.open(io.BytesIO(sample["png"]))).shape for sample in by_tarfile(IMAGENET)[:2])
    with pytest.raises(SampleError) as caught:
        list(WebLoader(IMAGENET, fields="png", batch_size=4, errors=errors))
    assert all(part in str(caught.value) for part in ("'00'", "'01'", str(first), str(second), "collate"))


def test_tensor_batches_off_leaves_arrays_in_lists():
    images, classes = next(iter(MultiWebLoader(IMAGENET, fields="png cls", batch_size=4, tensor_batches=False)))
    assert len({image.shape for image in images}) == 4
    assert (classes.dtype, classes.shape) == (np.int64, (4,))


def test_functions_run_in_order_and_in_the_workers(shards):
    import os

    def doubled(samples):
        return ({**sample, "cls": 2 * sample["cls"]} for sample in samples)

    (batch,) = MultiWebLoader(
        shards,
        1,
        fields="cls __key__",
        pipeline=doubled,
        transforms=[lambda n: n + 1, lambda key: os.getpid()],
        batch_size=3,
        batch_transforms=[lambda ns: ns * 10, None],
        converters=[lambda ns: ns.tolist(), set],
        multi_pipe=[lambda batches: ([*batch, "a"] for batch in batches), lambda batches: ([*b, "b"] for b in batches)],
    )
    assert (batch[0], batch[2:]) == ([10, 30, 50], ["a", "b"])
    assert os.getpid() not in batch[1]
    loader = MultiWebLoader(shards, 1, fields="cls", batch_size=3, batch_transforms=lambda _: os.getpid())
    assert set(labels([[batch] for batch in loader])) < {worker.pid for worker in workers()}


def test_a_lone_transform_gets_every_field(shards):
    assert list(WebLoader(shards, 1, fields="cls __key__", transforms=str)) == [("0", "00000")]
    (item,) = WebLoader(shards, 1, transforms=type)
    assert (item["cls"], item["png"], item["__key__"]) == (int, np.ndarray, "00000")


def test_a_decode_function_sees_every_raw_member(shards):
    loader = WebLoader(shards, 2, fields="both", decode=lambda sample: {"both": (sample["cls"], sample["png"][1:4])})
    assert list(loader) == [((b"0", b"PNG"),), ((b"1", b"PNG"),)]


@pytest.mark.parametrize("processes", [0, 2])
def test_a_pipeline_may_drop_and_add_while_batches_stay_full(shards, tmp_path, processes):
    def reshaped(samples):
        for sample in samples:
            yield from [sample] * (sample["cls"] % 4)

    def collate(items):
        with open(tmp_path / "calls", "a") as file:
            print(len(items), file=file)
        return {"numbers": [n for (n,) in items]}

    options = {"fields": "cls", "batch_size": 8, "pipeline": reshaped, "processes": processes}
    expected = [n for n in range(100) for _ in range(n % 4)]
    assert labels(MultiWebLoader(shards, **options)) == expected
    assert labels(MultiWebLoader(shards, collate=collate, **options), "numbers") == expected
    assert sorted((tmp_path / "calls").read_text().split()) == ["6"] + ["8"] * 18


def test_a_pipeline_sees_one_task_at_a_time(shards):
    sizes = []

    def counted(samples):
        samples = list(samples)
        sizes.append(len(samples))
        return samples

    assert labels(WebLoader(shards, fields="cls", batch_size=40, pipeline=counted)) == list(range(100))
    assert sizes == [40, 40, 21, 19] * 2 + [20, 20, 11, 9]  # each task, and then its trial


@pytest.mark.parametrize("odd", [None, np.zeros(600, np.float32), np.zeros(601, np.int32), np.zeros(3, np.int32)])
def test_token_arrays_read_straight_into_the_batch_equal_numpys(tmp_path, odd):
    arrays = [noise(600, seed=n).astype(np.int32) if n != 5 or odd is None else odd for n in range(16)]
    members = [member for n, a in enumerate(arrays) for member in [(f"{n}.npy", npy(a)), (f"{n}.cls", b"%d" % n)]]
    loader = MultiWebLoader(write_tar(tmp_path / "x.tar", members), fields="npy cls", batch_size=16, processes=1)
    if len(arrays[5]) == 600:
        assert stream(loader) == stream([(np.stack(arrays), np.arange(16))])
    else:
        with pytest.raises(SampleError, match="key '5'"):
            list(loader)


def test_lambdas_work_in_a_script_with_no_guard_and_without_torch(tmp_path):
    code = f"""
        import sys
        from random import uniform
        from numpy.random import rand
        from webloader import MultiWebLoader
        draws = [lambda n: uniform(0, 1), lambda n: rand(), lambda n: "torch" in sys.modules]
        runs = [list(MultiWebLoader({SAMPLE!r}, fields="cls cls cls", transforms=draws, processes=n)) for n in (0, 2)]
        assert runs[0] == runs[1] and len(set(runs[0])) == 90
        print(any(imported for _, _, imported in runs[1]), "torch" in sys.modules)
    """
    assert run(*script(tmp_path, code)).stdout.split() == ["False", "False"]


def test_an_unpicklable_function_is_named_before_work_starts():
    import threading

    lock = threading.Lock()

    def locked(value):
        return lock and value

    with pytest.raises(WorkerError, match=r"locked in transforms .*lock.*processes=0"):
        next(iter(MultiWebLoader(SAMPLE, fields="cls", transforms=locked)))
    assert not workers()


def test_functions_are_sent_again_for_each_epoch_to_the_same_workers():
    settings = {"add": 1}
    loader = MultiWebLoader(SAMPLE, 1, fields="cls", transforms=lambda n: n + settings["add"], processes=1)
    first, before = list(loader), workers()
    settings["add"] = 5
    assert (first, list(loader)) == ([(1,)], [(5,)])
    assert workers() == before and len(before) == 2


def test_a_loader_can_be_pickled(shards):
    loader = MultiWebLoader(shards, fields="cls", batch_size=50, shuffle=20, processes=1)
    list(loader)
    assert labels(pickle.loads(pickle.dumps(loader))) == labels(loader)


def test_work_in_this_process_restores_the_callers_generators(shards):
    import torch

    def draw(_=None):
        return random.random(), np.random.rand(), torch.rand(1).item()

    def after(action):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        action()
        return draw()

    loader = WebLoader(shards, fields="cls", transforms=draw, batch_size=30, collate=draw)
    assert after(lambda: list(loader)) == after(lambda: None)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"decode": "rbg"}, ["'rbg'", "'rgb8'", "function"]),
        ({"converters": "troch"}, ["'troch'", "'torch_np'"]),
        ({"multi_pipe": "gpu"}, ["'gpu'", "'async_gpu_transfer'"]),
        ({"decoders": {"png": "grey"}}, ["'grey'", "'gray'"]),
        ({"errors": "ignore"}, ["'ignore'", "'skip'"]),
        ({"uneven": "join"}, ["'join'", "'pad'"]),
        ({"fields": "png cls", "transforms": [str]}, ["1 entries", "2", "None"]),
        ({"transforms": "flip"}, ["'flip'", "function"]),
        ({"fields": "png;"}, ["'png;'", "empty"]),
        ({"fields": "png,cls"}, ["'png,cls'", "jpg;png cls"]),
        ({"fields": "png cls", "transforms": [normalize(0, 1), None]}, ["normalize", "multi_pipe"]),
        ({"batch_size": 0}, ["batch_size=0", "at least 1"]),
        ({"batch_size": 2.5}, ["2.5", "whole"]),
        ({"shuffle": "yes"}, ["shuffle='yes'", "True"]),
        ({"collate": list}, ["batch_size"]),
        ({"timeout": 0}, ["timeout=0"]),
        ({"rank": 2, "world_size": 2}, ["rank=2", "world_size=2"]),
    ],
)
def test_a_wrong_argument_raises_in_the_constructor(options, words):
    with pytest.raises((ValueError, TypeError)) as caught:
        MultiWebLoader(SAMPLE, **options)
    assert all(word in str(caught.value) for word in words)


@pytest.mark.parametrize("options", [{}, {"errors": "skip"}, {"errors": "skip", "epochs": None}, {"pipeline": iter}])
def test_a_field_that_no_sample_has_is_an_error(options):
    with pytest.raises(SampleError, match=r"no field 'jpg' \(it has 'cls', 'png'\).*jpg;png.*jpg\?"):
        list(MultiWebLoader(SAMPLE, fields="jpg cls", batch_size=8, processes=1, **options))


def test_an_endless_loader_that_filters_everything_does_not_spin(shards):
    with pytest.raises(LoaderError, match="would spin"):
        next(iter(WebLoader(shards[1], epochs=None, pipeline=lambda samples: ())))


def test_verbose_logs_each_shard(shards, caplog):
    with caplog.at_level(logging.INFO, "webloader"):
        list(MultiWebLoader(shards, fields="cls", verbose=True, processes=1, split=False))
    assert caplog.messages == [f"opening {shard}" for shard in shards]


def test_loader_test_prints_the_rate_and_a_batch(capsys):
    loader_test(WebLoader(SAMPLE, fields="png cls __key__", batch_size=45))
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("2 batches in")
    assert lines[1:] == [
        "  0: ndarray float32 (45, 28, 28, 3)",
        "  1: ndarray int64 (45,)",
        "  2: list of 45, such as str",
    ]


def test_the_loader_module_offers_the_top_levels_names():
    assert len(webloader.loader.__all__) == 7
    assert all(getattr(webloader.loader, name) is getattr(webloader, name) for name in webloader.loader.__all__)
