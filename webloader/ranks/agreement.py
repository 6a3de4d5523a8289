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
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from ..batching.records import Step
from ..common import Clock, ahead
from ..errors import LoaderError

# The store answers one request at a time, so more ranks poll less often.
_FIRST_PAUSE, _FIRST_PAUSE_A_RANK = 0.0002, 0.00003
_LONG_PAUSE, _LONG_PAUSE_A_RANK, _LONGEST_PAUSE = 0.02, 0.0005, 0.8
_HOST_LINGER = 2.0  # how long the store's host waits for the others to read its last word
_BALLOTS = 4  # counters that steps use in turn; at least two more than the steps that a rank may vote ahead
_VETO = 1 << 42  # added to a ballot, above all its votes, by a rank that will not take that step

_TEXTS = ("roster", "failure")
_COUNTERS = ("arrived", "most", "ended", "left", "gone", *(f"ballot{n}" for n in range(_BALLOTS)))


@dataclass
class History:
    """One process's meetings in one group. Like collectives, they must start in the same order on every rank."""

    store: Any = None
    generation: int = -1
    meetings: int = 0
    spent: deque[list[str]] = field(default_factory=deque)  # its keys of those that are over


_histories: weakref.WeakKeyDictionary[Any, History] = weakref.WeakKeyDictionary()


def agreement_in(group: Any, rank: int, world_size: int, timeout: float, check: Callable[[], None]) -> Agreement:
    from torch.distributed import distributed_c10d as c10d

    history = _histories.setdefault(group, History())
    if history.store is None:
        with _store_errors():
            # Polling a clone leaves the shared client free for the trainer.
            history.store = c10d.PrefixStore(f"webloader/{group.size()}", c10d._get_process_group_store(group).clone())
    return Agreement(history, group.rank(), rank, world_size, timeout, check)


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

        self._wait(complete, absent, "to start iterating (a loader that only one rank uses takes world_size=1)")
        with _store_errors():
            while len(self._history.spent) > 1:  # a process that shares a rank may still be reading the last one's
                for key in self._history.spent.popleft():
                    self._store.delete_key(key)

    def _join(self, setup: Mapping[str, Any]) -> None:
        """The store can outlive a restart. A rank that finds keys from an earlier attempt starts a new generation."""
        store, history = self._store, self._history
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # which may differ between hosts
        while True:
            generation = int(store.compare_set("generation", "", "0"))
            history.meetings = history.meetings + 1 if generation == history.generation else 1
            history.generation = generation
            first_attempt = int(store.compare_set(f"{generation}/attempt", "", attempt))
            if store.add(f"{generation}/joined/{self._process}", 1) == history.meetings and first_attempt >= int(
                attempt
            ):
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
                    f"{name}={value!r}. Give all ranks the same arguments, epoch and state."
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

        self._wait(decided, late, "to reach the same step", still_waiting)

    def _wait(
        self,
        done: Callable[[], bool],
        late: Callable[[], set[int]],
        what: str,
        half_time: Callable[[], None] | None = None,
    ) -> None:
        clock, pause = Clock(), max(_FIRST_PAUSE, _FIRST_PAUSE_A_RANK * self._world_size)
        longest = max(_LONG_PAUSE, _LONG_PAUSE_A_RANK * self._world_size)
        with _store_errors():
            while not done():
                self._check()
                if half_time and clock.now() > self._timeout / 2:
                    half_time()
                    half_time = None
                if clock.now() > self._timeout:
                    raise LoaderError(
                        f"Waited {self._timeout:g} s for {named(sorted(late())).lower()} {what}. "
                        "See whether it is alive, or raise timeout."
                    )
                time.sleep(min(pause, _LONGEST_PAUSE))
                pause = min(pause * 2, longest)


def named(ranks: list[int]) -> str:
    return ("Rank " if len(ranks) == 1 else "Ranks ") + ", ".join(map(str, ranks[:4])) + " and more" * (len(ranks) > 4)


@contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LoaderError(f"The process group's store is gone; see whether rank 0 died. {error}") from None


# How many steps a rank takes: as many as it has, as counts say, or as the ranks agree.

_VOTED_AHEAD = 2  # so that a rank rarely has to wait for the others' word


class StepPolicy:
    """For a rank that holds every stream, or whose streams never end."""

    looks_ahead = True  # whether it needs `complete`, for which each stream's next batch must be seen

    def __init__(self, uneven: str) -> None:
        self._uneven, self._most = uneven, 0

    def note(self, batches: int, *, final: bool) -> None:
        """One of this rank's streams has so many. `final` says that none has more."""
        self._most = batches

    def any_has(self, batches: int) -> bool:
        """Whether some stream, on any rank, has so many."""
        return self._most >= batches

    def watch(self, steps: Iterator[Step]) -> Iterator[Step]:
        return steps

    def goes_on(self, step: Step) -> bool:
        return step.complete if self._uneven == "drop" else not step.ended or step.most >= step.needs

    def stopped_early(self) -> bool:
        """Whether the steps ended because another rank left its loop."""
        return False


class Counted(StepPolicy):
    """This rank's turns below `end` are steps."""

    looks_ahead = False

    def __init__(self, uneven: str, end: int, most: int) -> None:
        """`most` is the longest stream's number of batches."""
        super().__init__(uneven)
        self._end, self._counted = end, most

    def any_has(self, batches: int) -> bool:
        return self._counted >= batches

    def goes_on(self, step: Step) -> bool:
        if step.turn >= self._end and not step.ended and self._uneven != "drop":
            raise LoaderError(
                "The pipeline gives more steps than the manifest implies. "
                'Start a process group so that the ranks can agree, or pass uneven="allow".'
            )
        if step.turn < self._end and step.ended and self._uneven == "drop":
            raise LoaderError(
                "Samples were filtered or skipped, so this rank would end before the others. "
                'Start a process group so that the ranks can agree, or pass uneven="allow".'
            )
        return step.turn < self._end


class AgreedPadding(StepPolicy):
    """For "pad" and "short": there is a step as long as any stream has a batch."""

    def __init__(self, agreement: Agreement) -> None:
        super().__init__("pad")
        self._agreement, self._begun, self._final = agreement, False, False

    def note(self, batches: int, *, final: bool) -> None:
        self._agreement.tell(batches)
        self._final = final

    def any_has(self, batches: int) -> bool:
        self._catch_up()
        return self._agreement.any_has(batches)

    def _catch_up(self) -> None:
        """Vote once, so that a rank with nothing to repeat is an error on all of them. Then say if this one is done."""
        if not self._begun:
            self._begun = True
            self._agreement.vote()
            self._agreement.all_voted(0)
        if self._final:
            self._agreement.end()

    def watch(self, steps: Iterator[Step]) -> Iterator[Step]:
        agreement = self._agreement
        for step in steps:
            agreement.tell(step.most)
            self._catch_up()
            if step.exhausted:
                agreement.end()
            yield step
        agreement.end()

    def goes_on(self, step: Step) -> bool:
        return not step.ended or self._agreement.any_has(step.needs)


class AgreedDropping(StepPolicy):
    def __init__(self, agreement: Agreement) -> None:
        super().__init__("drop")
        self._agreement, self._taken = agreement, 0
        self._refused = False

    def watch(self, steps: Iterator[Step]) -> Iterator[Step]:
        return ahead(self._voted(steps), _VOTED_AHEAD)

    def _voted(self, steps: Iterator[Step]) -> Iterator[Step]:
        voting = True
        for step in steps:
            if voting := voting and step.complete and not self._refused:
                self._agreement.vote()
            else:
                self._agreement.end()
            yield step
        self._agreement.end()

    def goes_on(self, step: Step) -> bool:
        self._refused = not self._agreement.all_voted(self._taken)
        self._taken += 1
        return not self._refused

    def stopped_early(self) -> bool:
        return self._agreement.somebody_left
