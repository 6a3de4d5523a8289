"""The right to fetch something for a cache that several processes share: a file that its holder keeps locked."""

from __future__ import annotations

import fcntl
import os
import time
from contextlib import closing, suppress
from pathlib import Path

from ..common.clock import Clock
from .access import Access, Transfer

POLL = 0.01
_PATIENCE = 5.0
_ORPHANED_AFTER = 60.0


def patience(access: Access) -> float:
    """How long a holder may bring nothing, before the others fetch for themselves."""
    return min(_PATIENCE, access.timeout / 4)


class Claim:
    """It ends with its process. The holder and those who wait may leave each other notes in `file`."""

    def __init__(self, entry: Path) -> None:
        self._path = entry.parent / "claims" / entry.name
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self.file = open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0)  # noqa: SIM115
        self.held = False

    def is_free(self) -> bool:
        """If it is, and no later claim has taken its name, this one is now held."""
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        with suppress(FileNotFoundError):
            self.held = os.path.samestat(os.fstat(self.file.fileno()), self._path.stat())
        if not self.held:
            fcntl.flock(self.file, fcntl.LOCK_UN)
        return True

    def wait(self, access: Access, transfer: Transfer) -> None:
        """Until it is free, or patience ends."""
        clock = Clock()
        while not self.is_free() and clock.now() < patience(access) and not transfer.stop.wait(POLL):
            transfer.alive()

    def close(self) -> None:
        with suppress(OSError), self.file:
            if self.held:
                self.held = False
                self._path.unlink()
                fcntl.flock(self.file, fcntl.LOCK_UN)  # closing is not enough if the process has forked


def remove_orphans(folder: Path) -> None:
    """The claims that killed processes left."""
    for path in folder.glob("claims/*"):
        with suppress(OSError):
            if path.stat().st_mtime < time.time() - _ORPHANED_AFTER:
                with closing(Claim(folder / path.name)) as claim:
                    claim.is_free()
