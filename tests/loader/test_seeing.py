"""`show`, `repr` and `help`, the cause of an error, and what is logged of a long wait."""

import inspect
import time
import traceback
from pathlib import Path

import numpy as np
import pytest
from helpers import encoded, make_shards, npy, stream, write_rows, write_tar
from PIL import Image

import webloader
from webloader import Fit, MultiWebLoader, Pack, SampleError, Source, WebLoader, common, normalize
from webloader.index import store

COLOURS = [(200, 30, 60), (20, 180, 90), (40, 70, 220), (150, 140, 10)]
MOMENTS = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)


@pytest.fixture
def coloured(tmp_path):
    pictures = [encoded(np.full((32, 32, 3), colour, np.uint8)) for colour in COLOURS]
    mask = encoded(np.kron([[0, 1], [2, 1]], np.ones((16, 16))).astype(np.uint8))
    fields = [{"png": png, "cls": b"%d" % n, "mask.png": mask} for n, png in enumerate(pictures)]
    return write_tar(
        tmp_path / "a.tar", [(f"{n}.{name}", data) for n, own in enumerate(fields) for name, data in own.items()]
    )


def torchvisions():
    from torchvision import transforms

    return transforms.Compose([transforms.ToTensor(), transforms.Normalize(*MOMENTS)])


def area(sheet, colour):
    return (abs(np.array(sheet, int) - colour).max(2) <= 1).sum()


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"fields": "png cls"},
        lambda: {"fields": "png cls", "batch_size": None, "decode": "PIL"},
        lambda: {"fields": "png cls", "converters": "torch", "multi_pipe": normalize(*MOMENTS)},
        lambda: {"fields": {"x": "png"}, "decode": "PIL", "transforms": torchvisions()},
        lambda: {"fields": "png cls", "transforms": [lambda image: (image, image), None], "converters": "torch"},
        lambda: {"fields": "png", "transforms": lambda image: np.stack([image] * 9), "tensor_batches": False},
        lambda: {"shuffle": True, "rank": 1, "world_size": 4},
    ],
)
def test_show_draws_the_true_colours(coloured, options, tmp_path):
    sheet = MultiWebLoader(coloured, **{"batch_size": 4} | options()).show(tmp_path / "sheet.png")
    assert min(area(sheet, colour) for colour in COLOURS) >= 160 * 160
    assert np.array_equal(sheet, Image.open(tmp_path / "sheet.png"))


def test_show_tells_a_masks_classes_apart(coloured):
    sheet = WebLoader(coloured, fields="png mask.png", decoders={"mask.png": "raw"}, batch_size=1).show()
    large = [colour for count, colour in sheet.getcolors() if count >= 80 * 80 and colour != (255, 255, 255)]
    assert len(large) == 4 and min(np.abs(np.diff(sorted(large), axis=0)).max(1)) > 50


@pytest.mark.parametrize(
    "options",
    [{"fields": "text"}, {"fields": "ids", "batching": Pack(4)}, {"fields": {"input_ids": "ids"}, "batching": Fit(4)}],
)
def test_show_writes_what_is_no_picture(tmp_path, options):
    def sheet(n):
        return WebLoader(
            write_rows(tmp_path / "a.jsonl", [{"text": f"row {n}", "ids": [n] * 4}] * 2), batch_size=2, **options
        ).show()

    assert sheet(1).size == sheet(2).size and sheet(1).tobytes() != sheet(2).tobytes()


def test_show_draws_a_sounds_shape(tmp_path):
    shard = write_tar(tmp_path / "a.tar", [("0.npy", npy(np.sin(np.arange(8000.0)) * np.linspace(0, 1, 8000)))])
    assert area(WebLoader(shard, fields="npy", batch_size=1).show(), (0x33, 0x66, 0x99)) == pytest.approx(
        160 * 80, rel=0.05
    )


def test_show_leaves_the_position(shards):
    loader, twin = (WebLoader(shards, fields="png cls", shuffle=10, batch_size=40) for _ in range(2))
    loader.show()
    first = stream([next(batches := iter(loader))])
    state = loader.state_dict()
    loader.show()
    assert loader.state_dict() == state and first + stream(batches) == stream(twin) and stream(loader) == stream(twin)


