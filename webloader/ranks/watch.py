"""Tell a rank that is late from one that will never come.

In each process a thread notes in the store while the main thread is stuck: in a collective that others have not
joined, or in a wait of ours. If all processes are stuck, and not in the same wait, none of them can go on.
"""

from __future__ import annotations

import atexit
import json
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

_PAUSE, _PAUSE_A_PROCESS = 0.5, 0.004  # the store answers one request at a time
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_COLLECTIVE, _ENDED = "collective", "ended"
_HAS_ENDED = "has ended"

Answerer = Callable[[Any], Any]  # gives None for a question that is not meant for it


def attempt() -> str:
    """How often torchrun has restarted this host's ranks. It may differ between hosts."""
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


class Watch:
    def __init__(self, group: Any, store: Any) -> None:
        self._group, self._store, self._process, self._size = weakref.ref(group), store, group.rank(), group.size()
        self._pause, self._pid = max(_PAUSE, _PAUSE_A_PROCESS * self._size), os.getpid()
        self._wait = ""  # the name of the one that this process is in
        self._suspect = 0  # a process that was running when it was last looked at
        self._seen: tuple[float, dict[int, list[str]]] = 0.0, {}
        self._gatherings = 0
        self.answerers: list[weakref.WeakMethod[Answerer]] = []  # the one that came last is asked first
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._report, name="webloader-watch", daemon=True)
        self._thread.start()
        atexit.register(self._end)

    @contextmanager
    def waiting(self, name: str) -> Iterator[None]:
        """Processes that wait for each other give the same name."""
        self._wait, self._seen = name, (time.monotonic(), {})
        try:
            yield
        finally:
            self._wait = ""

    def gone_on(self) -> dict[int, str]:
        """The processes that will not join this one's wait, each with what it did. Call it again and again."""
        since, before = self._seen
        if time.monotonic() - since < 2 * self._pause:
            return {}
        self._seen = _, now = time.monotonic(), self._notes() if _main_thread_is_in(_OUR_FOLDER) else {}
        # A note proves something only if it stands still while its beat goes on.
        if not now or not before or any(own[1:] != before[n][1:] for n, own in now.items()):
            return {}
        if any(own[0] == before[n][0] and own[1] != _ENDED for n, own in now.items()):
            return {}
        deeds = {_COLLECTIVE: "has gone on into a collective call", _ENDED: _HAS_ENDED}
        return {n: deeds.get(own[1], "is waiting in another loader") for n, own in now.items() if own[1] != self._wait}

    def _notes(self) -> dict[int, list[str]]:
        """Of all the other processes, if all are stuck."""
        prefix, calls, notes = self._prefix(), self._calls() or 0, {}
        for process in dict.fromkeys([self._suspect, *range(self._size)]):
            if process != self._process:
                notes[process] = note = self._get(f"{prefix}note/{process}").split()
                is_stale = note[1:2] == [_ENDED] and note[2] != attempt()
                if not note or is_stale or (note[1] == _COLLECTIVE and int(note[2]) <= calls):
                    self._suspect = process
                    return {}
        return notes

    def gather(self, value: Any, question: Any, on_time: Callable[[float], None]) -> list[Any]:
        """Each process's value. Those that go on without calling this are asked the `question` instead.

        `on_time` hears how long the wait has been.
        """
        import torch.distributed as dist

        key, started = f"{self._prefix()}gathering/{self._gatherings}", time.monotonic()
        with self.waiting("gathering"):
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
        prefix, asked = self._prefix(), json.dumps([time.time_ns(), question])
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

    def _report(self) -> None:
        last: tuple[str, int | None] = "", None
        noted, answered = "by an earlier attempt, perhaps", ""
        with suppress(RuntimeError):  # the store is gone
            for beat in count():
                if self._stop.wait(self._pause) or self._group() is None:
                    return
                before, last = last, (self._wait, self._calls())
                note = self._note() if before == last else ""
                if note or noted:
                    self._store.set(f"{(prefix := self._prefix())}note/{self._process}", note and f"{beat} {note}")
                if (noted := note) and (asked := self._get(f"{prefix}question")) != answered:
                    answer = self._answer(json.loads(answered := asked)[1]) if asked else None
                    self._store.set(f"{prefix}answer/{self._process}", json.dumps([asked, answer]))

    def _note(self) -> str:
        import torch

        if self._wait and _main_thread_is_in(_OUR_FOLDER):
            return self._wait
        # A collective on a GPU returns at once, and holds up whichever line first needs its result.
        on_gpu = "nccl" in getattr(self._group(), "name", str)().lower()
        is_held_up = on_gpu or _main_thread_is_in(os.path.dirname(torch.__file__) + os.sep, innermost=True)
        return f"{_COLLECTIVE} {calls}" if is_held_up and (calls := self._calls()) else ""

    def _answer(self, question: Any) -> Any:
        answers = (answerer(question) for reference in self.answerers[::-1] if (answerer := reference()))
        return next((answer for answer in answers if answer is not None), None)

    def _calls(self) -> int | None:
        """How many collectives this process has begun in the group, if its backend counts them."""
        with suppress(RuntimeError, AttributeError):
            return int(self._group()._get_sequence_number_for_group())  # type: ignore[union-attr]
        return None

    def _prefix(self) -> str:
        """The store can outlive a restart, which begins a new generation."""
        return f"{int(self._store.compare_set('generation', '', '0'))}/"

    def _get(self, key: str) -> str:
        """Unlike `get`, it does not wait for the key."""
        return str(self._store.compare_set(key, "", "").decode())

    def _end(self) -> None:
        """A thread that is inside torch as the interpreter ends would abort the process."""
        if os.getpid() == self._pid:
            self._stop.set()
            self._thread.join(_PAUSE)
            with suppress(RuntimeError), _silenced_errors():
                self._store.set(f"{self._prefix()}note/{self._process}", f"0 {_ENDED} {attempt()}")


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


def _main_thread_is_in(folder: str, *, innermost: bool = False) -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    files = [own.f_code.co_filename for own, _ in traceback.walk_stack(frame)] if frame else []
    return any(file.startswith(folder) for file in files[: 1 if innermost else None])
