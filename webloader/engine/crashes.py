"""Find what keeps ending a worker, and name it."""

from __future__ import annotations

from ..batching.records import Step, Task
from ..errors import LoaderError, SampleError, ShardError, WorkerError
from ..order.plan import Plan
from ..storage.urls import label
from ..tar.table import Table, text
from ..workers.parcels import unwrap
from ..workers.pool import STRIKES, Crash
from .decoding import ROWS_A_REQUEST

Work = Task | Step  # what a decode worker is asked for


def isolate_crash(message: list[Work], crash: Crash, *, has_pipeline: bool, raise_on_error: bool) -> list[Work]:
    """Narrow down which sample of a message ends its worker. Return what must be sent again, each by itself."""
    if crash.mark is None:
        suspect, row = message[-1], None
    else:
        suspect, row = message[crash.mark // ROWS_A_REQUEST], crash.mark % ROWS_A_REQUEST
    others = [work for work in message if work is not suspect]
    if row is None or isinstance(suspect, Step):
        if not others:
            suspect.reply = nobody_to_blame(suspect, str(crash))
    elif has_pipeline and not suspect.singly:  # a stage may have read ahead, so the mark tells nothing yet
        suspect.singly = True
    else:
        _exclude(suspect, row, crash)
        if raise_on_error and not suspect.is_padding:
            suspect.reply = suspect.crashes[0]
    return [*others, suspect] if suspect.reply is None else others


def _exclude(task: Task, row: int, crash: Crash) -> None:
    table = Table.from_buffers(unwrap(task.samples))
    problem = f"it ended its worker {STRIKES} times; the last one {crash.cause}. Debug it with processes=0."
    task.crashes = [*task.crashes, SampleError(table.layouts[row].url, text(table.keys[row]), None, problem)]
    task.excluded, task.singly = [*task.excluded, row], False


def nobody_to_blame(work: Work, problem: str) -> WorkerError:
    if isinstance(work, Step):
        where = f"Batch {work.index}"
    else:
        layout, key, _ = next(row for row in Table.from_buffers(unwrap(work.samples)).rows() if row[0])
        where = f"Task {work.number}, which starts at {layout.url}, key {text(key or b'')!r}"
    return WorkerError(
        f"{where}: {problem} No one sample is to blame: look at collate, batch_transforms and free memory, "
        "or debug with processes=0."
    )


def reader_crash(crash: Crash, plan: Plan) -> LoaderError:
    problem = f"ended the reader {STRIKES} times; the last one {crash.cause}. "
    problem += "Check the disk, free memory, and the functions of select and batching."
    if crash.mark is None:
        return WorkerError(f"Cutting a task {problem}")
    return ShardError(label(plan.url(crash.mark)), f"reading it {problem}")
