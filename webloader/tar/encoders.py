"""Encode a value as its field's extension says, so that the loader reads the same value back."""

from __future__ import annotations

import gzip
import io
import json
import operator
import pickle
import zipfile
from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np
from PIL import Image

from .fields import extension, member_type

_PILLOW_FORMATS = {"jpg": "JPEG", "tif": "TIFF", "pgm": "PPM", "pbm": "PPM", "img": "PNG", "image": "PNG"}


def encode(field: str, value: Any) -> bytes:
    """Bytes are taken as already encoded. Under `.gz` they are compressed, unless they already are."""
    data = bytes(value) if isinstance(value, bytes | bytearray | memoryview) else _by_type(field, value)
    return gzip.compress(data, 6, mtime=0) if field.endswith(".gz") and data[:2] != b"\x1f\x8b" else data


def _by_type(field: str, value: Any) -> bytes:
    file = io.BytesIO()
    match member_type(field):
        case "image":
            kind = _PILLOW_FORMATS.get(extension(field), extension(field).upper())
            _image(field, value).save(file, kind, **({"quality": 95} if kind in ("JPEG", "WEBP") else {}))
        case "integer":
            file.write(b"%d" % (int(value) if isinstance(value, str) else operator.index(value)))
        case "json":
            file.write(json.dumps(value, ensure_ascii=False, default=_plain).encode())
        case "msgpack":
            file.write(msgpack.packb(value, default=_plain))
        case "npy":
            np.save(file, np.asarray(value), allow_pickle=False)
        case "npz" if isinstance(value, Mapping):
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in value.items():
                    archive.writestr(zipfile.ZipInfo(f"{name}.npy"), _by_type("npy", array))
        case "torch":
            import torch

            torch.save(value, file)
        case "pickle":
            pickle.dump(value, file, protocol=4)
        case "text" | None if isinstance(value, str):
            file.write(value.encode())
        case _:
            raise TypeError(f"field {field!r} cannot hold a {type(value).__name__}. Pass bytes, or rename it.")
    return file.getvalue()


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} cannot be written as JSON or msgpack.")
    return value.tolist()


def _image(field: str, value: Any) -> Image.Image:
    if isinstance(value, Image.Image):
        return value
    pixels = np.asarray(value)
    if pixels.dtype.kind == "f":
        if not 0 <= pixels.min() <= pixels.max() <= 1:
            raise ValueError(f"field {field!r} holds floats outside [0, 1]. Scale them, or use npy.")
        pixels = (pixels * 255).round().astype(np.uint8)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[:, :, 0]
    if pixels.dtype not in (np.uint8, np.uint16, np.bool_) or pixels.ndim not in (2, 3):
        raise TypeError(f"field {field!r} needs H×W or H×W×C uint8 or float, not {pixels.dtype} {pixels.shape}.")
    return Image.fromarray(pixels)
