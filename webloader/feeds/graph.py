"""The nodes of a pipeline, and `fn`, which makes them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from ..common import checks
from .sources import External


@dataclass(frozen=True, eq=False)
class Mapped:
    function: Callable[..., Any]
    inputs: tuple[Node, ...]


@dataclass(frozen=True)
class Node:
    operator: External | Mapped
    output: int = 0


def checked(nodes: tuple[Any, ...], caller: str) -> tuple[Node, ...]:
    if not nodes or not all(isinstance(node, Node) for node in nodes):
        raise TypeError(f"{caller} takes one or more results of fn.external_source or fn.python_function, unpacked.")
    return nodes


class fn:
    """The operators of a `Pipeline`."""

    @staticmethod
    def external_source(
        source: Any,
        num_outputs: int | None = None,
        *,
        batch: bool = True,
        cycle: bool | Literal["quiet", "raise"] | None = None,
        device: Literal["cpu", "gpu"] = "cpu",
        cuda_stream: Any = None,
    ) -> Any:
        """A node fed by an iterable or a function, or with `num_outputs` a list of nodes."""
        count = checks.whole_or_none("num_outputs", num_outputs)
        cycle = checks.one_of("cycle", cycle or False, (True, False, "quiet", "raise"))
        external = External(source, count, batch, cycle, checks.one_of("device", device, ("cpu", "gpu")), cuda_stream)
        return Node(external) if count is None else [Node(external, output) for output in range(count)]

    @staticmethod
    def python_function(*nodes: Node, function: Callable[..., Any]) -> Node:
        """A node that maps samples, one from each of `nodes`, on the pipeline's threads."""
        return Node(Mapped(checks.function("function", function), checked(nodes, "python_function")))
