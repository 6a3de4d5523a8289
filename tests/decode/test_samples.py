"""What functions see of a sample, and how fields, chains and filters shape an item."""

import io
import json
import os
import random
import sys
import threading

import numpy as np
import pytest
from helpers import described, encoded, labels, make_shards, noise, npy, picture, run, script, stream, write_tar
from PIL import Image

from webloader import (
    CenterCrop,
    LoaderError,
    MultiWebLoader,
    RandomResizedCrop,
    SampleError,
    StateError,
    WebLoader,
    to_tensor_generator,
)


@pytest.fixture
def scraped(tmp_path, suffix):
    """As img2dataset writes it. Every fifth image is broken, and samples whose number ends in 7 have none."""
    members = []
    for n in range(60):
        jpeg = b"<html>" if n % 5 == 0 else encoded(picture(40, 50, n), "JPEG")
        members += [(f"{n:09d}.jpg", jpeg)] * (n % 10 != 7)
        members += [(f"{n:09d}.json", json.dumps({"similarity": n % 3 / 4}).encode()), (f"{n:09d}.txt", b"a %d" % n)]
    return write_tar(tmp_path / f"00000{suffix}", members)


def test_a_scraped_set_is_filtered_and_mended_with_no_function_in_this_process(scraped):
    here = os.getpid()

    def elsewhere(value):
        assert os.getpid() != here
        return value

    loader = MultiWebLoader(
        scraped,
        select=lambda sample: elsewhere(sample["json"]["similarity"] > 0.3),
        errors="replace",
        shuffle=10,
        fields={"image": "jpg", "text": "txt"},
        decode="rgb8",
        batch_size=8,
        converters="torch",
        transforms={"image": RandomResizedCrop(16), "text": [elsewhere, lambda text: np.array([int(text[2:])])]},
        processes=2,
    )
    seen, shapes = [], []
    for batch in loader:
        numbers = batch["text"][:, 0].tolist()
        assert loader.origins == [(scraped, f"{n:09d}") for n in numbers]
        real = numbers[: len(numbers) - loader.padding]
        assert set(numbers) == set(real)
        seen += real
        shapes.append(tuple(batch["image"].shape))
    kept = range(2, 60, 3)
    assert sorted(seen) == [n for n in kept if n % 5 and n % 10 != 7]
    assert shapes == [(8, 3, 16, 16)] * 2 + [(4, 3, 16, 16)]
    stats = loader.stats()
    assert sorted(int(error.key) for error in stats.skipped) == sorted(set(kept) - set(seen))
    assert (stats.filtered, stats.samples, stats.padded) == (40, len(seen), 20 - len(seen))


def test_select_decodes_only_what_it_reads_and_sees_absent_members(scraped):
    decoded = []
    options = {"fields": "jpg __key__", "decoders": {"jpg": lambda data: decoded.append(data)}}
    loader = WebLoader(scraped, select=lambda s: "jpg" in s and not s["json"]["similarity"], **options)
    assert [int(key) for _, key in loader] == [n for n in range(0, 60, 3) if n % 10 != 7]
    assert len(decoded) == 18


def test_shapes_and_sizes_come_from_headers(tmp_path, suffix):
    jpeg, array = encoded(noise(300, 200, 3), "JPEG"), npy(np.zeros((5000, 3)))
    members = [("a.jpg", jpeg[:-999]), ("a.npy", array[:-8]), ("a.png", encoded(noise(4, 9)))]

    def facts(sample):
        shapes = [sample.shape(field) for field in ("jpg", "npy", "png")]
        return {"facts": [*shapes, sample.size("npy"), sample["__key__"], sample["__source__"], sorted(sample)]}

    (((found),),) = WebLoader(write_tar(tmp_path / f"x{suffix}", members), map=facts, fields="facts")
    names = ["__key__", "__url__", "jpg", "npy", "png"]
    assert found == [(300, 200), (5000, 3), (4, 9), len(array) - 8, "a", None, names]


