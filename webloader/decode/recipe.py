"""What to make of samples, and the last steps from rows to a batch."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import checks
from ..errors import SampleError
from ..tar.fields import KEY, URL, Field, is_image
from ..tar.table import text
from .collate import Allocate, UnequalShapes, as_list, for_user, stack
from .members import Codecs

Function = Callable[[Any], Any]
Stage = Callable[[Iterator[Any]], Any]
PerField = Function | tuple[Function | None, ...] | None
Name = tuple[str, bytes]  # a row's shard and key


@dataclass(frozen=True)
class Recipe:
    fields: tuple[Field, ...] | None
    codecs: Codecs
    decode: Function | None
    pipeline: tuple[Stage, ...]
    transforms: PerField
    batch_transforms: PerField
    collate: Function | None
    batch_size: int | None
    tensor_batches: bool
    planar: frozenset[int] | bool  # the fields that a converter will turn channels first; True for a dict's images
    skip: bool

    @property
    def exact(self) -> bool:
        """Whether every sample gives one row, so that a task is a final batch."""
        return not (self.skip or self.pipeline)

    @property
    def sees_everything(self) -> bool:
        return self.fields is None or self.decode is not None or bool(self.pipeline)

    def functions(self) -> Iterator[tuple[str, Any]]:
        """The user's functions, each with the argument that it came in."""
        for argument in "decode", "pipeline", "transforms", "batch_transforms", "collate":
            yield from ((argument, f) for f in checks.as_list(getattr(self, argument)) if f is not None)
        yield from (("decoders", f) for f in self.codecs.overrides.values() if callable(f))

    def stacked(self, rows: Sequence[Any], names: Sequence[Name], allocate: Allocate = np.empty) -> Any:
        """Rows as a tuple or dict of columns."""
        if self.fields is not None:
            columns = enumerate(zip(*rows, strict=True))
            return tuple(self._column(n, values, names, allocate) for n, values in columns)
        every = dict.fromkeys(field for row in rows for field in row)
        return {field: self._column(field, [row.get(field) for row in rows], names, allocate) for field in every}

    def _column(self, field: int | str, values: Sequence[Any], names: Sequence[Name], allocate: Allocate) -> Any:
        if not self.tensor_batches and hasattr(values[0], "shape") and values[0].shape:
            return as_list(values)
        planar = self.planar and is_image(str(field)) if isinstance(self.planar, bool) else field in self.planar
        try:
            return stack(values, allocate, planar=planar)
        except UnequalShapes as shapes:
            problem = (
                f"shape {shapes.other} cannot be stacked with {shapes.first} of key {text(names[0][1])!r}. "
                "Crop or resize in transforms, pad in collate, or pass tensor_batches=False."
            )
            url, key = names[shapes.row]
            raise SampleError(url, text(key), self.field_name(field), problem) from None

    def finish(self, rows: Sequence[Any], names: Sequence[Name], allocate: Allocate = np.empty) -> Any:
        """Make a final batch."""
        if self.collate is None:
            # A function could keep a view of what it is given, so it is never given shared memory.
            batch = self.stacked(rows, names, np.empty if self.batch_transforms else allocate)
        else:
            try:
                batch = self.collate([owned(row) for row in rows])
            except Exception as error:
                raise blame(names[0], None, error, "collate failed on the batch that starts here: ") from error
        return self.transformed(batch, names)

    def transformed(self, batch: Any, names: Sequence[Name]) -> Any:
        try:
            return map_fields(self.batch_transforms, batch)
        except Exception as error:
            raise blame(names[0], None, error, "batch_transforms failed on the batch that starts here: ") from error

    def field_name(self, field: int | str) -> str:
        return str(self.fields[field] if self.fields and isinstance(field, int) else field)


def owned(row: Any) -> Any:
    if isinstance(row, dict):
        return {field: for_user(value) for field, value in row.items()}
    return tuple(map(for_user, row))


def map_fields(functions: PerField, item: Any) -> Any:
    if functions is None:
        return item
    if isinstance(functions, tuple):
        if not isinstance(item, tuple | list) or len(item) != len(functions):
            raise ValueError(f"a list of {len(functions)} functions needs a batch of as many fields.")
        return tuple(f(value) if f else value for f, value in zip(functions, item, strict=True))
    if isinstance(item, dict):
        return {field: value if field in (KEY, URL) else functions(value) for field, value in item.items()}
    return tuple(map(functions, item)) if isinstance(item, tuple | list) else functions(item)


def blame(name: Name, field: str | None, error: Exception, prefix: str = "") -> SampleError:
    problem = f"{prefix}{type(error).__name__}: {str(error).rstrip('.')}."
    return SampleError(name[0], text(name[1]), field, problem, "".join(traceback.format_exception(error)))
