"""Shared memory for large arrays, in slots that are free again when their last view is gone."""

from __future__ import annotations

import ctypes
import mmap
import os
import resource
import weakref
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from .protocol import open_standard_streams

SLOT_SIZE = 1 << 30  # of address space: only the pages that get written take memory
_CLOSE_ON_EXEC = 1


class Lease(NamedTuple):
    slot: int
    memory: np.ndarray  # every view of the slot keeps this array, and so the slot, alive


class Arena:
    """A memfd, which a small /dev/shm does not limit and which vanishes with its processes."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._map = mmap.mmap(descriptor, 0)
        self._map.madvise(mmap.MADV_DONTDUMP)
        self._address = np.frombuffer(self._map, np.uint8, 1).ctypes.data
        self._slots = len(self._map) // SLOT_SIZE
        self._unclaimed = list(range(self._slots))
        self._leased: dict[int, weakref.ref[np.ndarray]] = {}
        self._homes: dict[int, tuple[int, list[int]]] = {}  # by a reference's id, its slot and that slot's list
        self._released: list[weakref.ref[np.ndarray]] = []

    @classmethod
    def create(cls, slots: int) -> Arena | None:
        """None where there is no memfd, or a limit forbids one. Arrays then travel as frames."""
        # Not os.memfd_create, which a Python that was built for an old glibc lacks, as conda-forge's does.
        memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)
        if memfd_create is None or resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
            return None
        with suppress(OSError):
            open_standard_streams()
            descriptor = memfd_create(b"webloader", _CLOSE_ON_EXEC)  # -1 fails below
            try:
                os.ftruncate(descriptor, slots * SLOT_SIZE)
                return cls(descriptor)
            except OSError:
                os.close(descriptor)
        return None

    def claim(self, count: int) -> list[int]:
        """Set slots aside for one use, so that small messages do not occupy slots that large ones grew."""
        claimed, self._unclaimed = self._unclaimed[:count], self._unclaimed[count:]
        return claimed

    def lease(self, free: list[int]) -> Lease | None:
        while self._released:
            slot, home = self._homes.pop(id(self._released.pop()))
            del self._leased[slot]
            home.append(slot)
        if not free:
            return None
        slot = free.pop()  # the one used last, so that few slots are ever touched
        memory = self.memory(slot)
        # The callback must hang on this very array, which NumPy makes the base of every derived view.
        # And it must not be Python code, in which a Ctrl-C would be lost.
        self._leased[slot] = reference = weakref.ref(memory, self._released.append)
        self._homes[id(reference)] = slot, free
        return Lease(slot, memory)

    def memory(self, slot: int) -> np.ndarray:
        leased = self._leased[slot]() if slot in self._leased else None
        return np.frombuffer(self._map, np.uint8, SLOT_SIZE, slot * SLOT_SIZE) if leased is None else leased

    def locate(self, array: np.ndarray) -> tuple[int, int] | None:
        """The slot and offset at which an array starts, if it lies here."""
        slot, offset = divmod(array.ctypes.data - self._address, SLOT_SIZE)
        return (slot, offset) if 0 <= slot < self._slots else None

    def wipe(self, slot: int) -> None:
        _wipe(self._map, slot, os.getpid())

    def unmap_pages(self) -> None:
        """Stop counting the slots against this process. Their contents stay."""
        self._map.madvise(mmap.MADV_DONTNEED)

    def close(self) -> None:
        """Give back all memory but the slots still in use. Those go with their last view."""
        os.close(self.descriptor)
        for slot in range(self._slots):
            wipe = partial(_wipe, self._map, slot, os.getpid())
            if slot in self._leased and (memory := self._leased[slot]()) is not None:
                weakref.finalize(memory, wipe).atexit = False
            else:
                wipe()
        with suppress(BufferError):
            self._map.close()
        del self._map  # so that it goes with the last view, even if a traceback keeps this object


def _wipe(memory: mmap.mmap, slot: int, owner: int) -> None:
    if os.getpid() == owner:  # a fork must not wipe what its parent still uses
        with suppress(OSError, ValueError):
            memory.madvise(mmap.MADV_REMOVE, slot * SLOT_SIZE, SLOT_SIZE)
