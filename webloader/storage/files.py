"""Local plain tars, which are read at any offset."""

from __future__ import annotations

import os
from collections.abc import Callable
from io import FileIO
from itertools import cycle

from .access import Unreadable
from .buffers import Buffer, Stamp
from .compression import MAGIC_SIZE, detect

_DENSE_READ = 1 << 22
_SPARSE_READ = 1 << 12
_LONG_JUMP = 1 << 14  # past members this large, copying everything costs more than a read per header
_ADVICE_STEP = 1 << 20  # the kernel ignores much of any larger request
_ADVICE_AHEAD = 8 * _ADVICE_STEP

# With reads of one size, look-alike shards would all run dry at once, and the workers with them.
_stagger = cycle(n / 32 for n in range(17, 33))


def stamp(file: int | str) -> Stamp:
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns


class FileBuffer(Buffer):
    """A local plain tar. Only its headers and small members are read here."""

    def __init__(self, path: str, progress: Callable[[], None], ahead: int = _DENSE_READ) -> None:
        super().__init__(0)
        self._file, self._progress = FileIO(path), progress
        self.file = path, stamp(self._file.fileno())
        self.size = self.file[1][0]
        self._advised = 0
        self._amount, self._most = _SPARSE_READ, max(int(min(ahead, _DENSE_READ) * next(_stagger)), 2 * _SPARSE_READ)

    def compressed(self) -> bool:
        return detect(os.pread(self._file.fileno(), MAGIC_SIZE, 0)) is not None

    def _load(self, offset: int, need: int) -> bytes:
        self._progress()
        jumped = offset - self._base - len(self._buffer) > _LONG_JUMP
        self._amount = _SPARSE_READ if jumped else min(2 * self._amount, self._most)
        try:
            if self._amount < self._most:
                self._advise(offset)
            return os.pread(self._file.fileno(), max(need, self._amount), offset)
        except OSError as error:
            raise Unreadable(f"{error.strerror}. Check the disk or the mount.") from None

    def _advise(self, offset: int) -> None:
        """Jumping from header to header would otherwise turn a cold disk's work into random reads."""
        while self._advised < offset + _ADVICE_AHEAD and hasattr(os, "posix_fadvise"):
            self._advised = max(self._advised, offset)
            os.posix_fadvise(self._file.fileno(), self._advised, _ADVICE_STEP, os.POSIX_FADV_WILLNEED)
            self._advised += _ADVICE_STEP

    def close(self) -> None:
        self._file.close()
