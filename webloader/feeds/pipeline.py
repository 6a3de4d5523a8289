"""Run a graph of external sources and functions."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from ..common import checks
from ..decode.collate import is_tensor
from ..device.devices import find_device, thread_initializer
from ..device.transfer import Arrival, on_stream, snapshots
from .sources import Batch, External, Feed, exposed, viewed

if TYPE_CHECKING:
    import torch


# The nodes of a pipeline, and `fn`, which makes them.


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


class Pipeline:
    """Sources are called inside `run()`, on the caller's thread, up to `prefetch_queue_depth` batches ahead."""

    def __init__(
        self, batch_size: int, num_threads: int = 1, device_id: int | None = None, prefetch_queue_depth: int = 2
    ) -> None:
        self._batch_size = checks.whole("batch_size", batch_size)
        self._device_id = checks.whole_or_none("device_id", device_id, 0)
        self._depth = checks.whole("prefetch_queue_depth", prefetch_queue_depth)
        self._num_threads = checks.whole("num_threads", num_threads)
        self._outputs: tuple[Node, ...] = ()
        self._feeds: dict[External, Feed] = {}
        self._gpu: torch.device | None = None
        self._fetched: deque[tuple[list[list[Any]], torch.cuda.Stream | None] | Exception] = deque()
        self._ended = False

    def set_outputs(self, *nodes: Node) -> None:
        if self._feeds:
            raise RuntimeError("The pipeline is built already. Make a new one for other outputs.")
        self._outputs = checked(nodes, "set_outputs")

    def build(self) -> None:
        """Check the graph and its devices. `run()` does so if need be."""
        if not self._outputs:
            raise RuntimeError("The pipeline has no outputs. Call set_outputs() first.")
        if self._feeds:
            return
        gpu = "cuda" if self._device_id is None else f"cuda:{self._device_id}"
        self._feeds = {
            external: Feed(external, self._batch_size, find_device(gpu if external.device == "gpu" else "cpu"))
            for external in _externals(self._outputs)
        }
        self._gpu = next((feed.device for feed in self._feeds.values() if feed.device.type == "cuda"), None)
        self._threads = ThreadPoolExecutor(self._num_threads, "webloader-pipeline", thread_initializer(self._gpu))
        weakref.finalize(self, self._threads.shutdown, wait=False, cancel_futures=True)

    def run(self) -> tuple[Batch, ...]:
        """A batch for each output. At the end of the data, StopIteration until `reset()`."""
        self.build()
        while not self._ended and len(self._fetched) < self._depth:
            self._fetch()
        if not self._fetched:
            raise StopIteration
        fetched = self._fetched.popleft()
        if isinstance(fetched, Exception):
            raise fetched
        pending, stream = fetched
        outputs = [list(map(_resolved, samples)) for samples in pending]
        if stream is not None:  # the caller may have changed streams since the batch was fetched
            on_gpu = [sample for samples in outputs for sample in samples if sample.is_cuda]
            Arrival(outputs, on_gpu, stream.record_event()).claim()
        return tuple(map(Batch, outputs))

    def reset(self) -> None:
        """Start the next epoch, with every source at its beginning."""
        self._fetched.clear()
        self._ended = False
        for feed in self._feeds.values():
            feed.restart()

    def __iter__(self) -> Iterator[tuple[Batch, ...]]:
        """The rest of this epoch, or the next one if this is over."""
        if self._ended and not self._fetched:
            self.reset()
        return iter(self.run, None)

    def _fetch(self) -> None:
        values: dict[External | Mapped, Any] = {}
        try:
            for external, feed in self._feeds.items():
                values[external] = feed.fetch()
                if values[external] is None:
                    self._ended = True
                    return
            self._fetched.append(([self._samples(node, values) for node in self._outputs], self._current_stream()))
        except Exception as error:  # it waits for the batches before it
            self._fetched.append(error)
            self._ended = True

    def _samples(self, node: Node, values: dict[External | Mapped, Any]) -> list[Any]:
        """Tensors, or futures of them. A future's inputs are queued before it, so waiting cannot deadlock."""
        operator = node.operator
        if isinstance(operator, Mapped) and operator not in values:
            inputs = [self._samples(other, values) for other in operator.inputs]
            if len(sizes := set(map(len, inputs))) > 1:
                raise ValueError(f"python_function got batches of {sorted(sizes)} samples. Make the sources agree.")
            rows, stream = zip(*inputs, strict=True), self._current_stream()
            values[operator] = [[self._threads.submit(_apply, operator.function, row, stream) for row in rows]]
        samples: list[Any] = values[operator][node.output]
        return samples

    def _current_stream(self) -> torch.cuda.Stream | None:
        import torch

        return None if self._gpu is None else torch.cuda.current_stream(self._gpu)


def _externals(nodes: tuple[Node, ...]) -> Iterator[External]:
    for node in nodes:
        yield from [node.operator] if isinstance(node.operator, External) else _externals(node.operator.inputs)


def _resolved(sample: Any) -> Any:
    return sample.result() if isinstance(sample, Future) else sample


def _apply(function: Callable[..., Any], row: tuple[Any, ...], stream: torch.cuda.Stream | None) -> Any:
    """Runs on the stream that fills the samples, so that nothing has to wait for them."""
    with on_stream(stream):
        # The function gets copies, since the same samples may be outputs too.
        samples = [sample.clone() for sample in map(_resolved, row)]
        try:
            result = function(*map(exposed, samples))
        except StopIteration as error:
            raise RuntimeError("python_function raised StopIteration, which only a source may.") from error
        if is_tensor(result) and result.device == samples[0].device:
            return result.detach().clone()
        return snapshots([viewed(result)], samples[0].device)[0]
