"""What all orders share: their interface, and the way from a shard's samples to those that are served."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from ..decode.sample import Members, Sample, blame, name_of
from ..errors import LoaderError, restated
from ..storage.files import OpenFiles
from ..tar.table import Layout, Table
from .plan import Plan, SourcePlan

IDLE_PASSES = 32  # an endless stream that is this many passes without a sample has none to give

_ERRORS_PER_TASK = 1000  # it decides the order; past it the parent gets to say whether to give up


class Order(Protocol):
    """One source's samples for one stream."""

    def take(self, count: int) -> Table:
        """The next rows. There are fewer only at the end, or if `Intake.interrupted`."""

    @property
    def place(self) -> Any:
        """From which a new one would go on."""

    @property
    def lap(self) -> int: ...

    @property
    def ended(self) -> bool: ...

    def close(self) -> None: ...


@dataclass
class Notes:
    """What happened while a task was cut."""

    errors: list[LoaderError] = field(default_factory=list)
    filtered: int = 0
    dropped: int = 0
    warning: str | None = None


class Intake:
    def __init__(self, plan: Plan, files: OpenFiles, progress: Callable[[int], None]) -> None:
        self.plan, self.files, self._mark, self._shard = plan, files, progress, -1
        self.members = Members(plan.codecs, files)
        self.notes = Notes()
        self.replaying = False
        self.diverged = False  # whether samples that were read again differ from a state's key sum
        self._first_error: LoaderError | None = None

    def progress(self, shard: int | None = None) -> None:
        """Show that the reader is alive, and at which shard it is."""
        self._shard = self._shard if shard is None else shard
        self._mark(self._shard)

    @property
    def halted(self) -> bool:
        return bool(self.notes.errors) and self.plan.errors == "raise"

    @property
    def interrupted(self) -> bool:
        """Whether the task must end here, though it is short."""
        many = len(self.notes.errors) >= _ERRORS_PER_TASK and not (self.plan.keeps_places or self.replaying)
        return self.halted or many

    def sieve(self, table: Table, source: SourcePlan, join: Callable[[Table], Table] | None = None) -> Table:
        """Apply `subset`, `join` and `select`. A sample on which `select` fails becomes a faulty row."""
        if source.subset:
            low, high = source.subset
            table = table[np.array([not key or low <= _fraction(key) < high for key in table.keys], bool)]
        if source.table:
            table = source.table.load(self.plan.access, self.progress).joined(table)
        if join:
            table = join(table)
        if source.selects:
            answers = self.ask(table, lambda sample: all(select(sample) for select in source.selects), "select")
            table = table[np.array([answer is not False for answer in answers], bool)]
        if table.faulty and self.plan.errors == "raise":
            table = table[: next((n + 1 for n, kind in enumerate(table.layouts) if type(kind) is not Layout), None)]
        return table

    def ask(self, table: Table, function: Callable[[Sample], Any], argument: str) -> list[Any]:
        """A function's answer for each row. Where it fails the row becomes faulty, and the answer is None."""
        answers: list[Any] = [None] * len(table)
        for row, sample in enumerate(self.members.samples(table)):
            self.progress()
            try:
                answers[row] = None if sample is None else function(sample)
            except Exception as error:
                assert sample is not None
                table.layouts[row], table.faulty = blame(name_of(sample), None, error, f"{argument} failed: "), True
        return answers

    def doubt(self, *, ended: bool) -> str | None:
        """A warning that holds for the whole stream. `ended` says that it has been read from start to end."""
        if self.diverged:
            return (
                "select does not keep the samples that it kept before the resume, so of those that were being "
                "shuffled or batched then, some may be lost or repeated. Change select and its tables between epochs."
            )
        tables = (source.table for source in self.plan.sources if source.table)
        return next(filter(None, (table.mismatch(ended=ended) for table in tables)), None)

    def admit(self, table: Table) -> Table:
        """Note a table's errors, and remove their rows unless they keep their places."""
        if not (errors := table.errors()):
            return table
        self.notes.errors += errors
        self._first_error = self._first_error or errors[0]
        good = sound_rows(table)
        layouts = np.where(good, table.layouts, None)  # type: ignore[call-overload]
        if self.plan.keeps_places:
            good |= np.array([key is not None for key in table.keys])
        return Table(layouts, table.keys, table.offsets, table.sizes, table.data, self.plan.keeps_places)[good]

    def is_spent(self, source: SourcePlan, passes: int, *, ever_gave: bool) -> bool:
        """Judge so many whole passes without a sample. A source that has none is an error, except in a filler."""
        plan = self.plan
        barren = passes > 0 and not ever_gave and not self.halted
        if plan.filler:
            return passes > IDLE_PASSES or (barren and (bool(source.name) or plan.turns.streams == 1))
        if barren and plan.turns.streams == 1 and (source.name or plan.passes is None):
            raise nothing_to_give(self._first_error, source.name)
        if passes > IDLE_PASSES and plan.passes is None:
            raise nothing_to_give(self._first_error, source.name, plan.turns.streams)
        if barren and source.name and plan.passes:  # other streams may have some
            self.notes.warning = (
                f"Source {source.name!r} gave stream {plan.stream} no sample. Check its select and subset."
            )
        return False


def sound_rows(table: Table) -> np.ndarray:
    return np.array([type(layout) is Layout for layout in table.layouts], bool)


def nothing_to_give(error: LoaderError | None, source: str = "", streams: int = 1) -> LoaderError:
    if error:
        whose = f" from source {source!r}".replace("{", "{{").replace("}", "}}") if source else ""
        return restated(error, f"{{}} No sample at all can be delivered{whose}.")
    problem = f"Source {source!r} gives no sample." if source else "No pass gives a sample, so epochs=None would spin."
    enough = f" Each of the {streams} streams needs one." if streams > 1 else ""
    return LoaderError(f"{problem}{enough} Check the shards, select, subset and pipeline.")


def _fraction(key: bytes) -> float:
    """Users' splits depend on this, so it can never change."""
    return (int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()) >> 11) / (1 << 53)
