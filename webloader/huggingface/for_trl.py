"""Let TRL's trainers tokenize and collate a loader's rows, as they would a dataset's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import datasets

from ..errors import LoaderError
from ..loader.loaders import WebLoader, run_of
from ..samples.fields import LABELS

Row = dict[str, Any]


def with_stand_ins(given: Any) -> Any:
    """Of one of a trainer's arguments."""
    if isinstance(given, Mapping) and any(isinstance(own, WebLoader) for own in given.values()):
        return {name: with_stand_ins(own) for name, own in given.items()}
    return StandIn(given) if isinstance(given, WebLoader) else given


class StandIn(datasets.IterableDataset):  # type: ignore[misc]
    """TRL takes nothing but datasets. This one shows it a first row, and notes what TRL would do to every row."""

    column_names = None  # so they are taken from that row

    def __init__(self, loader: WebLoader, steps: Sequence[Callable[[Row], Row]] = (), first: Row | None = None) -> None:
        self.loader, self._steps, options = loader, steps, run_of(loader).options
        self.is_ready = options.recipe.has_batch_functions or options.mode.format.collates
        if not options.mode.batched:
            raise ValueError("The loader sets the batch size of a trainer. Give it a batch_size.")
        self._first = first or ({"input_ids": [0], "labels": [0]} if self.is_ready else self._first_row())

    def _first_row(self) -> Row:
        with closing(run := run_of(self.loader).alone()):
            run.options = run.options.collating(list)
            for items in run.iteration(lambda **_: None):
                return self._row(items[0])
        raise LoaderError("The loader gives no sample.")

    def _row(self, item: Any) -> Row:
        fields = run_of(self.loader).options.recipe.fields or ()
        pairs = item.items() if isinstance(item, Mapping) else zip((own.names[0] for own in fields), item, strict=True)
        kept = ((name, value) for name, value in pairs if value is not None and name not in LABELS)
        return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in kept}

    def prepared(self, item: Any) -> Row:
        row = self._row(item)
        for step in self._steps:
            row = step(row)
        return row

    def __iter__(self) -> Iterator[Row]:
        yield self.prepared(self._first)

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return repr(self.loader)

    def map(self, function: Any, fn_kwargs: Any = None, remove_columns: Any = None, **options: Any) -> StandIn:
        removed = [remove_columns] if isinstance(remove_columns, str) else remove_columns or ()

        def step(row: Row) -> Row:
            made = function(dict(row), **fn_kwargs or {})
            return {name: value for name, value in row.items() if name not in removed} | dict(made)

        return self if self.is_ready else StandIn(self.loader, [*self._steps, step], self._first)

    def filter(self, *arguments: Any, **options: Any) -> StandIn:
        """TRL drops only rows with no token to learn from. They stay, and add no gradient, so ranks keep in step."""
        return self

    def shuffle(self, **options: Any) -> StandIn:
        if not run_of(self.loader).options.plan.shuffles:
            raise ValueError("shuffle_dataset cannot shuffle a loader. Give the loader shuffle=True.")
        return self

    def select_columns(self, names: Any) -> StandIn:
        raise ValueError(
            "TRL cannot pack a loader's rows. Leave out packing, tokenize in map, and pass batching=Fit(n)."
        )
