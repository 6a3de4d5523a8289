"""From one stream's tasks to its batches. The parent only counts here: workers join what belongs together."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field

from ..order.positions import ResumePoint, StreamState
from .dispatcher import Work
from .losses import Result
from .messages import Batch, PackedTask, Part


@dataclass(slots=True)
class Group:
    """The outputs that make one batch: as `batch` once that is made, and until then in `parts`."""

    index: int  # in its stream
    size: int  # rows, padding included
    padding: int
    point: ResumePoint  # of what comes after it
    batch: Batch | None = None
    parts: list[Part] = field(default_factory=list)
    fillers: list[Part] = field(default_factory=list)
    work: Work | None = None

    @property
    def outputs(self) -> int:
        """How many rows or tokens its parts hold."""
        return sum(part.stop - part.start for part in self.parts)


Groups = Generator[Group, None, StreamState]  # it ends with the state after the stream's last batch


def whole_tasks(results: Iterable[Result], start: StreamState, *, exact: bool, halts: bool, replaces: bool) -> Groups:
    """Each task is a batch. If the stream is `exact`, the tasks of other ranks' batches need not come at all."""
    index, point = start.batch, start.point
    for task, decoded in results:
        if exact:
            index = start.batch + task.number - start.point.task
        point = _after(task)
        if decoded.errors and halts:
            continue
        if decoded.size:
            batch, parts = decoded.batch and Batch(*decoded.batch), [Part(decoded, 0, decoded.size)]
            yield Group(index, decoded.size, decoded.repeats, point, batch or None, [] if batch else parts)
        elif replaces and task.size:
            yield Group(index, task.size, task.size, point)
        else:
            continue
        index += 1
    return StreamState(index, point, index)


def regrouped(
    results: Iterable[Result], start: StreamState, rows: Callable[[int], int], unit: int, *, halts: bool, replaces: bool
) -> Groups:
    """Join and cut the tasks' outputs into batches of `rows(index)` rows, each of `unit` outputs.

    The last group may be short, and has the outputs that fill no row as a part too many.
    """
    index, end, consumed = start.batch, start.point, start.point.consumed
    parts: list[Part] = []
    have = 0
    for task, decoded in results:
        size, repeats = (task.size, task.size) if replaces and not decoded.size else decoded[:2]
        # A task that an error cut short has to be read again after a resume.
        cut_short = decoded.errors and halts
        end = _after(task)
        at, consumed = min(consumed, size), max(consumed - size, 0)
        while at < size:
            wanted = rows(index) * unit
            parts.append(Part(decoded, at, min(at + wanted - have, size)))
            at, have = parts[-1].stop, have + parts[-1].stop - at
            if have == wanted:
                point = ResumePoint(task.before, task.number, at, decoded.outputs) if at < size or cut_short else end
                group = Group(
                    index, wanted // unit, int(at > size - repeats), point, parts=parts if decoded.size else []
                )
                if decoded.batch and len(parts) == 1 and wanted == size:
                    group.batch, group.parts = Batch(*decoded.batch), []
                yield group
                index, parts, have = index + 1, [], 0
    if have:
        yield Group(index, have // unit, 0, end, parts=parts)
        index += have >= unit
    return StreamState(index, end, index)


def _after(task: PackedTask) -> ResumePoint:
    return ResumePoint(task.after, task.number + (not task.last))


def first_outputs(parts: list[Part], count: int) -> list[Part]:
    """So many outputs of these parts, going round if need be."""
    taken: list[Part] = []
    while count:
        task, start, stop = parts[len(taken) % len(parts)]
        taken.append(Part(task, start, min(stop, start + count)))
        count -= taken[-1].stop - start
    return taken
