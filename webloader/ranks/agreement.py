"""Agree with the other ranks on the number of steps, through the process group's store.

No collective is used, since it could cross the trainer's own. Ranks add to shared counters and poll a few keys, so a
rank's requests do not grow with the world size.
"""

from __future__ import annotations

import json
import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from .. import common
from ..common import Clock
from ..errors import LoaderError
from .watch import Answerer, Watch, attempt

# The store answers one request at a time, so more ranks poll less often.
_FIRST_PAUSE, _FIRST_PAUSE_A_RANK = 0.0002, 0.00003
_LONG_PAUSE, _LONG_PAUSE_A_RANK, _LONGEST_PAUSE = 0.02, 0.0005, 0.8
_HOST_LINGER = 2.0  # how long the store's host waits for the others to read its last word
_BALLOTS = 4  # counters that steps use in turn; at least two more than the steps that a rank may vote ahead
_VETO = 1 << 42  # added to a ballot, above all its votes, by a rank that will not take that step

_FOR_ONE_RANK = "A loader that only one rank uses takes world_size=1."
_TEXTS = ("roster", "failure")
_COUNTERS = ("arrived", "most", "ended", "left", "gone", *(f"ballot{n}" for n in range(_BALLOTS)))


@dataclass
class History:
    """One process's meetings in one group. Like collectives, they must start in the same order on every rank."""

    store: Any
    watch: Watch | None = None
    generation: int = -1
    meetings: int = 0
    spent: deque[list[str]] = field(default_factory=deque)  # its keys of those that are over


_histories: weakref.WeakKeyDictionary[Any, History] = weakref.WeakKeyDictionary()


def history_in(group: Any) -> History:
    from torch.distributed import distributed_c10d as c10d

    if group not in _histories:
        with _store_errors():
            # Polling a clone leaves the shared client free for the trainer.
            store = c10d.PrefixStore(f"webloader/{group.size()}", c10d._get_process_group_store(group).clone())
            for earlier in _histories.values():  # one that was destroyed just now must not speak for this process
                if earlier.watch:
                    earlier.watch.end_if_destroyed()
            _histories[group] = History(store, Watch(group, store))
    return _histories[group]


def agreement_in(group: Any, rank: int, world_size: int, timeout: float, check: Callable[[], None]) -> Agreement:
    return Agreement(history_in(group), group.rank(), rank, world_size, timeout, check)


def be_reachable(group: Any, answerer: Answerer) -> None:
    """From now on, other processes can learn where this one is stuck, and can then ask `answerer`."""
    if _is_real(group) and (watch := history_in(group).watch):
        watch.answerers = [
            *(own for own in watch.answerers if own() not in (None, answerer)),
            weakref.WeakMethod(answerer),
        ]


def gathered(group: Any, value: Any, question: Any, timeout: float) -> list[Any]:
    """Every process's value. If only some call this, the others' are their answers to the `question`, or None."""
    if not _is_real(group) or not (watch := history_in(group).watch):
        return [value]
    is_logged = False

    def on_time(waited: float) -> None:
        nonlocal is_logged
        if waited > timeout:
            raise LoaderError(f"Waited {timeout:g} s for the other ranks to save. See whether they are alive.")
        if not is_logged and (is_logged := waited > common.LONG_WAIT):
            common.log_wait("the other ranks to save their states")

    with _store_errors():
        return watch.gather(value, question, on_time)


def _is_real(group: Any) -> bool:
    """Whether it has other processes to talk to."""
    return hasattr(group, "allreduce") and group.size() > 1 and group.name() != "fake"


