"""What a release published or stored still holds."""

import contextlib
import json
import lzma

import pytest
from helpers import ROOT, labels
from released import CHANGED_DEFAULTS, NEWER, THIRD, digest, loader_for, newer_loader, surface, third_run, write_shards

from webloader import MultiWebLoader, WebLoader

RELEASE = json.loads(lzma.decompress((ROOT / "tests/legacy/fixtures/release-1.json.xz").read_bytes()))


@pytest.fixture(scope="module", autouse=True)
def among_the_shards(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("released")):
        write_shards()
        yield


def test_every_released_name_argument_and_flag_is_still_there():
    assert sorted(set(RELEASE["surface"]) - surface() - CHANGED_DEFAULTS) == []


@pytest.mark.filterwarnings("ignore:max_memory closes")
@pytest.mark.parametrize("case", RELEASE["streams"])
def test_released_streams_and_states_give_the_same_bits(case):
    for point in RELEASE["streams"][case]:
        loader = loader_for(case)
        if point["state"]["step"] == 0 and case.endswith("0of1"):
            loader.set_epoch(point["state"]["epoch"])
        else:
            loader.load_state_dict(point["state"])
        assert digest(loader) == point["rest"]


@pytest.mark.parametrize("kind", ["pipeline", "skip"])
def test_workers_give_the_released_bits_for_regrouped_batches(kind):
    case = next(case for case in RELEASE["streams"] if kind in case)
    point = RELEASE["streams"][case][1]
    with loader_for(case, MultiWebLoader, processes=1) as loader:
        loader.load_state_dict(point["state"])
        assert digest(loader) == point["rest"]


@pytest.mark.filterwarnings("ignore:With .* streams on")
@pytest.mark.parametrize("kind", NEWER)
def test_states_of_format_2_give_the_same_bits(kind):
    point = json.loads((ROOT / "tests/legacy/fixtures/states-v2.json").read_text())[kind]
    loader = newer_loader(kind)
    loader.load_state_dict(point["state"])
    assert digest(loader) == point["rest"]
    is_finite_mix = isinstance(NEWER[kind]()["urls"], dict)  # which a fresh run now weighs by its sources' sizes
    assert is_finite_mix or digest(newer_loader(kind)) == point["whole"]


@pytest.mark.filterwarnings("ignore:With .* streams on")
@pytest.mark.parametrize("kind", THIRD)
def test_states_of_format_3_give_the_same_bits(kind):
    """Three ranks began, two went on, and then one."""
    first, second, third = json.loads(lzma.decompress((ROOT / "tests/legacy/fixtures/states-v3.json.xz").read_bytes()))[
        kind
    ]
    assert third_run(kind, 3, None, 3)[0] == first["digest"]
    if kind.startswith(("dealt", "expand")):  # a new deal may give other batches, so these are among the stopped runs
        return
    assert third_run(kind, 2, first["states"], 2)[0] == second["digest"]
    assert third_run(kind, 1, second["states"], 20)[0] == third["digest"]


@pytest.mark.filterwarnings("ignore:With .* streams on")
@pytest.mark.parametrize("name", ["states-v3-padded", "states-v4"])
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_states_of_unshuffled_ranks_deliver_each_unread_sample_once(name, world_size):
    for point in json.loads((ROOT / f"tests/legacy/fixtures/{name}.json").read_text()):
        seen = [*point["seen"]]
        for rank in range(world_size):
            loader = WebLoader(
                "long-sound-tar/sizes.json", fields="cls", batch_size=197, rank=rank, world_size=world_size
            )
            loader.load_state_dict(point["states"])
            loader.set_epoch(0)
            seen += labels(loader)
        assert sorted(seen) == list(range(395))
