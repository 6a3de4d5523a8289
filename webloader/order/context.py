"""What the orders of one stream share: the filters, and the notes on what happened to their samples."""

from __future__ import annotations

import hashlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..decode.sample import Members, Sample, blame, name_of
from ..errors import LoaderError, restated
from ..sources.plan import SourcePlan
from ..storage.files import OpenFiles
from ..tar.table import Table
from .members import NamedMembers
from .plan import IDLE_PASSES, Plan

_ERRORS_PER_TASK = 1000  # it decides the order; past it the parent gets to say whether to give up


class ReaderContext:
    def __init__(self, plan: Plan, files: OpenFiles, progress: Callable[[int], None]) -> None:
        self.plan, self.files = plan, files
        self.members = Members(plan.codecs, files, plan.access)
        self.named_members = NamedMembers(plan.named_members)
        self.replaying = False  # whether samples are being drawn again after a resume
        self.diverged = False  # whether such samples differ from a state's key sum
        self._mark, self._shard = progress, -1
        self._first_error: LoaderError | None = None
        self.clear_notes()

    def clear_notes(self) -> None:
        """The notes are about the task that is being cut."""
        self.errors: list[LoaderError] = []
        self.filtered = 0
        self.unmatched = 0
        self.dropped = 0
        self.warning: str | None = None

    def progress(self, shard: int | None = None) -> None:
        """Show that the reader is alive, and at which shard it is."""
        if shard is not None:
            self._shard = shard
        self._mark(self._shard)

    @property
    def halted(self) -> bool:
        return bool(self.errors) and self.plan.raise_on_error

    @property
    def interrupted(self) -> bool:
        """Whether the task must end here, though it is short."""
        if len(self.errors) >= _ERRORS_PER_TASK and not (self.plan.keeps_lost_places or self.replaying):
            return True
        return self.halted

    def apply_filters(
        self, table: Table, source: SourcePlan, join: Callable[[Table], Table] | None = None
    ) -> tuple[Table, int]:
        """Apply `subset`, `join` and `select`. Also return how many samples a join had nothing for.

        A sample on which `select` fails becomes a faulty row.
        """
        if source.subset:
            low, high = source.subset
            table = table[np.array([not key or low <= _fraction(key) < high for key in table.keys], bool)]
        if source.table_join:
            table = source.table_join.load(self.plan.access, self.progress).joined(table, self.plan.codecs.has_decoder)
        if join:
            table = join(table)
        unmatched = sum(getattr(layout, "matches", 1) == 0 for layout in table.layouts) if source.joins else 0
        if source.selects:
            answers = self.call(lambda sample: all(_truth(f(sample)) for f in source.selects), table, "select")
            table = table[np.array([answer is not False for answer in answers], bool)]
        if table.faulty and self.plan.raise_on_error and not (sound := table.sound_rows).all():
            table = table[: sound.argmin() + 1]  # up to the first error
        return table, unmatched

    def call(self, function: Callable[[Sample], Any], table: Table, argument: str) -> list[Any]:
        """A user's function's answer for each row. Where it fails the row becomes faulty, and the answer is None."""
        answers: list[Any] = [None] * len(table)
        with self.members.fetching(table, self.progress):
            for row, sample in enumerate(self.members.samples(table)):
                self.progress()
                if sample is None:
                    continue
                try:
                    answers[row] = function(sample)
                except Exception as error:
                    table.layouts[row] = blame(name_of(sample), None, error, f"{argument} failed: ")
                    table.faulty = True
        return answers

    def drop_errors(self, table: Table) -> Table:
        """Note a table's errors, and remove their rows unless they keep their places."""
        if not (errors := table.errors()):
            return table
        self.errors += errors
        self._first_error = self._first_error or errors[0]
        kept, keeps_places = table.sound_rows, self.plan.keeps_lost_places
        layouts = np.where(kept, table.layouts, None)  # type: ignore[call-overload]
        if keeps_places:
            kept |= np.array([key is not None for key in table.keys])
        return replace(table, layouts=layouts, faulty=keeps_places)[kept]

    def stream_warning(self, *, read_whole: bool) -> str | None:
        """A warning that holds for the whole stream. `read_whole` says that it has been read from start to end."""
        if self.diverged:
            return (
                "select does not keep the samples that it kept before the resume, so of those that were being "
                "shuffled or batched then, some may be lost or repeated. Change select and its tables between epochs."
            )
        for source in self.plan.sources:
            if source.table_join and (mismatch := source.table_join.mismatch(ended=read_whole)):
                return mismatch
        return self.named_members.warning(ended=read_whole)

    def gives_up_on(self, source: SourcePlan, empty_passes: int, *, ever_gave: bool) -> bool:
        """Judge so many whole passes without a sample. Only padding does without a source: otherwise this raises."""
        plan, streams = self.plan, self.plan.schedule.streams
        gave_no_samples = empty_passes > 0 and not ever_gave and not self.halted
        if plan.is_padding:
            return empty_passes > IDLE_PASSES or (gave_no_samples and (plan.is_mix or streams == 1))
        if gave_no_samples and streams == 1 and (plan.is_mix or plan.passes is None):
            raise nothing_to_give(self._first_error, source.name)
        if empty_passes > plan.idle_passes and plan.passes is None:
            raise nothing_to_give(self._first_error, source.name, streams)
        if gave_no_samples and plan.is_mix and plan.passes:  # other streams may have some
            self.warning = f"Source {source.name!r} gave stream {plan.stream} no sample. Check its select and subset."
        return False


def nothing_to_give(error: LoaderError | None, source: str = "", streams: int = 1) -> LoaderError:
    if error:
        whose = f" from source {source!r}".replace("{", "{{").replace("}", "}}") if source else ""
        return restated(error, f"{{}} No sample at all can be delivered{whose}.")
    problem = f"Source {source!r} gives no sample." if source else "No pass gives a sample, so epochs=None would spin."
    enough = f" Each of the {streams} streams needs one." if streams > 1 else ""
    return LoaderError(f"{problem}{enough} Check the shards, select, subset and pipeline.")


def _truth(answer: object) -> bool:
    if isinstance(answer, Iterator | Awaitable) or callable(answer):  # these are true, whatever they would give
        raise TypeError(f"it must return True or False, not a {type(answer).__name__}")
    return bool(answer)


def _fraction(key: bytes) -> float:
    """Users' splits depend on this, so it can never change."""
    return (int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()) >> 11) / (1 << 53)
