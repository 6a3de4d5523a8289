"""Workers on Ray. The cluster is slow to start, so one launch runs all of the job's tests."""

import os
import sys

import pytest
from helpers import ROOT, run
from isolated import NO_NAMESPACE, can_isolate, isolated


@pytest.mark.slow
@pytest.mark.timeout(500)
def test_workers_on_a_cluster_of_two_nodes():
    if not can_isolate():
        pytest.skip(NO_NAMESPACE)
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "-o addopts= --tb=short"}
    job = "-m", "pytest", "-qx", "-pno:cacheprovider", "-Wignore", "tests/support/ray_job.py"
    run(*isolated(sys.executable, *job), cwd=ROOT, env=environment, timeout=480)
