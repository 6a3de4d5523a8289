"""The reader's job: cut the tasks that the parent asks for. Each reply depends on the request alone."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ..batching.batcher import Batcher
from ..batching.mode import BatchingMode
from ..batching.records import Task
from ..decode.collate import Allocate
from ..errors import LoaderError
from ..order.context import ReaderContext
from ..order.plan import Plan
from ..state.positions import ReaderPosition
from ..storage.files import OpenFiles
from ..workers.wire import wrap


class ReadRequest(NamedTuple):
    """For so many `tasks`: number `first`, `first + stride` and so on."""

    stream: int
    is_padding: bool
    position: bytes  # a ReaderPosition at or before `first`, for a reader that does not have the stream open there
    first: int
    tasks: int
    stride: int = 1


class ReadJob:
    def __init__(self, plan: Plan, mode: BatchingMode, *, own_process: bool, carries: bool = False) -> None:
        """`carries` says that the workers are on other machines, so that tasks must bring local members along."""
        self._plan, self._mode, self._own_process, self._carries = plan, mode, own_process, carries
        self._files: OpenFiles | None = None
        self._streams: dict[tuple[int, bool], Batcher] = {}

    def __call__(self, request: list[Any], allocate: Allocate, progress: Callable[[int], None]) -> list[Any]:
        """Tasks as lists, and last the error that ended the stream, if one did."""
        replies: list[Any] = []
        try:
            for task in self._tasks(ReadRequest(*request), allocate, progress):
                replies.append(task.for_parent())
        except LoaderError as error:
            replies.append(error)
        return replies

    def _tasks(self, request: ReadRequest, allocate: Allocate, progress: Callable[[int], None]) -> Iterator[Task]:
        started = time.perf_counter()
        stream = self._stream(request, progress)
        for count in range(request.tasks):
            stream.skip_to(request.first + count * request.stride)
            task = stream.next_task()
            if self._carries:
                from ..samples.fetching import with_local_members  # which brings the network's code

                members = stream.context.members
                task.samples = with_local_members(task.samples, members.files, members.fetcher, stream.context.progress)
            if self._own_process:
                task.samples = wrap(task.samples.to_buffers(), allocate)
            now = time.perf_counter()
            task.seconds, started = now - started, now
            yield task
            if task.last:
                return

    def _stream(self, request: ReadRequest, progress: Callable[[int], None]) -> Batcher:
        self._files = self._files or OpenFiles(own_process=self._own_process)
        self._files.check_again()
        key = request.stream, request.is_padding
        if key in self._streams and request.is_padding and self._streams[key].next_number > request.first:
            self._streams.pop(key).mix.close()  # padding goes back to earlier tasks
        if key not in self._streams:
            plan = replace(self._plan.for_padding() if request.is_padding else self._plan, stream=request.stream)
            context = ReaderContext(plan, self._files, progress)
            self._streams[key] = self._mode.batcher(context, ReaderPosition.decode(request.position))
        return self._streams[key]

    def close(self) -> None:
        for stream in self._streams.values():
            stream.mix.close()
        if self._files:
            self._files.close()
