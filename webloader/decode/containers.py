"""Open MP4, WebM and MKV with PyAV. FFmpeg plays a cut file as far as it goes, so sizes are checked first."""

from __future__ import annotations

import importlib.util
import io
from typing import Any

from ..errors import missing_extra

CUT = "the file is cut short"

_MATROSKA = b"\x1a\x45\xdf\xa3"
_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")
# No other format is tried, since some are playlists that would have FFmpeg open files and URLs.
_FORMATS = {"format_whitelist": "mov,matroska,webm,avi,mpegts,mpeg,flv,gif,flac,mp3"}


def check_installed(purpose: str, extra: str, *modules: str) -> None:
    """Without importing them, since only the workers need them."""
    if not all(map(importlib.util.find_spec, modules)):
        raise missing_extra(purpose, extra)


def is_container(data: bytes) -> bool:
    return data.startswith(_MATROSKA) or data[4:8] in _FIRST_BOXES or data[8:12] == b"AVI "


def open_container(data: bytes) -> Any:
    if not data:
        raise ValueError("the file is empty")
    if _declared_size(data) > len(data):
        raise ValueError(CUT)
    check_installed("Reading this file", "video", "av")
    import av

    # Before version 19, a tag that is not UTF-8 would be an error.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    return av.open(io.BytesIO(data), container_options=_FORMATS, **lenient)


def container_seconds(data: bytes) -> float:
    with open_container(data) as container:
        if container.duration is not None:
            return float(container.duration / 1e6)
        ends = [(p.pts + (p.duration or 0)) * p.time_base for p in container.demux() if p.pts is not None]
        return float(max(ends, default=0))  # a browser's recording does not say


def _declared_size(data: bytes) -> int:
    if data.startswith(_MATROSKA):
        return _end_of_elements(data)
    if data.startswith(b"RIFF"):
        return 8 + int.from_bytes(data[4:8], "little")
    end = 0
    while data[4:8] in _FIRST_BOXES and end + 8 <= len(data) and data[end + 4 : end + 8].isalpha():
        size = int.from_bytes(data[end : end + 4])
        size = int.from_bytes(data[end + 8 : end + 16]) if size == 1 else size
        if size < 8:  # it runs to the end, wherever that is
            return len(data)
        end += size
    return end


def _end_of_elements(data: bytes) -> int:
    """An element whose size is not known, as in a live recording, is entered instead."""
    end = 0
    while end < len(data) and data[end] >= 0x10:
        start = end + 9 - data[end].bit_length()  # of its size, after its ID
        if start >= len(data):
            return start + 1
        width = 9 - data[start].bit_length()
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(data[start : start + width]) & unknown
        end = start + width + (size if size != unknown else 0)
    return end