class Agreement:
    """One epoch's exchange. Of the processes that share a rank, the first to come speaks for it."""

    def __init__(
        self,
        history: History,
        process: int,
        rank: int,
        world_size: int,
        timeout: float,
        check: Callable[[], None],
    ) -> None:
        self._store, self._history, self._process, self._pid = history.store, history, process, os.getpid()
        self._rank, self._world_size, self._timeout, self._check = rank, world_size, timeout, check
        self._prefix, self._speaks = "", False
        self._votes = self._agreed = self._most = 0
        self._ended = False

    def meet(self, setup: Mapping[str, Any]) -> None:
        """Wait for every rank, and make sure that all are about to read the same thing."""
        arrived = False

        def complete() -> bool:
            nonlocal arrived
            if not self._prefix or int(self._store.get("generation")) != self._history.generation:
                self._join(setup)
                arrived = False
            if not arrived and self._store.check([self._key("setup")]):
                self._arrive(setup)
                arrived = True
            return arrived and self._read("arrived")[0] >= self._world_size

        def absent() -> set[int]:
            present = self._store.get(self._key("roster")).split() if arrived else range(1, self._world_size)
            return set(range(self._world_size)) - set(map(int, present))

        self._wait(complete, absent, "to start iterating", _FOR_ONE_RANK)
        with _store_errors():
            while len(self._history.spent) > 1:  # a process that shares a rank may still be reading the last one's
                for key in self._history.spent.popleft():
                    self._store.delete_key(key)

    def _join(self, setup: Mapping[str, Any]) -> None:
        """The store can outlive a restart. A rank that finds keys from an earlier attempt starts a new generation."""
        store, history = self._store, self._history
        while True:
            generation = int(store.compare_set("generation", "", "0"))
            history.meetings = history.meetings + 1 if generation == history.generation else 1
            history.generation = generation
            first_attempt = int(store.compare_set(f"{generation}/attempt", "", attempt()))
            meetings = store.add(f"{generation}/joined/{self._process}", 1)
            if meetings == history.meetings and first_attempt >= int(attempt()):
                break
            store.compare_set("generation", str(generation), str(generation + 1))
        self._prefix, claim = f"{generation}/{history.meetings}/", f"process {self._process}"
        self._speaks = store.compare_set(self._key(self._rank), "", claim).decode() == claim
        if self._speaks and self._rank == 0:
            values = {**dict.fromkeys(_TEXTS, ""), **dict.fromkeys(_COUNTERS, "0"), "setup": json.dumps(setup)}
            store.multi_set(list(map(self._key, values)), list(values.values()))

    def _arrive(self, setup: Mapping[str, Any]) -> None:
        first = json.loads(self._store.get(self._key("setup")))
        for name, value in json.loads(json.dumps(setup)).items():
            if value != first.get(name):
                raise LoaderError(
                    f"The ranks disagree: rank 0 has {name}={first.get(name)!r}, rank {self._rank} has "
                    f"{name}={value!r}. Give all ranks the same arguments, epoch and state. {_FOR_ONE_RANK}"
                )
        if self._speaks:
            self._store.append(self._key("roster"), f"{self._rank} ")
            self._store.add(self._key("arrived"), 1)

    def vote(self) -> None:
        """Say that this rank can take one more step."""
        step, self._votes = self._votes, self._votes + 1
        self._ballot(step, int(self._speaks))

    def all_voted(self, step: int) -> bool:
        """Steps count from the first of this exchange."""
        if step >= self._votes:
            return False

        def decided() -> bool:
            if refused := self._ballot(step, 0) and self._agreed <= step:
                self._read()  # which raises if the veto came from a failure
            return refused or self._agreed > step

        if self._agreed <= step:
            self._wait_in_step(decided, step)
        return self._agreed > step

    def _ballot(self, step: int, amount: int) -> bool:
        """Add to a step's ballot, note if all have voted, and return whether it holds a veto.

        Adding 0 is the cheapest poll: TCPStore's `get` and `multi_get` are two requests each.
        """
        with _store_errors():
            vetoes, votes = divmod(self._store.add(self._key(f"ballot{step % _BALLOTS}"), amount), _VETO)
        if votes >= (step // _BALLOTS + 1) * self._world_size:
            self._agreed = max(self._agreed, step + 1)
        return bool(vetoes)

    def tell(self, batches: int) -> None:
        """Say that some stream has so many batches."""
        while self._most < batches:
            with _store_errors():
                found = int(self._store.compare_set(self._key("most"), str(self._most), str(batches)))
            if found == self._most:  # which is the answer for a key that has been deleted
                raise LoaderError("This process is two iterations behind the others. Keep them in step with a barrier.")
            self._most = found

    def any_has(self, batches: int) -> bool:
        def decided() -> bool:
            ended, self._most = self._read("ended", "most")
            return self._most >= batches or ended >= self._world_size

        if self._most < batches:
            self._wait_in_step(decided, batches - 1)
        return self._most >= batches

    def end(self) -> None:
        """Say that this rank will neither vote nor tell again."""
        if not self._ended and self._speaks:
            self._ballot(self._votes, _VETO)
            self._add("ended")
        self._ended = True

    @property
    def somebody_left(self) -> bool:
        with _store_errors():
            return self._read("left")[0] > 0

    def leave(self, error: BaseException | None) -> None:
        if os.getpid() != self._pid or not self._prefix:  # a fork does not speak for its parent
            return
        if self._speaks:
            shared = ["setup", *_TEXTS, *_COUNTERS] if self._rank == 0 else []
            self._history.spent.append([self._key(self._rank), *map(self._key, shared)])
        failed = isinstance(error, Exception)
        with suppress(LoaderError), _store_errors():  # the store may be gone already
            if not self._store.check([self._key("setup")]):
                return
            if failed and not self._ended:
                self._store.compare_set(self._key("failure"), "", f"Rank {self._rank} failed: {error}")
                self._ballot(self._votes, _VETO)  # also from a process that does not speak for its rank
            elif error and not self._ended:
                self._add("left")
            self.end()
            gone, deadline = self._add("gone"), time.monotonic() + _HOST_LINGER
            # The store may live in this process, which may be about to exit.
            while (
                self._process == 0 and (failed or not error) and gone < self._world_size and time.monotonic() < deadline
            ):
                time.sleep(_FIRST_PAUSE)
                gone = self._store.add(self._key("gone"), 0)

    def _key(self, name: str | int) -> str:
        return f"{self._prefix}{name}"

    def _add(self, name: str) -> int:
        with _store_errors():
            return int(self._store.add(self._key(name), int(self._speaks)))

    def _read(self, *names: str) -> list[int]:
        *values, failure = self._store.multi_get([*map(self._key, names), self._key("failure")])
        if failure:
            raise LoaderError(failure.decode())
        return list(map(int, values))

    def _wait_in_step(self, decided: Callable[[], bool], step: int) -> None:
        def late() -> set[int]:
            words = self._store.multi_get(list(map(self._key, range(self._world_size))))
            return {rank for rank, word in enumerate(words) if word.decode() != f"waits {step}"}

        def still_waiting() -> None:
            self._store.set(self._key(self._rank), f"waits {step}")

        advice = "A rank that leaves its loop early must drop its iterator, or close the loader."
        self._wait(decided, late, "to reach the same step", advice, still_waiting)

    def _wait(
        self,
        done: Callable[[], bool],
        late: Callable[[], set[int]],
        what: str,
        advice: str,
        show_up: Callable[[], None] | None = None,
    ) -> None:
        """`show_up` tells the others that this rank is not among the `late`."""
        clock, pause = Clock(), max(_FIRST_PAUSE, _FIRST_PAUSE_A_RANK * self._world_size)
        longest, is_logged = max(_LONG_PAUSE, _LONG_PAUSE_A_RANK * self._world_size), False
        watch = self._history.watch
        with _store_errors():
            if done():
                return
            with watch.waiting(f"meeting-{self._history.meetings}") if watch else nullcontext():
                while not done():
                    self._check()
                    if watch and (gone := watch.gone_on()) and not done():
                        process, deed = min(gone.items())
                        raise LoaderError(
                            f"Rank {process} {deed}, while rank {self._process} waits for it {what}. {advice}"
                        )
                    if show_up and clock.now() > min(self._timeout, common.LONG_WAIT) / 2:
                        show_up()
                        show_up = None
                    if clock.now() > self._timeout:
                        problem = f"Waited {self._timeout:g} s for {named(sorted(late()))} {what}."
                        raise LoaderError(f"{problem} See whether it is alive, or raise timeout. {advice}")
                    if not is_logged and (is_logged := clock.now() > common.LONG_WAIT):
                        common.log_wait(f"{named(sorted(late()))} {what}")
                    time.sleep(min(pause, _LONGEST_PAUSE))
                    pause = min(pause * 2, longest)


def named(ranks: list[int]) -> str:
    return ("rank " if len(ranks) == 1 else "ranks ") + ", ".join(map(str, ranks[:4])) + " and more" * (len(ranks) > 4)


@contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LoaderError(f"The process group's store is gone; see whether rank 0 died. {error}") from None
