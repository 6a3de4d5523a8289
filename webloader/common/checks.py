"""Checks on arguments, so that every refusal names the argument, the value and the choices."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any


def whole(name: str, value: Any, least: int = 1) -> int:
    """Floats such as 1e9 and NumPy's integers count as whole numbers."""
    if isinstance(value, bool) or not hasattr(value, "__float__") or value % 1 != 0:
        raise TypeError(f"{name}={value!r} must be a whole number.")
    if value < least:
        raise ValueError(f"{name}={value!r} must be at least {least}.")
    return int(value)


def whole_or_none(name: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else whole(name, value, least)


def flag(name: str, value: Any) -> bool:
    """Text such as "False", from a command line or a YAML file, would count as true."""
    if value is not None and not hasattr(value, "__float__"):
        raise TypeError(f"{name}={value!r} must be True or False.")
    return bool(value)


def seconds(name: str, value: Any) -> float:
    if value is None:
        return math.inf
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ValueError(f"{name}={value!r} must be a positive number of seconds, or None for no limit.")
    return float(value)


def one_of(name: str, value: Any, choices: Collection[Any], *, or_function: bool = False) -> Any:
    if (or_function and callable(value)) or (isinstance(value, str | bool) and value in choices):
        return value
    listed = ", ".join(map(repr, choices)) + (", or a function" if or_function else "")
    raise ValueError(f"{name}={value!r} is not one of {listed}.")


def function(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"{name}={value!r} must be a function.")
    return value


def as_list(value: Any) -> list[Any]:
    """None is no entry, and a lone value is one."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


class Default(int):
    """An argument's default, which can be told from the same number when the user passes it."""


def is_default(value: object) -> bool:
    return isinstance(value, Default)
