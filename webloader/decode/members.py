"""Choose the decoder for a member by its extension."""

from __future__ import annotations

import io
import json
import pickle
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from typing import Any

import msgpack
import numpy as np

from ..storage.compression import detect, inflate
from ..tar.fields import extension, is_image, member_type
from . import images
from .arrays import NEEDS_PICKLE, array_decoder
from .collate import for_user
from .crops import fusable

Decoder = Callable[[bytes], Any]

MAX_MEMBER_SIZE = 2 << 30  # a long video
MAX_PIXELS = 1 << 28  # above the 200 megapixels of the largest phone cameras
DECODER_NAMES = (*images.MODES, "raw", "bytes")

_INFLATED_UNCHECKED = 1 << 26


@dataclass(frozen=True)
class Codecs:
    mode: str | None  # for images; None leaves every member as bytes
    overrides: Mapping[str, str | Decoder]
    allow_pickle: bool = False
    max_member_size: int = MAX_MEMBER_SIZE
    max_pixels: int = MAX_PIXELS

    def decoder(self, field: str, transforms: Sequence[Callable[[Any], Any]] = ()) -> Decoder:
        """The function from a member's bytes to its value, with `transforms` applied in turn."""
        choice = self.overrides.get(field) or self.overrides.get(extension(field))
        if choice is None and is_image(field):
            choice = self.mode
        decode: Decoder
        if callable(choice):
            decode = choice
        elif choice in (None, "bytes"):
            decode = self._by_type(field) if choice is None and self.mode else bytes
        else:
            assert choice is not None
            crop = fusable(transforms[0]) if transforms and choice in images.ARRAY_MODES else None
            decode = partial(images.decode_image, choice, self.max_pixels, crop)
            transforms = transforms[1:] if crop else transforms
        if field.endswith(".gz") and (self.mode or choice):
            decode = _chain(partial(_gunzip, self.max_member_size), decode)
        return reduce(_chain, [for_user, *transforms], decode) if transforms else decode

    def shape(self, field: str, data: bytes) -> tuple[int, ...]:
        """An image's height and width, or an array's shape, from the header at the start of `data`."""
        return tuple(self.decoder(field)(data).shape[: 2 if is_image(field) else None])

    def _by_type(self, field: str) -> Decoder:
        decoders: dict[str | None, Decoder] = {
            "integer": _integer,
            "text": _text,
            "json": json.loads,
            "msgpack": partial(msgpack.unpackb, strict_map_key=False),
            "npy": array_decoder(self.allow_pickle),
            "npz": partial(_npz, self.allow_pickle, self.max_member_size),
            "torch": partial(_tensors, self.max_member_size),
            "pickle": pickle.loads if self.allow_pickle else _refuse_pickle,
            None: bytes,
        }
        return decoders[member_type(field)]


def _chain(first: Decoder, second: Callable[[Any], Any]) -> Decoder:
    return lambda data: second(first(data))


def _text(data: bytes) -> str:
    return data.decode("utf-8-sig")


@lru_cache(1 << 15)  # labels repeat, and a look-up is cheaper than a call
def _integer(data: bytes) -> int:
    try:
        return int(data.removeprefix(b"\xef\xbb\xbf"))
    except ValueError:
        raise ValueError(f"{data[:40]!r} is not a whole number. For other labels, set decoders") from None


def _refuse_pickle(data: bytes) -> None:
    raise ValueError(NEEDS_PICKLE)


def _too_large(limit: int) -> ValueError:
    return ValueError(f"it inflates to more than max_member_size={limit:,} bytes. Raise that")


def _gunzip(limit: int, data: bytes) -> bytes:
    if detect(data[:2]) != "gzip":
        raise ValueError(f"not gzip data: it starts with {data[:16]!r}")
    # A large member is measured before any of it is kept, so a bomb costs no memory.
    kept, size = [], 0
    for chunk in inflate([data], "gzip"):
        size += len(chunk)
        if size > limit:
            raise _too_large(limit)
        if size <= _INFLATED_UNCHECKED:
            kept.append(chunk)
    return b"".join(kept if size <= _INFLATED_UNCHECKED else inflate([data], "gzip"))


def _open_zip(limit: int, data: bytes) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(io.BytesIO(data))
    if sum(entry.file_size for entry in archive.infolist()) > limit:
        raise _too_large(limit)
    return archive


def _npz(allow_pickle: bool, limit: int, data: bytes) -> dict[str, np.ndarray]:
    with _open_zip(limit, data) as archive:
        arrays = {name: array_decoder(allow_pickle)(archive.read(name)) for name in archive.namelist()}
    return {name.removesuffix(".npy"): for_user(array) for name, array in arrays.items()}


def _tensors(limit: int, data: bytes) -> Any:
    import torch

    if data[:2] == b"PK":
        _open_zip(limit, data).close()
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
