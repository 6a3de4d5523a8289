"""Which stored sample each of a pipeline's outputs comes from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..tar.fields import KEY, SOURCE, URL
from ..tar.table import Layout, encoded
from .sample import Name, Sample, name_of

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
