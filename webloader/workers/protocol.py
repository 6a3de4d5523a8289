"""What the parent and a child say to each other."""

from __future__ import annotations

import mmap
import os
import signal
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import zmq
from numpy.typing import DTypeLike

from ..common.meter import Meter

# A job is called with a task, a way to allocate its result, and a way to say how far it has got.
Job = Callable[[Any, Callable[[tuple[int, ...], DTypeLike], np.ndarray], Callable[[int], None]], Any]

JOB, TASK, URGENT_TASK = range(3)  # from the parent
HELLO, READY, DONE, FAILED, LOG = range(3, 8)  # from the child
FORKED, EXITED, NOTE = range(3)  # from a fork server
REPORT_SIZE = 1 << 12  # at most, of a message to or from a fork server

IDLE, LOADING = 0, -1  # in place of a task's number
NOWHERE = -1  # in place of a mark

_HEADER = struct.Struct("<Bqq")  # kind, the task's or job's number, the result's slot or -1


def send(socket: zmq.Socket[bytes], kind: int, number: int, frames: Sequence[Any], slot: int = -1) -> None:
    # Sends copy: a zero-copy send would start a thread in pyzmq that never ends.
    first = _HEADER.pack(kind, number, slot) + frames[0]
    if len(frames) == 1:
        socket.send(first, zmq.DONTWAIT)
    else:
        socket.send_multipart([first, *frames[1:]], zmq.DONTWAIT)


def receive(socket: zmq.Socket[bytes]) -> tuple[int, int, int, list[Any]]:
    frames = [socket.recv(copy=False)]
    while frames[-1].more:
        frames.append(socket.recv(copy=False))
    first = frames[0].buffer
    kind, number, slot = _HEADER.unpack_from(first)
    return kind, number, slot, [first[_HEADER.size :], *(frame.buffer for frame in frames[1:])]


def pair(context: zmq.Context[zmq.Socket[bytes]]) -> zmq.Socket[bytes]:
    socket = context.socket(zmq.PAIR)
    # The parent bounds what is in flight. A high-water mark would count messages, not bytes.
    socket.sndhwm = socket.rcvhwm = socket.linger = 0
    return socket


class Heartbeat:
    """Shared memory that outlives a crash: a child's task, its mark within it, its moves, its largest message, how many
    tasks it has answered, and its meter."""

    SIZE = 40 + Meter.SIZE

    def __init__(self, descriptor: int) -> None:
        memory = memoryview(mmap.mmap(descriptor, self.SIZE))
        self._words, self.meter = memory[:40].cast("q"), Meter(memory[40:])

    @property
    def answers(self) -> int:
        return self._words[4]

    def answered(self) -> None:
        self._words[4] += 1

    def enter(self, task: int) -> None:
        self.mark(NOWHERE)
        self._words[0] = task

    def mark(self, mark: int) -> None:
        words = self._words
        words[1] = mark
        words[2] += 1

    def sending(self, size: int) -> None:
        self._words[3] = max(self._words[3], size)

    def read(self) -> tuple[int, ...]:
        return tuple(self._words)


# What a process in the background needs: open standard streams, and an end to what it started.


def open_standard_streams() -> None:
    """Otherwise our own files would get their numbers, which a child process takes for its streams."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def kill_group(leader: int) -> None:
    """Whatever a user's function started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
