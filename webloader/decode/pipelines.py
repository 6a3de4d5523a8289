"""Notice a `pipeline` that packs, batches or shuffles across samples.

It sees one task at a time, so what it holds back at a task's end is lost. A stage that filters, maps or multiplies
gives the same outputs for a task as for its two parts, and the others do not.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ..errors import LoaderError
from ..tar.fields import KEY
from .collate import is_tensor

ACROSS_SAMPLES = (
    "A pipeline sees one task at a time, and loses what it holds back. "
    "To pack or bucket use batching, to batch batch_size and collate, and to shuffle use shuffle."
)

_CONFIRMATIONS = 8  # a stage may draw from a generator that nobody can seed, and differ by chance

# Runs the pipeline, from the same seed each time, on each of these stretches of a task in turn.
Trial = Callable[[list[slice]], list[Any]]


def is_due(task: int) -> bool:
    """For tasks 0, 1, 2, 4, 8 and so on: a packer of long rows shows itself only now and then."""
    return task & (task - 1) == 0


def check_independence(trial: Trial, samples: int) -> None:
    cut = samples // 2 | 1  # odd, since groups are mostly even
    if cut >= samples:
        return
    whole, parts = [slice(None)], [slice(cut), slice(cut, None)]
    try:
        first = trial(whole), trial(parts)
        if first[0] == first[1] or any((trial(whole), trial(parts)) != first for _ in range(_CONFIRMATIONS)):
            return
    except Exception:  # the real run reports what is wrong with a sample
        return
    raise LoaderError(f"The pipeline's outputs depend on which samples it is given together. {ACROSS_SAMPLES}")


def fingerprints(outputs: Iterable[Any]) -> list[Any]:
    """An output that keeps a key is known by that alone, since a stage may draw a random number once for each call."""
    return [
        _fingerprint(output[KEY] if isinstance(output, Mapping) and KEY in output else output) for output in outputs
    ]


def _fingerprint(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _fingerprint(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_fingerprint, value))
    array = np.asarray(value.detach().cpu().float() if is_tensor(value) else value)
    # Floats may differ in their last bits when a model is run on batches of another size.
    return array.shape, zlib.crc32(array.tobytes()) if array.dtype.kind in "biuSU" else None
