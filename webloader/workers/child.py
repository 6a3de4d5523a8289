"""The parent's handle on one worker process."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

import zmq

from ..errors import WorkerError
from ..storage.access import working_folder
from . import protocol
from .arena import Arena

_LONGEST_FOLDER = 70  # a socket's whole path must fit in about 100 bytes
_REAP_WAIT = 10.0  # a process stuck in the kernel, as on a dead mount, cannot be waited for
_ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "RAYON", "NUMEXPR")}
# Left alone, glibc returns image-sized blocks to the kernel and faults them in again for every
# sample, and grows a separate heap for each fetching thread.
_ONE_WARM_HEAP = {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 25),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 27),
    "MALLOC_ARENA_MAX": "1",
}


def environment() -> dict[str, str]:
    """What a worker's jobs see. The settings for starting it stay out, since they would reach commands too."""
    return {**os.environ, **_ONE_THREAD, "OPENCV_FOR_THREADS_NUM": "1"}


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back. Nobody would end a half-started process, and ZeroMQ waits for ever for a half-made socket."""
    held: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if in_main and callable(signal.getsignal(n))]
    handlers: dict[int, Any] = {n: signal.signal(n, lambda number, _: held.append(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in held:
            handlers[number](number, None)


class Child:
    """A fresh interpreter in a process group of its own, so that Ctrl-C reaches only the parent."""

    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], arena: Arena | None) -> None:
        short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_FOLDER
        # Only this user can enter the folder, and it goes as soon as the child has connected.
        self._folder: str | None = tempfile.mkdtemp(prefix="webloader-", dir=None if short else "/tmp")
        self._unsent: list[tuple[Any, ...]] = []
        self.socket = protocol.pair(context)
        try:
            self.socket.bind(address := f"ipc://{self._folder}/socket")
            with tempfile.TemporaryFile(buffering=0) as file:
                file.write(bytes(protocol.Heartbeat.SIZE))
                self.heartbeat = protocol.Heartbeat(file.fileno())
                shared = [file.fileno(), *([arena.descriptor] if arena else [])]
                self._process, self._keeper = _start([address, str(os.getpid()), *map(str, shared)], shared)
        except BaseException:
            self.close()
            raise

    def send(self, kind: int, number: int, frames: Sequence[Any], slot: int = -1) -> None:
        if self._folder is not None:
            self._unsent.append((kind, number, frames, slot))
        else:
            with suppress(zmq.Again):  # it has died, and its tasks will be sent again
                protocol.send(self.socket, kind, number, frames, slot)

    def connected(self) -> None:
        self._remove_folder()
        unsent, self._unsent = self._unsent, []
        for message in unsent:
            self.send(*message)

    @property
    def death(self) -> str | None:
        code = self._process.returncode
        if code is None:
            return None
        return f"exited with status {code}" if code >= 0 else f"died of signal {-code} ({signal.strsignal(-code)})"

    def kill(self) -> None:
        self._process.kill()

    def reap(self) -> None:
        if self._keeper is not threading.current_thread():  # the garbage collector can run in any thread
            self._keeper.join(_REAP_WAIT)

    def close(self) -> None:
        self.socket.close()
        self._remove_folder()

    def _remove_folder(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None


def _start(arguments: list[str], descriptors: list[int]) -> tuple[subprocess.Popen[bytes], threading.Thread]:
    """Linux signals a child when the thread that started it ends, so each gets a thread that outlives it."""
    started: Future[subprocess.Popen[bytes]] = Future()
    command = [sys.executable, "-P", "-u", "-m", "webloader.workers", *arguments]
    path = os.pathsep.join(os.path.join(working_folder(), entry) for entry in sys.path)
    variables = {**_ONE_WARM_HEAP, **environment(), "PYTHONPATH": path}

    def keep() -> None:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=descriptors, env=variables, process_group=0
            )
        except Exception as error:
            started.set_exception(WorkerError(f"A worker cannot be started: {error}. Use fewer processes."))
            return
        started.set_result(process)
        process.wait()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # whatever a user's function started

    keeper = threading.Thread(target=keep, name="webloader-keeper", daemon=True)
    keeper.start()
    return started.result(), keeper
