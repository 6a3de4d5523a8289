"""Feed PyTorch from tar shards. Importing this package does not import torch."""

from . import loader
from .decode.crops import CenterCrop, RandomResizedCrop
from .device.convert import tonumpy, totorch
from .device.normalize import normalize
from .device.transfer import async_gpu_transfer, sync_gpu_transfer
from .errors import LoaderError, SampleError, ShardError, StateError, WorkerError
from .loader import MultiWebLoader, WebLoader
from .shards.writer import ShardWriter, TarWriter
from .trial import loader_test

__all__ = [
    "CenterCrop",
    "LoaderError",
    "MultiWebLoader",
    "RandomResizedCrop",
    "SampleError",
    "ShardError",
    "ShardWriter",
    "StateError",
    "TarWriter",
    "WebLoader",
    "WorkerError",
    "async_gpu_transfer",
    "loader",
    "loader_test",
    "normalize",
    "sync_gpu_transfer",
    "tonumpy",
    "totorch",
]
