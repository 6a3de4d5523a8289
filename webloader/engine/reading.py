"""The reader's job: cut the tasks that the parent asks for. Each reply depends on the request alone."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ..decode.collate import Allocate
from ..errors import LoaderError
from ..order.plan import Plan
from ..order.positions import ReaderState
from ..order.stream import Stream
from ..storage.files import OpenFiles
from ..workers.parcels import wrap
from .messages import PackedTask


class ReadJob:
    def __init__(self, plan: Plan, *, in_worker: bool) -> None:
        self._plan, self._in_worker = plan, in_worker
        self._files: OpenFiles | None = None
        self._streams: dict[tuple[int, bool], Stream] = {}

    def __call__(self, request: list[Any], allocate: Allocate, progress: Callable[[int], None]) -> list[Any]:
        """PackedTasks as lists, and last the error that ended the stream, if one did."""
        replies: list[Any] = []
        try:
            replies.extend(self._tasks(*request, allocate=allocate, progress=progress))
        except LoaderError as error:
            replies.append(error)
        return replies

    def _tasks(
        self,
        number: int,
        filler: bool,
        state: bytes,
        first: int,
        count: int,
        stride: int,
        *,
        allocate: Allocate,
        progress: Callable[[int], None],
    ) -> Iterator[list[Any]]:
        """`state` matters only to a reader that does not have the stream open, or is past `first` in a filler."""
        started = time.perf_counter()
        self._files = self._files or OpenFiles(own_process=self._in_worker)
        self._files.check_again()
        if (stream := self._streams.get((number, filler))) is None or (filler and stream.task > first):
            if stream is not None:
                stream.close()
            plan = replace(_filler_plan(self._plan) if filler else self._plan, stream=number)
            stream = self._streams[number, filler] = Stream(plan, ReaderState.unpack(state), self._files, progress)
        for wanted in range(first, first + count * stride, stride):
            stream.pass_over(wanted)
            task = stream.cut()
            samples = wrap(task.table.pack(), allocate) if self._in_worker else task.table
            now, notes = time.perf_counter(), vars(task.notes)
            place = task.number, task.before, task.after, task.laps, task.last
            yield list(PackedTask(*place, **notes, samples=samples, size=len(task.table), seconds=now - started))
            started = now
            if task.last:
                return

    def close(self) -> None:
        for stream in self._streams.values():
            stream.close()
        if self._files:
            self._files.close()


def _filler_plan(plan: Plan) -> Plan:
    """Rows to pad with are the stream's first in stored order. Unlike its last, a resume can get them too."""
    lenient = replace(plan, errors="skip", exact=False, keeps_short=True, verbose=False)
    return replace(lenient, shuffle=0, passes=None, turns=replace(plan.turns, stops=()), filler=True)
