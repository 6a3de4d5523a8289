"""Choose the decoder for a member by its extension."""

from __future__ import annotations

import io
import json
import pickle
import warnings
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial, reduce
from typing import Any

import msgpack
import numpy as np

from ..samples.fields import extension, is_class, is_image, member_type, whole_number
from ..samples.table import MEMBERS, PARSED, PICKLED, PROBLEM, TEXT, is_member
from ..storage.access import Unreadable
from ..storage.compression import detect, inflate
from . import images
from .arrays import NEEDS_PICKLE, NPY_SIGNATURE, array_decoder, decode_tenbin, npy_shape
from .collate import for_user
from .crops import Crop, fusable
from .images import image_shape
from .video import Video, decode_clip

Decoder = Callable[[bytes], Any]

MAX_MEMBER_SIZE = 2 << 30  # a long video
MAX_PIXELS = 1 << 28  # above the 200 megapixels of the largest phone cameras
DECODER_NAMES = (*images.MODES, "raw", "bytes", "text", "json", "ten")

_INFLATED_UNCHECKED = 1 << 26
_USUAL_HEADER = 1 << 12


@dataclass(frozen=True)
class Codecs:
    mode: str | None  # for images; None leaves every member as bytes
    overrides: Mapping[str, str | Decoder]
    allow_pickle: bool = False
    max_member_size: int = MAX_MEMBER_SIZE
    max_pixels: int = MAX_PIXELS

    def choice(self, field: str, coding: str = "") -> str | Decoder | None:
        """A member's decoder or its name. None if the loader decodes nothing."""
        name = field + coding
        choice = self.overrides.get(field) or self.overrides.get(extension(name))
        if choice is None and self.mode:
            return self.mode if is_image(name) else member_type(name) or "bytes"
        return choice

    def decoder(self, field: str, transforms: Sequence[Callable[[Any], Any]] = (), coding: str = "") -> Decoder:
        """The function from a cell to its value, with `transforms` applied in turn."""
        choice = self.choice(field, coding)
        decode: Decoder
        if not is_member(coding):
            decode = self._of_value(field, coding)
        elif type(choice) is Video and transforms and (crop := fusable(transforms[0])):
            decode, transforms = partial(decode_clip, choice, crop), transforms[1:]
        elif callable(choice):
            decode = choice
        elif choice in (*images.MODES, "raw"):
            crop = fusable(transforms[0]) if transforms else None
            if choice == "PIL":
                decode = partial(images.decode_pil, field, self.max_pixels, crop)
            elif choice == "raw":
                decode = partial(_raw, self.max_pixels, crop)
            else:
                decode = partial(images.decode_array, choice, self.max_pixels, crop)
            transforms = transforms[1:] if crop else transforms
        else:
            decode = self._named(choice or "bytes")
        if field.endswith(".gz") and choice and not coding:
            decode = _chain(partial(_gunzip, self.max_member_size), decode)
        return reduce(_chain, [for_user, *transforms], decode) if transforms else decode

    def _of_value(self, field: str, coding: str) -> Decoder:
        """A value stays what it is, but text goes to a decoder that names its very field."""
        if coding == MEMBERS:
            decoders = cache(partial(self.decoder, field, ()))
            return lambda data: [member and for_user(decoders(own)(member)) for own, member in pickle.loads(data)]
        decode = _OF_VALUES.get(coding) or partial(np.frombuffer, dtype=coding)
        if field in self.overrides:
            member = self.decoder(field)
            return _chain(decode, lambda value: member(value.encode()) if type(value) is str else value)
        return _chain(decode, whole_number) if is_class(field) else decode

    @property
    def clips(self) -> frozenset[str]:
        """The fields and extensions that `Video` decodes."""
        return frozenset(name for name, choice in self.overrides.items() if isinstance(choice, Video))

    def has_decoder(self, field: str) -> bool:
        """Whether the user or its extension says what a field holds."""
        return field in self.overrides or extension(field) in self.overrides or member_type(field) is not None

    def shape(self, field: str, data: bytes) -> tuple[int, ...]:
        """An image's height and width, or an array's shape, from its header, whatever its decoder is.

        `data` may be only the start of the member. If that is too little this raises, and never guesses.
        """
        if not field.endswith(".gz"):
            return _shape(data)
        with suppress(ValueError, OSError, Unreadable):
            return _shape(next(inflate([data[:_USUAL_HEADER]], "gzip"), b""))
        return _shape(_gunzip(self.max_member_size, data))

    def _named(self, name: str) -> Decoder:
        decoders: dict[str, Decoder] = {
            "bytes": bytes,
            "integer": decode_integer,
            "text": _text,
            "json": json.loads,
            "msgpack": partial(msgpack.unpackb, strict_map_key=False),
            "npy": array_decoder(self.allow_pickle),
            "npz": partial(_npz, self.allow_pickle, self.max_member_size),
            "ten": decode_tenbin,
            "torch": partial(_tensors, self.allow_pickle, self.max_member_size),
            "pickle": pickle.loads if self.allow_pickle else _refuse_pickle,
        }
        return decoders[name]


def _raise_problem(data: bytes) -> None:
    raise ValueError(data.decode())


_OF_VALUES: dict[str, Decoder] = {
    PICKLED: pickle.loads,
    TEXT: bytes.decode,
    PARSED: lambda value: value,
    PROBLEM: _raise_problem,
}


def _shape(data: bytes) -> tuple[int, ...]:
    return npy_shape(data) if data.startswith(NPY_SIGNATURE) else image_shape(data)


def _raw(max_pixels: int, crop: Crop | None, data: bytes) -> np.ndarray:
    from .raw import decode_raw  # which imports Pillow

    return decode_raw(max_pixels, crop, data)


def _chain(first: Decoder, second: Callable[[Any], Any]) -> Decoder:
    return lambda data: second(first(data))


def _text(data: bytes) -> str:
    return data.decode("utf-8-sig")


@lru_cache(1 << 15)  # labels repeat, and a look-up is cheaper than a call
def decode_integer(data: bytes) -> int:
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


def _tensors(allow_pickle: bool, limit: int, data: bytes) -> Any:
    import torch

    if data[:2] == b"PK":
        _open_zip(limit, data).close()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Validating sparse tensor")  # advice on the speed of large checkpoints
        try:
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=not allow_pickle)
        except pickle.UnpicklingError as error:
            if allow_pickle:
                raise
            raise ValueError(f"torch refuses it with weights_only, and {NEEDS_PICKLE}") from error
