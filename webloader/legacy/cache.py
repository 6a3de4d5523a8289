"""Caches of format 1, in `<cache_dir>/v1`, whose entries have the same names as today's.

A `.shard` is a whole copy. An `.excerpts` is a sparse file of inflated members, known only by their checksums.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path


def entries(folder: Path) -> list[Path]:
    """They count against `cache_size`, and are evicted like the others."""
    return [path for suffix in ("shard", "excerpts") for path in folder.with_name("v1").glob(f"*.{suffix}")]


def whole_copy(entry: Path) -> Path | None:
    return path if (path := _former(entry)).exists() else None


def excerpts(entry: Path, places: Sequence[tuple[int, int]]) -> list[bytes]:
    """Whatever lies at each offset, in that size."""
    with suppress(OSError), open(_former(entry).with_suffix(".excerpts"), "rb", buffering=0) as file:
        return [os.pread(file.fileno(), size, offset) for offset, size in places]
    return []


def _former(entry: Path) -> Path:
    return entry.parent.with_name("v1") / entry.name
