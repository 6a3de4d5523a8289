"""One dataset of a mix, as the user describes it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

from ..common import checks

if TYPE_CHECKING:
    from ..storage.specs import Urls


@dataclass(frozen=True, repr=False)  # the URLs may hold secrets
class Source:
    """Shards with their own weight, filter and joined members. docs/mixing.md explains each argument."""

    urls: Urls
    _: KW_ONLY
    weight: float = 1
    select: Callable[[Any], object] | None = None
    map: Callable[[Any], Mapping[str, Any]] | None = None
    subset: tuple[float, float] | None = None
    join: Urls | None = None
    on: str | Callable[[dict[str, Any]], Any] = "key"
    key: Literal["first_dot", "last_dot"] = "first_dot"

    def __post_init__(self) -> None:
        if isinstance(self.urls, Mapping):
            raise TypeError(
                'A Source takes shards, not a dict. For weights, write {"web": Source("web/", weight=2), ...}.'
            )
        if self.join is not None and not self.join:
            raise ValueError(f"join={self.join!r} names nothing. Pass a table or shards, or None.")
        if isinstance(self.weight, bool) or not isinstance(self.weight, Real) or not 0 < self.weight < math.inf:
            raise ValueError(f"weight={self.weight!r} must be a number above zero. To stop a source, leave it out.")
        for name in "select", "map":
            if getattr(self, name) is not None:
                checks.function(name, getattr(self, name))
        if self.subset is not None:
            ends = checks.as_list(self.subset)
            if len(ends) != 2 or not all(isinstance(end, Real) for end in ends) or not 0 <= ends[0] < ends[1] <= 1:
                raise ValueError(f"subset={self.subset!r} must be (low, high), with 0 <= low < high <= 1.")
        if not isinstance(self.on, str) and not callable(self.on):
            raise TypeError(f"on={self.on!r} must be a column's name, or a function from a row to its key.")
        checks.one_of("key", self.key, ("first_dot", "last_dot"))
