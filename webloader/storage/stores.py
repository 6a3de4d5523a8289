"""List and read object stores through fsspec."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from typing import Any

from ..errors import ShardError, missing_extra
from .access import Access, Unreadable
from .retry import Download, Interrupted, changed
from .urls import is_shard, label, scheme, scrub

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "az": "az", "abfs": "az", "hf": "hf"}
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "LastModified", "last_modified", "mtime")
# A range that fails is lost whole, so ranges shrink on a bad line and grow on a good one.
_SMALLEST_BLOCK = 1 << 12
_LARGEST_BLOCK = 1 << 23


def list_store(url: str, access: Access, *, wild: bool) -> list[str]:
    """The objects that a pattern matches, the archives in a folder, or the object itself."""
    try:
        store, path = _connect(url, access)
        store.invalidate_cache()
        if wild:
            entries = store.glob(path, detail=True).values()
        elif store.isdir(path):
            entries = [entry for entry in store.ls(path, detail=True) if is_shard(entry["name"])]
        else:
            return [url]
    except Exception as error:
        raise ShardError(label(url), scrub(f"cannot be listed: {error}")) from None
    # Drivers leave the host out of a name, unless it is a bucket.
    root = url[: url.find(path)] if path and path in url else f"{scheme(url)}://"
    return [root + entry["name"] for entry in entries if entry["type"] == "file"]


def read_store(job: Download) -> Iterator[bytes]:
    store, path = _connect(job.url, job.access)
    try:
        size = _examine(store, path, job)
        with store.open(path, "rb", cache_type="none") as file:
            _examine(store, path, job)  # the file may have been opened on a newer one
            file.seek(job.offset)
            while job.offset < size and not job.transfer.stop.is_set():
                chunk = file.read(min(job.block, size - job.offset))
                if _EXTRAS.get(scheme(job.url)) != "s3":  # only s3fs is known to tie each range to the version
                    _examine(store, path, job)
                if not chunk:
                    return
                yield chunk
                job.block = min(job.block * 2, _LARGEST_BLOCK)
    except Unreadable:
        raise
    except Exception as error:
        job.block = max(job.block // 8, _SMALLEST_BLOCK)
        raise _classify(error) from None


def _connect(url: str, access: Access) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    options = {name: value for name, value in access.storage_options.items() if name != "headers"}
    try:
        store, path = url_to_fs(url, **options)
    except Exception as error:
        kind = scheme(url)
        if isinstance(error, ImportError) and kind in _EXTRAS:
            raise Unreadable(str(missing_extra(f"{kind}://", _EXTRAS[kind]))) from None
        raise Unreadable(scrub(f"{error}. Check the URL's scheme and storage_options.")) from None
    return store, path


def _examine(store: Any, path: str, job: Download) -> int:
    store.invalidate_cache(path)
    info = store.info(path)
    if info["type"] == "directory":
        raise Unreadable("it is a folder. Name the shards in it.")
    job.met(info["size"], next((info[key] for key in _VERSION_KEYS if info.get(key)), None))
    return int(info["size"])


def _classify(error: Exception) -> Exception:
    """Drivers share no error classes, so whatever is not known to be final is tried again."""
    name = type(error).__name__
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "code", None)
    if isinstance(error, FileNotFoundError) or status == 404:
        return Unreadable("not found. Check the URL.")
    if isinstance(error, PermissionError) or status in (401, 403) or "Credentials" in name:
        return Unreadable(scrub(f"access refused ({error}). Check the credentials and storage_options."))
    if name == "FileExpired":
        return changed()
    if isinstance(error, TypeError) or getattr(error, "errno", None) == errno.EINVAL:
        return Unreadable(scrub(f"{error}. Check the URL and storage_options."))
    return Interrupted(error, 0.0 if getattr(error, "errno", None) == errno.EBUSY else None)
