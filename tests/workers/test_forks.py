"""Workers are forks of a server that has loaded their job, unless that would change what the job does."""

import logging
import os
import re
import sys
import threading
import time

import psutil
import pytest
from helpers import alive, eventually, fork_servers, labels, own_processes, run, script, workers

from webloader import MultiWebLoader

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="there is no fork server")
COUNTS_IMPORTS = "import os\nwith open(__file__ + '.imports', 'a') as log: print(os.getpid(), file=log)\n"


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Import this code, and give its `transform` and a count of the other processes that have imported it."""

    def load(code):
        (path := tmp_path / f"{tmp_path.name}.py").write_text(COUNTS_IMPORTS + code)
        monkeypatch.syspath_prepend(tmp_path)
        return __import__(path.stem).transform, lambda: len(path.with_suffix(".py.imports").read_text().split()) - 1

    return load


def test_imports_are_made_once_for_all_workers_and_their_replacements(shards, module):
    transform, imports = module("table = b'x' * (100 << 20)\ndef transform(n): return n")
    with MultiWebLoader(shards, fields="cls", batch_size=5, transforms=transform, processes=3) as loader:
        assert labels(loader) == list(range(100))
        workers()[-1].kill()
        assert labels(loader) == list(range(100)) and eventually(
            lambda: labels(loader) and loader.stats().restarts == 1
        )
        assert imports() == 1 and max(worker.memory_full_info().uss for worker in workers()[1:]) < 50 << 20
        (server,) = fork_servers()
        assert server.num_threads() == 1 and len(server.net_connections("unix")) == 1


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import concurrent.futures as f\npool = f.ThreadPoolExecutor(1)\npool.submit(int)\n"
         "def transform(n): return pool.submit(int, n).result()", "start a thread"),
        ("file = open(__file__, 'rb', 0)\nimport atexit; atexit.register(file.close)\n"
         "def transform(n): return file.seek(n) and file.tell()", "leave .* open"),
        ("import numpy\nclass Noise:\n    rng = numpy.random.default_rng()\n"
         "def transform(n): return n + Noise.rng.random()", "make a random generator"),
        ("import random\nrng = type('Own', (random.Random,), {})()\n"
         "def transform(n): return n + rng.random()", "make a random generator"),
    ],
    ids=["thread", "file", "generator", "subclass"],
)  # fmt: skip
def test_what_forks_must_not_share_is_imported_by_each_worker(shards, module, caplog, code, cause):
    transform, imports = module(code)
    caplog.set_level(logging.INFO, "webloader")
    with MultiWebLoader(shards, fields="cls", batch_size=5, transforms=transform, processes=2, timeout=20) as loader:
        values = [value for (batch,) in loader for value in batch]
        assert list(map(int, values)) == list(range(100)) and eventually(lambda: imports() == 3)
    assert len({round(value % 1, 9) for value in values}) in (1, 100)
    assert [message for message in caplog.messages if re.search(cause, message)]


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_a_dead_or_frozen_server_is_replaced(shards, monkeypatch, fault):
    monkeypatch.setattr("webloader.workers.launchers._REAP_WAIT", 0.5)
    loader, seen = MultiWebLoader(shards, fields="cls", batch_size=2, processes=2, timeout=1), []
    for (batch,) in loader:
        if not seen:
            (server,), old = fork_servers(), workers()[1:]
            getattr(server, fault)()
            old[0].kill() if fault == "suspend" else time.sleep(0.1)
        seen += batch.tolist()
    assert seen == list(range(100)) and loader.stats().restarts == 2
    assert not any(map(alive, [server, *old])) and len(fork_servers()) == 1


def test_closing_while_the_server_loads_leaves_nothing(shards, module):
    transform, imports = module(f"import time\ntime.sleep(99 * (os.getpid() != {os.getpid()}))\ndef transform(n): ...")
    others = set(psutil.Process().children())  # from Python 3.14 on, a DataLoader leaves multiprocessing's server
    loader = MultiWebLoader(shards, transforms=transform, processes=2)
    (closer := threading.Thread(target=lambda: eventually(imports) and loader.close())).start()
    assert list(loader) == []
    closer.join()
    assert not own_processes() and set(psutil.Process().children()) <= others


def test_a_parent_that_has_used_openmp_and_has_no_main_guard(shards, tmp_path):
    code = f"""
        import torch
        from webloader import MultiWebLoader
        torch.set_num_threads(4)
        square = lambda n: int((torch.full((300, 300), float(n)) @ torch.eye(300))[0, 0])
        print(square(7), sum(n for (n,) in MultiWebLoader({shards}, fields="cls", transforms=square, processes=2)))
    """
    assert run(*script(tmp_path, code)).stdout == "7 4950\n"
