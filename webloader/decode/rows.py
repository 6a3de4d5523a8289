"""Turn the samples of one task into rows: tuples of the selected fields, or dicts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from ..errors import LoaderError, MissingField, SampleError, ShardError
from ..tar.fields import KEY, URL
from ..tar.table import Files, Layout, Sample, text
from .collate import for_user
from .members import Decoder
from .recipe import Function, Name, Recipe, blame

Numbered = list[tuple[int, Sample]]


class Rows:
    """The rows of one task, with their names and the errors met. Without `skip`, the first error ends it."""

    def __init__(self, recipe: Recipe, samples: Numbered, files: Files, progress: Callable[[int], None]) -> None:
        self._recipe, self._progress, self._files = recipe, progress, files
        self._decoders: dict[str, Decoder] = {}
        self.rows: list[Any] = []
        self.names: list[Name] = []
        self.errors: list[LoaderError] = []
        if recipe.pipeline and samples:
            self._through_pipeline(samples)
        elif recipe.sees_everything:
            for name, decoded in self._decoded(samples):
                self._add(name, decoded)
        else:
            self._selected(samples)

    @property
    def _halted(self) -> bool:
        return bool(self.errors) and not self._recipe.skip

    def _transform(self, field: int | str) -> Function | None:
        transforms = self._recipe.transforms
        if isinstance(transforms, tuple):
            return transforms[int(field)]
        return None if field in (KEY, URL) else transforms

    def _selected(self, samples: Numbered) -> None:
        """The fast path: decode the selected members only, each fused with its transform."""
        read, progress, rows, names = self._files.read, self._progress, self.rows, self.names
        plans: dict[tuple[str, ...], list[tuple[int, Decoder]]] = {}
        for number, (layout, key, members) in samples:
            progress(number)
            plan = plans.get(layout.fields) or plans.setdefault(layout.fields, self._plan(layout))
            row: list[Any] = []
            try:
                for place, decode in plan:
                    member: Any = members[place] if place >= 0 else (layout.url, key)
                    row.append(decode(member if place < 0 or type(member) is bytes else read(layout, *member)))
            except Exception as error:
                field = layout.fields[place] if place >= 0 else self._recipe.field_name(len(row))
                self._fail((layout.url, key), field, error)
                if self._halted:
                    return
            else:
                rows.append(tuple(row))
                names.append((layout.url, key))

    def _plan(self, layout: Layout) -> list[tuple[int, Decoder]]:
        """For each field, its member's place and decoder. At place -1, a function of the sample's name."""
        plan: list[tuple[int, Decoder]] = []
        for n, field in enumerate(self._recipe.fields or ()):
            name = next((name for name in field.names if name in layout.fields or name in (KEY, URL)), None)
            if name in layout.fields:
                plan.append(
                    (
                        layout.fields.index(name),
                        self._recipe.codecs.decoder(name, [*filter(None, [self._transform(n)])]),
                    )
                )
            else:
                plan.append((-1, partial(_from_name, name, self._transform(n))))
        return plan

    def _decoded(self, samples: Numbered) -> Iterator[tuple[Name, Any]]:
        for number, (layout, key, members) in samples:
            if self._halted:
                return
            self._progress(number)
            decoded: dict[str, Any] = {KEY: text(key), URL: layout.url}
            field = None
            try:
                for field, member in zip(layout.fields, members, strict=True):
                    if field not in self._decoders:
                        self._decoders[field] = self._recipe.codecs.decoder(field)
                    data = member if isinstance(member, bytes) else self._files.read(layout, *member)
                    decoded[field] = for_user(self._decoders[field](data))
                field = None
                result = self._recipe.decode(decoded) if self._recipe.decode else decoded
            except Exception as error:
                self._fail((layout.url, key), field, error)
            else:
                yield (layout.url, key), result

    def _through_pipeline(self, samples: Numbered) -> None:
        failure = self._piped(samples)
        if failure is None:
            return
        # A stage may read ahead, so the sample that it took last need not be the culprit.
        # Giving it one sample at a time settles that, and loses none that it was holding.
        self.rows, self.names, self.errors = [], [], []
        for sample in samples:
            if not self._halted and (error := self._piped([sample])):
                self.errors.append(error)
        if not self.errors:
            raise failure

    def _piped(self, samples: Numbered) -> SampleError | None:
        """Run the pipeline once. Return the error if a stage raises."""
        layout, key, _ = samples[0][1]
        latest = layout.url, key

        def inputs() -> Iterator[Any]:
            nonlocal latest
            for name, decoded in self._decoded(samples):
                latest = name
                yield decoded

        try:
            stream: Iterable[Any] = inputs()
            for stage in self._recipe.pipeline:
                stream = stage(iter(stream))
            for output in stream:
                self._add(_name_of(output, latest), output)
        except Exception as error:
            return blame(latest, None, error)
        return None

    def _add(self, name: Name, sample: Any) -> None:
        if self._halted:
            return
        url, key = name[0], text(name[1])
        if not isinstance(sample, dict):
            problem = f"decode and pipeline must give dicts, not {type(sample).__name__}."
            self.errors.append(SampleError(url, key, None, problem))
            return
        values: dict[Any, Any] = dict(sample)
        if self._recipe.fields is not None:
            present, values = {str(field).lower(): value for field, value in sample.items()}, {}
            for n, field in enumerate(self._recipe.fields):
                found = next((choice for choice in field.names if choice in present), None)
                if found is None and not field.optional:
                    self.errors.append(MissingField(url, key, str(field), field.absent_from(present, key)))
                    return
                values[n] = present[found] if found else None
        for place, value in values.items():
            if value is not None and (transform := self._transform(place)):
                try:
                    values[place] = transform(value)
                except Exception as error:
                    self._fail(name, self._recipe.field_name(place), error)
                    return
        self.rows.append(values if self._recipe.fields is None else tuple(values.values()))
        self.names.append(name)

    def _fail(self, name: Name, field: str | None, error: Exception) -> None:
        # A skipped sample is listed under its key, even when the disk is to blame.
        if isinstance(error, ShardError) and not self._recipe.skip:
            self.errors.append(error)
        else:
            self.errors.append(blame(name, field, error))


def _from_name(field: str | None, transform: Function | None, name: Any) -> Any:
    if field is None:
        return None
    value = text(name[1]) if field == KEY else name[0]
    return transform(value) if transform else value


def _name_of(output: Any, latest: Name) -> Name:
    if isinstance(output, dict) and isinstance(output.get(KEY), str):
        return str(output.get(URL, latest[0])), output[KEY].encode("utf-8", "surrogateescape")
    return latest
