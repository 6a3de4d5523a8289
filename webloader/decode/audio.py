"""`Audio`: sound as samples, by libsndfile, or for the track of a video by FFmpeg."""

from __future__ import annotations

import io
import math
import re
import struct
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from ..common import checks
from .video import CUT, OVERRUN, check_installed, container_seconds, is_container, open_container

MAX_SAMPLES = 1 << 29  # of all channels, before and after resampling: 2 GiB, or over nine hours of mono at 16 kHz

_MP3_LEAD = 1 << 15  # samples; an MP3 frame borrows bits from those before it, so the first after a seek are silent
_UNKNOWN_LENGTH = 1 << 62  # and more, as libsndfile gives it
_JITTER = 0.02  # seconds by which a packet's time may be off, since containers round them
_XING = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", re.DOTALL).search  # with its count of bytes
_LAST_TAG = 128  # bytes of ID3v1
# By a file's first bytes, where its header has the numbers that add up to its size, give or take that header.
_STATED_SIZES = {
    b"RF64": "<20xQ",
    b"riff": "<16xQ",
    b"RIFX": ">4xI",
    b"FORM": ">4xI",
    b".snd": ">4xII",
    b"dns.": "<4xII",
}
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
        samples, rate = (_track if is_container(data) else _sound)(data, self.rate, TimeRange(offset, duration))
        if not samples.size:
            raise ValueError("it holds no sound")
        if self.mono:  # a product is many times quicker than a mean over so short an axis
            channels = samples.shape[1]
            samples = samples[:, 0] if channels == 1 else samples @ np.full(channels, 1 / channels, np.float32)
        if self.rate not in (None, rate):
            import soxr

            samples = soxr.resample(samples, rate, self.rate)
        return np.ascontiguousarray(samples.T)


class TimeRange(NamedTuple):
    offset: float = 0
    duration: float | None = None

    def within(self, frames: int, rate: int) -> range:
        start = round(self.offset * rate)
        stop = frames if self.duration is None else start + round(self.duration * rate)
        if max(start, stop - OVERRUN * rate) > frames:
            raise ValueError(
                f"it ends at {frames / rate:.2f} s, and is asked for as far as {max(start, stop) / rate:.2f} s"
            )
        return range(start, min(stop, frames))


def seconds(data: bytes) -> float:
    """Of audio or video, from its header."""
    if is_container(data):
        return container_seconds(data)
    with _opened(data) as file:
        is_stated = _states_its_length(file, data) and len(_ogg_streams(data)) < 2
        return float((file.frames if is_stated else len(_sound(data, None, TimeRange())[0])) / file.samplerate)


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


def _sound(data: bytes, target: int | None, stretch: TimeRange) -> tuple[np.ndarray, int]:
    with _opened(data) as file:
        if not _states_its_length(file, data):
            return _track(data, target, stretch)
        if len(streams := _ogg_streams(data)) > 1:
            return _chained(streams, target, stretch)
        wanted = stretch.within(file.frames, file.samplerate)
        _check_length(len(wanted), file.channels, file.samplerate, target)
        lead = min(wanted.start, _MP3_LEAD if file.format == "MP3" else 0)
        if wanted.start > lead:
            file.seek(wanted.start - lead)
        samples = file.read(lead + len(wanted), dtype="float32", always_2d=True)[lead:]
        if len(samples) < len(wanted):
            raise ValueError(f"{CUT}, or damaged: it gives {len(samples):,} of {len(wanted):,} samples")
        return samples, file.samplerate


def _chained(streams: list[bytes], target: int | None, stretch: TimeRange) -> tuple[np.ndarray, int]:
    parts, forms, frames = [], set(), 0
    for stream in streams:
        samples, rate = _sound(stream, target, TimeRange())
        parts.append(samples)
        forms.add((rate, samples.shape[1]))
        _check_length(frames := frames + len(samples), samples.shape[1], rate, target)
    if len(forms) > 1:
        raise ValueError("it chains streams that differ in rate or channels. Split it")
    wanted = stretch.within(frames, rate)
    return np.concatenate(parts)[wanted.start : wanted.stop], rate


