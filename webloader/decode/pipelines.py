"""Follow samples through a `pipeline`."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import LoaderError
from ..samples.fields import KEY, SOURCE, URL
from ..samples.table import Layout, encoded
from .collate import is_tensor
from .sample import Name, Sample, name_of

# Which stored sample each of a pipeline's outputs comes from.

UNKNOWN: Name = Layout("an unknown shard", None, ()), b""


class Origins:
    """An output's own key says. One without is taken for the latest input's, unless the stages read ahead."""

    def __init__(self, first: Sample) -> None:
        self.latest = first
        self.reads_ahead = False
        self._inputs: dict[bytes, list[Layout]] = {}  # by key
        self._guesses: dict[int, Name] = {}  # by identity, since an equal name may be no guess
        self._exhausted = False
        self._taken = 0  # inputs since the last output
        self._taken_before = 0  # and before that one

    def watch(self, samples: Iterator[Sample]) -> Iterator[dict[str, Any]]:
        for self.latest in samples:
            layout, key = name_of(self.latest)
            self._inputs.setdefault(key, []).append(layout)
            self._taken += 1
            yield dict(self.latest)
        self._exhausted = True

    def name_of(self, output: Mapping[str, Any]) -> Name:
        # A stage that holds samples gives the last ones after its input has ended, or several after taking several.
        held = self._exhausted or (self._taken == 0 and self._taken_before > 1)
        self.reads_ahead = self.reads_ahead or (held and sum(map(len, self._inputs.values())) > 1)
        self._taken_before, self._taken = self._taken, 0

        layout, key = name_of(self.latest)
        if not isinstance(output.get(KEY), str):
            return self._guess(layout, key)
        key, url = encoded(output[KEY]), output.get(URL)
        same_key = self._inputs.get(key)
        inputs = same_key or [layout for layouts in self._inputs.values() for layout in layouts]
        fitting = [one for one in inputs if url in (None, one.url) and output.get(SOURCE, one.source) == one.source]
        if len({(one.url, one.source) for one in fitting}) == 1:
            return fitting[0], key
        return self._guess(layout if url is None else replace(layout, url=str(url)), key)

    def is_guess(self, name: Name) -> bool:
        return id(name) in self._guesses

    def _guess(self, layout: Layout, key: bytes) -> Name:
        name = layout, key
        self._guesses[id(name)] = name
        return name


# Notice a `pipeline` that packs, batches or shuffles across samples.
#
# It sees one task at a time, so what it holds back at a task's end is lost. A stage that filters, maps or multiplies
# gives the same outputs for a task as for its two parts, and the others do not.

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
