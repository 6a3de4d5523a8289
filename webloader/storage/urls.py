"""What kind of place a shard's name points to, and how to show it without its secrets."""

from __future__ import annotations

import re
import shlex
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl, urlsplit

PIPE = "pipe:"
ARCHIVE_SUFFIXES = tuple(
    f".{suffix}" for suffix in "tar tgz tar.gz tzst tar.zst tar.zstd txz tar.xz tbz tbz2 tar.bz2".split()
)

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


def is_shard(path: str) -> bool:
    """Whether a folder's entry is taken when the folder is named. macOS leaves ._x.tar beside x.tar."""
    return is_archive(path) and not path.rpartition("/")[2].startswith(".")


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
    shards = [label(word) for word in words if _SCHEME.match(word) or (is_archive(word) and "=" not in word)]
    return PIPE + " ".join([program, *shards])
