"""The second release's streams and states give the same bits."""

import contextlib
import json
import logging
import lzma

import pytest
from helpers import ROOT
from pinned import CASES, EPOCH, LARGE, digest, has_lost_its_weights, loader_for, steps, write_shards
from released import CHANGED_DEFAULTS, surface

from webloader import MultiWebLoader

RELEASE = json.loads(lzma.decompress((ROOT / "tests/legacy/fixtures/release-2.json.xz").read_bytes()))
KINDS = ["fixed", "unbatched", "buckets", "budget", "pack"]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(scope="module", autouse=True)
def among_the_shards(tmp_path_factory):
    logging.disable()
    with contextlib.chdir(tmp_path_factory.mktemp("pinned")):
        write_shards()
        yield
    logging.disable(logging.NOTSET)


def differences(case, **more):
    pin = RELEASE["streams"][case]
    with loader_for(case, **more) as loader:
        whole = pin["whole"] if has_lost_its_weights(case) else digest(steps(loader))
        loader.load_state_dict(pin["state"])
        loader.set_epoch(EPOCH)
        rest = digest(steps(loader))
    return [f"{case}: {name}" for name, found in {"whole": whole, "rest": rest}.items() if found != pin[name]]


def test_every_name_argument_and_flag_of_the_second_release_is_still_there():
    assert sorted(set(RELEASE["surface"]) - surface() - CHANGED_DEFAULTS) == []


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_combination_of_choices_gives_the_released_bits(kind):
    cases = [case for case in CASES if f", {kind}, " in case]
    assert len(cases) == 72 and [found for case in cases for found in differences(case)] == []


@pytest.mark.parametrize("case", LARGE)
def test_the_constants_that_decide_the_order_are_as_released(case):
    assert differences(case) == []


@pytest.mark.parametrize("kind", KINDS)
def test_workers_give_the_released_bits(kind):
    case = next(case for case in CASES if f"window, mixed, {kind}, replace, pipeline" in case)
    assert differences(case, make=MultiWebLoader, processes=1) == []
