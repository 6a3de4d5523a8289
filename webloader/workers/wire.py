"""Messages between processes: msgpack, with large arrays in the arena or in frames of their own."""

from __future__ import annotations

import ctypes
import io
import math
import operator
import pickle
import pkgutil
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import msgpack
import numpy as np
from numpy.typing import DTypeLike

from .arena import SLOT_SIZE, Arena
from .holdings import global_name

_ARRAY, _TENSOR, _TUPLE, _PICKLE = range(101, 105)


class Serializer:
    """Packs one message. Given a slot, it offers that memory for results to be built in."""

    def __init__(self, arena: Arena | None = None, slot: int | None = None) -> None:
        self._arena, self._slot = arena, slot
        self._used = 0
        self._frames: list[Any] = []

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        shared = self._in_slot(shape, np.dtype(dtype))
        return np.empty(shape, dtype) if shared is None else shared

    def serialize(self, value: Any) -> list[Any]:
        self._frames = []
        return [self._pack(value), *self._frames]

    def _in_slot(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | None:
        size = math.prod(shape) * dtype.itemsize
        if self._arena is None or self._slot is None or dtype.hasobject or not LARGE <= size <= SLOT_SIZE - self._used:
            return None
        offset, self._used = self._used, self._used + size + -size % ALIGNMENT
        return np.ndarray(shape, dtype, self._arena.memory(self._slot), offset)

    def _pack(self, value: Any) -> bytes:
        packer = msgpack.Packer(default=self._extend, strict_types=True, unicode_errors="surrogatepass", buf_size=1024)
        packed: bytes = packer.pack(value)
        return packed

    def _extend(self, value: Any) -> Any:
        kind = type(value)
        if kind is tuple:
            return msgpack.ExtType(_TUPLE, self._pack(list(value)))
        if kind is np.ndarray and value.dtype.kind in "biufc":
            return msgpack.ExtType(_ARRAY, self._pack(self._describe(value)))
        torch = sys.modules.get("torch")
        if torch and kind is torch.Tensor and value.is_cpu and value.layout == torch.strided and not value.is_quantized:
            raw = value.detach().resolve_conj().contiguous().reshape(-1).view(torch.uint8).numpy()
            return msgpack.ExtType(_TENSOR, self._pack([str(value.dtype)[6:], list(value.shape), raw]))
        return msgpack.ExtType(_PICKLE, dumps(value))

    def _describe(self, array: np.ndarray) -> list[Any]:
        """Type, shape, strides and whereabouts: the bytes themselves, a frame, or a slot and offset."""
        head = [array.dtype.str, list(array.shape)]
        if array.nbytes < LARGE:
            return [*head, None, array.tobytes()]
        place = self._arena.locate(array) if self._arena else None
        # A worker may name its own slot only. Any other can be reused before the parent looks.
        if place is not None and self._slot in (None, place[0]) and min(array.strides) >= 0:
            return [*head, list(array.strides), list(place)]
        shared = self._in_slot(array.shape, array.dtype)
        if shared is not None:
            shared[...] = array
            return self._describe(shared)
        self._frames.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        return [*head, None, len(self._frames)]


def deserialize(frames: Sequence[Any], arena: Arena | None = None) -> Any:
    return _Deserializer(frames, arena).deserialize(frames[0])


class _Deserializer:
    def __init__(self, frames: Sequence[Any], arena: Arena | None) -> None:
        self._frames, self._arena = frames, arena

    def deserialize(self, data: Any) -> Any:
        return msgpack.unpackb(data, ext_hook=self._extension, strict_map_key=False, unicode_errors="surrogatepass")

    def _extension(self, code: int, data: bytes) -> Any:
        if code == _TUPLE:
            return tuple(self.deserialize(data))
        if code == _ARRAY:
            return self._array(*self.deserialize(data))
        if code == _TENSOR:
            return _tensor(*self.deserialize(data))
        return pickle.loads(data) if code == _PICKLE else msgpack.ExtType(code, data)

    def _array(self, dtype: str, shape: list[int], strides: list[int] | None, where: Any) -> np.ndarray:
        if isinstance(where, bytes):
            return np.ndarray(shape, dtype, where).copy()
        if isinstance(where, int):
            return np.ndarray(shape, dtype, self._frames[where], 0, strides)
        assert self._arena is not None
        return np.ndarray(shape, dtype, self._arena.memory(where[0]), where[1], strides)


def _tensor(dtype: str, shape: list[int], raw: np.ndarray) -> Any:
    import torch

    if not raw.size:
        return torch.empty(shape, dtype=getattr(torch, dtype))
    return torch.from_numpy(raw).view(getattr(torch, dtype)).reshape(shape)


# Several buffers as one value, which the parent can pass on without looking at any of them.

LARGE = 1 << 15  # smaller arrays are copied, so that keeping the labels does not pin the images' slot
ALIGNMENT = 64

_TRIM_STEP = 1 << 26


def wrap(buffers: list[Any], allocate: Callable[..., np.ndarray]) -> bytes | np.ndarray:
    """Large parcels are arrays, so that the arena carries them. The list is emptied as its buffers are copied."""
    sizes = [len(buffers), *map(len, buffers)]
    buffers.insert(0, np.array(sizes, np.int64).tobytes())
    starts = _starts([len(buffer) for buffer in buffers])
    parcel = allocate((trimmed := starts.pop(),), np.uint8)
    while buffers:
        start = starts.pop()
        parcel.data[start : start + len(buffers[-1])] = buffers[-1]
        buffers.pop()
        if trimmed - start > _TRIM_STEP:  # or glibc would keep a second copy's worth of freed memory
            trimmed = start
            getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return parcel if len(parcel) >= LARGE else parcel.tobytes()


def unwrap(parcel: Any) -> list[memoryview]:
    view = memoryview(parcel)
    header = 8 + 8 * view[:8].cast("q")[0]
    sizes = view[8:header].cast("q").tolist()
    return [view[start : start + size] for start, size in zip(_starts([header, *sizes])[1:], sizes, strict=False)]


def _starts(sizes: list[int]) -> list[int]:
    starts = [0]
    for size in sizes:
        starts.append(starts[-1] + size + -size % ALIGNMENT)
    return starts


# Pickle functions and values for another interpreter.


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    largest: int | None = None

    def reducer_override(self, value: Any) -> Any:
        # An array is refused before it is copied, which for one that is mapped from a file would read all of it.
        if self.largest and hasattr(type(value), "nbytes") and value.nbytes > self.largest:
            raise OverflowError
        # After `from random import uniform`, a function would carry a private copy of the
        # global generator, which seeding misses. Send its name instead.
        if name := global_name(value):
            return pkgutil.resolve_name, (name,)
        if isinstance(value, types.MethodType) and global_name(value.__self__):
            return operator.attrgetter(value.__name__), (value.__self__,)
        return super().reducer_override(value)


class _BoundedFile(io.BytesIO):
    largest = 0

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self.largest:
            raise OverflowError
        return super().write(data)


def dumps(value: Any, largest: int | None = None) -> bytes:
    """Raises OverflowError if it takes more than `largest` bytes."""
    file: Any = _BoundedFile() if largest else io.BytesIO()
    pickler = _Pickler(file)
    file.largest = pickler.largest = largest
    pickler.dump(value)
    pickled: bytes = file.getvalue()
    return pickled


# A job whose tasks and results pass unopened through a process that cannot import what they hold.


class RelayedJob:
    """Its tasks and results are frames. It is opened where it is unpickled."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __getstate__(self) -> bytes:
        return self._pickled

    def __setstate__(self, pickled: bytes) -> None:
        self._job = pickle.loads(pickled)

    def __call__(self, frames: list[Any], allocate: Any, mark: Callable[[int], None]) -> list[Any]:
        serializer = _LayoutKeeper(allocate)
        return serializer.serialize(self._job(deserialize(frames), serializer.allocate, mark))

    def close(self) -> None:
        if hasattr(self._job, "close"):
            self._job.close()


class _LayoutKeeper(Serializer):
    """A batch that was laid out channels first arrives so, as it does through the arena."""

    def __init__(self, allocate: Callable[[tuple[int, ...], DTypeLike], np.ndarray]) -> None:
        super().__init__()
        self._allocate = allocate
        self._allocated: dict[int, np.ndarray] = {}  # by address

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        array = self._allocate(shape, dtype)
        self._allocated[array.ctypes.data] = array
        return array

    def _describe(self, array: np.ndarray) -> list[Any]:
        whole = self._allocated.get(array.ctypes.data)
        if whole is None or not LARGE <= array.nbytes == whole.nbytes:
            return super()._describe(array)
        return [array.dtype.str, list(array.shape), list(array.strides), super()._describe(whole)[-1]]
