"""Turn the `urls` argument into names of shards and manifests."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable
from urllib.parse import unquote

from ..errors import ShardError
from .access import Access
from .braces import expand_braces
from .stores import list_store
from .urls import is_archive, is_shard, is_web, label, scheme

Urls = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_AT_COUNT = re.compile(r"@(\d+)(?=(?:\.[A-Za-z]\w*)+(?:$|[?\s'\"]))")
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
    if (not wild and is_archive(url)) or is_web(url) or scheme(url) == "pipe":
        return [url]
    if scheme(url):
        found = list_store(url, access, wild=wild)
    elif os.path.isdir(url):
        names = [name for name in os.listdir(url) if is_shard(name)]
        found = [_as_path(os.path.join(url, name)) for name in names]
    elif wild and not os.path.lexists(url):
        found = [_as_path(path) for path in _glob(url) if not os.path.isdir(path)]
    else:
        return [url]
    if not found:
        raise ShardError(label(url), "no shard matches. Check the pattern, or make shards with `webloader pack`.")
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
