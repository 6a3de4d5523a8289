"""The threads that fetch are used again, and end when there is nothing to do."""

import os
import random
import threading
import time
from queue import SimpleQueue

import pytest
from helpers import eventually

from webloader.storage import readahead as threads
from webloader.storage.readahead import run_in_thread


def thread_that_works():
    answers = SimpleQueue()
    run_in_thread(lambda: answers.put(threading.current_thread()))
    thread = answers.get(timeout=10)
    time.sleep(0.01)
    return thread


def test_a_few_threads_do_all_the_work_and_then_end():
    used = {thread_that_works() for _ in range(50)}
    assert len(used) < 10
    assert eventually(lambda: not any(thread.is_alive() for thread in used))


def test_work_never_waits_for_other_work():
    thread_that_works()
    together = threading.Barrier(41, timeout=10)
    for _ in range(40):
        run_in_thread(together.wait)
    together.wait()
    assert not together.broken


def test_work_that_comes_as_a_thread_is_ending_is_done(monkeypatch):
    monkeypatch.setattr(threads, "IDLE_SECONDS", 0.0001)
    done, rng = SimpleQueue(), random.Random(0)
    for number in range(2000):
        run_in_thread(lambda number=number: done.put(number))
        assert done.get(timeout=10) == number
        busy_until = time.perf_counter() + rng.uniform(0, 0.0004)  # a thread whose time is up must wait for its turn
        time.sleep(0)
        while time.perf_counter() < busy_until:
            pass


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_count_on_its_parents_threads():
    thread_that_works()
    if not (child := os.fork()):
        done = threading.Event()
        run_in_thread(done.set)
        os._exit(0 if done.wait(10) else 1)
    assert os.waitpid(child, 0)[1] == 0
