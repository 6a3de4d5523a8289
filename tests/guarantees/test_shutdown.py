"""However a loader ends, no process or shared memory is left."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from helpers import alive, arenas, eventually, labels, own_processes, run, script, stream, workers

from webloader import LoaderError, MultiWebLoader, WebLoader

OPTIONS = {"fields": "png cls", "batch_size": 10}


def clean():
    return not own_processes() and not arenas()


@pytest.fixture(autouse=True)
def nothing_from_earlier_tests():
    if arenas():
        gc.collect()


@pytest.fixture
def loader(shards):
    with MultiWebLoader(shards, epochs=None, rewind=True, processes=2, **OPTIONS) as loader:
        yield loader


def test_leaving_a_loop_early(loader, capfd):
    for _ in loader:
        break
    del _
    assert eventually(clean)
    assert capfd.readouterr() == ("", "")
    assert labels([next(iter(loader))]) == list(range(10))


@pytest.mark.parametrize("rewind", [True, None])
def test_an_exception_in_the_loop(shards, rewind):
    loader = MultiWebLoader(shards, epochs=None, rewind=rewind, processes=2, **OPTIONS)
    with pytest.raises(ZeroDivisionError):
        sum(len(batch) / 0 for batch in map(str, loader))
    assert eventually(clean)


def test_a_loop_left_and_begun_at_once_keeps_its_workers(loader):
    next(iter(loader))
    before = workers()
    assert [labels([next(iter(loader))]) for _ in range(20)] == [list(range(10))] * 20
    assert workers() == before


def test_a_new_iteration_ends_the_one_before(loader):
    old, new = iter(loader), iter(loader)
    next(old), next(old)
    assert labels([next(new)]) == list(range(10))
    with pytest.raises(LoaderError, match="iterated again inside it"):
        next(old)
    assert labels([next(new)]) == list(range(10, 20))


def test_a_cancelled_task_does_not_hold_up_the_next_epoch(shards):
    delay = {"seconds": 99}
    loader = MultiWebLoader(
        shards,
        fields="cls",
        batch_size=10,
        processes=1,
        transforms=lambda n: time.sleep(delay["seconds"] * (n == 30)) or n,
    )
    batches = iter(loader)
    next(batches), time.sleep(0.3)
    delay["seconds"] = 0
    assert labels(loader) == list(range(100))


def test_terminate_in_mid_stream_ends_the_loop(loader):
    steps = 0
    for steps, _ in enumerate(map(len, loader), 1):
        if steps == 3:
            loader.terminate()
            assert clean()
    loader.terminate()
    assert steps == 3


@pytest.mark.parametrize("caller", ["thread", "signal handler"])
def test_close_while_the_loop_waits(shards, caller):
    loader = MultiWebLoader(shards, transforms=lambda _: time.sleep(99), processes=1)
    previous = signal.signal(signal.SIGUSR1, lambda *_: loader.close())
    timer = threading.Timer(1, loader.close if caller == "thread" else lambda: os.kill(os.getpid(), signal.SIGUSR1))
    timer.start()
    assert list(loader) == []
    timer.join()
    signal.signal(signal.SIGUSR1, previous)
    assert clean()


def test_dropping_the_loader_needs_no_garbage_collector(shards):
    threads = set(threading.enumerate())
    gc.disable()
    try:
        batches = iter(MultiWebLoader(shards, processes=2, **OPTIONS))
        next(batches)
        assert len(workers()) == 3
        del batches
        assert clean()
    finally:
        gc.enable()
    assert eventually(lambda: set(threading.enumerate()) <= threads)


@pytest.mark.parametrize("ending", ["exit", "Ctrl-C", "kill -9"])
def test_the_parents_end(shards, tmp_path, ending):
    (temporary := tmp_path / "tmp").mkdir()
    code = f"""
        import os, re, sys, time
        from webloader import MultiWebLoader
        def stuck(n):  # the regular expression holds the interpreter
            return n if n < 20 else re.match("(a*)*b", "a" * 99)
        urls = "pipe:cat {shards[0]} {shards[3]}; sleep 99"
        batches = iter(MultiWebLoader(urls, fields="cls", batch_size=2, transforms=stuck, processes=2))
        next(batches)
        print(flush=True)
        if sys.stdin.readline() == "go on\\n":
            list(batches)
    """
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen(script(tmp_path, code), **pipes, text=True, process_group=0, env=environment) as parent:
        parent.stdout.readline()
        family = psutil.Process(parent.pid).children(recursive=True)
        print("exit" if ending == "exit" else "go on", file=parent.stdin, flush=True)
        if ending != "exit":
            time.sleep(0.5)
            os.killpg(parent.pid, signal.SIGINT if ending == "Ctrl-C" else signal.SIGKILL)
        parent.wait(30)
        assert len(family) > 3 and eventually(lambda: not any(map(alive, family)))
        errors = parent.stderr.read()
    assert errors.count("Traceback") == 1 if ending == "Ctrl-C" else errors == ""


def test_a_loader_is_usable_after_ctrl_c(shards):
    def interrupt(*_):
        raise KeyboardInterrupt

    delay = {"seconds": 99}
    loader = MultiWebLoader(shards, fields="cls", batch_size=50, transforms=lambda n: time.sleep(delay["seconds"]) or n)
    previous = signal.signal(signal.SIGUSR1, interrupt)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    signal.signal(signal.SIGUSR1, previous)
    assert clean()
    delay["seconds"] = 0
    assert labels(loader) == list(range(100))


def test_ctrl_c_while_workers_start_leaves_none(shards, tmp_path):
    code = f"""
        import signal, time, psutil
        from webloader import MultiWebLoader
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        for delay in range(1, 15):
            with MultiWebLoader({shards}, processes=3) as loader:
                try:
                    signal.setitimer(signal.ITIMER_REAL, delay / 1000)
                    list(loader)
                except KeyboardInterrupt:
                    pass
        print(psutil.wait_procs(psutil.Process().children(), 2)[1])
    """
    assert run(*script(tmp_path, code)).stdout == "[]\n"


def test_ctrl_c_while_a_socket_is_made_is_no_hang(shards, tmp_path):
    code = f"""
        import signal, zmq
        from webloader import MultiWebLoader
        make = zmq.Socket.__init__
        def interrupted(*arguments, **options):
            make(*arguments, **options)
            signal.raise_signal(signal.SIGINT)
        zmq.Socket.__init__ = interrupted
        try:
            list(MultiWebLoader({shards}))
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run(*script(tmp_path, code)).stdout == "interrupted\n"


