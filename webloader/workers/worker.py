"""A worker process: run the parent's job on its tasks until the parent ends it, or ends."""

from __future__ import annotations

import ctypes
import gc
import logging
import os
import pickle
import resource
import signal
import sys
import threading
import time
import traceback
from collections import deque
from contextlib import suppress
from typing import Any

import zmq

from ..common.meter import Meter
from . import protocol
from .arena import Arena
from .protocol import open_standard_streams
from .wire import Serializer, deserialize, dumps

_DESCRIPTORS = 1 << 14
_GC_THRESHOLD = 20_000  # at the default, a window of samples is scanned over and over
_PARENT_POLL = 0.25
_PR_SET_PDEATHSIG = 1
_SWITCH_INTERVAL = 0.0005  # fetching threads need the interpreter briefly and often


class Worker(logging.Handler):
    """Also a log handler, so that the parent's logging settings apply to what happens here."""

    def __init__(self, address: str, heartbeat: protocol.Heartbeat, arena: Arena | None) -> None:
        super().__init__()
        self._heartbeat, self._arena = heartbeat, arena
        Meter.of_this_worker = heartbeat.meter
        self._socket = protocol.pair(zmq.Context())
        self._socket.connect(address)
        self._socket_lock = threading.Lock()
        self._records: deque[list[Any]] = deque(maxlen=1000)
        self._tasks: deque[tuple[int, int, list[Any]]] = deque()
        self._urgent: deque[tuple[int, int, list[Any]]] = deque()
        self._job: Any = None

    def serve(self) -> None:
        self._send(protocol.HELLO, 0, [b""])
        while True:
            # Reading everything first lets a new job cancel the old one's tasks.
            while not (self._urgent or self._tasks) or self._has_mail():
                with self._socket_lock:
                    kind, number, slot, frames = protocol.receive(self._socket)
                if kind == protocol.JOB:
                    self._load(number, frames)
                else:
                    (self._tasks if kind == protocol.TASK else self._urgent).append((number, slot, frames))
            self._run(*(self._urgent or self._tasks).popleft())

    def _has_mail(self) -> bool:
        with self._socket_lock:
            return bool(zmq.zmq_poll([(self._socket, zmq.POLLIN)], 0))

    def _load(self, number: int, frames: list[Any]) -> None:
        self._heartbeat.enter(protocol.LOADING)
        self._tasks.clear()
        self._urgent.clear()
        if self._arena is not None:
            self._arena.unmap_pages()
        if hasattr(self._job, "close"):
            self._job.close()
        try:
            self._job = load_job(frames)
        except Exception as error:
            error.add_note("This happened as a worker loaded its functions. Check that it can import them.")
            self._job = error
        self._send(protocol.READY, number, [b""])

    def _run(self, number: int, slot: int, frames: list[Any]) -> None:
        self._heartbeat.enter(number)
        serializer = Serializer(self._arena, slot) if slot >= 0 else Serializer()
        try:
            if isinstance(self._job, Exception):
                raise self._job
            result = self._job(deserialize(frames, self._arena), serializer.allocate, self._heartbeat.mark)
            self._heartbeat.mark(protocol.NOWHERE)
            self._send(protocol.DONE, number, serializer.serialize(result))
        except Exception as error:
            self._send(protocol.FAILED, number, Serializer().serialize([_portable(error), traceback.format_exc()]))
        self._heartbeat.answered()

    def _send(self, kind: int, number: int, frames: list[Any]) -> None:
        self._heartbeat.sending(sum(map(len, frames)))
        with self._socket_lock:
            self._send_records()
            protocol.send(self._socket, kind, number, frames)
        self._heartbeat.enter(protocol.IDLE)

    def emit(self, record: logging.LogRecord) -> None:
        self._records.append([record.levelno, record.getMessage()])
        if self._socket_lock.acquire(blocking=False):  # otherwise it goes with the next message
            try:
                self._send_records()
            finally:
                self._socket_lock.release()

    def _send_records(self) -> None:
        while self._records:
            protocol.send(self._socket, protocol.LOG, 0, Serializer().serialize(self._records.popleft()))


def _portable(error: Exception) -> bytes | None:
    try:
        pickle.loads(blob := dumps(error))
    except Exception:
        return None
    return blob


def load_job(frames: list[Any]) -> Any:
    """In the parent's surroundings as they are now."""
    blob, sys.path[:], folder, variables = deserialize(frames)
    for name in os.environ.keys() - variables:
        del os.environ[name]
    os.environ.update(variables)
    with suppress(FileNotFoundError):  # a daemon's may have been removed
        os.chdir(folder)
    return pickle.loads(blob)


def die_with_parent(parent: int) -> None:
    """On Linux. This works even if a codec holds the interpreter."""
    open_standard_streams()
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # we are in the terminal's background, yet may print
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _watch(parent: int) -> None:
    """The same for other systems."""
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL)
    os.killpg(0, signal.SIGKILL)


def work(address: str, parent: int, heartbeat: int, arena: int | None = None) -> None:
    die_with_parent(parent)
    threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    with suppress(ValueError, OSError):  # a true shuffle, or many streams, keep many shards open
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed[0], min(allowed[1], _DESCRIPTORS)), allowed[1]))
    gc.set_threshold(_GC_THRESHOLD)
    sys.setswitchinterval(_SWITCH_INTERVAL)
    worker = Worker(address, protocol.Heartbeat(heartbeat), None if arena is None else Arena(arena))
    log = logging.getLogger("webloader")
    log.addHandler(worker)
    log.setLevel(logging.INFO)
    log.propagate = False
    worker.serve()
