"""The kinds of shuffle. Each makes the order of one source for one stream."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from ..common import checks
from .deal import share

if TYPE_CHECKING:
    from ..sources.plan import SourcePlan
    from ..tar.table import Table
    from .context import ReaderContext


class Order(Protocol):
    """One source's samples for one stream."""

    def take(self, count: int) -> Table:
        """The next samples. There are fewer only at the end, or if the reader's context is `interrupted`."""

    @property
    def position(self) -> Any:
        """From which a new order would go on."""

    @property
    def pass_number(self) -> int: ...

    @property
    def ended(self) -> bool: ...

    def close(self) -> None: ...


class Shuffle(ABC):
    needs_index: ClassVar[bool] = False
    seekable: ClassVar[bool] = False  # whether any sample of the order is found by arithmetic
    can_be_dealt_again: ClassVar[bool] = False  # whether its positions say what is unread

    @property
    @abstractmethod
    def setup(self) -> Any:
        """What a state records of it."""

    @property
    @abstractmethod
    def sort_window(self) -> int:
        """How many samples a batching mode may sort at a time."""

    @abstractmethod
    def order(self, source: SourcePlan, context: ReaderContext, position: Any, share: float) -> Order:
        """`share` is the source's part of the window and the memory."""

    @abstractmethod
    def samples(self, totals: Sequence[int], passes: int, stream: int, streams: int) -> int:
        """How many a stream gets of sources that have so many each."""

    def for_padding(self) -> Shuffle:
        """The order of the samples that a stream repeats as padding. Its start must be cheap to reach."""
        return self


@dataclass(frozen=True)
class WindowShuffle(Shuffle):
    """`shuffle=N`. A size of 0 keeps the stored order."""

    size: int

    @property
    def setup(self) -> int:
        return self.size

    @property
    def sort_window(self) -> int:
        return self.size or 1000  # it decides the order

    def order(self, source: SourcePlan, context: ReaderContext, position: Any, share: float) -> Order:
        from .window import WindowOrder  # the orders are imported late, since decode workers need none

        return WindowOrder(source, context, position, self.size, share)

    def samples(self, totals: Sequence[int], passes: int, stream: int, streams: int) -> int:
        return sum(len(share(total, stream, streams)) for total in totals) * passes

    def for_padding(self) -> Shuffle:
        return WindowShuffle(0)


@dataclass(frozen=True)
class TrueShuffle(Shuffle):
    """`shuffle="all"`."""

    needs_index = True
    seekable = True

    @property
    def setup(self) -> str:
        return "all"

    @property
    def sort_window(self) -> int:
        return 10_000  # it decides the order

    def order(self, source: SourcePlan, context: ReaderContext, position: Any, share: float) -> Order:
        from .permutation import PermutationOrder

        return PermutationOrder(source, context, position)

    def samples(self, totals: Sequence[int], passes: int, stream: int, streams: int) -> int:
        return sum(len(range(stream, total * passes, streams)) for total in totals)


@dataclass(frozen=True)
class DealtShuffle(TrueShuffle):
    """`shuffle="all"` with `streams="ranks"`, where ranks cannot share one stream at no cost."""

    seekable = False
    can_be_dealt_again = True

    @property
    def setup(self) -> str:
        return 'all, with streams="ranks"'

    def order(self, source: SourcePlan, context: ReaderContext, position: Any, share: float) -> Order:
        from .blocks import PieceOrder

        return PieceOrder(source, context, position)


@dataclass(frozen=True)
class Blocks:
    """Permute blocks of about `size` bytes over the whole source, and shuffle `window` samples of them at a time."""

    window: int = 10_000
    size: int = 1 << 20

    def __post_init__(self) -> None:
        object.__setattr__(self, "window", checks.whole("window", self.window))
        object.__setattr__(self, "size", checks.whole("size", self.size))


@dataclass(frozen=True)
class BlockShuffle(DealtShuffle):
    blocks: Blocks

    @property
    def setup(self) -> str:
        return f"Blocks({self.blocks.window}, {self.blocks.size})"

    @property
    def sort_window(self) -> int:
        return self.blocks.window

    def order(self, source: SourcePlan, context: ReaderContext, position: Any, share: float) -> Order:
        from .blocks import BlockOrder
        from .expanded import ExpandedBlockOrder

        return (ExpandedBlockOrder if source.expand else BlockOrder)(
            source, context, position, self.blocks.window, self.blocks.size, share
        )

    def for_padding(self) -> Shuffle:
        return BlockShuffle(Blocks(1, self.blocks.size))
