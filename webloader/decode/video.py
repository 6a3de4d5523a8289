"""`Video`: a few frames of a video, of which no more is decoded than those need."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ..common import checks
from . import crops
from .containers import CUT, check_installed, open_container

MAX_FRAME_PIXELS = 1 << 26  # twice 8K
MAX_CLIP_PIXELS = 1 << 29  # before any crop, unless that leads the transforms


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

    def __call__(self, data: bytes) -> np.ndarray:
        return decode_clip(self, None, data)


def decode_clip(video: Video, crop: crops.Crop | None, data: bytes) -> np.ndarray:
    """With a crop, each frame is cut as it comes."""
    with open_container(data) as container:
        if not container.streams.video:
            raise ValueError("it has no video track")
        stream = container.streams.video[0]
        codec = stream.codec_context
        codec.thread_count = 1  # the other cores have workers of their own
        _check_size(codec.width * codec.height, 1 if crop else video.frames)
        packets = [packet for packet in container.demux(stream) if packet.size]
        if any(packet.is_corrupt for packet in packets):
            raise ValueError(CUT)
        if any(packet.pts is None for packet in packets):
            raise ValueError("its frames have no times. Store it as MP4, WebM or MKV")
        if not (times := sorted(packet.pts for packet in packets if not packet.is_discard)):
            raise ValueError("it has no frames")
        wanted = _chosen(video, times)
        pictures, box, size = {}, None, None
        for time, frame in _decoded(codec, packets, sorted(set(wanted))):
            size = size or {"width": frame.width, "height": frame.height}  # which may change on the way
            _check_size(frame.width * frame.height, 1 if crop else video.frames)
            pixels = np.rot90(frame.to_ndarray(format="rgb24", **size), round(frame.rotation / 90))
            if crop:
                box = box or crops.plan(crop, *pixels.shape[:2])
                pixels = crops.cut(crop, pixels, box)
            pictures[time] = pixels
    return np.stack([pictures[time] for time in wanted])


def _check_size(pixels: int, frames: int) -> None:
    if pixels > MAX_FRAME_PIXELS or pixels * frames > MAX_CLIP_PIXELS:
        raise ValueError(
            f"its frames have {pixels:,} pixels. The fixed limits are {MAX_FRAME_PIXELS:,} for a frame, and "
            f"{MAX_CLIP_PIXELS:,} for a clip that no crop leads"
        )


def _chosen(video: Video, times: Sequence[int]) -> list[int]:
    """Spread frames are those nearest to equal steps in time, since the frame rate may vary."""
    if video.stride is None and len(times) > video.frames:
        steps = np.linspace(times[0], times[-1], video.frames) if video.frames > 1 else [(times[0] + times[-1]) / 2]
        return [times[number] for number in np.interp(steps, times, range(len(times))).round().astype(int)]
    stride = video.stride or 1
    spare = max(len(times) - (video.frames - 1) * stride - 1, 0)
    start = crops.generator.get().randint(0, spare) if video.random else spare // 2
    return [times[min(start + number * stride, len(times) - 1)] for number in range(video.frames)]


def _decoded(codec: Any, packets: Sequence[Any], wanted: Sequence[int]) -> Iterator[tuple[int, Any]]:
    """The frame that shows at each of these times. Each stretch that is decoded begins at a key frame."""
    keys = [number for number, packet in enumerate(packets) if packet.is_keyframe] or [0]
    key_times, place_of = [packets[key].pts for key in keys], {packet.pts: n for n, packet in enumerate(packets)}
    stretches: list[tuple[int, list[int]]] = []
    for time in wanted:
        first = keys[max(bisect_right(key_times, time) - 1, 0)]
        if stretches and first <= max(map(place_of.__getitem__, stretches[-1][1])) + 1:
            stretches[-1][1].append(time)
        else:
            stretches.append((first, [time]))
    for first, times in stretches:
        codec.flush_buffers()
        waiting, frame = list(times), None
        for frame in _frames(codec, packets[first : max(map(place_of.__getitem__, times)) + 1], set(times)):
            while waiting and frame.pts >= waiting[0]:
                yield waiting.pop(0), frame
        if frame is None:
            raise ValueError("its frames cannot be decoded")
        yield from ((time, frame) for time in waiting)  # such a packet only serves as a reference, and shows nothing


def _frames(codec: Any, packets: Sequence[Any], wanted: set[int]) -> Iterator[Any]:
    for packet in [*packets, None]:
        codec.skip_frame = "DEFAULT" if packet is None or packet.pts in wanted else "NONREF"
        for frame in codec.decode(packet):
            if frame.is_corrupt and frame.pts in wanted:
                raise ValueError("a frame is damaged")
            yield frame
