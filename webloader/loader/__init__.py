"""The loaders, as their users meet them."""

from ..device.convert import tonumpy, totorch
from ..device.transfer import async_gpu_transfer, sync_gpu_transfer
from .loaders import MultiWebLoader, WebLoader
from .trial import loader_test

__all__ = [
    "MultiWebLoader",
    "WebLoader",
    "async_gpu_transfer",
    "loader_test",
    "sync_gpu_transfer",
    "tonumpy",
    "totorch",
]
