from collections.abc import Callable
from typing import Any

import numpy as np

# The start and end of the stretch that is resized, its new length, and the first new pixel that is wanted.
_Axis = tuple[float, float, int, int]

def choose_instructions(portable: bool, /) -> str: ...

# Pixels are H×W×C. `out` is uint8, or float32 from 0 to 1 where it is a batch or its row, and planar or interleaved.

def decode_jpeg(data: bytes, factor: int, top: int, left: int, out: np.ndarray, /) -> bool:
    """Check the whole file, and decode the part that starts here. `out` is planar, with the file's channels."""

def resize(
    pixels: np.ndarray, rows: _Axis, columns: _Axis, bicubic: bool, down_first: bool, flip: bool, out: np.ndarray, /
) -> bool: ...

# A member is its cell's bytes. If the cell is None, its row of `places` has a descriptor, an offset and a size.

def decode_pngs(
    cells: list[Any], places: Any, row: int, inflate: Callable[[Any, int], bytearray], out: np.ndarray, /
) -> int:
    """Fill the batch `out` from this row on. Return the first row that it gave up on, or the number of rows.

    `inflate` gets a stream and its inflated size. It must not keep the stream.
    """

def gather(cells: list[Any], places: Any, heads: np.ndarray, bodies: np.ndarray, /) -> bool:
    """Put each member's first bytes into its row of `heads`, and the rest end to end into `bodies`."""

def walk_samples(
    descriptor: int,
    memory: bytes,
    base: int,
    start: int,
    stop: int,
    kinds: tuple[tuple[tuple[bytes, bool], ...], ...],
    largest_inline: int,
    largest_member: int,
    /,
) -> tuple[list[bytes], list[bytes | None], bytes, bytes, bytes, bytes] | None:
    """The keys and cells of the samples from `start` on, then as int64 their kinds, ends, offsets and sizes.

    A kind has, for each member in order, its suffix and whether it is wanted. tar.h has the other arguments.
    """
