"""What a batching mode works with in a decode worker."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..decode.collate import Allocate, size_for_user
from ..decode.columns import Mark
from ..decode.recipe import Recipe
from ..decode.sample import Members
from ..tar.table import Layout
from ..workers import wire
from ..workers.parcels import unwrap, wrap
from .names import encode_names
from .records import Outputs


@dataclass(slots=True)
class WorkerContext:
    recipe: Recipe
    members: Members
    allocate: Allocate  # memory that reaches the parent with no copy
    mark: Mark  # says which row is being decoded, in case it ends the worker
    is_mix: bool
    own_process: bool

    def batch(self, item: Any, size: int, layouts: Sequence[Layout], keys: Sequence[bytes], new: int) -> Outputs:
        """A finished batch of `size` rows. The first `new` of its samples count as delivered."""
        sources = dict(Counter(layout.source or "" for layout in layouts[:new])) if self.is_mix else None
        return Outputs(size, item=item, names=encode_names(layouts, keys), sources=sources)

    def parcel(self, rows: list[Any]) -> Any:
        """Rows in a form that the parent can keep and pass on at no cost."""
        return wrap(wire.Serializer().serialize(rows), self.allocate) if self.own_process else rows

    def rows(self, parcel: Any) -> list[Any]:
        if self.own_process:
            # A user's function may change or keep what it gets, so it must not get the shared memory.
            parcel = wire.deserialize(unwrap(bytearray(parcel) if self.recipe.has_batch_functions else parcel))
        rows: list[Any] = parcel
        return rows


def footprint(row: Any) -> int:
    """About how many bytes a row or a batch takes."""
    values = row.values() if isinstance(row, dict) else row if isinstance(row, tuple | list) else [row]
    return sum(map(size_for_user, values))