def _track(data: bytes, target: int | None, stretch: TimeRange) -> tuple[np.ndarray, int]:
    """Where the track starts late or has a gap, there is silence, so that a time is the video's own."""
    with open_container(data) as container:
        import av

        if (stream := container.streams.best("audio")) is None:
            raise ValueError("it has no sound track")
        codec = stream.codec_context
        _check_length((container.duration or 0) * codec.rate // 10**6, codec.channels, codec.rate, target)
        to_float, start = av.AudioResampler("flt"), (container.start_time or 0) / 1e6
        parts: list[np.ndarray] = []
        frames = rate = 0
        for frame in (own for decoded in _decoded(container, stream) for own in to_float.resample(decoded)):
            samples, rate = frame.to_ndarray().reshape(frame.samples, -1), frame.rate
            gap = 0 if frame.time is None else round((frame.time - start) * rate) - frames
            gap *= gap > _JITTER * rate
            _check_length(frames := frames + gap + len(samples), samples.shape[1], rate, target)
            parts += [np.zeros((gap, samples.shape[1]), np.float32), samples]
        wanted = stretch.within(frames, rate) if frames else range(0)
        return np.concatenate(parts or [np.zeros((0, 1))])[wanted.start : wanted.stop], rate


def _decoded(container: Any, stream: Any) -> Iterator[Any]:
    for packet in container.demux(stream):
        # Where MP3s were joined, the second one's tag comes with its first frame, which holds no sound.
        if not (container.format.name == "mp3" and bytes(packet)[:3] in (b"ID3", b"TAG")):
            yield from packet.decode()


def _check_length(frames: int, channels: int, rate: int, target: int | None) -> None:
    if frames * channels * max((target or rate) / rate, 1) > MAX_SAMPLES:
        raise ValueError(
            f"its {frames / rate:,.0f} s have over {MAX_SAMPLES:,} samples, which is a fixed limit. Split it"
        )


def _states_its_length(file: Any, data: bytes) -> bool:
    """libsndfile reads no further than it reckons. For an MP3 that takes a Xing header which counts all the bytes."""
    if file.format != "MP3":
        return bool(file.frames < _UNKNOWN_LENGTH)  # unlike a FLAC that was written to a pipe
    tag = 10 + sum(byte << 7 * (3 - place) for place, byte in enumerate(data[6:10])) if data.startswith(b"ID3") else 0
    counted = _XING(data, tag, tag + 64)
    return counted is not None and len(data) <= tag + int.from_bytes(counted[1]) + _LAST_TAG


def _ogg_streams(data: bytes) -> list[bytes]:
    """Those that follow each other, as in a radio recording. One that is not whole is left out."""
    streams, start, at, unended = [], 0, 0, 0
    while data[at : at + 4] == b"OggS" and at + 27 <= len(data):
        flags, segments = data[at + 5], data[at + 26]
        unended += bool(flags & 2) - bool(flags & 4)
        at += 27 + segments + sum(data[at + 27 : at + 27 + segments])
        if not unended and at <= len(data):
            streams.append(data[start:at])
            start = at
    return streams


def _is_cut(data: bytes) -> bool:
    """libsndfile reads most formats as far as they go."""
    if data.startswith(b"OggS"):
        return data.startswith(b"Ogg", sum(map(len, _ogg_streams(data))))
    if data.startswith((b"RIFF", b"caff")):
        at, chunk, padding = (12, struct.Struct("<4sI"), 2) if data[0] == ord("R") else (8, struct.Struct(">4sQ"), 1)
        while at + chunk.size <= len(data):
            name, size = chunk.unpack_from(data, at)
            at += chunk.size + size
            if name == b"data":
                return size not in _STREAMED and len(data) < at < _UNKNOWN_LENGTH
            at += size % padding
        return True
    if data.startswith(b"NIST_1A"):
        sizes = re.findall(rb"(?:sample_count|channel_count|sample_n_bytes) -\w+ (\d{1,18})", data[:1024])
        return b"shorten" not in data[:1024] and 1024 + math.prod(map(int, sizes)) > len(data)
    if (layout := _STATED_SIZES.get(data[:4])) and len(data) >= struct.calcsize(layout):
        stated = struct.unpack_from(layout, data)
        return stated[-1] not in _STREAMED and len(data) < sum(stated) < _UNKNOWN_LENGTH
    return False
