"""The settings for reaching shards, and the link between a fetching thread and its reader."""

from __future__ import annotations

import os
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from ..common.meter import Meter
from .urls import origin

CHUNK = 1 << 20  # large enough to amortise a hand-over between threads, and a call of the kernel that walks its headers
CACHE_BLOCK = 1 << 14  # the cache holds ranges in such units
DEFAULT_TIMEOUT = 600.0  # as long as NCCL waits, so that the loader is never the first to give up
DEFAULT_CACHE_SIZE = 100 << 30
TICK = 0.1  # how often a waiting thread looks at its clock, and at whether it is still wanted


def working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it was removed, which matters only to relative paths
        return ""


@dataclass(frozen=True)
class Access:
    timeout: float = DEFAULT_TIMEOUT
    storage_options: dict[str, Any] = field(default_factory=dict, repr=False)
    cache_dir: str | None = None
    cache_size: int = 0
    folder: str = field(default_factory=working_folder)  # relative paths keep their meaning after a chdir
    # Finding the shards fills these in, so that the reading process gets the same versions and need not ask again.
    commits: dict[str, str] = field(default_factory=dict, repr=False, compare=False)  # by hf:// repository
    generations: dict[str, tuple[int, str]] = field(default_factory=dict, repr=False, compare=False)  # with sizes
    # Origins: those that the user names, and those that a remote manifest does. The latter alone get no secrets.
    named: set[tuple[str, str]] = field(default_factory=set, repr=False, compare=False)
    listed: set[tuple[str, str]] = field(default_factory=set, repr=False, compare=False)
    checked: set[Any] = field(default_factory=set, repr=False, compare=False)  # against the cache, in this iteration
    meter: Meter = field(default_factory=Meter, repr=False, compare=False)

    def is_stranger(self, url: str) -> bool:
        return bool(self.listed) and origin(url) in self.listed and origin(url) not in self.named


def _already_set() -> threading.Event:
    event = threading.Event()
    event.set()
    return event


@dataclass
class Transfer:
    """What a fetching thread has learnt of its shard, and what the reader wants of that thread."""

    size: int | None = None
    source: tuple[str, Meter] | None = None  # its URL, and where to show an outage
    trouble: str = ""
    heard: float = field(default_factory=time.monotonic)
    room: int = 32 * CHUNK  # for bytes that are requested but not yet passed on
    awaited: threading.Event = field(default_factory=_already_set)  # clear while it is only reading ahead
    stop: threading.Event = field(default_factory=threading.Event)

    def alive(self) -> None:
        self.heard = time.monotonic()


class Unreadable(Exception):
    """A shard's bytes cannot be had. The reader adds the shard's name and the offset."""


class NotFound(Unreadable):
    """There is no such shard, which is one loss however many of its samples are asked for."""
