"""Find this process's rank, and agree with the others on the number of steps."""

from __future__ import annotations

import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from ..errors import LoaderError

_FIRST_POLL = 0.0002
_LONGEST_POLL = 0.02
_HOST_LINGER = 2.0  # how long the store's host waits for the others to read its last word

RUNNING, ENDED, EMPTY, LEFT = "running", "ended", "empty", "left"  # any other word is a failure's message

_GENERATION = "webloader/generation"
_meetings = itertools.count()  # like collectives, iterations must start in the same order on every rank


def _distributed() -> Any:
    """`torch.distributed` if a process group exists, which it cannot unless torch is imported."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if world_size == 1 and rank is None:
        return 0, 1
    if group := _distributed():
        found = group.get_rank(), group.get_world_size()
    elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        found = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    elif rank is None and world_size is not None:
        raise ValueError(f"world_size={world_size} needs a rank. Pass rank, or start a process group.")
    else:
        found = 0, 1
    rank, world_size = found[0] if rank is None else rank, world_size or found[1]
    if not 0 <= rank < world_size:
        raise ValueError(f"rank={rank} must be below world_size={world_size}. Pass both.")
    return rank, world_size


def can_agree(world_size: int) -> bool:
    group = _distributed()
    return group is not None and group.get_world_size() >= world_size


def no_samples(ranks: list[int]) -> LoaderError:
    return LoaderError(
        f"{_name(ranks)} would have no sample at all in this epoch. "
        "Use fewer ranks or more data, or pass a manifest so that samples are shared evenly."
    )


class Agreement:
    """One epoch's exchange through the process group's store. Each rank publishes how many steps it has.

    No collective is used, since it could cross the trainer's own.
    """

    def __init__(self, rank: int, world_size: int, timeout: float, check: Callable[[], None]) -> None:
        group = _distributed()
        self._rank, self._timeout, self._check = rank, timeout, check
        self._world_size, self._process, self._pid = world_size, group.get_rank(), os.getpid()
        self._number = next(_meetings)
        with _store_errors():
            # Polling a clone leaves the shared client free for the trainer.
            self._store = group.distributed_c10d._get_default_store().clone()
        self._generation = -1
        self._keys: dict[str, list[str]] = {}
        self._have, self._word = 0, RUNNING
        self._seen: list[tuple[int, str]] = [(0, RUNNING)] * world_size

    def meet(self, setup: Mapping[str, Any]) -> None:
        """Wait for every rank, and make sure that all are about to read the same thing."""

        def absent() -> list[int]:
            while self._joined_anew():
                self.publish(0)
                self._set("hello", setup)
            return self._absent("hello")

        self._wait(absent, "to start iterating (a loader that only one rank uses takes world_size=1)")
        setups = self._get("hello")
        for rank, other in enumerate(setups):
            for name, value in other.items():
                if value != setups[0].get(name):
                    raise LoaderError(
                        f"The ranks disagree: rank 0 has {name}={setups[0].get(name)!r}, rank {rank} has "
                        f"{name}={value!r}. Give all ranks the same arguments, epoch and state."
                    )

    def _joined_anew(self) -> bool:
        """The store can outlive a restart by torchrun. Whoever finds traces of one moves all to fresh keys."""
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # which may differ between hosts
        with _store_errors():
            while (generation := int(self._store.compare_set(_GENERATION, "", "0"))) != self._generation:
                prefix = f"webloader/{generation}/{self._number}"
                first_attempt = int(self._store.compare_set(f"{prefix}/attempt", "", attempt))
                if self._store.add(f"{prefix}/joined/{self._process}", 1) == 1 and first_attempt >= int(attempt):
                    self._generation, ranks = generation, range(self._world_size)
                    self._keys = {kind: [f"{prefix}/{kind}/{n}" for n in ranks] for kind in ("hello", "at", "bye")}
                    return True
                self._store.compare_set(_GENERATION, str(generation), str(generation + 1))
        return False

    def publish(self, have: int, word: str = RUNNING) -> None:
        self._have, self._word = have, word
        self._set("at", (have, word))

    def all_have(self, step: int) -> bool:
        def undecided() -> list[int]:
            lacking = [(n, word) for n, (have, word) in enumerate(self._seen) if have <= step]
            return [] if any(word != RUNNING for _, word in lacking) and step else _running(lacking)

        self._settle(undecided, step)
        if empty := [n for n, (_, word) in enumerate(self._seen) if word == EMPTY]:
            raise no_samples(empty)
        return all(have > step for have, _ in self._seen)

    def any_has(self, step: int) -> bool:
        def somebody() -> bool:
            return any(have > step for have, _ in self._seen)

        self._settle(lambda: [] if somebody() else _running(list(enumerate(w for _, w in self._seen))), step)
        return somebody()

    @property
    def somebody_left(self) -> bool:
        return any(word == LEFT for _, word in self._seen)

    def leave(self, error: BaseException | None) -> None:
        if os.getpid() != self._pid or not self._keys:  # a fork does not speak for its parent
            return
        with suppress(LoaderError):  # the store may be gone already
            failed = isinstance(error, Exception)
            if self._word == RUNNING:
                self.publish(self._have, f"failed: {error}" if failed else LEFT if error else ENDED)
            self._set("bye", True)
            if self._process == 0 and (failed or error is None):
                # The store may live in this process, which may be about to exit.
                deadline = time.monotonic() + _HOST_LINGER
                with _store_errors():
                    while not self._store.check(self._keys["bye"]) and time.monotonic() < deadline:
                        time.sleep(_FIRST_POLL)

    def _settle(self, undecided: Callable[[], list[int]], step: int) -> None:
        def refreshed() -> list[int]:
            self._seen = [(have, word) for have, word in self._get("at")]
            self._seen[self._rank] = self._have, self._word  # a peer that shares the rank may lag
            for rank, (_, word) in enumerate(self._seen):
                if word not in (RUNNING, ENDED, EMPTY, LEFT):
                    raise LoaderError(f"Rank {rank} {word}")
            return undecided()

        if undecided():
            self._wait(refreshed, f"to reach step {step}")

    def _wait(self, awaited: Callable[[], list[int]], what: str) -> None:
        deadline, pause = time.monotonic() + self._timeout, _FIRST_POLL
        while ranks := awaited():
            self._check()
            if time.monotonic() > deadline:
                raise LoaderError(
                    f"Waited {self._timeout:g} s for {_name(ranks).lower()} {what}. "
                    "See whether it is alive, or raise timeout."
                )
            time.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_POLL)

    def _absent(self, kind: str) -> list[int]:
        keys = self._keys[kind]
        with _store_errors():
            if self._store.check(keys):
                return []
            # Naming a few is enough, and spares the store a request per rank.
            return list(itertools.islice((n for n, key in enumerate(keys) if not self._store.check([key])), 4))

    def _set(self, kind: str, value: Any) -> None:
        with _store_errors():
            self._store.set(self._keys[kind][self._rank], json.dumps(value))

    def _get(self, kind: str) -> list[Any]:
        with _store_errors():
            return [json.loads(value) for value in self._store.multi_get(self._keys[kind])]


def _running(ranks: list[tuple[int, str]]) -> list[int]:
    return [rank for rank, word in ranks if word == RUNNING]


def _name(ranks: list[int]) -> str:
    return ("Rank " if len(ranks) == 1 else "Ranks ") + ", ".join(map(str, ranks))


@contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LoaderError(f"The process group's store is gone; see whether rank 0 died. {error}") from None
