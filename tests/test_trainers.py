"""Lightning, Accelerate and Transformers. Their imports are slow, so each launch runs all of the jobs' tests."""

import sys

import pytest
from helpers import ROOT, make_manifest, make_shards, run, torchrun
from trainer_data import COUNTS, with_entry_points

JOBS = ["-m", "pytest", "-qx", "-pno:cacheprovider", "-Wignore", "tests/lightning_job.py", "tests/huggingface_job.py"]


@pytest.mark.timeout(600)
def test_trainers_on_two_ranks_and_then_on_one(tmp_path):
    make_manifest(make_shards(tmp_path, COUNTS), COUNTS)
    environment = with_entry_points(tmp_path) | {
        "TRAINER_FOLDER": str(tmp_path),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "-o addopts= --tb=short",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    torchrun(2, *JOBS, "tests/recipes_job.py", cwd=ROOT, env=environment, timeout=280)
    run(sys.executable, *JOBS, cwd=ROOT, env=environment, timeout=280)
