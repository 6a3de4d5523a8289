"""The decoders with which the commands look at audio and video."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from ..decode.audio import Audio
from ..decode.video import Video
from ..errors import LoaderError

_AUDIO = "wav flac mp3 ogg oga opus m4a".split()
_VIDEO = "mp4 m4v mov webm mkv".split()

SUGGESTED = dict.fromkeys(_AUDIO, "Audio(16_000)") | dict.fromkeys(_VIDEO, "Video(8)")


def media_decoders(frames: int) -> dict[str, Any]:
    """By extension, as far as their extras are installed."""
    decoders: dict[str, Any] = {}
    with suppress(LoaderError):
        decoders |= dict.fromkeys(_AUDIO, Audio())
    with suppress(LoaderError):
        decoders |= dict.fromkeys(_VIDEO, Video(frames))
    return decoders
