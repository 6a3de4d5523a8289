"""The public names."""

from . import loader as loader, ray as ray
from .batching.fit import Fit as Fit
from .batching.pack import Pack as Pack
from .batching.sorting import Buckets as Buckets, Budget as Budget
from .decode.audio import Audio as Audio
from .decode.crops import CenterCrop as CenterCrop, RandomResizedCrop as RandomResizedCrop
from .decode.video import Video as Video
from .device.convert import tonumpy as tonumpy, totorch as totorch
from .device.normalize import normalize as normalize
from .device.transfer import async_gpu_transfer as async_gpu_transfer, sync_gpu_transfer as sync_gpu_transfer
from .errors import (
    LoaderError as LoaderError,
    SampleError as SampleError,
    ShardError as ShardError,
    StateError as StateError,
    WorkerError as WorkerError,
)
from .feeds.arrays import (
    batched_recycle as batched_recycle,
    inner_map as inner_map,
    to_tensor_generator as to_tensor_generator,
)
from .feeds.indexed import DistributedDataLoader as DistributedDataLoader, H5Dataset as H5Dataset
from .feeds.jobs import AsyncDataLoader as AsyncDataLoader
from .feeds.pipeline import Pipeline as Pipeline, fn as fn
from .feeds.sources import SampleInfo as SampleInfo
from .feeds.timer import EasyTimer as EasyTimer
from .formats.writer import ShardWriter as ShardWriter, TarWriter as TarWriter
from .loader.dataset import ShardDataset as ShardDataset
from .loader.deriving import derive as derive
from .loader.loaders import MultiWebLoader as MultiWebLoader, WebLoader as WebLoader
from .loader.stateful import stateful as stateful
from .loader.trial import loader_test as loader_test
from .order.plan import Blocks as Blocks
from .sources.source import Source as Source

__version__: str
