"""Find a source's index, or build it: in parallel, and once for all processes that share a folder."""

from __future__ import annotations

import fcntl
import hashlib
import io
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from ..errors import raise_if_shortage
from ..storage.access import Access
from ..storage.files import File
from ..storage.urls import label, scheme
from ..workers.inline import InlinePool
from ..workers.processes import ProcessPool
from .format import VERSION, Index, ShardIndex, write_index
from .shards import index_shard, not_plain

log = logging.getLogger("webloader")

_WORTH_PROCESSES = 1 << 25  # bytes; less is walked before workers would have started


def check_local(urls: Sequence[str]) -> None:
    for url in urls:
        if scheme(url):
            raise not_plain(label(url), "not local")


def beside(manifest: str) -> Path:
    return Path(manifest).with_suffix(".index")


def find_index(
    urls: Sequence[str], known: Index | None, given: Path | None, *, access: Access, last_dot: bool, processes: int
) -> Index:
    files = _files(urls, access)
    if known is not None and known.files == files:
        return known
    if given and not last_dot and (index := _opened(Path(access.folder, given), urls, files)) is not None:
        return index
    name = hashlib.sha256(json.dumps([[os.path.normpath(file.path) for file in files], last_dot]).encode()).hexdigest()
    folder = access.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "webloader")
    path = Path(access.folder, folder, f"index-v{VERSION}", f"{name}.index")
    build = partial(_build, urls, files, last_dot, processes, access.timeout)
    try:
        with suppress(OSError, ValueError):  # the cause is told once, under the lock
            return Index(str(path), urls, files)
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path.with_suffix(".lock"), "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                if (index := _opened(path, urls, files)) is None:
                    _store(path, build)
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if the process has forked
        return Index(str(path), urls, files) if index is None else index
    except OSError as error:
        raise_if_shortage(error)
        log.warning("The index is kept in memory, since it cannot be stored: %s. Set cache_dir.", error)
    build(memory := io.BytesIO())
    return Index(memory.getvalue(), urls, files)


def store_index(path: Path, urls: Sequence[str], access: Access, processes: int) -> Index:
    files = _files(urls, access)
    _store(path, partial(_build, urls, files, False, processes, access.timeout))
    for error in (index := Index(str(path), urls, files)).damage:
        path.unlink()
        raise error
    return index


def _files(urls: Sequence[str], access: Access) -> list[File]:
    check_local(urls)
    files = []
    for path in (os.path.join(access.folder, url) for url in urls):
        try:
            files.append(File.of(path, os.stat(path)))
        except OSError:
            files.append(File(path, -1, 0))  # it is indexed as a loss, and again if it appears
    return files


def _opened(path: Path, urls: Sequence[str], files: list[File]) -> Index | None:
    try:
        return Index(str(path), urls, files)
    except ValueError as error:
        log.warning("The index %s is not used, since %s.", path, error)
    except OSError as error:
        raise_if_shortage(error)
    return None


def _store(path: Path, build: Callable[[IO[bytes]], None]) -> None:
    """It appears only when it is complete. What a killed build left is overwritten by the next."""
    partial_path = path.with_name(f".{path.name}.part")
    try:
        with open(partial_path, "wb") as file:
            build(file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial_path, path)
    finally:
        with suppress(OSError):
            partial_path.unlink()


def _build(
    urls: Sequence[str], files: list[File], last_dot: bool, processes: int, timeout: float, to: IO[bytes]
) -> None:
    count = min(processes, len(files)) if sum(file.size for file in files) > _WORTH_PROCESSES else 0
    with closing(ProcessPool(count, timeout, None, 0) if count > 1 else InlinePool()) as pool:
        pool.begin(partial(_index_job, last_dot))
        tasks = ([url, *file] for url, file in zip(urls, files, strict=True))
        write_index(to, files, _parts(pool.in_order(tasks, 2 * count + 1), len(files)))


def _parts(replies: Iterator[list[Any]], total: int) -> Iterator[ShardIndex]:
    for done, reply in enumerate(replies, 1):
        if sys.stderr and sys.stderr.isatty():
            print(f"\rIndexing shards: {done:,} of {total:,}", end="\n" * (done == total), file=sys.stderr, flush=True)
        yield ShardIndex(*reply)


def _index_job(last_dot: bool, task: list[Any], allocate: object, progress: Callable[[int], None]) -> list[Any]:
    url, *file = task
    return list(index_shard(url, File(*file), last_dot, partial(progress, 0)))
