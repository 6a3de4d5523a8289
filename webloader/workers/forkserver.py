"""The fork server: a process that loads a job once, so that the workers which it forks share its imports.

It has one thread, and opens no ZeroMQ socket. The parent's side is `ForkServer`, in `launchers.py`.
"""

from __future__ import annotations

import fcntl
import gc
import os
import random
import select
import signal
import socket
import sys
import traceback
from contextlib import suppress
from typing import Any, NoReturn

from ..common import from_msgpack, to_msgpack
from .protocol import EXITED, FORKED, NOTE, REPORT_SIZE, kill_group
from .worker import die_with_parent, load_job, work


def serve(parent: int, control: int, job: int | None = None) -> None:
    die_with_parent(parent)
    os.set_inheritable(control, False)
    channel = socket.socket(fileno=control)
    if job is not None:
        _preload(job, channel)
    gc.freeze()  # or a worker's first collection would write to every page that it shares
    wakeups = _wake_on_exits()
    poller = select.poll()
    for descriptor in control, wakeups[0]:
        poller.register(descriptor, select.POLLIN)
    while True:
        ready = dict(poller.poll())
        if wakeups[0] in ready:
            os.read(wakeups[0], 1 << 12)
            _report_exits(channel)
        if control in ready:
            request, descriptors, _, _ = socket.recv_fds(channel, REPORT_SIZE, 2)
            if not request:
                return
            number, address = from_msgpack(request)
            _fork(channel, wakeups, number, address, descriptors)


def _preload(job: int, channel: socket.socket) -> None:
    """If forks must not share what the job leaves behind, become a server that has loaded nothing."""
    with open(job, "rb") as file:
        message = file.read()
    variables, before = dict(os.environ), open_descriptors()
    gc.disable()  # imports make little garbage, and many objects
    with suppress(Exception):  # each worker will meet it too, and report it
        load_job([message])
    gc.enable()
    if obstacle := obstacle_to_forking(before):
        channel.send(to_msgpack([NOTE, 0, f"Workers do not share their imports, since those {obstacle}."[:500]]))
        channel.set_inheritable(True)
        os.execve(sys.executable, sys.orig_argv[:-1], variables)


def _wake_on_exits() -> tuple[int, int]:
    """A pipe that can be read once a worker has ended."""
    wakeups = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])  # the mask comes from the parent
    signal.set_wakeup_fd(wakeups[1], warn_on_full_buffer=False)
    return wakeups


def _report_exits(channel: socket.socket) -> None:
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            kill_group(ended[0])
            channel.send(to_msgpack([EXITED, ended[0], os.waitstatus_to_exitcode(ended[1])]))


def _fork(channel: socket.socket, wakeups: tuple[int, int], number: int, address: str, descriptors: list[int]) -> None:
    server = os.getpid()
    if not (pid := os.fork()):
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for descriptor in channel.detach(), *wakeups:
            os.close(descriptor)
        _work_and_exit(address, server, *descriptors)
    for descriptor in descriptors:
        os.close(descriptor)
    channel.send(to_msgpack([FORKED, pid, number]))


def _work_and_exit(*arguments: Any) -> NoReturn:
    """As an interpreter would end, but without the server's exit handlers."""
    status = 1
    try:
        work(*arguments)
    except SystemExit as error:
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


# Whether forks of this process would behave as new interpreters that had made the same imports.

# The generators in these modules and their classes are seeded for each task, or decide nothing about samples.
_TRUSTED = {"numpy", "random", "sympy", "tempfile", "webloader"}
_NUMPY_KINDS = "BitGenerator", "Generator", "RandomState", "SeedSequence"
_STATELESS = ("/dev/null", "/dev/random", "/dev/urandom")


def open_descriptors() -> dict[int, str]:
    found = {}
    for name in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # the listing's own
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return found


def obstacle_to_forking(before: dict[int, str]) -> str | None:
    """What the imports did that stands in the way. CUDA does both of the first two."""
    if len(os.listdir("/proc/self/task")) > 1:
        return "start a thread, which a fork would lack"
    for descriptor, target in open_descriptors().items() - before.items():
        if target not in _STATELESS and not fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND:
            return f"leave {target} open, in which forks would disturb each other"
    if _holds_a_generator():
        gc.collect()  # it may be garbage, as the job's own are by now
        if _holds_a_generator():
            return "make a random generator, from which all forks would draw the same numbers"
    return None


def _holds_a_generator() -> bool:
    """torch's do not count: without a seed, they start alike in every process."""
    numpy = sys.modules.get("numpy.random")
    bases = random.Random, *(getattr(numpy, name) for name in _NUMPY_KINDS if numpy)
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, bases) and kind is not random.SystemRandom}
    generators = [value for value in objects if type(value) in kinds]
    del objects
    trusted = [owner for owner in gc.get_referrers(*generators) if _module_of(owner).partition(".")[0] in _TRUSTED]
    return bool(set(map(id, generators)) - set(map(id, gc.get_referents(*trusted))))


def _module_of(owner: object) -> str:
    """Of a module's or a class's namespace, or of an object."""
    return str(owner.get("__name__") or owner.get("__module__") if type(owner) is dict else type(owner).__module__)
