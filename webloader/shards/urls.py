"""What kind of place a shard's name points to, and how to show it without its secrets."""

from __future__ import annotations

import re

PIPE = "pipe:"
ARCHIVE_SUFFIXES = tuple(
    f".{suffix}" for suffix in "tar tgz tar.gz tzst tar.zst tar.zstd txz tar.xz tbz tbz2 tar.bz2".split()
)

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_QUERY_IN_TEXT = re.compile(r"(?<=\w)\?[^\s'\"]+")


def scheme(url: str) -> str:
    """'pipe', 'https', 's3' and so on, or '' for a local path."""
    if url.startswith(PIPE):
        return "pipe"
    match = _SCHEME.match(url)
    return match[1].lower() if match else ""


def is_web(url: str) -> bool:
    return scheme(url) in ("http", "https")


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_SUFFIXES)


def label(url: str) -> str:
    """The name under which a shard appears in errors, logs, states and `__url__`."""
    if url.startswith(PIPE):
        return _command_label(url.removeprefix(PIPE))
    if not _SCHEME.match(url):
        return url
    return _CREDENTIALS.sub("", url).partition("?")[0]


def scrub(text: str) -> str:
    """Remove credentials and queries from any URL that another program quotes."""
    return _QUERY_IN_TEXT.sub("", _CREDENTIALS.sub("", text))


def _command_label(command: str) -> str:
    # Any argument may be a token, so only the program and what looks like a shard are kept.
    words = [word.strip("'\";") for word in scrub(command).split()]
    program = next((word for word in words if "=" not in word), "")
    shards = [word for word in words if word != program and (is_archive(word) or _SCHEME.match(word))]
    return PIPE + " ".join([program, *shards])
