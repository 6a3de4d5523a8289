"""Whether the store still has the shard that the cache holds."""

from __future__ import annotations

import json
import logging
import os
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from .access import CHUNK, Access, Transfer, Unreadable
from .fetch import fetch_range, identify, remote_object
from .readahead import ReadAhead, Silent
from .urls import label, origin

log = logging.getLogger("webloader")

_PATIENCE = 10.0  # seconds, after which the copy serves
_COMPARED = 1 << 16  # bytes at the end, where a compressed shard has its checksum and a tar its last sample


def note_version(copy: Path, version: str) -> None:
    with suppress(OSError), open(copy.with_suffix(".version"), "w", opener=partial(os.open, mode=0o600)) as file:
        json.dump({"version": version}, file)


def is_outdated(url: str, copy: Path, access: Access, transfer: Transfer) -> bool:
    """It asks once an iteration. If the store cannot be reached, the copy counts as current."""
    if url in access.checked or origin(url) in access.checked:
        return False
    hasty = replace(access, timeout=min(access.timeout / 2, _PATIENCE))
    try:
        size, version = identify(url, hasty, transfer.alive)
        outdated = size not in (None, copy.stat().st_size) or _differs(url, copy, version, hasty, transfer)
    except Unreadable as error:
        if isinstance(error, Silent) or "cannot be reached" in str(error):
            access.checked.add(origin(url))  # so that its other shards do not wait too
        log.warning("%s is read from the cache unchecked: %s", label(url), error)
        outdated = False
    except OSError:  # the copy has just been evicted
        return False
    access.checked.add(url)
    return outdated


def _differs(url: str, copy: Path, version: str, access: Access, transfer: Transfer) -> bool:
    """Where the server or the entry has no version, the ends are compared."""
    with suppress(OSError, ValueError, LookupError):
        if version and (noted := json.loads(copy.with_suffix(".version").read_text())["version"]):
            return bool(noted != version)
    with open(copy, "rb") as file:
        start = file.seek(max(os.fstat(file.fileno()).st_size - _COMPARED, 0))
        own, request = file.read(), Transfer()
    chunks = fetch_range(remote_object(url, access), start, start + len(own), access, request)
    with closing(ReadAhead(chunks, CHUNK, request, access.timeout)) as ahead:
        if b"".join(ahead.chunks(transfer.alive)) != own:
            return True
    note_version(copy, version)
    return False