def test_a_member_that_map_does_not_read_stays_fused_with_its_crop(tmp_path):
    path = write_tar(tmp_path / "x.tar", [("0.jpg", encoded(picture(640, 640), "JPEG")), ("0.cls", b"4")])

    def doubled(sample):
        sample["twice"] = 2 * sample.pop("cls")
        return sample

    crop = CenterCrop(32, resize=32)
    ((fused,),) = WebLoader(path, fields="jpg", transforms=crop)
    ((mapped, twice),) = WebLoader(path, map=doubled, fields="jpg twice", transforms={"jpg": crop})
    ((read,),) = WebLoader(path, map=dict, fields="jpg", transforms=crop)
    assert twice == 8 and np.array_equal(mapped, fused) and not np.array_equal(read, fused)
    assert sorted(next(iter(WebLoader(path, map=doubled)))) == ["__key__", "__url__", "jpg", "twice"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"select": lambda s: s["nope"]}, "key '00000': select failed: KeyError: 'nope'"),
        ({"map": lambda s: None}, "map must give dicts.*Return the sample"),
        ({"map": lambda s: s["cls"] // 0}, "key '00000'.*ZeroDivisionError"),
        ({"select": lambda s: s["png"], "decoders": {"png": int}}, "key '00000', field 'png'"),
    ],
)
@pytest.mark.parametrize("errors", ["raise", "skip", "replace"])
def test_a_typo_in_a_function_is_never_an_empty_epoch(shards, options, words, errors):
    with pytest.raises(SampleError, match=words):
        list(WebLoader(shards, fields="cls", batch_size=10, errors=errors, **options))


def test_a_wildcard_gives_the_matching_members_in_natural_order(tmp_path):
    frames = {f"frame{n}.png": noise(6, 6, 3, seed=n) for n in (10, 2, 1)}
    members = [(f"{key}.{name}", encoded(pixels)) for key in "ab" for name, pixels in frames.items()]
    path, expected = write_tar(tmp_path / "x.tar", members), [frames[f"frame{n}.png"] for n in (1, 2, 10)]
    assert stream(WebLoader(path, fields="*.png *.txt?", decode="rgb8")) == stream([(expected, None)] * 2)
    ((clips,),) = WebLoader(path, fields="*.png", decode="rgb8", transforms=[[CenterCrop(2), np.stack]], batch_size=2)
    assert np.array_equal(clips, np.array([expected] * 2)[:, :, 2:4, 2:4])
    with pytest.raises(SampleError, match=r"no field '\*.jpg'"):
        list(WebLoader(path, fields="*.jpg"))


def test_dicts_and_chains_of_functions(shards):
    options = {"batches": 1, "fields": {"x": "jpg;png", "y": "cls"}, "batch_size": 3, "decode": "rgb8"}
    (batch,) = WebLoader(
        shards,
        transforms={"png": [CenterCrop(4), np.flipud], "y": [str, lambda text: text + "0", int]},
        batch_transforms={"y": np.negative},
        converters={"x": "torch_np", "cls": [np.ndarray.tolist, tuple]},
        **options,
    )
    expected = np.stack([noise(20, 20, 3, seed=n)[8:12, 8:12][::-1] for n in range(3)]).transpose(0, 3, 1, 2)
    assert stream([batch]) == stream([{"x": expected, "y": (0, -10, -20)}])
    (batch,) = WebLoader(shards, collate=lambda items: {"n": len(items[0])}, batch_transforms={"n": str}, **options)
    assert batch == {"n": "2"}
    with pytest.raises(ValueError, match=r"entry for 'z', but the fields are \['x', 'y'\]"):
        WebLoader(shards, transforms={"z": str}, **options)
    with pytest.raises(SampleError, match="function for 'm'"):
        list(WebLoader(shards, collate=lambda items: {"n": 1}, batch_transforms={"m": str}, **options))


def test_a_chain_gets_pil_images_after_a_fused_crop(tmp_path):
    data = encoded(picture(64, 64), "JPEG")
    chain = [CenterCrop(8), lambda image: image.transpose(Image.Transpose.ROTATE_90)]
    ((image,),) = WebLoader(
        write_tar(tmp_path / "x.tar", [("0.jpg", data)]), fields="jpg", decode="PIL", transforms=[chain]
    )
    assert np.array_equal(image, np.rot90(np.asarray(Image.open(io.BytesIO(data)))[28:36, 28:36]))


