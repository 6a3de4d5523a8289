"""Feed PyTorch from tar shards. Each name is imported when it is first used, so workers load only what they run."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from . import loader
    from .batching.buckets import Buckets
    from .batching.budget import Budget
    from .batching.fit import Fit
    from .batching.pack import Pack
    from .decode.audio import Audio
    from .decode.crops import CenterCrop, RandomResizedCrop
    from .decode.video import Video
    from .device.convert import tonumpy, totorch
    from .device.normalize import normalize
    from .device.transfer import async_gpu_transfer, sync_gpu_transfer
    from .errors import LoaderError, SampleError, ShardError, StateError, WorkerError
    from .feeds.arrays import batched_recycle, inner_map, to_tensor_generator
    from .feeds.graph import fn
    from .feeds.hdf5 import H5Dataset
    from .feeds.indexed import DistributedDataLoader
    from .feeds.jobs import AsyncDataLoader
    from .feeds.pipeline import Pipeline
    from .feeds.sources import SampleInfo
    from .feeds.timer import EasyTimer
    from .loader.dataset import ShardDataset
    from .loader.loaders import MultiWebLoader, WebLoader
    from .loader.stateful import stateful
    from .loader.trial import loader_test
    from .order.shuffles import Blocks
    from .sources.source import Source
    from .tar.writer import ShardWriter, TarWriter

__all__ = [
    "AsyncDataLoader",
    "Audio",
    "Blocks",
    "Buckets",
    "Budget",
    "CenterCrop",
    "DistributedDataLoader",
    "EasyTimer",
    "Fit",
    "H5Dataset",
    "LoaderError",
    "MultiWebLoader",
    "Pack",
    "Pipeline",
    "RandomResizedCrop",
    "SampleError",
    "SampleInfo",
    "ShardDataset",
    "ShardError",
    "ShardWriter",
    "Source",
    "StateError",
    "TarWriter",
    "Video",
    "WebLoader",
    "WorkerError",
    "async_gpu_transfer",
    "batched_recycle",
    "fn",
    "inner_map",
    "loader",
    "loader_test",
    "normalize",
    "stateful",
    "sync_gpu_transfer",
    "to_tensor_generator",
    "tonumpy",
    "totorch",
]

_HOMES = {
    "loader.dataset": "ShardDataset",
    "decode.crops": "CenterCrop RandomResizedCrop",
    "device.convert": "tonumpy totorch",
    "device.normalize": "normalize",
    "device.transfer": "async_gpu_transfer sync_gpu_transfer",
    "errors": "LoaderError SampleError ShardError StateError WorkerError",
    "feeds.arrays": "batched_recycle inner_map to_tensor_generator",
    "feeds.graph": "fn",
    "feeds.hdf5": "H5Dataset",
    "feeds.indexed": "DistributedDataLoader",
    "feeds.jobs": "AsyncDataLoader",
    "feeds.pipeline": "Pipeline",
    "feeds.sources": "SampleInfo",
    "feeds.timer": "EasyTimer",
    "loader.loaders": "MultiWebLoader WebLoader",
    "batching.buckets": "Buckets",
    "batching.budget": "Budget",
    "batching.fit": "Fit",
    "decode.audio": "Audio",
    "decode.video": "Video",
    "batching.pack": "Pack",
    "order.shuffles": "Blocks",
    "sources.source": "Source",
    "tar.writer": "ShardWriter TarWriter",
    "loader.stateful": "stateful",
    "loader.trial": "loader_test",
}


def __getattr__(name: str) -> Any:
    if name in ("loader", "ray"):
        return importlib.import_module(f".{name}", __name__)
    for module, names in _HOMES.items():
        if name in names.split():
            globals()[name] = getattr(importlib.import_module(f".{module}", __name__), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