def test_repr_describes_the_loader_and_keeps_its_secrets():
    loader = MultiWebLoader("https://me:pw@127.0.0.1/s-{0..2}.tar?sig=x", fields="png cls?", shuffle=True, batch_size=8)
    assert (
        repr(loader)
        == "MultiWebLoader(<3 from https://127.0.0.1/s-0.tar>, fields='png cls?', shuffle=True, batch_size=8)"
    )
    mix = WebLoader({"a": Source("a.tar", weight=2)}, fields={"x": "png"}, epochs=None)
    assert repr(mix) == "WebLoader({'a': <1 from a.tar>}, fields={'x': 'png'}, epochs=None)"


def test_help_explains_arguments_that_exist():
    explained = inspect.getdoc(MultiWebLoader.__init__).partition("Args:")[2].splitlines()
    names = {
        name
        for line in explained
        if line[4:5].isalpha() and line[:4].isspace()
        for name in line.split(":")[0].strip().split(", ")
    }
    assert {"urls", "fields", "shuffle", "world_size"} <= names <= inspect.signature(MultiWebLoader).parameters.keys()


class Awkward(Exception):
    """It cannot be unpickled."""

    def __init__(self, first, second):
        super().__init__(first)


def look_up(label):
    return {0: "cat"}[label]


@pytest.mark.parametrize("processes", [0, 1])
@pytest.mark.parametrize("argument", ["transforms", "select", "map"])
def test_a_functions_exception_is_the_cause_and_its_frames_are_not_buried(shards, processes, argument):
    function = look_up if argument == "transforms" else lambda sample: look_up(sample["cls"]) and sample
    with (
        MultiWebLoader(shards, fields="cls", processes=processes, **{argument: function}) as loader,
        pytest.raises(SampleError) as caught,
    ):
        list(loader)
    printed = "".join(traceback.format_exception(caught.value))
    assert type(caught.value.__cause__) is KeyError and "in look_up" in printed
    assert printed.count(f'File "{Path(webloader.__file__).parent}') == 1
    assert processes or traceback.extract_tb(caught.value.__cause__.__traceback__)[-1].name == "look_up"


def test_an_exception_that_cannot_travel_comes_as_text_and_a_skipped_one_holds_no_frames(shards):
    def awkward(label):
        raise Awkward("first", "second")

    with (
        MultiWebLoader(shards, fields="cls", transforms=awkward, processes=1) as loader,
        pytest.raises(SampleError) as caught,
    ):
        list(loader)
    assert "in awkward" in str(caught.value.__cause__)
    list(loader := WebLoader(shards[0], fields="cls", transforms=look_up, errors="skip"))
    assert {error.__cause__.__traceback__ for error in loader.stats().skipped} == {None}


def until_logged(flag):
    while not flag.exists():
        time.sleep(0.01)
    return True


@pytest.mark.parametrize(
    ("argument", "words"), [("map", "a worker, which is at {}, key '00031'"), ("select", "the reader, which is at {}")]
)
def test_a_long_wait_is_logged_with_what_is_awaited(shards, tmp_path, monkeypatch, argument, words):
    def slow(sample):
        return (sample["cls"] != 31 or until_logged(flag)) and sample

    flag = tmp_path / "logged"
    monkeypatch.setattr(common, "LONG_WAIT", 0.3)
    monkeypatch.setattr(common, "log_wait", lambda what: what == words.format(shards[1]) and flag.touch())
    with MultiWebLoader(shards[1:2], fields="cls", batch_size=1, processes=1, timeout=20, **{argument: slow}) as loader:
        batches = iter(loader)
        assert len(list(batches)) == 7 and not loader.stats().restarts


def test_a_long_wait_for_an_index_is_logged(tmp_path, monkeypatch, caplog):
    def slowly(*arguments, **options):
        while not caplog.records:
            time.sleep(0.01)
        return index_shard(*arguments, **options)

    index_shard = store.index_shard
    monkeypatch.setattr(common, "LONG_WAIT", 0.2)
    monkeypatch.setattr(store, "index_shard", slowly)
    assert len(WebLoader(make_shards(tmp_path, [3, 3]), shuffle=True)) == 6
    assert "for the index, which is built once, and has 0 of 2 shards" in caplog.text
