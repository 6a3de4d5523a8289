"""Join documents into one stream of tokens, and cut that into rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .collate import Allocate


class Documents(NamedTuple):
    tokens: np.ndarray
    ends: np.ndarray  # of each document, its separator included

    def between(self, start: int, stop: int) -> tuple[Documents, slice]:
        """These tokens, and which documents they are of."""
        first, last = np.searchsorted(self.ends, [start, stop - 1], "right").tolist()
        ends = np.minimum(self.ends[first : last + 1], stop) - start
        return Documents(self.tokens[start:stop], ends), slice(first, last + 1)


def joined(arrays: Sequence[np.ndarray], separator: int | None, allocate: Allocate) -> Documents:
    small = all(np.can_cast(dtype, np.int32) for dtype in {array.dtype for array in arrays})
    dtype = np.int32 if small and abs(separator or 0) < 1 << 31 else np.int64
    end = np.array([] if separator is None else [separator], dtype)
    parts = [part for array in arrays for part in (array, end)]
    ends = np.cumsum([len(array) + len(end) for array in arrays], dtype=np.int64)
    return Documents(np.concatenate(parts, out=allocate((int(ends[-1]),), dtype), casting="unsafe"), ends)


def cut(pieces: Sequence[Documents], length: int, allocate: Allocate) -> tuple[np.ndarray, np.ndarray]:
    """Rows of tokens, and each token's position in its document or its row, whichever began later."""
    starts = np.cumsum([0, *(len(piece.tokens) for piece in pieces)])
    tokens, positions = (allocate((int(starts[-1]) // length, length), np.int64) for _ in range(2))
    np.concatenate([piece.tokens for piece in pieces], out=tokens.reshape(-1))
    ends = [piece.ends + start for piece, start in zip(pieces, starts, strict=False)]
    breaks = np.sort(np.concatenate([np.arange(0, tokens.size + 1, length), *ends]))
    ramp = np.arange(length)
    np.concatenate([ramp[:count] for count in np.diff(breaks).tolist()], out=positions.reshape(-1))
    return tokens, positions


def as_tokens(value: Any) -> np.ndarray:
    try:
        array = np.asarray(value, np.int32 if isinstance(value, list | tuple) and not value else None)
    except ValueError:  # a ragged list
        array = np.asarray(None)
    if array.ndim != 1 or array.dtype.kind not in "iu":
        found = f"{array.dtype} of shape {array.shape}" if array.ndim else f"a {type(value).__name__}"
        raise ValueError(f"Pack needs a sequence of integers, not {found}. Tokenize it in transforms.")
    return array
