"""`processes=Workers(count)`, and joining the cluster."""

from __future__ import annotations

import logging
import os
import signal
import socket
from typing import Any
from urllib.parse import urlsplit

import ray
from ray._private.services import canonicalize_bootstrap_address

from ..common import checks
from ..errors import WorkerError
from ..workers.arena import Arena
from ..workers.pool import Pool, RemoteWorkers
from .actor import actor_class
from .pool import RayPool

_OURS = "concurrency_groups get_if_exists lifetime max_concurrency max_restarts max_task_retries name".split()
_CONNECT_TIMEOUT = 10.0
_HOW = "Have this host join one with `ray start --address`, or call ray.init(address=...) first."


class Workers(RemoteWorkers):
    """Decode workers for one rank, as Ray actors. `options` are Ray's for each, such as `resources`."""

    def __init__(self, count: int, **options: Any) -> None:
        if taken := [name for name in options if name in _OURS]:
            raise ValueError(f"Workers does not take {taken[0]}, since the loader restarts and ends its actors itself.")
        self.count, self._options = checks.whole("count", count), options
        actor_class(options)  # Ray refuses by name what it does not know

    def pool(self, timeout: float, arena: Arena | None, slots: int) -> Pool:
        connect()
        return RayPool(self.count, self._options, timeout, arena, slots)


def connect(address: str | None = None) -> None:
    """To a cluster that is running. Left to itself, Ray would start one."""
    if ray.is_initialized():
        return
    if address in (None, "auto"):
        address = os.environ.get("RAY_ADDRESS") or "auto"
    if address == "local" or "://" in str(address):
        raise WorkerError(f"A Ray cluster's address is HOST:PORT or auto. {_HOW}")
    try:
        found = canonicalize_bootstrap_address(address) if address == "auto" else address
        parts = urlsplit(f"//{found}")  # Ray would try a dead address for minutes
        socket.create_connection((parts.hostname, parts.port or 0), _CONNECT_TIMEOUT).close()
        handler = signal.getsignal(signal.SIGTERM)
        ray.init(address=address, logging_level=logging.ERROR)
        if handler is not None and signal.getsignal(signal.SIGTERM) is not handler:  # Ray has put in sys.exit
            signal.signal(signal.SIGTERM, handler)
    except (OSError, ValueError) as error:
        raise WorkerError(f"No Ray cluster answers at {address!r} ({type(error).__name__}). {_HOW}") from None


def on_every_core(address: str, most: int, count: int | None) -> Workers:
    """For the command: `count` of them, or one for each free core."""
    connect(address)
    return Workers(min(count or max(int(ray.available_resources().get("CPU", 0)), 1), max(most, 1)))