@pytest.mark.parametrize("more", [{"errors": "skip"}, {"pipeline": iter, "errors": "skip"}, {"errors": "replace"}, {}])
def test_collate_and_batch_transforms_always_run_in_workers(shards, more):
    loader = MultiWebLoader(
        shards,
        fields="png cls",
        transforms=[None, lambda n: 1 // (n != 3 or not more)],
        batch_size=30,
        collate=lambda items: [os.getpid()],
        batch_transforms=lambda pid: (pid, os.getpid()),
        processes=1,
        **more,
    )
    pids = [pid for (pair,) in loader for pid in pair]
    assert len(pids) == 8 and os.getpid() not in pids


@pytest.mark.parametrize("processes", [0, 1])
def test_a_regrouped_batch_has_the_dtype_of_its_own_rows(shards, processes):
    options = {"fields": "cls", "batch_size": 4, "errors": "skip", "processes": processes}
    loader = MultiWebLoader(shards, 4, transforms=lambda n: n / 1 if n == 4 else n // (n != 1), **options)
    assert [batch.dtype for (batch,) in loader] == [np.float64, np.int64, np.int64, np.int64]


def test_what_a_pipeline_drops_is_counted_and_nothing_left_is_an_error(shards):
    loader = WebLoader(shards, fields="cls", batch_size=10, pipeline=lambda all: (s for s in all if s["cls"] % 10))
    assert (len(labels(loader)), loader.stats().filtered) == (90, 10)
    with pytest.raises(LoaderError, match="batching"):
        list(WebLoader(shards, fields="cls", batch_size=2, pipeline=lambda all: zip(all, all, all, strict=False)))


@pytest.mark.parametrize(
    "stage", [lambda items: zip(items, items, strict=True), lambda items: (i for i in items for _ in "ab")]
)
def test_a_state_is_refused_when_a_stage_merges_or_splits_batches(shards, stage):
    loader = WebLoader(shards, fields="cls", batch_size=10, multi_pipe=stage)
    batches = iter(loader)
    next(batches), next(batches)
    with pytest.raises(StateError, match="merges, splits or drops"):
        loader.state_dict()


def test_crops_alone_never_touch_the_global_generators(shards, monkeypatch):
    options = {"fields": "png", "batch_size": 10, "transforms": RandomResizedCrop(4, flip=0.5)}
    expected = stream(WebLoader(shards, **options | {"transforms": [[options["transforms"], np.asarray]]}))
    monkeypatch.setattr(random, "seed", None)
    assert stream(WebLoader(shards, **options)) == expected


def test_functions_in_a_background_thread_are_a_warning(shards):
    loader = WebLoader(shards, fields="cls", batch_size=50, collate=np.array)
    with pytest.warns(RuntimeWarning, match="MultiWebLoader"):
        assert len(list(to_tensor_generator(loader))) == 2
    thread = threading.Thread(target=lambda: list(WebLoader(shards, fields="cls", transforms=str)))
    thread.start(), thread.join()


def test_a_named_converter_says_how_to_decode_what_is_still_bytes(tmp_path):
    with pytest.warns(RuntimeWarning, match="decoders={'avif': 'rgb8'}"):
        list(WebLoader(write_tar(tmp_path / "x.tar", [("0.avif", b"?")]), fields="avif", converters="torch"))


def test_workers_import_only_what_they_use(tmp_path):
    code = f"""
        import sys
        from webloader import MultiWebLoader
        urls = {make_shards(tmp_path, [1], members=described)}
        ((modules,),) = MultiWebLoader(urls, fields="cls", transforms=lambda _: list(__import__("sys").modules))
        print(*modules)
    """
    modules = run(*script(tmp_path, code)).stdout.split()
    unused = ("PIL", "urllib3", "click", "torch", "webloader.feeds", "webloader.device", "webloader.loader")
    assert [name for name in modules if name.startswith(unused)] == []
    assert sum(name.startswith("webloader") for name in modules) < 90
    assert run(sys.executable, "-c", "import sys, webloader; print('numpy' in sys.modules)").stdout == "False\n"
