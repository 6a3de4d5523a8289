"""A job whose tasks and results pass unopened through a process that cannot import what they hold."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from .wire import Serializer, deserialize


class RelayedJob:
    """Its tasks and results are frames. It is opened where it is unpickled."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __getstate__(self) -> bytes:
        return self._pickled

    def __setstate__(self, pickled: bytes) -> None:
        self._job = pickle.loads(pickled)

    def __call__(self, frames: list[Any], allocate: Any, mark: Callable[[int], None]) -> list[Any]:
        return Serializer().serialize(self._job(deserialize(frames), allocate, mark))

    def close(self) -> None:
        if hasattr(self._job, "close"):
            self._job.close()
