"""The choices for `batching`, as the user gives them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from .. import checks


@dataclass(frozen=True)
class Buckets:
    """Batches of `batch_size` whose samples share one value of `by(sample)`."""

    by: Callable[[Any], Hashable]

    def __post_init__(self) -> None:
        checks.function("by", self.by)


@dataclass(frozen=True)
class Budget:
    """Batches of similar `length(sample)`, whose rows times their longest is at most `total`."""

    total: float
    length: Callable[[Any], float]

    def __post_init__(self) -> None:
        if not hasattr(self.total, "__float__") or not self.total > 0:
            raise ValueError(f"total={self.total!r} must be a number above zero.")
        checks.function("length", self.length)


@dataclass(frozen=True)
class Pack:
    """Batches of `(tokens, positions)`: documents, each followed by `separator`, joined and cut into rows."""

    length: int
    separator: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", checks.whole("length", self.length))
        object.__setattr__(self, "separator", checks.whole_or_none("separator", self.separator, -(1 << 63)))


Batching = Buckets | Budget | Pack
