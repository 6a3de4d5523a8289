"""One dataset of a mix, as the user describes it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

from ..common import checks

if TYPE_CHECKING:
    from ..storage.specs import Urls

KeyRule = Literal["first_dot", "last_dot"]
KeyOf = str | Callable[[dict[str, Any]], Any]


@dataclass(frozen=True, repr=False)  # the URLs may hold secrets
class Source:
    """Shards with their own weight, filter and joined members. docs/mixing.md explains each argument."""

    urls: Urls
    _: KW_ONLY
    weight: float | Mapping[int, float] | None = None
    select: Callable[[Any], object] | None = None
    map: Callable[[Any], Mapping[str, Any]] | None = None
    subset: tuple[float, float] | None = None
    join: Urls | Mapping[str, Urls] | None = None
    on: KeyOf | Mapping[str, KeyOf] = "key"
    key: KeyRule = "first_dot"
    expand: Callable[[Any], Iterable[Mapping[str, Any]]] | Literal["join"] | None = None
    key_column: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.urls, Mapping):
            raise TypeError(
                'A Source takes shards, not a dict. For weights, write {"web": Source("web/", weight=2), ...}.'
            )
        if self.join is not None and not self.join:
            raise ValueError(f"join={self.join!r} names nothing. Pass a table or shards, or None.")
        if isinstance(self.join, Mapping) and not all(
            isinstance(name, str) and urls for name, urls in self.join.items()
        ):
            raise ValueError('Several joins each have a name and a table or shards, as in {"clean": "clean/"}.')
        if isinstance(self.weight, Mapping):
            _check_schedule(self.weight)
        elif self.weight is not None and not _is_weight(self.weight):
            raise ValueError(f"weight={self.weight!r} must be a number, zero or above.")
        if self.expand is not None:
            checks.one_of("expand", self.expand, ["join"], or_function=True)
        for name in "select", "map":
            if getattr(self, name) is not None:
                checks.function(name, getattr(self, name))
        if self.subset is not None:
            ends = checks.as_list(self.subset)
            if len(ends) != 2 or not all(isinstance(end, Real) for end in ends) or not 0 <= ends[0] < ends[1] <= 1:
                raise ValueError(f"subset={self.subset!r} must be (low, high), with 0 <= low < high <= 1.")
        if not all(isinstance(on, str) or callable(on) for on in _values(self.on)):
            raise TypeError(f"on={self.on!r} must be a column's name, or a function from a row to its key.")
        if self.key_column is not None and not (isinstance(self.key_column, str) and self.key_column):
            raise TypeError(f"key_column={self.key_column!r} must be a column's name.")
        checks.one_of("key", self.key, ("first_dot", "last_dot"))


def _values(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, Mapping) else [value]


def _is_weight(value: Any) -> bool:
    return not isinstance(value, bool) and isinstance(value, Real) and 0 <= float(value) < math.inf


def _check_schedule(weights: Mapping[Any, Any]) -> None:
    starts = [checks.whole("a key of weight", start, 0) for start in weights]
    if 0 not in starts or not all(map(_is_weight, weights.values())):
        raise ValueError(
            f"weight={weights!r} must give a weight from each of some numbers of samples on, the first of them 0, "
            "as in {0: 5, 1_000_000: 2}."
        )


def prefix_of(join_name: str) -> str:
    """Of the fields that a named join adds."""
    return f"{join_name}." if join_name else ""
