"""The two ways to start a worker: as a new interpreter, or as a fork of a server that has loaded its job."""

from __future__ import annotations

import itertools
import logging
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Protocol

from ..common import from_msgpack, to_msgpack
from ..errors import WorkerError
from ..storage.access import working_folder
from .protocol import EXITED, FORKED, REPORT_SIZE, kill_group

log = logging.getLogger("webloader")

_REAP_WAIT = 10.0  # a process stuck in the kernel, as on a dead mount, cannot be waited for
_ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "RAYON", "NUMEXPR")}
# Left alone, glibc returns image-sized blocks to the kernel and faults them in again for every
# sample, and grows a separate heap for each fetching thread.
_ONE_WARM_HEAP = {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 25),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 27),
    "MALLOC_ARENA_MAX": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",  # many libraries import pyarrow, and a thread bars forking
}


def environment() -> dict[str, str]:
    """What a worker's jobs see. The settings for starting it stay out, since they would reach commands too."""
    return {**os.environ, **_ONE_THREAD, "OPENCV_FOR_THREADS_NUM": "1"}


class Process(Protocol):
    @property
    def status(self) -> int | None:
        """None while it runs, and else as `subprocess` has it."""

    def kill(self) -> None: ...

    def reap(self) -> None:
        """Wait until it has ended, for a bounded time."""


class Launcher:
    """Starts each worker as a new interpreter."""

    def launch(self, address: str, descriptors: Sequence[int], job: bytes) -> Process:
        return Interpreter(["worker", address, os.getpid(), *descriptors], descriptors)

    def close(self) -> None:
        """After its workers have ended."""


class ForkingLauncher(Launcher):
    """The server loads the job of the first worker, or of the first after it has died."""

    _server: ForkServer | None = None

    def launch(self, address: str, descriptors: Sequence[int], job: bytes) -> Process:
        if self._server is None or self._server.status is not None:
            self.close()
            self._server = ForkServer(job)
        return self._server.fork(address, descriptors)

    def close(self) -> None:
        if self._server is not None:
            self._server.close()


def sharing_launcher() -> Launcher:
    """On macOS the system's own libraries do not survive a fork."""
    return ForkingLauncher() if sys.platform == "linux" and os.path.isdir("/proc/self/task") else Launcher()


class Interpreter:
    """It has a process group of its own, so that Ctrl-C reaches only the parent."""

    def __init__(self, arguments: Sequence[object], descriptors: Sequence[int]) -> None:
        started: Future[subprocess.Popen[bytes]] = Future()
        command = [sys.executable, "-P", "-u", "-m", "webloader.workers", *map(str, arguments)]
        path = os.pathsep.join(os.path.join(working_folder(), entry) for entry in sys.path)
        variables = {**_ONE_WARM_HEAP, **environment(), "PYTHONPATH": path}

        def keep() -> None:
            """Linux signals a child when the thread that started it ends, so each gets a thread that outlives it."""
            try:
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, pass_fds=descriptors, env=variables, process_group=0
                )
            except Exception as error:
                started.set_exception(WorkerError(f"A worker cannot be started: {error}. Use fewer processes."))
                return
            started.set_result(process)
            process.wait()
            kill_group(process.pid)

        self._keeper = threading.Thread(target=keep, name="webloader-keeper", daemon=True)
        self._keeper.start()
        self._process = started.result()

    @property
    def status(self) -> int | None:
        return self._process.returncode

    def kill(self) -> None:
        self._process.kill()

    def reap(self) -> None:
        if self._keeper is not threading.current_thread():  # the garbage collector can run in any thread
            self._keeper.join(_REAP_WAIT)


class ForkServer(Interpreter):
    """Its forks end with it."""

    def __init__(self, job: bytes) -> None:
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._channel.setblocking(False)
        self._numbers = itertools.count()
        self._asked: dict[int, Fork] = {}  # by their numbers
        self._running: dict[int, Fork] = {}  # by their process ids
        with theirs, tempfile.TemporaryFile() as file:
            file.write(job)
            file.seek(0)
            descriptors = theirs.fileno(), file.fileno()
            try:
                super().__init__(["server", os.getpid(), *descriptors], descriptors)
            except BaseException:
                self._channel.close()
                raise

    def fork(self, address: str, descriptors: Sequence[int]) -> Fork:
        """This does not wait for the server, which may still be loading."""
        self._asked[number := next(self._numbers)] = fork = Fork(self)
        try:
            socket.send_fds(self._channel, [to_msgpack([number, address])], descriptors)
        except OSError:  # it has died, or has left hundreds of requests unread
            self.kill()
        return fork

    def take_reports(self, timeout: float = 0) -> None:
        if self._channel.fileno() < 0:
            return
        if timeout:
            poller = select.poll()
            poller.register(self._channel, select.POLLIN)
            poller.poll(timeout * 1000)
        with suppress(BlockingIOError, ConnectionError):
            while report := self._channel.recv(REPORT_SIZE):
                kind, pid, value = from_msgpack(report)
                if kind == FORKED:
                    self._running[pid] = self._asked.pop(value)
                    self._running[pid].pid = pid
                elif kind != EXITED:
                    log.info("%s", value)
                elif pid in self._running:  # and is not a process that an import started
                    self._running.pop(pid).reported = value

    def close(self) -> None:
        self.kill()
        self.reap()
        self.take_reports()
        self._channel.close()
        for pid in self._running:
            kill_group(pid)
        self._asked, self._running = {}, {}


class Fork:
    def __init__(self, server: ForkServer) -> None:
        self._server = server
        self.pid: int | None = None
        self.reported: int | None = None  # its status, from the server

    @property
    def status(self) -> int | None:
        self._server.take_reports()
        return self._server.status if self.reported is None else self.reported

    def kill(self) -> None:
        if self.status is not None:
            return
        if self.pid is None:  # nothing else keeps it from being forked
            self._server.kill()
        else:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def reap(self) -> None:
        deadline = time.monotonic() + _REAP_WAIT
        while self.status is None and time.monotonic() < deadline:
            self._server.take_reports(0.05)
        if self.reported is None:  # the server is dead or frozen
            self._server.close()
