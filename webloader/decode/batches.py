"""From rows to a final batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from ..errors import SampleError
from ..samples.fields import is_image, member_type
from ..samples.table import text
from .collate import Allocate, UnequalShapes, Unlike, Unscaled, as_list, for_user, is_record, stack, stack_nested
from .recipe import Recipe, through
from .sample import Name, blame

_STORED_RECORDS = "json", "msgpack", "npz", "torch", "pickle"
_SHAPE_AND_TYPE = attrgetter("shape", "dtype")


class Zipped(Sequence[Any]):
    """Tuples that are kept column by column. A column that is an array is that field of their batch."""

    def __init__(self, columns: Sequence[Any]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, row: Any) -> Any:
        return tuple(column[row] for column in self.columns)

    def __iter__(self) -> Iterator[Any]:
        return zip(*self.columns, strict=True)


def columns_of(rows: Sequence[Any]) -> Sequence[Any]:
    return rows.columns if isinstance(rows, Zipped) else list(zip(*rows, strict=True))


def finish(recipe: Recipe, rows: Sequence[Any], names: Sequence[Name], allocate: Allocate) -> Any:
    if recipe.collate is None:
        batch = _stacked(recipe, rows, names, batch_memory(recipe, allocate))
    else:
        try:
            batch = recipe.collate([as_item(recipe, row) for row in rows])
        except Exception as error:
            raise blame(names[0], None, error, "collate failed on the batch that starts here: ") from error
    return transformed(recipe, batch, names)


def batch_memory(recipe: Recipe, allocate: Allocate) -> Allocate:
    """A function could keep a view of what it is given, so it is never given shared memory."""
    return np.empty if recipe.batch_transforms else allocate


def is_planar(recipe: Recipe, field: int | str) -> bool:
    """Whether a converter will turn the field channels first."""
    return recipe.planar and is_image(str(field)) if isinstance(recipe.planar, bool) else field in recipe.planar


def transformed(recipe: Recipe, batch: Any, names: Sequence[Name]) -> Any:
    functions = recipe.batch_transforms
    try:
        return functions.map(lambda place, value: through(functions[place], value), batch) if functions else batch
    except Exception as error:
        raise blame(names[0], None, error, "batch_transforms failed on the batch that starts here: ") from error


def as_item(recipe: Recipe, row: Any) -> Any:
    """A row as the user gets it."""
    if isinstance(row, dict):
        return {field: for_user(value) for field, value in row.items()}
    return named(recipe, tuple(map(for_user, row)))


def named(recipe: Recipe, values: tuple[Any, ...]) -> Any:
    return values if recipe.names is None else dict(zip(recipe.names, values, strict=True))


def can_unstack(recipe: Recipe, rows: Sequence[Any]) -> bool:
    """Whether `unstack` would give these very values back. Mixed numbers, for one, all become floats."""
    return recipe.fields is not None and not recipe.has_batch_functions and all(map(_is_uniform, columns_of(rows)))


def _is_uniform(column: Sequence[Any]) -> bool:
    if isinstance(column, np.ndarray):
        return True
    kinds = set(map(type, column))
    if kinds in ({np.ndarray}, {Unscaled}):
        return bool(column[0].ndim) and len(set(map(_SHAPE_AND_TYPE, column))) == 1
    return kinds in ({int}, {float}, {str}, {bytes})


def unstack(batch: Any, start: int, stop: int) -> list[Any]:
    columns = [column[start:stop] for column in (batch.values() if isinstance(batch, dict) else batch)]
    return list(zip(*[c.tolist() if getattr(c, "ndim", 0) == 1 else c for c in columns], strict=True))


def _stacked(recipe: Recipe, rows: Sequence[Any], names: Sequence[Name], allocate: Allocate) -> Any:
    if recipe.fields is not None:
        columns = enumerate(columns_of(rows))
        return named(recipe, tuple(_stack_column(recipe, n, values, names, allocate) for n, values in columns))
    every = dict.fromkeys(field for row in rows for field in row)
    return {field: _stack_column(recipe, field, [row.get(field) for row in rows], names, allocate) for field in every}


def _stack_column(
    recipe: Recipe, field: int | str, values: Sequence[Any], names: Sequence[Name], allocate: Allocate
) -> Any:
    if isinstance(values, np.ndarray):
        return values
    if not recipe.tensor_batches and hasattr(values[0], "shape") and values[0].shape:
        return as_list(values)
    try:
        if recipe.tensor_batches and is_record(values[0]) and _is_made_by_a_function(recipe, field):
            return stack_nested(values, allocate)
        return stack(values, allocate, planar=is_planar(recipe, field))
    except UnequalShapes as shapes:
        row = shapes.row
        problem = f"shape {shapes.other} cannot be stacked with {shapes.first} of key {text(names[0][1])!r}. "
        problem += "Crop or resize in transforms, pad in collate, or pass tensor_batches=False."
    except (Unlike, TypeError, AttributeError) as error:
        row, problem = 0, f"its batch cannot be collated. {error} To get lists, pass tensor_batches=False."
    raise SampleError(names[row][0].url, text(names[row][1]), _label(recipe, field), problem)


def _label(recipe: Recipe, field: int | str) -> str:
    return str(recipe.fields[field] if recipe.fields and isinstance(field, int) else field)


def _is_made_by_a_function(recipe: Recipe, field: int | str) -> bool:
    """Stored records, such as JSON, seldom have one form, and so stay a list."""
    chain = recipe.chain(field) if isinstance(field, int) else recipe.transforms[field]
    return bool(chain) or (recipe.reshapes and member_type(_label(recipe, field)) not in _STORED_RECORDS)
