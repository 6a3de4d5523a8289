"""A bounded local copy of remote shards, which ranks and jobs may share.

Format 1: `<cache_dir>/v1/<sha256 of URL and options>.shard` holds the stored bytes, and its
modification time is its last use. A `.version` file may hold its ETag or date. A download grows
in a `.part` file whose writer holds a lock on it, so one that is not locked was left by a killed process.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .access import Access
from .claims import remove_orphans
from .urls import scheme


class CacheFolder:
    def __init__(self, access: Access) -> None:
        assert access.cache_dir is not None
        self._access, self.path = access, Path(access.folder, access.cache_dir, "v1")

    def path_of(self, url: str, suffix: str) -> Path:
        where = self._access.folder if scheme(url) == "pipe" else None  # a command may name relative paths
        source = json.dumps([url, self._access.storage_options, where], sort_keys=True, default=lambda _: None)
        return self.path / (hashlib.sha256(source.encode()).hexdigest() + suffix)

    def make_room(self, extra: int) -> bool:
        """Remove the entries that were used longest ago. The folder must be locked."""
        free = self._access.cache_size - extra - sum(map(_live_size, self.path.glob("*.part")))
        if free < 0:
            return False
        remove_orphans(self.path)
        entries = []
        for path in [*self.path.glob("*.shard"), *self.path.glob("*.excerpts")]:
            with suppress(FileNotFoundError):
                status = path.stat()
                size = status.st_size if path.suffix == ".shard" else 512 * status.st_blocks
                entries.append((status.st_mtime_ns, size, path))
        for _, size, path in sorted(entries, reverse=True):
            free -= size
            if free < 0:
                remove_entry(path)
        return True

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        with open(self.path / "lock", "a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if the process has forked


def remove_entry(path: Path) -> None:
    path.unlink(missing_ok=True)
    if path.suffix == ".shard":
        path.with_suffix(".version").unlink(missing_ok=True)


def mark_used(path: Path | str) -> None:
    now = time.time_ns()  # the file system's own clock ticks too slowly to tell small shards' uses apart
    os.utime(path, ns=(now, now))


def _live_size(part: Path) -> int:
    """The room that a download in progress has claimed. An orphan is removed."""
    with suppress(FileNotFoundError), open(part, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return os.fstat(file.fileno()).st_size
        part.unlink()
    return 0
