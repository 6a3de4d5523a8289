"""Messages between processes: msgpack, with large arrays in the arena or in frames of their own."""

from __future__ import annotations

import math
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np
from numpy.typing import DTypeLike

from .arena import SLOT_SIZE, Arena
from .parcels import ALIGNMENT, LARGE
from .pickling import dumps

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
