"""A saved state continues the stream exactly, or is refused."""

import json
import os
import random
import warnings
from itertools import islice

import pytest
from helpers import ROOT, labels, make_manifest, make_shards, numbered, record, stream, write_tar
from resuming import CROPPED, check_resume, through_json

from webloader import SampleError, StateError, WebLoader, async_gpu_transfer
from webloader.state.formats import digest


def uneven(samples):
    return (sample for sample in samples for _ in range(random.choice([0, 1, 1, 3])))


@pytest.mark.parametrize("shuffle", [0, 12])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pipeline": uneven, "batch_transforms": [lambda images: images * random.random(), None]},
        {"epochs": 3, "batch_size": 13},
        {"epochs": None, "batches": 11},
        {"batch_size": None},
    ],
    ids=["plain", "filtered", "passes", "endless", "unbatched"],
)
def test_resume_at_every_step(tmp_path, suffix, shuffle, options):
    check_resume(make_shards(tmp_path, [17, 0, 3, 14], suffix), shuffle=shuffle, **CROPPED | options)


def test_resume_among_more_shards_than_are_open(tmp_path):
    check_resume(make_shards(tmp_path, [3, 5] * 12), shuffle=20, **CROPPED | {"batch_size": 9})


def test_resume_within_long_shards(tmp_path, suffix):
    shards = make_shards(tmp_path, [900, 1500], suffix, lambda ids: ((f"{n}.cls", b"%d" % n) for n in ids))
    check_resume(shards, fields="cls", shuffle=300, batch_size=170)


@pytest.mark.parametrize("shuffle", [0, 8])
def test_resume_with_scattered_members(tmp_path, suffix, shuffle):
    members = list(numbered(range(40)))
    middle = members[20:60]
    random.Random(0).shuffle(middle)
    path = write_tar(tmp_path / f"x{suffix}", members[:20] + middle + members[60:])
    assert len(check_resume(path, shuffle=shuffle, **CROPPED)) == 8


@pytest.mark.parametrize("errors", ["raise", "skip"])
def test_resume_with_members_that_come_after_their_sample(tmp_path, suffix, errors):
    late = [(f"{n:05d}.json" if errors == "raise" else f"{n:05d}.cls", b"1") for n in range(3)]
    path = write_tar(tmp_path / f"x{suffix}", [*numbered(range(25)), *late, *numbered(range(25, 50))])
    assert len(check_resume(path, shuffle=8, errors=errors, **CROPPED)) == 10


def test_resume_past_skipped_samples_and_shards(tmp_path):
    members = [
        (name, b"?" if name[4:] == "3.png" else data) for name, data in numbered(range(40)) if name != "00008.cls"
    ]
    check_resume(
        [write_tar(tmp_path / "x.tar", members), tmp_path / "missing.tar"], errors="skip", shuffle=9, **CROPPED
    )


def test_resume_behind_a_stage_that_looks_ahead(tmp_path, device):
    check_resume(make_shards(tmp_path, [20, 18]), shuffle=9, multi_pipe=async_gpu_transfer(device, 3), **CROPPED)


@pytest.mark.filterwarnings("ignore:Most of this rank")
def test_resume_in_padding_steps(tmp_path):
    manifest = make_manifest(make_shards(tmp_path, [30, 21]), [30, 21])
    few = {"pipeline": lambda samples: (sample for sample in samples if sample["cls"] % 4 == 0)}
    steps = check_resume(manifest, rank=1, world_size=2, shuffle=9, **CROPPED | few)
    assert [padding for _, padding, _ in steps][-4:] == [5] * 4
    assert steps[-1][0] != steps[-2][0] != steps[-3][0]


def test_nothing_consumed_is_decoded_again(shards):
    decoded = []
    options = {"fields": "cls", "shuffle": 30, "batch_size": 10, "transforms": lambda n: decoded.append(n) or n}
    loader = WebLoader(shards, **options)
    consumed = labels(islice(loader, 6))
    resumed = WebLoader(shards, **options)
    resumed.load_state_dict(loader.state_dict())
    decoded.clear()
    assert labels(resumed) == decoded
    assert sorted(consumed + decoded) == list(range(100))


def test_finished_shards_and_the_start_of_an_open_one_are_not_read_again(tmp_path):
    shards = make_shards(tmp_path, [10, 30])
    loader = WebLoader(shards, fields="cls", batch_size=5)
    assert len(list(islice(loader, 5))) == 5
    os.remove(shards[0])
    with open(shards[1], "r+b") as file:
        file.write(b"junk" * 5000)
    loader.load_state_dict(loader.state_dict())
    assert labels(loader) == list(range(25, 40))


@pytest.mark.parametrize("options", [{}, {"batch_size": None}, {"pipeline": uneven}, {"errors": "skip"}])
def test_another_ranks_state_fast_forwards_to_the_same_step(shards, options):
    def on(rank):
        return WebLoader(shards, rank=rank, world_size=2, uneven="allow", shuffle=9, **CROPPED | options)

    (_, zero), (steps, one) = record(on(0)), record(on(1))
    for step in 0, 3, min(len(zero), len(one)) - 2:
        for saved in zero[step], [zero[step], one[step]]:
            loader = on(1)
            loader.load_state_dict(saved)
            loader.load_state_dict(through_json(loader.state_dict()))
            assert record(loader)[0] == steps[step + 1 :]


def test_set_epoch_keeps_a_loaded_position_only_for_its_own_epoch(shards):
    loader = WebLoader(shards, shuffle=9, **CROPPED)
    loader.set_epoch(4)
    (steps, states), (fifth, _) = record(loader), record(loader)
    for state, epoch, expected in (states[6], 4, steps[7:]), (states[6], 5, fifth), (states[-1], 4, []):
        loader.load_state_dict(state)
        loader.set_epoch(epoch)
        assert record(loader)[0] == expected
    assert record(loader)[0] == fifth


