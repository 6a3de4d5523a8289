"""Turn the `urls` argument into names of shards and manifests."""

from __future__ import annotations

import glob
import math
import os
import re
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple
from urllib.parse import unquote

from ..errors import ShardError
from .access import Access, is_archive, is_web, label, named_format, scheme, shards_among
from .stores import list_store

Urls = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_AT_COUNT = re.compile(r"@(\d+)(?=(?:\.[A-Za-z]\w*)+(?:$|[?\s'\"]))")
_NO_MATCH = "no shard matches. Check the pattern (**/*.parquet enters subfolders), or run `webloader pack`."
_WILDCARD = re.compile(r"[*?[]")
_SPECIAL = re.compile(r"[*?[{@]|^~|^file:")


def expand(urls: Urls) -> list[str]:
    """The names that braces and counts stand for. Globs and folders are left to `matches`."""
    specs = list(urls) if isinstance(urls, Iterable) and not isinstance(urls, str) else [urls]
    if isinstance(urls, set | frozenset):  # its order would differ between processes
        specs.sort(key=str)
    if not specs:
        raise ValueError("urls is empty. Pass a path, URL, glob, directory or manifest.")
    for spec in specs:
        if not isinstance(spec, str | os.PathLike):
            raise TypeError(f"urls must be paths or URLs, not {type(spec).__name__}.")
    return [url for spec in specs for url in _resolve(spec if isinstance(spec, str) else _as_path(os.fspath(spec)))]


def _resolve(spec: str) -> list[str]:
    if not _SPECIAL.search(spec) or os.path.lexists(spec):
        return [spec]
    if scheme(spec) == "file":
        spec = unquote(re.sub(r"^file://(localhost(?=/))?", "", spec))
    spec = os.path.expanduser(spec)
    if os.path.lexists(spec):
        return [spec]
    ranged = _AT_COUNT.sub(lambda at: f"{{{'0' * len(at[1])}..{int(at[1]) - 1:0{len(at[1])}}}}", spec)
    return expand_braces(ranged)


def has_wildcard(url: str) -> bool:
    return _WILDCARD.search(url) is not None


def matches(url: str, access: Access) -> list[str]:
    """The shards behind one name. A plain shard name costs no look-up: there may be a million."""
    wild = has_wildcard(url)
    is_plain_name = is_archive(url) or (scheme(url) and named_format(url))  # Spark writes folders named x.parquet
    if (is_plain_name and not wild) or is_web(url) or scheme(url) == "pipe":
        return [url]
    if scheme(url):
        found = list_store(url, access, wild=wild)
    elif os.path.isdir(url):
        found = [_as_path(os.path.join(url, name)) for name in shards_among(os.listdir(url))]
    elif wild and not os.path.lexists(url):
        found = [_as_path(path) for path in _glob(url) if not os.path.isdir(path)]
    else:
        return [url]
    if not found:
        raise ShardError(label(url), _NO_MATCH)
    return sorted(found)


def _glob(pattern: str) -> list[str]:
    # A folder that exists is taken literally, even with a bracket in its name.
    folder = os.path.dirname(pattern)
    while folder and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return glob.glob(glob.escape(folder) + pattern[len(folder) :], recursive=True)


def _as_path(path: str) -> str:
    """Keep a file named 'pipe:…' from being taken for a command."""
    return os.path.join(".", path) if scheme(path) else path


# Expand `{a,b}` and `{000..099}` as a shell does, and leave every other brace as it is.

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
