"""`Audio`: sound as samples, by libsndfile, or for the track of a video by FFmpeg."""

from __future__ import annotations

import io
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from ..common import checks
from .containers import CUT, check_installed, container_seconds, is_container, open_container

MAX_SAMPLES = 1 << 29  # of all channels, before and after resampling: 2 GiB, or over nine hours of mono at 16 kHz

_OVERRUN = 0.1  # seconds by which a stretch may pass the end, since manifests round their times
_MP3_LEAD = 1 << 15  # samples; an MP3 frame borrows bits from those before it, so the first after a seek are silent
_UNKNOWN_LENGTH = 1 << 62  # and more, as libsndfile gives it
_STREAMED = (0, 0x7FFFF000, 0x7FFFFFFF, 0xFFFFFFFF)  # what programs that write to a pipe give as a WAV's size


@dataclass(frozen=True)
class Audio:
    """A decoder that gives `float32` samples at `rate`, or at the file's own: T of them, or C×T without `mono`."""

    rate: int | None = None
    _: KW_ONLY
    mono: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "rate", checks.whole_or_none("rate", self.rate))
        checks.flag("mono", self.mono)
        check_installed("Audio", "audio", "soundfile", "soxr")

    def __call__(self, data: bytes, offset: float = 0, duration: float | None = None) -> np.ndarray:
        """All of the sound, or `duration` seconds from `offset` on."""
        if offset < 0 or (duration is not None and duration <= 0):
            raise ValueError(f"no stretch of sound has the offset {offset} and the duration {duration}")
        samples, rate = (_track if is_container(data) else _sound)(data, self.rate, _Stretch(offset, duration))
        if not samples.size:
            raise ValueError("it holds no sound")
        if self.mono:  # a product is many times quicker than a mean over so short an axis
            channels = samples.shape[1]
            samples = samples[:, 0] if channels == 1 else samples @ np.full(channels, 1 / channels, np.float32)
        if self.rate not in (None, rate):
            import soxr

            samples = soxr.resample(samples, rate, self.rate)
        return np.ascontiguousarray(samples.T)


class _Stretch(NamedTuple):
    offset: float = 0
    duration: float | None = None

    def within(self, frames: int, rate: int) -> range:
        start = round(self.offset * rate)
        stop = frames if self.duration is None else start + round(self.duration * rate)
        if max(start, stop - _OVERRUN * rate) > frames:
            raise ValueError(
                f"it ends at {frames / rate:.2f} s, and is asked for as far as {max(start, stop) / rate:.2f} s"
            )
        return range(start, min(stop, frames))


def seconds(data: bytes) -> float:
    """Of audio or video, from its header."""
    if is_container(data):
        return container_seconds(data)
    with _opened(data) as file:
        frames = file.frames if file.frames < _UNKNOWN_LENGTH else len(_sound(data, None, _Stretch())[0])
        return float(frames / file.samplerate)


def _opened(data: bytes) -> Any:
    if not data:
        raise ValueError("the file is empty")
    if _is_cut(data):
        raise ValueError(CUT)
    check_installed("Reading audio", "audio", "soundfile")
    import soundfile

    try:
        return soundfile.SoundFile(io.BytesIO(data))
    except soundfile.LibsndfileError as error:
        raise ValueError(
            f"it is no audio that can be read ({error.error_string}): it starts with {data[:16]!r}"
        ) from None


def _sound(data: bytes, target: int | None, stretch: _Stretch) -> tuple[np.ndarray, int]:
    with _opened(data) as file:
        if file.frames >= _UNKNOWN_LENGTH:  # a FLAC that was written to a pipe, in which libsndfile cannot seek
            return _track(data, target, stretch)
        wanted = stretch.within(file.frames, file.samplerate)
        _check_length(len(wanted), file.channels, file.samplerate, target)
        lead = min(wanted.start, _MP3_LEAD if file.format == "MP3" else 0)
        if wanted.start > lead:
            file.seek(wanted.start - lead)
        samples = file.read(lead + len(wanted), dtype="float32", always_2d=True)[lead:]
        # An MP3 without a Xing or Info header has only an estimate of its length.
        is_estimate = file.format == "MP3" and not _has_frame_count(data)
        if len(samples) < len(wanted) and not is_estimate:
            raise ValueError(f"{CUT}, or damaged: it gives {len(samples):,} of {len(wanted):,} samples")
        return samples, file.samplerate


def _track(data: bytes, target: int | None, stretch: _Stretch) -> tuple[np.ndarray, int]:
    with open_container(data) as container:
        import av

        if not container.streams.audio:
            raise ValueError("it has no sound track")
        stream = container.streams.audio[0]
        _check_length((container.duration or 0) * stream.rate // 10**6, stream.channels, stream.rate, target)
        to_float, parts, frames, rate = av.AudioResampler("flt"), [np.zeros((0, stream.channels), np.float32)], 0, 0
        for decoded in container.decode(stream):
            for frame in to_float.resample(decoded):
                parts.append(frame.to_ndarray().reshape(frame.samples, -1))
                frames, rate = frames + frame.samples, frame.rate
                _check_length(frames, parts[-1].shape[1], rate, target)
        wanted = stretch.within(frames, rate) if frames else range(0)
        return np.concatenate(parts[1:] or parts)[wanted.start : wanted.stop], rate


def _check_length(frames: int, channels: int, rate: int, target: int | None) -> None:
    if frames * channels * max((target or rate) / rate, 1) > MAX_SAMPLES:
        raise ValueError(
            f"its {frames / rate:,.0f} s have over {MAX_SAMPLES:,} samples, which is a fixed limit. Split it"
        )


def _has_frame_count(data: bytes) -> bool:
    tag = 10 + sum(byte << 7 * (3 - place) for place, byte in enumerate(data[6:10])) if data.startswith(b"ID3") else 0
    return any(name in data[tag : tag + 64] for name in (b"Xing", b"Info"))


def _is_cut(data: bytes) -> bool:
    """libsndfile reads WAV and Ogg as far as they go."""
    if data.startswith(b"RIFF"):
        at = 12
        while at + 8 <= len(data):
            size = int.from_bytes(data[at + 4 : at + 8], "little")
            if data[at : at + 4] == b"data":
                return size not in _STREAMED and at + 8 + size > len(data)
            at += 8 + size + size % 2
        return True
    if data.startswith(b"OggS"):
        at, ended = 0, False
        while data[at : at + 4] == b"OggS" and at + 27 <= len(data):
            ended, segments = bool(data[at + 5] & 4), data[at + 26]
            at += 27 + segments + sum(data[at + 27 : at + 27 + segments])
        return at > len(data) or not ended
    return False
