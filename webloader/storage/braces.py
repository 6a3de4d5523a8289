"""Expand `{a,b}` and `{000..099}` as a shell does, and leave every other brace as it is."""

from __future__ import annotations

import math
import re
from itertools import product
from typing import NamedTuple

from .urls import label

MAX_SHARDS = 10_000_000
_MAX_DEPTH = 32

_TOKEN = re.compile(r"\{(\d{1,30})\.\.(\d{1,30})\}|[{},]|[^{},]+")


class _Numbers(NamedTuple):
    first: int
    last: int
    width: int


class _Choice(NamedTuple):
    options: list[_Pattern]


_Pattern = list[str | _Numbers | _Choice]


def expand_braces(text: str) -> list[str]:
    pattern = _parse(text)
    if _count(pattern) > MAX_SHARDS:
        raise ValueError(f"urls={label(text)[:200]!r} expands to more than {MAX_SHARDS:,} shards.")
    return _names(pattern)


def _parse(text: str) -> _Pattern:
    lists: list[list[_Pattern]] = [[[]]]  # the options so far of each open brace, after the text as a whole
    for token in _TOKEN.finditer(text):
        if token[1]:
            lists[-1][-1].append(_numbers(token[1], token[2]))
        elif token[0] == "{":
            lists.append([[]])
            if len(lists) > _MAX_DEPTH + 1:
                raise ValueError(f"urls={label(text)[:200]!r} nests braces more than {_MAX_DEPTH} deep.")
        elif token[0] == "," and len(lists) > 1:
            lists[-1].append([])
        elif token[0] == "}" and len(lists) > 1:
            options = lists.pop()
            lists[-1][-1] += [_Choice(options)] if len(options) > 1 else [*_as_typed(options), "}"]
        else:
            lists[-1][-1].append(token[0])
    return lists[0][0] + [part for unclosed in lists[1:] for part in _as_typed(unclosed)]


def _numbers(first: str, last: str) -> _Numbers:
    padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
    return _Numbers(int(first), int(last), max(len(first), len(last)) if padded else 0)


def _as_typed(options: list[_Pattern]) -> _Pattern:
    parts: _Pattern = []
    for option in options:
        parts += ["," if parts else "{", *option]
    return parts


def _count(pattern: _Pattern) -> float:
    """As a float, which overflows to infinity where an integer would grow without bound."""
    return math.prod(
        float(abs(part.last - part.first) + 1 if isinstance(part, _Numbers) else sum(map(_count, part.options)))
        for part in pattern
        if not isinstance(part, str)
    )


def _names(pattern: _Pattern) -> list[str]:
    return list(map("".join, product(*map(_values, pattern))))


def _values(part: str | _Numbers | _Choice) -> list[str]:
    if isinstance(part, str):
        return [part]
    if isinstance(part, _Choice):
        return [name for option in part.options for name in _names(option)]
    step = 1 if part.first <= part.last else -1
    return [str(number).zfill(part.width) for number in range(part.first, part.last + step, step)]
