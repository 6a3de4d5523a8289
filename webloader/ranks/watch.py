"""Tell a rank that is late from one that will never come.

In each process a thread notes in the store while the main thread is stuck: in a collective that others have not
joined, or in a wait of ours. If all processes are stuck, and not in the same wait, none of them can go on.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

_PAUSE, _PAUSE_A_PROCESS = 0.5, 0.004  # the store answers one request at a time
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_COLLECTIVE, _GATHERING, _ENDED = "collective", "gathering", "ended"
_ELSEWHERE = "elsewhere"  # in a loader of another group
_HAS_ENDED = "has ended"
# Where a collective on the CPU holds a thread up: called outright, or by DDP.
_WAITING_FILES = "torch/distributed/distributed_c10d.py", "torch/nn/parallel/distributed.py", "torch/autograd/graph.py"

Answerer = Callable[[Any], Any]  # gives None for a question that is not meant for it


def attempt() -> str:
    """How often torchrun has restarted this host's ranks. It may differ between hosts."""
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


class Watch:
    """It lives no longer than its group, since a store that is kept open would disturb the next group."""

    ended = 0  # how many have, in this process
    meetings: ClassVar[set[int]] = set()  # the ids of those whose process waits in a loader

    def __init__(self, group: Any, store: Any) -> None:
        self._group, self._store, self._process, self._size = weakref.ref(group), store, group.rank(), group.size()
        self._pause, self._life = max(_PAUSE, _PAUSE_A_PROCESS * self._size), f"{attempt()}.{Watch.ended}"
        self._wait = ""  # the name of the one that this process is in
        self._suspect = 0  # a process that was running when it was last looked at
        self._seen: tuple[float, dict[int, list[str]]] = 0.0, {}
        self._gatherings = self._beats = 0
        self._before: tuple[str, int | None] = "", None  # the wait and the calls, at the last beat
        self._noted, self._answered = False, ""
        self.answerers: list[weakref.WeakMethod[Answerer]] = []  # the one that came last is asked first
        store.set(f"{_prefix(store)}note/{self._process}", "")
        stop = threading.Event()
        thread = threading.Thread(
            None, _beat_on, "webloader-watch", (weakref.ref(self), stop, self._pause), daemon=True
        )
        self._end = weakref.finalize(self, _end, store, self._process, self._life, stop, thread, os.getpid())
        thread.start()

    @contextmanager
    def waiting(self, name: str) -> Iterator[None]:
        """Processes that wait for each other give the same name."""
        self._wait, self._seen = name, (time.monotonic(), {})
        Watch.meetings |= {id(self)} if name != _GATHERING else set()
        try:
            yield
        finally:
            self._wait = ""
            Watch.meetings.discard(id(self))

    def gone_on(self) -> dict[int, str]:
        """The processes that will not join this one's wait, each with what it did. Call it again and again."""
        since, before = self._seen
        if time.monotonic() - since < 2 * self._pause:
            return {}
        self._seen = _, now = time.monotonic(), self._notes() if _has_ours(_main_threads_files()) else {}
        if self._wait != _GATHERING and any(own[1] in (_GATHERING, _ELSEWHERE) for own in now.values()):
            return {}  # those may end without this process
        # A note proves something only if it stands still while its beat goes on.
        if not now or not before or any(own[1:] != before[n][1:] for n, own in now.items()):
            return {}
        if any(own[0] == before[n][0] and own[1] != _ENDED for n, own in now.items()):
            return {}
        deeds = {_COLLECTIVE: "has gone on into a collective call", _ENDED: _HAS_ENDED}
        return {n: deeds.get(own[1], "is waiting in another loader") for n, own in now.items() if own[1] != self._wait}

    def _notes(self) -> dict[int, list[str]]:
        """Of all the other processes, if all are stuck."""
        prefix, calls, notes = _prefix(self._store), self._calls() or 0, {}
        for process in dict.fromkeys([self._suspect, *range(self._size)]):
            if process != self._process:
                notes[process] = note = self._get(f"{prefix}note/{process}").split()
                is_stale = note[1:2] == [_ENDED] and note[2] != self._life
                if not note or is_stale or (note[1] == _COLLECTIVE and int(note[2]) <= calls):
                    self._suspect = process
                    return {}
        return notes

    def gather(self, value: Any, question: Any, on_time: Callable[[float], None]) -> list[Any]:
        """Each process's value. Those that go on without calling this are asked the `question` instead.

        `on_time` hears how long the wait has been.
        """
        import torch.distributed as dist

        key, started = f"{_prefix(self._store)}gathering/{self._gatherings}", time.monotonic()
        with self.waiting(_GATHERING):
            arrived = self._store.add(key, 1)
            while arrived < self._size and not (gone := self.gone_on()):
                on_time(waited := time.monotonic() - started)
                time.sleep(min(waited / 8 + 0.001, self._pause))
                arrived = self._store.add(key, 0)
            if arrived < self._size:
                self._store.add(key, -1)
                return [value, *self._answers(question, [n for n in range(self._size) if n != self._process], gone)]
        self._gatherings += 1
        values = [None] * self._size
        dist.all_gather_object(values, value, self._group())
        return values

    def _answers(self, question: Any, others: list[int], gone: dict[int, str]) -> list[Any]:
        """None for each process that has no answer."""
        prefix, asked = _prefix(self._store), json.dumps([time.time_ns(), question])
        self._store.set(f"{prefix}question", asked)
        deadline = time.monotonic() + 20 * self._pause
        answers: dict[int, Any] = {}
        living = [process for process in others if gone.get(process) != _HAS_ENDED]
        while len(answers) < len(living) and time.monotonic() < deadline:
            time.sleep(self._pause / 8)
            for process in set(living) - answers.keys():
                answered, answer = json.loads(self._get(f"{prefix}answer/{process}") or "[0, 0]")
                if answered and json.loads(answered)[1] == json.loads(asked)[1]:
                    answers[process] = answer
        return list(map(answers.get, others))

    def end_if_destroyed(self) -> None:
        """A model may still refer to such a group."""
        from torch.distributed.distributed_c10d import _world

        if self._group() not in _world.pg_map:
            self._end()

    def beat(self) -> None:
        self.end_if_destroyed()
        if not self._end.alive:
            return
        before, self._before, self._beats = self._before, (self._wait, self._calls()), self._beats + 1
        note = self._note() if before == self._before else ""
        if not (note or self._noted):
            return
        prefix, self._noted = _prefix(self._store), bool(note)
        self._store.set(f"{prefix}note/{self._process}", note and f"{self._beats} {note}")
        if note and (asked := self._get(f"{prefix}question")) not in ("", self._answered):
            self._answered = asked
            self._store.set(f"{prefix}answer/{self._process}", json.dumps([asked, self._answer(json.loads(asked)[1])]))

    def _note(self) -> str:
        files = _main_threads_files()
        if (self._wait or Watch.meetings) and _has_ours(files):
            return self._wait or _ELSEWHERE
        # A collective on a GPU returns at once, and holds up whichever line first needs its result.
        on_gpu = "nccl" in getattr(self._group(), "name", str)().lower()
        is_held_up = on_gpu or any(file.endswith(_WAITING_FILES) for file in files[:1])
        return f"{_COLLECTIVE} {calls}" if is_held_up and (calls := self._calls()) else ""

    def _answer(self, question: Any) -> Any:
        answers = (answerer(question) for reference in self.answerers[::-1] if (answerer := reference()))
        return next((answer for answer in answers if answer is not None), None)

    def _calls(self) -> int | None:
        """How many collectives this process has begun in the group, if its backend counts them."""
        with suppress(RuntimeError, AttributeError):
            return int(self._group()._get_sequence_number_for_group())  # type: ignore[union-attr]
        return None

    def _get(self, key: str) -> str:
        """Unlike `get`, it does not wait for the key."""
        return str(self._store.compare_set(key, "", "").decode())


