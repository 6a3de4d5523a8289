"""Pickle functions and values for another interpreter."""

from __future__ import annotations

import io
import operator
import pkgutil
import sys
import types
from typing import Any

import cloudpickle

_GLOBAL_GENERATORS = (("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator"))


def _global_generator(value: object) -> str | None:
    for module, name in _GLOBAL_GENERATORS:
        if value is getattr(sys.modules.get(module), name, NotImplemented):
            return f"{module}:{name}"
    return None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # After `from random import uniform`, a function would carry a private copy of the
        # global generator, which seeding misses. Send its name instead.
        if name := _global_generator(value):
            return pkgutil.resolve_name, (name,)
        if isinstance(value, types.MethodType) and _global_generator(value.__self__):
            return operator.attrgetter(value.__name__), (value.__self__,)
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()
