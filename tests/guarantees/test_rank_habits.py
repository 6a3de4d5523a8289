"""What a program does on one rank alone works or raises, and a late rank is awaited."""

import json

import pytest
from helpers import ROOT, make_shards, torchrun

pytestmark = pytest.mark.xdist_group("habits")


def found_by_ranks(folder, then):
    make_shards(folder, [12] * 4)
    result = torchrun(2, ROOT / "tests/support/habits_job.py", then, cwd=folder)
    assert "Exception" not in result.stderr
    return [json.loads((folder / f"found-{rank}.json").read_text()) for rank in range(2)]


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return found_by_ranks(tmp_path_factory.mktemp("habits"), "barrier")


def test_a_late_rank_is_awaited_and_named_in_the_log(found):
    (first, records), (second, _) = (own["late"] for own in found)
    assert sorted(first + second) == list(range(48))
    assert records == ["The loader has waited 1 s for rank 1 to start iterating. It keeps waiting."]


@pytest.mark.parametrize("name", ["at a barrier", "a step ahead", "between epochs"])
def test_a_rank_that_saves_alone_gets_the_others_states(found, name):
    (states, first), (_, second) = (own[name] for own in found)
    assert states == 2 and sorted(first + second) == list(range(48))


def test_validating_alone_raises_while_the_others_are_in_a_collective(found):
    assert "Rank 1 has gone on into a collective" in found[0]["validation"] and "world_size=1" in found[0]["validation"]


@pytest.mark.slow
@pytest.mark.parametrize(("then", "words"), [("trains", "disagree"), ("ends", "Rank 1 has ended")])
def test_and_when_they_train_on_or_end(tmp_path, then, words):
    message = found_by_ranks(tmp_path, then)[0]["validation"]
    assert words in message and "world_size=1" in message


@pytest.mark.slow
def test_a_destroyed_group_leaves_nothing_that_misleads_the_next(tmp_path):
    found = found_by_ranks(tmp_path, "again")
    assert sorted(n for own in found for n in own["late"][0]) == list(range(48))
    assert found[0]["store is gone"]