def _prefix(store: Any) -> str:
    """The store can outlive a restart, which begins a new generation."""
    return f"{int(store.compare_set('generation', '', '0'))}/"


def _beat_on(reference: weakref.ref[Watch], stop: threading.Event, pause: float) -> None:
    with suppress(RuntimeError):  # the store is gone
        while not stop.wait(pause) and (watch := reference()):
            watch.beat()
            del watch


def _end(store: Any, process: int, life: str, stop: threading.Event, thread: threading.Thread, pid: int) -> None:
    """With the group, or with the program. A thread that is inside torch as the interpreter ends would abort it."""
    if os.getpid() == pid:
        Watch.ended += 1
        stop.set()
        if thread is not threading.current_thread():
            thread.join(_PAUSE)
        with suppress(RuntimeError), _silenced_errors():
            store.set(f"{_prefix(store)}note/{process}", f"0 {_ENDED} {life}")


@contextmanager
def _silenced_errors() -> Iterator[None]:
    """If the store's host has ended first, torch prints a stack trace beside raising."""
    with open(os.devnull, "wb") as nowhere:
        sys.stderr.flush()
        saved = os.dup(2)
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _main_threads_files() -> list[str]:
    """Of its frames, the innermost first."""
    files, frame = [], sys._current_frames().get(threading.main_thread().ident or 0)
    while frame:  # it may be this very frame, and kept in a variable it would hold every caller's locals in a cycle
        files.append(frame.f_code.co_filename)
        frame = frame.f_back
    return files


def _has_ours(files: list[str]) -> bool:
    return any(file.startswith(_OUR_FOLDER) for file in files)
