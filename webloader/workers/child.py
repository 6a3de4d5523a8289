"""The parent's handle on one worker process."""

from __future__ import annotations

import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import zmq

from . import protocol
from .arena import Arena
from .launchers import Launcher

_LONGEST_FOLDER = 70  # a socket's whole path must fit in about 100 bytes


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
    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], arena: Arena | None, launcher: Launcher, job: bytes
    ) -> None:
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
                self.process = launcher.launch(address, shared, job)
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
        code = self.process.status
        if code is None:
            return None
        return f"exited with status {code}" if code >= 0 else f"died of signal {-code} ({signal.strsignal(-code)})"

    def close(self) -> None:
        self.socket.close()
        self._remove_folder()

    def _remove_folder(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None
