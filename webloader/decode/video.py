"""`Video`: a few frames of a video, of which no more is decoded than those need."""

from __future__ import annotations

import importlib.util
import io
import math
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ..common import checks
from ..errors import missing_extra
from . import crops

MAX_FRAME_PIXELS = 1 << 26  # twice 8K
MAX_CLIP_PIXELS = 1 << 29  # before any crop, unless that leads the transforms

OVERRUN = 0.1  # seconds by which a stretch may pass the end, since manifests round their times
_ROUNDING = 0.0006  # seconds; Matroska keeps times in whole milliseconds
_INTRA = 1  # FFmpeg's type of a picture that needs no other


@dataclass(frozen=True)
class Video:
    """A decoder that gives `uint8` T×H×W×3: frames spread over the video, or `stride` apart."""

    frames: int
    _: KW_ONLY
    stride: int | None = None
    random: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "frames", checks.whole("frames", self.frames))
        object.__setattr__(self, "stride", checks.whole_or_none("stride", self.stride))
        if checks.flag("random", self.random) and self.stride is None:
            raise ValueError("random=True chooses where frames that are `stride` apart start. Pass a stride too.")
        check_installed("Video", "video", "av")

    def __call__(self, data: bytes, offset: float = 0, duration: float | None = None) -> np.ndarray:
        """Of all of the video, or of `duration` seconds from `offset` on."""
        if offset < 0 or (duration is not None and duration <= 0):
            raise ValueError(f"no stretch of video has the offset {offset} and the duration {duration}")
        return decode_clip(self, None, data, offset, duration)


def decode_clip(
    video: Video, crop: crops.Crop | None, data: bytes, offset: float = 0, duration: float | None = None
) -> np.ndarray:
    """With a crop, each frame is cut as it comes."""
    place = crops.generator.get().random() if video.random else 0.5

    def choose(times: Sequence[Any]) -> list[int]:
        first, stop = _between(times, tick, rate, offset, duration) if offset or duration else (0, len(times))
        return [first + number for number in _chosen(video, place, times[first:stop])]

    with open_container(data) as container:
        if not container.streams.video:
            raise ValueError("it has no video track")
        stream = container.streams.video[0]
        codec, tick, rate = stream.codec_context, float(stream.time_base or 0), float(stream.guessed_rate or 25)
        codec.thread_count = 1  # the other cores have workers of their own
        to_pixels = _Display(stream, crop, video.frames)
        packets = [packet for packet in container.demux(stream) if packet.size]
        if any(packet.is_corrupt for packet in packets):
            raise ValueError(CUT)
        times = sorted(packet.pts or 0 for packet in packets if not packet.is_discard)
        if _can_skip(container, packets, times):
            wanted = [times[number] for number in choose(times)]
            pictures = {frame.pts: to_pixels(frame) for frame in _only(codec, packets, sorted(set(wanted)))}
            if pictures.keys() == set(wanted):
                return np.stack([pictures[time] for time in wanted])
    # Packets tell which frames are likely to be wanted, and decoding them all which really are.
    likely: list[int] = []
    with suppress(ValueError):
        likely = choose(times)
    pictures, times = _in_turn(data, likely, to_pixels)
    if not times:
        raise ValueError("it has no frames")
    if not pictures.keys() >= set(wanted := choose(times)):
        pictures, _ = _in_turn(data, wanted, to_pixels)
    return np.stack([pictures[number] for number in wanted])


class _Display:
    """Turns frames into the pixels that a player shows, all of one size."""

    def __init__(self, stream: Any, crop: crops.Crop | None, frames: int) -> None:
        self._crop, self._frames_held = crop, 1 if crop else frames
        self._pixel_shape = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1
        self._size: dict[str, int] = {}  # the first frame's, since it may change on the way
        self._box: Any = None
        _check_size(stream.codec_context.width * stream.codec_context.height, self._frames_held)

    def __call__(self, frame: Any) -> np.ndarray:
        if frame.is_corrupt:
            raise ValueError("a frame is damaged")
        size = self._size = self._size or {"width": round(frame.width * self._pixel_shape), "height": frame.height}
        _check_size(max(frame.width * frame.height, size["width"] * size["height"]), self._frames_held)
        pixels: np.ndarray = frame.to_ndarray(format="rgb24", **size)
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
            a, b, _, c, d = np.frombuffer(matrix, np.int32, 5).tolist()  # x and y go to (ax + cy, bx + dy)
            if abs(b) > abs(a):
                pixels, a, d = pixels.swapaxes(0, 1), c, b
            pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
        if not self._crop:
            return pixels
        self._box = self._box or crops.plan(self._crop, *pixels.shape[:2])
        return crops.cut(self._crop, pixels, self._box)


