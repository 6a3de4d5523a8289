"""Names of shards, shown without their secrets, and the settings for reaching them."""

from __future__ import annotations

import os
import re
import shlex
import threading
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from ..common.meter import Meter

# What kind of place a shard's name points to, and how to show it without its secrets.

PIPE = "pipe:"
ARCHIVE_SUFFIXES = tuple(
    f".{suffix}" for suffix in "tar tgz tar.gz tzst tar.zst tar.zstd txz tar.xz tbz tbz2 tar.bz2".split()
)

TAR, PARQUET, JSON_LINES = "tar", "Parquet", "JSON Lines"  # the formats of shards

_PARQUET = re.compile(r"\.(?:pq|parq|parquet(?:\.(?:gzip|snappy))?)$")  # pandas' manual writes df.parquet.gzip
_JSON_LINES = re.compile(r"\.(?:jsonl|ndjson)$|\.(?:jsonl?|ndjson)\.(?:gz|zstd?|xz|bz2)$")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
# A password may hold a slash or a space. It is told from a path with an @ by not being a port number.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/\s]*@|[^/:@\s\[]+:(?!\d*(?:[/?#\s]|$))[^@?]*@)")
_AZURE_ACCOUNT = re.compile(r"^((?:az|abfss?)://[^/@]+)@[^/]+")
_HARMLESS_PARAMETERS = {"alt", "dl", "download", "generation", "raw", "versionid"}
_QUERY_IN_TEXT = re.compile(r"(?<=\S)\\?\?[^\s'\"]+")
_NAMED_SECRET = re.compile(
    r"(?i)((?:authorization|cookie|token|key): *)[^'\"\n]+|((?:token|secret|password|key)\w*=)\S+"
)


def scheme(url: str) -> str:
    """'pipe', 'https', 's3' and so on, or '' for a local path."""
    if url.startswith(PIPE):
        return "pipe"
    match = _SCHEME.match(url)
    return match[1].lower() if match else ""


def is_web(url: str) -> bool:
    return scheme(url) in ("http", "https")


def can_seek(url: str) -> bool:
    """Whether a shard that is read as a stream can be entered in the middle."""
    return scheme(url) not in ("", "pipe")


def origin(url: str) -> tuple[str, str]:
    """The scheme, and the host with its port. Secrets that were given for one origin never go to another."""
    try:
        return scheme(url), urlsplit(url).netloc.rpartition("@")[2].lower()
    except ValueError:  # it is refused when it is read
        return scheme(url), url


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_SUFFIXES)


def named_format(name: str) -> str | None:
    """The format that a name's suffix tells, if it tells one."""
    if is_archive(name := name.lower()):
        return TAR
    return PARQUET if _PARQUET.search(name) else JSON_LINES if _JSON_LINES.search(name) else None


def format_of(url: str) -> str:
    return named_format(label(url)) or TAR


def shards_among(paths: Collection[str]) -> list[str]:
    """The entries that are taken when a folder is named. Tables beside tars or loose files only describe those."""
    hidden = ".", "metadata."  # macOS leaves ._x.tar beside x.tar
    tars = [path for path in paths if is_archive(path) and not _base(path).startswith(".")]
    return tars or [path for path in paths if named_format(path) and not _base(path).startswith(hidden)]


def _base(path: str) -> str:
    return path.rpartition("/")[2]


def common_folder(urls: Iterable[str]) -> str:
    """What the shards' labels begin with, up to a slash."""
    start = os.path.commonprefix(list(map(label, urls)))  # noqa: RUF071 (these are URLs too)
    return start[: start.rfind("/") + 1]


def label(url: str) -> str:
    """The name under which a shard appears in errors, logs, states and `__url__`."""
    if url.startswith(PIPE):
        return _command_label(url.removeprefix(PIPE))
    if not _SCHEME.match(url):
        return url
    return _CREDENTIALS.sub("", url).partition("?")[0]


def without_secrets(url: str) -> str:
    """For a manifest: with no login, and of its query only what is known to say which file is meant."""
    path, _, query = url.partition("?")
    kept = [pair for pair in query.split("&") if pair.partition("=")[0].lower() in _HARMLESS_PARAMETERS]
    path = path if _AZURE_ACCOUNT.match(path) else _CREDENTIALS.sub("", path)
    return f"{path}?{'&'.join(kept)}" if kept else path