def test_close_from_another_thread_never_raises_in_the_loop(shards):
    def slow_to_end(batches):
        try:
            yield from batches
        finally:
            time.sleep(0.1)

    loader = WebLoader(shards, epochs=None, multi_pipe=slow_to_end, **OPTIONS)
    closer = threading.Thread(target=loader.close)
    for steps, _ in enumerate(loader):
        if steps == 0:
            closer.start()
        time.sleep(0.02)
    closer.join()
    assert steps < 50


def test_workers_outlive_the_thread_that_started_them(shards):
    loader = MultiWebLoader(shards, processes=1, **OPTIONS)
    thread = threading.Thread(target=list, args=(loader,))
    thread.start(), thread.join()
    assert labels(loader) == list(range(100))
    assert loader.stats().restarts == 0


def test_two_loaders_at_once(shards):
    both = [MultiWebLoader(shards, processes=1, shuffle=20, seed=seed, **OPTIONS) for seed in (1, 2)]
    alone = [stream(WebLoader(shards, shuffle=20, seed=seed, **OPTIONS)) for seed in (1, 2)]
    assert stream(zip(*both, strict=True)) == list(zip(*alone, strict=True))


def test_beside_a_forking_dataloader(shards, tmp_path):
    code = f"""
        import gc, os, sys, torch
        from webloader import LoaderError, MultiWebLoader
        loader = MultiWebLoader({shards}, processes=1, **{OPTIONS})
        for step, (images, classes) in enumerate(batches := iter(loader)):
            before = images.copy()
            if step == 2:
                other = torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
                assert len(list(other)) == 4
            if step == 4:
                if os.fork() == 0:
                    try:
                        list(batches)
                    except LoaderError as error:
                        print("refused", flush=True)
                    sys.exit()  # a fork that runs every finalizer
                os.wait()
            assert (images == before).all() and classes[0] == 10 * step
        print(step, loader.stats().restarts)
    """
    assert run(*script(tmp_path, code)).stdout.split() == ["refused", "9", "0"]


def test_a_very_long_tmpdir_with_leftovers_in_it(shards, tmp_path):
    (temporary := tmp_path / ("long" * 50)).mkdir()
    (temporary / "webloader-left").mkdir()
    code = f"from webloader import *; print(len(list(MultiWebLoader({shards}, processes=1))))"
    assert run(sys.executable, "-c", code, env=os.environ | {"TMPDIR": str(temporary)}).stdout == "100\n"
    assert os.listdir(temporary) == ["webloader-left"]


def test_nothing_listens_on_the_network(loader):
    batches = iter(loader)
    next(batches)
    assert [worker.net_connections("inet") for worker in workers()] == [[]] * 3


def test_kept_batches_survive_close(shards):
    loader = MultiWebLoader(shards, epochs=5, processes=2, **OPTIONS)
    kept = [images[3:].T for images, _ in loader]  # more than there are slots, and only views of them
    list(loader)
    loader.close()
    assert stream(kept) == stream(images[3:].T for images, _ in WebLoader(shards, epochs=5, **OPTIONS))
    for view in kept:
        view[...] = np.nan
    del kept, view
    assert clean()


def test_a_daemon_with_closed_streams_and_no_working_folder(shards, tmp_path):
    code = f"""
        import os
        from webloader import MultiWebLoader
        os.mkdir("{tmp_path}/gone"), os.chdir("{tmp_path}/gone"), os.rmdir("{tmp_path}/gone"), os.closerange(0, 3)
        loader = MultiWebLoader({shards}, processes=1, transforms=lambda value: print("noise") or value, **{OPTIONS})
        os._exit(len(list(loader)) + loader.stats().restarts)
    """
    assert run(*script(tmp_path, code), check=False).returncode == 10


def test_a_job_that_is_suspended_for_longer_than_the_timeout_goes_on(shards, tmp_path):
    code = f"""
        import time
        from webloader import MultiWebLoader
        slow = lambda n: time.sleep(n == 30) or n
        loader = MultiWebLoader({shards}, fields="cls", batch_size=10, transforms=slow, processes=1, timeout=2.5)
        for step, _ in enumerate(loader):
            print(step, loader.stats().restarts, flush=True)
    """
    with subprocess.Popen(script(tmp_path, code), stdout=subprocess.PIPE, text=True) as parent:
        parent.stdout.readline(), time.sleep(0.2)
        job = [psutil.Process(parent.pid), *workers(parent.pid)]
        for process in job:
            process.suspend()
        time.sleep(3)
        for process in job:
            process.resume(), time.sleep(0.1)
        assert parent.communicate(timeout=30)[0].endswith("9 0\n")