@pytest.mark.parametrize("shuffle", [0, 16])
@pytest.mark.parametrize("bad", ["00045.png", "00045.cls"])
def test_a_run_that_an_error_stopped_can_go_on_by_skipping(tmp_path, shuffle, bad):
    members = [*numbered(range(60))]
    members.insert(91, (bad, b"?")) if bad.endswith("cls") else members.__setitem__(91, (bad, b"?"))
    path = write_tar(tmp_path / "x.tar", members)
    loader, seen = WebLoader(path, fields="png cls", shuffle=shuffle), []
    with pytest.raises(SampleError):
        seen += (n for _, n in loader)
    lenient = WebLoader(path, fields="png cls", shuffle=shuffle, errors="skip")
    lenient.load_state_dict(loader.state_dict())
    assert seen and sorted(seen + [n for _, n in lenient]) == [n for n in range(60) if n != 45]
    assert [error.key for error in lenient.stats().skipped] == ["00045"]


@pytest.fixture
def state(shards):
    return record(WebLoader(shards, shuffle=9, errors="skip", **CROPPED))[1][3]


@pytest.mark.parametrize(
    ("change", "both"),
    [
        ({"seed": 1}, "seed=0.*seed=1"),
        ({"shuffle": 10}, "shuffle=9.*shuffle=10"),
        ({"batch_size": None}, "batch_size=5.*batch_size=None"),
        ({"errors": "raise"}, "errors='skip'.*errors='raise'"),
        ({"streams": 2}, "streams=1.*streams=2"),
        ({"urls": ["other.tar"]}, "shards='5 from.*shards='1 from other.tar"),
    ],
)
def test_a_foreign_state_is_refused_with_both_values(shards, state, change, both):
    with pytest.raises(StateError, match=both):
        WebLoader(**{"urls": shards, "shuffle": 9, "errors": "skip"} | CROPPED | change).load_state_dict(state)


def test_between_epochs_the_streams_may_change(shards):
    options = {"shuffle": 9, "uneven": "allow", **CROPPED}
    resumed, expected = (WebLoader(shards, rank=1, world_size=3, streams=3, **options) for _ in range(2))
    resumed.load_state_dict(record(WebLoader(shards, **options))[1][-1])
    expected.set_epoch(1)
    assert stream(resumed) == stream(expected)


def test_any_damage_to_a_state_is_refused(shards, state):
    loader, text = WebLoader(shards, shuffle=9, errors="skip", **CROPPED), json.dumps(state)
    digits = [at for at, character in enumerate(text) if character in "12345678"]
    damaged = [json.loads(f"{text[:at]}{int(text[at]) + 1}{text[at + 1 :]}") for at in digits]
    damaged += [{name: state[name] for name in state if name != lost} for lost in state]
    for bad in [*damaged, None, [], "state", {"model": {}}]:
        with pytest.raises(StateError):
            loader.load_state_dict(bad)


@pytest.mark.parametrize("change", [{"streams": 0}, {"streams": None}, {"world_size": 0}, {"rank": 1}])
def test_an_impossible_state_is_refused_whatever_its_checksum(shards, state, change):
    document = {name: value for name, value in (state | change).items() if name != "checksum"}
    document["checksum"] = digest(document)
    with pytest.raises(StateError, match="damaged"):
        WebLoader(shards, shuffle=9, errors="skip", **CROPPED).load_state_dict(document)


def test_a_shard_rewritten_since_the_state_is_refused(tmp_path, suffix):
    loader = WebLoader(make_shards(tmp_path, [40], suffix), **CROPPED)
    loader.load_state_dict(record(loader)[1][3])
    make_shards(tmp_path, [60], suffix)
    with pytest.raises(StateError, match="bytes when the position was taken"):
        list(loader)


def test_a_state_of_format_1_still_resumes(monkeypatch):
    monkeypatch.chdir(ROOT / "tests/legacy/fixtures")
    with open("state-v1.json") as file:
        fixture = json.load(file)
    loader = WebLoader(**fixture["arguments"])
    loader.load_state_dict(fixture["state"])
    assert labels(loader) == fixture["rest"]


def test_a_distributed_checkpoint_of_one_rank_resumes(shards, tmp_path):
    import torch.distributed.checkpoint as dcp

    first, second = (WebLoader(shards, fields="cls", shuffle=20, batch_size=8) for _ in range(2))
    next(batches := iter(first))
    with warnings.catch_warnings(action="ignore"):  # that there is no process group
        dcp.save({"loader": first}, checkpoint_id=tmp_path)
        dcp.load({"loader": second}, checkpoint_id=tmp_path)
    assert stream(second) == stream(batches)


@pytest.mark.parametrize("shuffle", [20, "all"])
def test_shards_may_move_and_between_epochs_may_differ(tmp_path, shuffle):
    options = {"fields": "cls", "shuffle": shuffle, "batch_size": 8}
    first = WebLoader(make_shards(tmp_path / "old", [20, 30]), **options)
    seen, state = labels(islice(first, 2)), first.state_dict()
    (tmp_path / "old").rename(tmp_path / "new")
    (moved := WebLoader(tmp_path / "new", **options)).load_state_dict(state)
    assert sorted(seen + labels(moved)) == list(range(50))
    grown = WebLoader(make_shards(tmp_path / "new", [20, 30, 5]), **options)
    with pytest.raises(StateError, match="shards="):
        grown.load_state_dict(state)
    grown.load_state_dict(moved.state_dict())
    assert sorted(labels(grown)) == list(range(55)) and grown.state_dict()["epoch"] == 1
