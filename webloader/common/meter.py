"""Counts of what is fetched. A worker keeps its own in shared memory, so they can be read while it is stuck."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple, Protocol

_COUNTS, _OUTAGE = 32, 480  # bytes


class Traffic(NamedTuple):
    fetched: int = 0  # bytes
    requests: int = 0
    retries: int = 0
    cache_hits: int = 0
    outage: str = ""  # what is being waited for, if that has taken long

    def since(self, earlier: Traffic) -> Traffic:
        fetched, requests, retries, hits = (now - then for now, then in zip(self[:4], earlier[:4], strict=True))
        return Traffic(fetched, requests, retries, hits, self.outage)


def total(parts: Iterable[Traffic]) -> Traffic:
    fetched, requests, retries, hits, outages = zip(Traffic(), *parts, strict=True)
    return Traffic(sum(fetched), sum(requests), sum(retries), sum(hits), max(outages))


class Metered(Protocol):
    def read(self) -> Traffic: ...


class Meter:
    """Sent to a worker, it arrives as that worker's own."""

    SIZE = _COUNTS + _OUTAGE
    of_this_worker: ClassVar[Meter | None] = None

    def __init__(self, memory: memoryview | None = None) -> None:
        memory = memoryview(bytearray(self.SIZE)) if memory is None else memory
        self._counts, self._outage = memory[:_COUNTS].cast("q"), memory[_COUNTS:]
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, ()

    def add(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self._counts[Traffic._fields.index(name)] += amount

    def set_outage(self, text: str) -> None:
        self._outage[:] = text.encode(errors="replace")[:_OUTAGE].ljust(_OUTAGE, b"\0")

    def read(self) -> Traffic:
        fetched, requests, retries, hits = self._counts
        return Traffic(fetched, requests, retries, hits, bytes(self._outage).rstrip(b"\0").decode(errors="ignore"))


def _arrived() -> Meter:
    return Meter.of_this_worker or Meter()


class Meters:
    """The sum of several, which come and go. Any thread may read it."""

    def __init__(self) -> None:
        self._state: tuple[Traffic, tuple[Metered, ...]] = Traffic(), ()  # of those that have gone; the others

    def add(self, meter: Metered) -> None:
        past, current = self._state
        self._state = past, (*current, meter)

    def retire(self, meter: Metered) -> None:
        past, current = self._state
        self._state = total([past, meter.read()._replace(outage="")]), tuple(m for m in current if m is not meter)

    def read(self) -> Traffic:
        past, current = self._state
        return total([past, *(meter.read() for meter in current)])
