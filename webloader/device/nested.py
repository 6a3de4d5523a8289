"""Apply a function to the leaves of a batch."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Rebuild tuples, lists, mappings and dataclasses with their own types."""
    if isinstance(value, np.ndarray | str | bytes | int):
        return function(value)
    if isinstance(value, tuple | list):
        items = [map_leaves(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        mapping.update({name: map_leaves(function, item) for name, item in value.items()})
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(instance, field.name, map_leaves(function, getattr(value, field.name)))
        return instance
    return function(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found
