"""The row builder: from a table's samples to tuples of the selected fields, or to dicts."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..errors import LoaderError, MissingField, SampleError, ShardError
from ..tar.fields import LABELS, Field
from ..tar.table import Table, text
from .collate import for_user
from .crops import fusable
from .functions import Chain, through
from .origins import UNKNOWN, Origins
from .recipe import Recipe
from .sample import Members, Name, Sample, blame, getter, name_of, replaced, signature

Getter = Callable[[Sample], Any]
Numbered = list[tuple[int, Sample]]

_PLANS_KEPT = 1024


@dataclass(slots=True)
class Rows:
    rows: list[Any] = field(default_factory=list)
    names: list[Name] = field(default_factory=list)
    errors: list[LoaderError] = field(default_factory=list)
    excused: int = 0  # bad samples that were excluded anyway


class RowBuilder:
    def __init__(self, recipe: Recipe, members: Members) -> None:
        self._recipe, self._members = recipe, members
        self._plans: dict[object, list[tuple[str, Getter]]] = {}

    def build(self, table: Table, excluded: Collection[int], mark: Callable[[int], None], *, singly: bool) -> Rows:
        """`mark` hears of each sample as it is begun. With `singly`, a pipeline gets one at a time."""

        def samples() -> Numbered:
            return [(n, s) for n, s in enumerate(self._members.samples(table)) if s is not None and n not in excluded]

        made = Rows()
        if not self._recipe.pipeline:
            for sample in self._prepared(samples(), made, mark):
                self._add(sample, made)
            return made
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

    def _prepared(self, samples: Numbered, made: Rows, mark: Callable[[int], None]) -> Iterator[Sample]:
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
                yield prepared

    def _reshaped(self, sample: Sample) -> Sample:
        recipe, layout = self._recipe, name_of(sample)[0]
        if recipe.decode:
            sample = _from_function("decode", sample, recipe.decode(dict(sample)))
        for function in recipe.maps[layout.source]:
            sample = _from_function("map", sample, function(sample))
        return replaced(sample, dict(sample)) if recipe.pipeline else sample

    def _piped(self, samples: Numbered, made: Rows, mark: Callable[[int], None]) -> LoaderError | None:
        """Run the pipeline once. Return the error if a stage raises."""
        if not samples:
            return None
        origins = Origins(samples[0][1])
        first_row = len(made.rows)
        try:
            stream: Iterable[Any] = origins.watch(self._prepared(samples, made, mark))
            for stage in self._recipe.pipeline:
                stream = stage(iter(stream))
            for output in stream:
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

    def _add(self, sample: Sample, made: Rows) -> None:
        row, name = [], None
        try:
            if self._recipe.fields is None:
                values = dict(sample)
                for name, value in values.items():
                    values[name] = None if value is None else through(self._recipe.transforms[name], value)
            else:
                for name, get in self._plans.get(signature(sample)) or self._plan(sample):  # noqa: B007
                    row.append(get(sample))
        except Exception as error:
            self._fail(sample, name, error, made)
        else:
            made.rows.append(values if self._recipe.fields is None else tuple(row))
            made.names.append(name_of(sample))

    def _plan(self, sample: Sample) -> list[tuple[str, Getter]]:
        """For each field, what to call it in an error and how to get it, from any sample with these names."""
        recipe, kind, plan = self._recipe, signature(sample), []  # before looking at the sample changes that
        present = {label: label for label in LABELS} | {str(name).lower(): name for name in sample}
        for place, wanted in enumerate(recipe.fields or ()):
            found = [present[name] for name in wanted.find(present)]
            if not found and not wanted.optional:
                url, key = name_of(sample)[0].url, text(name_of(sample)[1])
                hint = " If join should add it, check that it has this very key." * recipe.joins
                raise MissingField(url, key, str(wanted), wanted.absent_from(present, key) + hint)
            chain = recipe.transforms.chains.get(place, recipe.transforms[recipe.names[place] if recipe.names else ""])
            plan.append((found[0] if len(found) == 1 else str(wanted), self._getter(wanted, found, chain)))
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
        blamed = blame(name := name_of(sample), field, error)
        if isinstance(blamed, ShardError) and not self._recipe.raise_on_error:  # a loss is listed under its key
            blamed = SampleError(blamed.url, text(name[1]), field, blamed.args[1])
        if name in (self._recipe.exclude or ()):
            made.excused += 1
        else:
            made.errors.append(blamed)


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
