"""Store JPEGs at a smaller size, in worker processes."""

from __future__ import annotations

import io
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from ..decode.crops import CenterCrop
from ..decode.headers import image_shape
from ..decode.members import Codecs
from ..errors import raise_if_shortage
from ..storage.access import CHUNK, DEFAULT_TIMEOUT
from ..tar.writer import Members
from ..workers.cores import default_processes
from ..workers.processes import ProcessPool
from .classes import Content, content
from .destination import Note

Sample = tuple[str, Members]

_QUALITY = 90  # above it files grow fast, for differences that augmentation drowns
_TASK_SAMPLES = 32


def shrunk(samples: Iterable[Sample], side: int, unchanged: Note) -> Generator[Sample, None, None]:
    """The same samples in the same order. A picture that cannot be shrunk keeps its bytes, and is noted."""
    processes = default_processes()
    with closing(ProcessPool(processes, DEFAULT_TIMEOUT, None, 0)) as pool:
        for results, problems in pool.map_in_order(partial(_shrink_task, side), _tasks(samples), 3 * processes):
            for problem in problems:
                unchanged.add(problem)
            yield from results


def _tasks(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    task, size = [], 0
    for sample in samples:
        task.append(sample)
        size += sum(len(data) for _, data in sample[1])
        if len(task) == _TASK_SAMPLES or size >= CHUNK:
            yield task
            task, size = [], 0
    if task:
        yield task


def _shrink_task(
    side: int, task: list[Sample], allocate: object, progress: Callable[[int], None]
) -> tuple[list[Sample], list[str]]:
    problems = []
    for key, members in task:
        stored, kept = members.copy(), []
        for place, (field, data) in enumerate(stored):
            if content(field.lower()) == Content.PICTURE:
                try:
                    members[place] = field, _shrink(data, side)
                except Exception as error:  # each codec has classes of its own
                    raise_if_shortage(error)
                    kept.append(f"{key}.{field} ({error})")
        problems += [name + ", so it no longer lines up with its sample's JPEG" * (members != stored) for name in kept]
    return task, problems


def _shrink(data: bytes, side: int) -> bytes:
    header = JpegImageFile(io.BytesIO(data))  # refuses other formats, which may be masks that JPEG would ruin
    height, width = image_shape(data)
    shorter = min(width, height)
    if shorter <= side:
        return data
    whole = CenterCrop((height * side // shorter, width * side // shorter), resize=side)
    pixels = Codecs("gray8" if header.mode == "L" else "rgb8", {}).decoder("jpg", [whole])(data)
    # Of the metadata, only what changes how the upright pixels are shown is worth its bytes.
    profile = None if header.mode == "CMYK" else header.info.get("icc_profile")
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=_QUALITY, icc_profile=profile)
    return file.getvalue()
