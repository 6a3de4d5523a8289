"""Feed PyTorch from tar shards. Importing this package does not import torch."""

from . import loader
from .decode.crops import CenterCrop, RandomResizedCrop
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
from .loader import MultiWebLoader, WebLoader
from .tar.writer import ShardWriter, TarWriter
from .trial import loader_test

__all__ = [
    "AsyncDataLoader",
    "CenterCrop",
    "DistributedDataLoader",
    "EasyTimer",
    "H5Dataset",
    "LoaderError",
    "MultiWebLoader",
    "Pipeline",
    "RandomResizedCrop",
    "SampleError",
    "SampleInfo",
    "ShardError",
    "ShardWriter",
    "StateError",
    "TarWriter",
    "WebLoader",
    "WorkerError",
    "async_gpu_transfer",
    "batched_recycle",
    "fn",
    "inner_map",
    "loader",
    "loader_test",
    "normalize",
    "sync_gpu_transfer",
    "to_tensor_generator",
    "tonumpy",
    "totorch",
]
