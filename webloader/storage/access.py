"""The settings for reaching shards, and the link between a fetching thread and its reader."""

from __future__ import annotations

import os
import threading
import time
from dataclasses import dataclass, field
from typing import Any

CHUNK = 1 << 20  # large enough to amortise a hand-over between threads, and a bulk read of its headers
DEFAULT_TIMEOUT = 600.0  # as long as NCCL waits, so that the loader is never the first to give up


@dataclass(frozen=True)
class Access:
    timeout: float = DEFAULT_TIMEOUT
    storage_options: dict[str, Any] = field(default_factory=dict, repr=False)
    cache_dir: str | None = None
    cache_size: int = 0
    folder: str = field(default_factory=os.getcwd)  # relative paths keep their meaning after a chdir


@dataclass
class Transfer:
    """What a fetching thread has learnt of its shard, and the reader's request that it stop."""

    size: int | None = None
    trouble: str = ""
    heard: float = field(default_factory=time.monotonic)
    stop: threading.Event = field(default_factory=threading.Event)

    def alive(self) -> None:
        self.heard = time.monotonic()


class Unreadable(Exception):
    """A shard's bytes cannot be had. The reader adds the shard's name and the offset."""
