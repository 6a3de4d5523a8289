"""The examples run, and do what they say. Those for the Transformers trainer are run by recipes_job.py."""

import re

import pytest
from helpers import ROOT, frozen, torchrun
from trainer_data import with_entry_points

SIZES = "64, 64", "48, 80", "80, 48"


@pytest.fixture
def example(capsys):
    """Run in this process, which has imported torch already."""

    def printed_by(name):
        exec((ROOT / "examples" / f"{name}.py").read_text(), scope := {"__name__": "__main__"})
        scope.clear()  # or its loaders and batches would outlast the test
        return capsys.readouterr().out.splitlines()

    return printed_by


def test_digits_are_learnt_and_each_is_validated_once(example):
    results = [re.fullmatch(r"epoch \d: (\d+) of (\d+) right", line) for line in example("digits")[-8:]]
    assert {int(result[2]) for result in results} == {360}
    assert int(results[-1][1]) > 0.93 * 360


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("captions", ["(3, 3, 224, 224) (3, 6) [3, 1, 6]"]),
        ("audio", ["torch.float32 (2, 16000) [8000, 16000] [0, 1]", "torch.float32 (2, 32000) [4000, 32000] [2, 3]"]),
        ("segmentation", ["(4, 3, 32, 32) (4, 32, 32) aligned: True classes: [0, 7, 15]"] * 2),
        ("pretraining", ["(4, 128) {'books': 0.1, 'code': 0.3, 'web': 0.6}"]),
        ("speech", ["40 clips in 11 batches", "the largest holds 20 seconds"]),
        ("aspect_buckets", [f"(4, 3, {size}) a teal rectangle, number {n}" for n, size in enumerate(SIZES)]),
    ],
)
def test_examples_print_what_they_should(example, name, output):
    assert example(name) == output


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_killed_and_restarted_jobs_end_with_the_same_weights(tmp_path):
    import torch

    environment = with_entry_points(tmp_path) | {"CUDA_VISIBLE_DEVICES": ""}  # both jobs share one gloo group
    torchrun(2, ROOT / "tests/support/restart_job.py", tmp_path, restarts=2, cwd=tmp_path, env=environment, timeout=280)
    results = {path.stem: frozen(torch.load(path)) for path in tmp_path.glob("*.result")}
    ddp, lightning = results["ddp-unbroken"][1], results["lightning-unbroken"][1]
    assert results == {
        "ddp-unbroken": (18, ddp),
        "ddp-killed": (10, ddp),
        "lightning-unbroken": (18, lightning),
        "lightning-killed": (10, lightning),
        "lightning-at-the-end": (6, lightning),
    }
