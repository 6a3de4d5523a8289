"""The row builder: from a table's samples to tuples of the selected fields, or to dicts."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import Any

from .. import kernels
from ..errors import LoaderError, MissingField, SampleError, ShardError
from ..samples.fields import LABELS, Field
from ..samples.table import Table, text
from ..storage.access import TAR, format_of
from .batches import Zipped, batch_memory, columns_of
from .collate import Allocate, for_user
from .columns import Column, ColumnDecoder, Mark
from .crops import fusable, shared_boxes
from .jpeg import Photo, undecoded
from .pipelines import UNKNOWN, Origins
from .recipe import Chain, Recipe, through
from .sample import Members, Sample, blame, getter, name_of, replaced, signature

Getter = Callable[..., Any]
Numbered = list[tuple[int, Sample]]

_PLANS_KEPT = 1024


@dataclass(slots=True)
class Rows:
    rows: Any = field(default_factory=list)  # a list while it grows; it may end as Zipped, and so may the names
    names: Any = field(default_factory=list)
    errors: list[LoaderError] = field(default_factory=list)
    excused: int = 0  # bad samples that were excluded anyway


class RowBuilder:
    def __init__(self, recipe: Recipe, members: Members) -> None:
        self._recipe, self._members = recipe, members
        self._plans: dict[object, list[tuple[str, Getter]]] = {}
        self._undecoded: list[tuple[str, Photo]] = []  # of the sample at hand
        has_functions = recipe.transforms or any(recipe.maps.values())
        self._decodes_lazily = bool(kernels.instructions and has_functions)

    def build(
        self, table: Table, passed_over: Collection[int], mark: Mark, allocate: Allocate | None, *, singly: bool
    ) -> Rows:
        """`allocate` gives a batch's memory, if the rows may be stacked into one.

        `mark` hears of each sample as it is begun. With `singly`, a pipeline gets one at a time.
        """
        if self._recipe.pipeline:
            return self._by_pipeline(partial(self._samples, table, passed_over), mark, singly)
        table = self._members.unpacked(table)
        columns = [] if passed_over else self._columns(table, mark, allocate)
        if columns and all(column and column.filled for column in columns):
            names = Zipped([table.layouts.tolist(), table.keys.tolist()])
            return Rows(Zipped([column.values for column in columns if column]), names)
        made = self._by_samples(self._samples(table, passed_over), columns, mark)
        if any(columns) and len(made.rows) == len(table):
            pairs = zip(columns, columns_of(made.rows), strict=True)
            made.rows = Zipped([column.values if column else values for column, values in pairs])
        return made

    def piped(self, table: Table, rows: slice, mark: Mark) -> Iterable[Any]:
        """What the pipeline gives for some of the samples."""
        prepared = self._prepared(self._samples(table, ())[rows], Rows(), mark)
        return self._through_stages(dict(sample) for _, sample in prepared)

    def _through_stages(self, stream: Iterable[Any]) -> Iterable[Any]:
        for stage in self._recipe.pipeline:
            stream = stage(iter(stream))
        return stream

    def _samples(self, table: Table, passed_over: Collection[int]) -> Numbered:
        return [(n, s) for n, s in enumerate(self._members.samples(table)) if s is not None and n not in passed_over]

    def _columns(self, table: Table, mark: Mark, allocate: Allocate | None) -> list[Column | None]:
        recipe = self._recipe
        if not recipe.fields or recipe.reshapes or table.faulty or not len(table):
            return []
        memory = batch_memory(recipe, allocate) if allocate and recipe.tensor_batches and not recipe.collate else None
        return list(map(ColumnDecoder(recipe, self._members, table, memory, mark).column, range(len(recipe.fields))))

    def _by_samples(self, samples: Numbered, columns: list[Column | None], mark: Mark) -> Rows:
        made, token = Rows(), undecoded.set(self._undecoded if self._decodes_lazily else None)
        try:
            for number, sample in self._prepared(samples, made, mark):
                self._add(sample, made, number, columns)
        finally:
            undecoded.reset(token)
        return made

    def _by_pipeline(self, samples: Callable[[], Numbered], mark: Mark, singly: bool) -> Rows:
        made = Rows()
        if not singly and (failure := self._piped(samples(), made, mark)) is None:
            return made
        # A stage may read ahead, so the sample that it took last need not be the culprit.
        # Giving it one sample at a time settles that, and loses none that it was holding.
        made = Rows()
        for numbered in samples():
            if not self._halted(made) and (error := self._piped([numbered], made, mark)):
                made.errors.append(error)
        if not singly and not made.errors:
            raise failure or AssertionError
        return made

    def _halted(self, made: Rows) -> bool:
        return bool(made.errors) and self._recipe.raise_on_error

    def _prepared(self, samples: Numbered, made: Rows, mark: Mark) -> Iterator[tuple[int, Sample]]:
        reshapes = self._recipe.reshapes
        for number, sample in samples:
            if made.errors and self._recipe.raise_on_error:
                return
            mark(number)
            try:
                prepared = self._reshaped(sample) if reshapes else sample
            except Exception as error:
                self._fail(sample, None, error, made)
            else:
                yield number, prepared

    def _reshaped(self, sample: Sample) -> Sample:
        recipe, layout = self._recipe, name_of(sample)[0]
        if recipe.decode:
            sample = _from_function("decode", sample, recipe.decode(dict(sample)))
        for function in recipe.maps[layout.source]:
            sample = _from_function("map", sample, function(sample))
        return replaced(sample, dict(sample)) if recipe.pipeline else sample

    def _piped(self, samples: Numbered, made: Rows, mark: Mark) -> LoaderError | None:
        """Run the pipeline once. Return the error if a stage raises."""
        if not samples:
            return None
        origins = Origins(samples[0][1])
        first_row = len(made.rows)
        try:
            inputs = origins.watch(sample for _, sample in self._prepared(samples, made, mark))
            for output in self._through_stages(inputs):
                if not isinstance(output, Mapping):
                    self._fail(origins.latest, None, _no_dict("pipeline", origins.latest, output), made)
                elif not self._halted(made):
                    self._add(replaced(origins.latest, output, origins.name_of(output)), made)
        except Exception as error:
            return blame(name_of(origins.latest), None, error)
        for row in range(first_row, len(made.rows)) if origins.reads_ahead else ():
            if origins.is_guess(made.names[row]):
                self._forget_origin(made, row)
        return None

    def _forget_origin(self, made: Rows, row: int) -> None:
        made.names[row] = UNKNOWN
        if fields := self._recipe.fields:
            values = zip(fields, made.rows[row], strict=True)
            made.rows[row] = tuple(None if field.names[0] in LABELS else value for field, value in values)

    def _add(self, sample: Sample, made: Rows, number: int = 0, columns: Sequence[Column | None] = ()) -> None:
        row, name = [], None
        has_several = self._recipe.shares_boxes and len(name_of(sample)[0].fields) > 1
        token = shared_boxes.set({} if has_several else None)
        try:
            if self._recipe.fields is None:
                values = dict(sample)
                for name, value in values.items():
                    values[name] = None if value is None else _loaded(through(self._recipe.transforms[name], value))
            else:
                plan = self._plans.get(signature(sample)) or self._plan(sample)
                for (name, get), column in zip_longest(plan, columns):  # noqa: B007
                    if column is None:
                        row.append(_loaded(get(sample)))
                    else:
                        row.append(column.values[number] if column.filled else get(sample, column.values[number]))
        except Exception as error:
            self._fail(sample, name, error, made)
            return
        finally:
            shared_boxes.reset(token)
        if self._undecoded and (damage := self._damage()):
            self._fail(sample, *damage, made)
        else:
            made.rows.append(values if self._recipe.fields is None else tuple(row))
            made.names.append(name_of(sample))

    def _damage(self) -> tuple[str, Exception] | None:
        """Check the photos that the sample's functions got undecoded, whatever they made of them."""
        photos, self._undecoded[:] = self._undecoded.copy(), []
        for name, photo in photos:
            try:
                photo.check()
            except Exception as error:
                return name, error
        return None

    def _plan(self, sample: Sample) -> list[tuple[str, Getter]]:
        """For each field, what to call it in an error and how to get it, from any sample with these names."""
        recipe, kind, plan = self._recipe, signature(sample), []  # before looking at the sample changes that
        present = {label: label for label in LABELS} | {str(name).lower(): name for name in sample}
        for place, wanted in enumerate(recipe.fields or ()):
            found = [present[name] for name in wanted.find(present)]
            if not found and not wanted.optional:
                url, key = name_of(sample)[0].url, text(name_of(sample)[1])
                hint = " If join should add it, check that it has this very key." * recipe.joins
                if format_of(url) != TAR:
                    hint += " For a column of the shards as the key, pass key_column." * recipe.joins
                    hint += " A null counts as absent."
                raise MissingField(url, key, str(wanted), wanted.absent_from(present, key) + hint)
            name = found[0] if len(found) == 1 else str(wanted)
            plan.append((name, self._getter(wanted, found, recipe.chain(place))))
        if len(self._plans) >= _PLANS_KEPT:
            self._plans.clear()
        self._plans[kind] = plan
        return plan

    def _getter(self, wanted: Field, found: list[str], chain: Chain) -> Getter:
        codecs = self._recipe.codecs
        if not found:
            return lambda sample: None
        if not wanted.is_list:
            return getter(codecs, found[0], chain)
        crops = 1 if chain and fusable(chain[0]) else 0
        return partial(_listed, [getter(codecs, name, chain[:crops]) for name in found], chain[crops:])

    def _fail(self, sample: Sample, field: str | None, error: Exception, made: Rows) -> None:
        blamed = blame(name := name_of(sample), *(self._damage() or (field, error)))
        # A loss is listed under its key, unless it is of the whole shard.
        if isinstance(blamed, ShardError) and blamed.offset is not None and not self._recipe.raise_on_error:
            blamed = SampleError(blamed.url, text(name[1]), field, blamed.args[1])
        if name in (self._recipe.exclude or ()):
            made.excused += 1
        else:
            made.errors.append(blamed)


def _loaded(value: Any) -> Any:
    """Decoding a lazy image now saves checking it first."""
    if type(value).__name__ == "LazyImage":  # by its name, since a worker with no images never imports Pillow
        value.load()
    return value


def _listed(getters: list[Getter], chain: Chain, sample: Sample) -> Any:
    return through(chain, [for_user(get(sample)) for get in getters])


def _from_function(argument: str, sample: Sample, result: Any) -> Sample:
    if not isinstance(result, Mapping):
        raise _no_dict(argument, sample, result)
    return replaced(sample, result)


def _no_dict(argument: str, sample: Sample, result: Any) -> SampleError:
    layout, key = name_of(sample)
    advice = " Return the sample, and leave samples out with select." * (argument == "map" and result is None)
    return SampleError(layout.url, text(key), None, f"{argument} must give dicts, not {type(result).__name__}.{advice}")
