"""Pickle functions and values for another interpreter."""

from __future__ import annotations

import io
import operator
import pkgutil
import types
from typing import Any

import cloudpickle

from .generators import global_name


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    largest: int | None = None

    def reducer_override(self, value: Any) -> Any:
        # An array is refused before it is copied, which for one that is mapped from a file would read all of it.
        if self.largest and hasattr(type(value), "nbytes") and value.nbytes > self.largest:
            raise OverflowError
        # After `from random import uniform`, a function would carry a private copy of the
        # global generator, which seeding misses. Send its name instead.
        if name := global_name(value):
            return pkgutil.resolve_name, (name,)
        if isinstance(value, types.MethodType) and global_name(value.__self__):
            return operator.attrgetter(value.__name__), (value.__self__,)
        return super().reducer_override(value)


class _BoundedFile(io.BytesIO):
    largest = 0

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self.largest:
            raise OverflowError
        return super().write(data)


def dumps(value: Any, largest: int | None = None) -> bytes:
    """Raises OverflowError if it takes more than `largest` bytes."""
    file: Any = _BoundedFile() if largest else io.BytesIO()
    pickler = _Pickler(file)
    file.largest = pickler.largest = largest
    pickler.dump(value)
    pickled: bytes = file.getvalue()
    return pickled
