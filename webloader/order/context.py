"""What the orders of one stream share: the filters, and the notes on what happened to their samples."""

from __future__ import annotations

import hashlib
import pickle
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..decode.sample import Members, Sample, blame, name_of
from ..errors import LoaderError, StateError, restated
from ..samples.fields import LABELS, extension, is_image, is_misspelling
from ..samples.table import Table
from ..sources.plan import MOST_ITEMS, SourcePlan
from ..storage.access import TAR
from ..storage.files import OpenFiles
from .plan import IDLE_PASSES, Plan

_ERRORS_PER_TASK = 1000  # it decides the order; past it the parent gets to say whether to give up
_FILE_AND_ROW = re.compile(rb"[^/]+\.[^/]+/\d+$").search


class Prepared(NamedTuple):
    table: Table
    counts: Mapping[str, int] = {}  # of the samples that were filtered, and that a join had nothing for


class ReaderContext:
    def __init__(self, plan: Plan, files: OpenFiles, progress: Callable[[int], None]) -> None:
        self.plan, self.files = plan, files
        self.members = Members(plan.codecs, files, plan.access, (plan.seed, plan.epoch))
        self.named_members = NamedMembers(plan.named_members)
        self.replaying = False  # whether samples are being drawn again after a resume
        self.diverged = False  # whether such samples differ from a state's key sum
        self._mark, self._shard = progress, -1
        self._first_error: LoaderError | None = None
        self.clear_notes()

    def clear_notes(self) -> None:
        """The notes are about the task that is being cut."""
        self.errors: list[LoaderError] = []
        self.counts: Counter[str] = Counter()  # by their names in `Stats`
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

    def prepared(self, table: Table, source: SourcePlan, join: Callable[[Table], Table] | None = None) -> Prepared:
        """Apply `subset`, `join`, `select` and `expand`. A sample on which a function fails becomes a faulty row."""
        filtered, has_decoder = 0, self.plan.codecs.has_decoder

        def kept(rows: Sequence[bool]) -> Table:
            nonlocal filtered
            filtered += len(rows) - sum(rows)
            return table[np.array(rows, bool)]

        def expanded(items: Sequence[Any]) -> Table:
            nonlocal filtered
            for row in (row for row, own in enumerate(items) if len(own or ()) > MOST_ITEMS):
                table.lose(row, None, f"it expands to {len(items[row]):,} samples, over the limit of {MOST_ITEMS:,}.")
            filtered += sum(sound and not own for own, sound in zip(items, table.sound_rows.tolist(), strict=True))
            return table.expanded(items)

        if source.subset:
            low, high = source.subset
            keys = table.keys if source.format == TAR else map(_without_folders, table.keys)
            table = kept([not key or low <= _fraction(key) < high for key in keys])
        table, unmatched = join(table) if join else table, 0
        for table_join in source.table_joins:
            columns = table_join.load(self.plan.access, self.progress)
            if table_join.expands:
                before, table = filtered, expanded(columns.rows_by_sample(table, has_decoder))
                unmatched = filtered - before
            else:
                table = columns.joined(table, has_decoder)
        if joins := len(source.joins):
            unmatched += sum(getattr(layout, "matches", joins) < joins for layout in table.layouts)
        if source.selects:
            answers = self.call(lambda sample: all(_truth(f(sample)) for f in source.selects), table, "select")
            table = kept([answer is not False for answer in answers])
        if callable(source.expand):
            table = expanded(self.call(lambda sample: _items(source.expand(sample)), table, "expand"))
        if table.faulty and self.plan.raise_on_error and not (sound := table.sound_rows).all():
            table = table[: sound.argmin() + 1]  # up to the first error
        return Prepared(table, {"filtered": filtered, "unmatched": unmatched})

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

    def check_stream(self, read_once: Sequence[bool]) -> None:
        """Raise if the stream is not what the user means. `read_once` says which sources it has read all of."""
        plan, saw_all = self.plan, self.plan.schedule.streams == 1
        if plan.is_padding:
            return
        if self.diverged:
            raise StateError(
                "The samples differ from those that were read before the state was saved, so some would be lost or "
                "repeated. A shard has changed, gone or come back, or select or expand does not give what it gave. "
                "Restore that, or leave the state out and call set_epoch(). To leave samples out from a checkpoint "
                "on, pass their keys as exclude."
            )
        for source, ended in zip(plan.sources, read_once, strict=True):
            for table_join in source.table_joins:
                if mismatch := table_join.mismatch(ended=ended, saw_all=saw_all and not source.subset):
                    if not plan.reports_joins:
                        raise LoaderError(mismatch)
                    self.warning = mismatch
        self.named_members.check(ended=all(read_once), saw_all=saw_all)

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


def _items(answer: Any) -> list[dict[str, Any]]:
    items: list[Any] = (
        list(answer) if isinstance(answer, Iterable) and not isinstance(answer, Mapping | str) else [None]
    )
    if not all(isinstance(item, Mapping) and not isinstance(item, Sample) for item in items):
        raise TypeError('it must return a list of small dicts, such as [{"start": 0}, {"start": 30}]')
    fields = [{name.lower(): value for name, value in item.items() if value is not None} for item in items]
    if any(label in own for own in fields for label in LABELS):
        raise ValueError(f"its dicts may not have {', '.join(LABELS)}")
    pickle.dumps(fields)  # so that it is this sample that fails
    return fields


def _without_folders(key: bytes | None) -> bytes | None:
    """Of a row's own number. Its folders depend on the pattern, and a split must not."""
    return key and (match[0] if (match := _FILE_AND_ROW(key)) else key)


def _fraction(key: bytes) -> float:
    """Users' splits depend on this, so it can never change."""
    return (int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()) >> 11) / (1 << 53)


# Refuse an argument that names a member which the samples do not have.

_PATIENCE = 1000  # samples


class NamedMembers:
    """A member may be rare, so its absence is an error only at the end, or where another is likely to be meant."""

    def __init__(self, arguments: Mapping[str, str]) -> None:
        self._named, self._unseen = arguments, dict(arguments)  # by each name, the argument that it is in
        self._seen: dict[str, None] = {}
        self._samples = 0

    def look_at(self, table: Table, members: Members, progress: Callable[[], None]) -> None:
        if not self._unseen:
            return
        with members.fetching(table, progress):
            table = members.unpacked(table)
        self._samples += len(table)
        for layout in set(table.layouts.tolist()):
            for field in getattr(layout, "fields", ()):
                self._seen[field] = None
                self._unseen.pop(field, None)
                if self._unseen.get(extension(field)) == "decoders":
                    del self._unseen[extension(field)]

    def check(self, *, ended: bool, saw_all: bool) -> None:
        """`ended` says that this stream has been read once, and `saw_all` that there is no other."""
        for name, argument in self._unseen.items() if self._samples >= (1 if ended else _PATIENCE) else ():
            others = [field for field in self._seen if self._named.get(field) != argument]
            is_mistake = any(is_misspelling(name, field) for field in others)
            if argument != "decoders":  # where a spare entry does no harm
                is_mistake |= (ended and saw_all) or (is_image(name) and any(map(is_image, others)))
            if is_mistake:
                raise LoaderError(
                    f"{argument} has an entry for {name!r}, but none of {self._samples:,} samples has such a member. "
                    f'They have {list(self._seen)[:20]}. If it is rare, name it in fields, as "{name}?".'
                )
        if not ended and self._samples >= 100 * _PATIENCE:  # looking costs time
            self._unseen = {}