def _check_size(pixels: int, frames: int) -> None:
    if pixels > MAX_FRAME_PIXELS or pixels * frames > MAX_CLIP_PIXELS:
        raise ValueError(
            f"its frames have {pixels:,} pixels. The fixed limits are {MAX_FRAME_PIXELS:,} for a frame, and "
            f"{MAX_CLIP_PIXELS:,} for a clip that no crop leads"
        )


def _between(times: Sequence[Any], tick: float, rate: float, offset: float, duration: float | None) -> tuple[int, int]:
    """The numbers of the frames that begin within a stretch, or else of the one that is shown all through it."""
    is_timed = tick and len(times) and _increase(times)
    seconds = (np.array(times, float) - times[0]) * tick if is_timed else np.arange(len(times)) / rate
    end, asked = seconds.max(initial=0) + 1 / rate, offset + (duration or 0)
    if offset >= end - _ROUNDING or asked > end + OVERRUN:
        raise ValueError(f"it ends at {end:.2f} s, and is asked for as far as {asked:.2f} s")
    first, stop = np.searchsorted(seconds + _ROUNDING, [offset, asked if duration else np.inf]).tolist()
    return (first, stop) if first < stop else (first - 1, first)


def _chosen(video: Video, place: float, times: Sequence[int | None]) -> list[int]:
    """The numbers of the frames. Spread ones are those nearest to equal steps in time, since the frame rate may vary.

    `place`, from 0 to 1, says where in the video those lie that are `stride` apart.
    """
    if video.stride is None and len(times) > video.frames:
        at = np.array(times, float) if _increase(times) else np.arange(len(times))  # AVI, for one, stores no times
        steps = np.linspace(at[0], at[-1], video.frames) if video.frames > 1 else [(at[0] + at[-1]) / 2]
        return [round(number) for number in np.interp(np.array(steps), at, range(len(times))).tolist()]
    stride = video.stride or 1
    spare = max(len(times) - (video.frames - 1) * stride - 1, 0)
    start = max(math.ceil(place * (spare + 1)) - 1, 0)
    return [min(start + number * stride, len(times) - 1) for number in range(video.frames)]


def _increase(times: Sequence[Any]) -> bool:
    return None not in times and all(earlier < later for earlier, later in pairwise(times))


def _in_turn(data: bytes, wanted: Collection[int], to_pixels: _Display) -> tuple[dict[int, np.ndarray], list[Any]]:
    """Decode every frame. Return the wanted ones by their numbers, and the times of all."""
    pictures, times, wanted = {}, [], set(wanted)
    with open_container(data) as container:
        container.streams.video[0].codec_context.thread_count = 1
        for number, frame in enumerate(container.decode(video=0)):
            times.append(frame.pts)
            if number in wanted:
                pictures[number] = to_pixels(frame)
    return pictures, times


def _can_skip(container: Any, packets: Sequence[Any], times: Sequence[int]) -> bool:
    """Whether each packet is known to be one frame, shown at the packet's time."""
    is_known = container.format.name.startswith(("mov", "matroska"))
    is_known = is_known and container.streams.video[0].codec_context.name in ("h264", "hevc", "vp9")
    if not (is_known and times and _increase(times)) or any(packet.pts is None for packet in packets):
        return False
    return bool(packets[0].is_keyframe and packets[0].pts <= times[0])


def _only(codec: Any, packets: Sequence[Any], wanted: Sequence[int]) -> Iterator[Any]:
    """The frames with these times, each decoded from the key frame before it. It gives up at any surprise."""
    keys = [number for number, packet in enumerate(packets) if packet.is_keyframe]
    key_times, place_of = [packets[key].pts for key in keys], {packet.pts: n for n, packet in enumerate(packets)}
    stretches: list[tuple[int, set[int]]] = []
    for time in wanted:
        first = keys[max(bisect_right(key_times, time) - 1, 0)]
        if stretches and first <= max(map(place_of.__getitem__, stretches[-1][1])) + 1:
            stretches[-1][1].add(time)
        else:
            stretches.append((first, {time}))
    for first, times in stretches:
        codec.flush_buffers()
        is_entered = not first
        for frame in _frames(codec, packets[first : max(map(place_of.__getitem__, times)) + 1], times):
            # Under intra-refresh, a packet that is marked as a key needs the frames before it.
            is_entered = is_entered or (frame.pts == packets[first].pts and frame.pict_type == _INTRA)
            if frame.pts in times and is_entered and not frame.is_corrupt:
                yield frame


def _frames(codec: Any, packets: Sequence[Any], wanted: set[int]) -> Iterator[Any]:
    from av import FFmpegError

    with suppress(FFmpegError):  # decoding them all will tell
        for packet in [*packets, None]:
            # In HEVC, frames of higher layers may need one that is marked as no reference.
            is_spare = codec.name == "h264" and packet is not None and packet.pts not in wanted
            codec.skip_frame = "NONREF" if is_spare else "DEFAULT"
            yield from codec.decode(packet)


# Open MP4, WebM and MKV with PyAV. FFmpeg plays a cut file as far as it goes, so sizes are checked first.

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