def signature_expiry(url: str) -> datetime | None:
    """When a URL that S3, CloudFront, GCS or Azure signed stops working."""
    query = {name.lower(): value for name, value in parse_qsl(urlsplit(url).query)}
    with suppress(ValueError, KeyError, OverflowError, OSError):
        for store in "x-amz", "x-goog":
            if f"{store}-date" in query:
                signed = datetime.fromisoformat(query[f"{store}-date"]).replace(tzinfo=UTC)
                return signed + timedelta(seconds=int(query[f"{store}-expires"]))
        if "se" in query:
            return datetime.fromisoformat(query["se"]).replace(tzinfo=UTC)
        return datetime.fromtimestamp(int(query["expires"]), UTC)
    return None


def scrub(text: str) -> str:
    """Remove credentials, queries and tokens from what another program says."""
    return _NAMED_SECRET.sub(r"\1\2…", _QUERY_IN_TEXT.sub("", _CREDENTIALS.sub("", text)))


def _command_label(command: str) -> str:
    # Any argument may be a token, so only the program and what looks like a shard are kept.
    try:
        words = [word.rstrip(";") for word in shlex.split(command)]
    except ValueError:  # the shell will complain too
        words = []
    program = next((word for word in words if "=" not in word), "")
    shards = [label(word) for word in words if _SCHEME.match(word) or (named_format(word) and "=" not in word)]
    return PIPE + " ".join([program, *shards])


# The settings for reaching shards, and the link between a fetching thread and its reader.

CHUNK = 1 << 20  # large enough to amortise a hand-over between threads, and a call of the kernel that walks its headers
CACHE_BLOCK = 1 << 14  # the cache holds ranges in such units
DEFAULT_TIMEOUT = 600.0  # as long as NCCL waits, so that the loader is never the first to give up
DEFAULT_CACHE_SIZE = 100 << 30
TICK = 0.1  # how often a waiting thread looks at its clock, and at whether it is still wanted


def working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it was removed, which matters only to relative paths
        return ""


@dataclass(frozen=True)
class Access:
    timeout: float = DEFAULT_TIMEOUT
    storage_options: dict[str, Any] = field(default_factory=dict, repr=False)
    cache_dir: str | None = None
    cache_size: int = 0
    folder: str = field(default_factory=working_folder)  # relative paths keep their meaning after a chdir
    # Finding the shards fills these in, so that the reading process gets the same versions and need not ask again.
    commits: dict[str, str] = field(default_factory=dict, repr=False, compare=False)  # by hf:// repository
    generations: dict[str, tuple[int, str]] = field(default_factory=dict, repr=False, compare=False)  # with sizes
    # Origins: those that the user names, and those that a remote manifest does. The latter alone get no secrets.
    named: set[tuple[str, str]] = field(default_factory=set, repr=False, compare=False)
    listed: set[tuple[str, str]] = field(default_factory=set, repr=False, compare=False)
    checked: set[Any] = field(default_factory=set, repr=False, compare=False)  # against the cache, in this iteration
    meter: Meter = field(default_factory=Meter, repr=False, compare=False)

    def is_stranger(self, url: str) -> bool:
        return bool(self.listed) and origin(url) in self.listed and origin(url) not in self.named


def _already_set() -> threading.Event:
    event = threading.Event()
    event.set()
    return event


@dataclass
class DownloadState:
    """What a fetching thread has learnt of its shard, and what the reader wants of that thread."""

    size: int | None = None
    source: tuple[str, Meter] | None = None  # its URL, and where to show an outage
    trouble: str = ""
    heard: float = field(default_factory=time.monotonic)
    room: int = 32 * CHUNK  # for bytes that are requested but not yet passed on
    awaited: threading.Event = field(default_factory=_already_set)  # clear while it is only reading ahead
    stop: threading.Event = field(default_factory=threading.Event)

    def alive(self) -> None:
        self.heard = time.monotonic()


class Unreadable(Exception):
    """A shard's bytes cannot be had. The reader adds the shard's name and the offset."""


class NotFound(Unreadable):
    """There is no such shard, which is one loss however many of its samples are asked for."""
