"""A function gives the same in a worker as in this process, and its own generators never repeat."""

import random
import sys
import textwrap
import threading
from functools import partial

import numpy as np
import pytest
from helpers import make_shards, run, script
from PIL import Image

from webloader import MultiWebLoader

TENS = {"fields": "cls", "batch_size": 10}


@pytest.fixture
def shard(tmp_path):
    return make_shards(tmp_path, [30], members=lambda ids: ((f"{n}.cls", b"%d" % n) for n in ids))


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Imports some code as a module of the user's own."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def load(code, name="users_own"):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(code))
        names.append(name)
        return __import__(name)

    yield load
    for name in names:
        del sys.modules[name]


def two_epochs(shard, processes, **options):
    with MultiWebLoader(shard, processes=processes, **TENS | options) as loader:
        return [value for _ in range(2) for (batch,) in loader for value in np.asarray(batch).tolist()]


class Pipeline:
    """As a library's is: its steps hold the generator."""

    def __init__(self, generator):
        self.steps = [{"noise": partial(generator.random)}]

    def __call__(self, label):
        return self.steps[0]["noise"]()


class Late:
    generator = None

    def __call__(self, label):
        self.generator = self.generator or np.random.default_rng(0)
        return self.generator.random()


def with_torch():
    import torch

    own = torch.Generator()
    return lambda label: torch.rand(1, generator=own, dtype=torch.float64).item()


HOLDERS = {
    "default_rng": lambda: Pipeline(np.random.default_rng()),
    "Philox": lambda: Pipeline(np.random.Generator(np.random.Philox(7))),
    "RandomState": lambda: lambda label, own=np.random.RandomState(3): own.normal(),  # noqa: B008
    "Random": lambda: Pipeline(random.Random()),
    "torch": with_torch,
    "made on first use": Late,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_generator_that_a_function_holds_is_seeded_for_each_task(shard, holder):
    drawn = two_epochs(shard, 2, transforms=HOLDERS[holder]())
    assert len(set(drawn)) == 60 and two_epochs(shard, 0, transforms=HOLDERS[holder]()) == drawn


def test_a_generator_in_an_imported_module_is_seeded_and_restored(shard, module):
    module("import numpy as np\nrng = np.random.default_rng(0)", "users_config")
    own = module("import users_config\ndef draw(): return users_config.rng.random()\ndef noisy(label): return draw()")
    drawn = two_epochs(shard, 2, transforms=own.noisy)
    assert len(set(drawn)) == 60 and two_epochs(shard, 0, transforms=own.noisy) == drawn
    assert own.draw() == np.random.default_rng(0).random()


def test_generators_draw_alike_only_if_their_states_are_equal(shard):
    image, mask, other = random.Random(1), random.Random(1), random.Random(2)
    drawn = np.array(
        two_epochs(shard, 1, transforms=lambda _: np.array([own.random() for own in (image, mask, other)]))
    )
    assert (drawn[:, 0] == drawn[:, 1]).all() and (drawn[:, 0] != drawn[:, 2]).all()


SETTINGS = """
    import threading
    import types

    size, options, registry, lock, loads = 32, types.SimpleNamespace(depth=1), {}, threading.Lock(), None

    class Config:
        scale = 1

    def helper():
        return 0

    def read(label):
        with lock:
            return repr((size, options.depth, registry["codec"](label), Config.scale, helper()))

    def count_loads(label):
        global loads
        loads = (loads or 0) + (label == 0)
        return loads
"""


def test_what_a_program_sets_in_its_modules_reaches_the_workers_in_each_epoch(shard, module):
    own = module(SETTINGS)
    own.size, own.options.depth, own.registry["codec"], own.Config.scale, own.helper = 224, 2, bool, 3, lambda: 4
    short = {"fields": "cls", "epochs": None, "batches": 1, "processes": 1}
    with MultiWebLoader(shard, transforms=own.read, select=lambda _: own.size > 32, **short) as loader:
        assert list(loader) == [("(224, 2, False, 3, 4)",)]
        own.size, own.lock = 256, threading.Lock()
        assert list(loader) == [("(256, 2, True, 3, 4)",)]


def test_what_a_worker_keeps_in_a_global_outlasts_the_epoch(shard, module):
    assert two_epochs(shard, 1, transforms=module(SETTINGS).count_loads) == [1] * 30 + [2] * 30


def test_a_librarys_settings_reach_a_worker_that_imports_it_late(shard, monkeypatch):
    def limit(label):
        return __import__("PIL.Image").Image.MAX_IMAGE_PIXELS

    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 12345)
    assert set(two_epochs(shard, 1, transforms=limit)) == {12345}


def test_a_registered_format_and_the_default_type_reach_the_workers(tmp_path, shard):
    code = f"""
        import io, torch
        from PIL import Image, ImageFile
        from webloader import MultiWebLoader

        class Digits(ImageFile.ImageFile):
            format = "DIGITS"

            def _open(self):
                self._mode, self._size = "L", (int(self.fp.read()) + 1, 1)

        Image.register_open("DIGITS", Digits, bytes.isdigit)
        torch.set_default_dtype(torch.float64)
        decode = lambda data: (Image.open(io.BytesIO(data)).width, str(torch.zeros(1).dtype))
        print(*next(iter(MultiWebLoader({shard}, fields="cls", decoders={{"cls": decode}}, processes=1))))
    """
    assert run(*script(tmp_path, code)).stdout == "(1, 'torch.float64')\n"
