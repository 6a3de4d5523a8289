"""List and read object stores through fsspec."""

from __future__ import annotations

from typing import Any

from ..errors import ShardError
from . import hub
from .access import CHUNK, Access, Unreadable
from .drivers import classify, connect, driver_of
from .places import Changed, Range
from .readahead import Chunks
from .remote import RemoteObject
from .urls import is_shard, label, scheme

_VERSION_KEYS = ("ETag", "etag", "LastModified", "last_modified", "mtime")
# A driver gives a block whole or not at all, so blocks shrink on a bad line and grow on a good one.
_SMALLEST_BLOCK = 1 << 12
_LARGEST_BLOCK = 1 << 23


def list_store(url: str, access: Access, *, wild: bool) -> list[str]:
    """The objects that a pattern matches, the archives in a folder, or the object itself."""
    try:
        store, path = connect(hub.at_commit(url, access) if scheme(url) == "hf" else url, access)
        store.invalidate_cache()
        if wild:
            entries = store.glob(path, detail=True).values()
        elif store.isdir(path):
            entries = [entry for entry in store.ls(path, detail=True) if is_shard(entry["name"])]
        else:
            return [url]
        store.invalidate_cache()  # the Hub's driver would copy the listing for each thread
    except Exception as error:
        raise ShardError(label(url), f"cannot be listed: {classify(error)}") from None
    files = {_full_name(entry["name"], url, path): entry for entry in entries if entry["type"] == "file"}
    if driver_of(url) == "gs":
        for name, entry in files.items():
            if entry.get("generation") and not _transcoded(entry):
                access.generations[name] = entry["size"], entry["generation"]
    return list(files)


def _full_name(name: str, url: str, path: str) -> str:
    """Put back what the driver took out when it made `path` of `url`."""
    if scheme(url) == "hf":
        return hub.as_named(name, url)
    container, host = path.partition("/")[0], url.split("/")[2]
    if driver_of(url) == "az" and host.startswith(f"{container}@"):
        return f"{scheme(url)}://{host}{name.removeprefix(container)}"
    return (url[: url.rfind(path)] if path and path in url else f"{scheme(url)}://") + name


def _transcoded(info: dict[str, Any]) -> bool:
    """GCS inflates such an object on its way out, and then ignores ranges."""
    return info.get("contentEncoding") == "gzip"


class StoreObject(RemoteObject):
    """For a driver that cannot tie a read to a version: the object is looked up again after each block."""

    def __init__(self, url: str, access: Access) -> None:
        super().__init__(url, access)
        self._block = CHUNK

    def attempt(self, part: Range) -> Chunks:
        try:
            store, path = connect(self.url, self.access)  # drivers that are not thread-safe keep one for each thread
            if self.size is None:
                self._open(store, path)
            self.serves_ranges = True
            while (length := int(min(self.missing(part), self._block))) and not part.transfer.stop.is_set():
                self.access.meter.add("requests")
                if not (block := self._read_block(store, path, part.offset, part.offset + length)):
                    return
                if len(block) > length:
                    raise Unreadable("the store sent more than was asked for. Store it with no Content-Encoding.")
                self._block = min(self._block * 2, _LARGEST_BLOCK)
                yield block
        except Exception as error:
            self._block = max(self._block // 8, _SMALLEST_BLOCK)
            raise classify(error) from None

    def _open(self, store: Any, path: str) -> None:
        self._look_up(store, path)

    def _read_block(self, store: Any, path: str, start: int, end: int) -> bytes:
        unbuffered = {} if store.async_impl else {"cache_type": "none"}
        block: bytes = store.cat_file(path, start=start, end=end, **unbuffered)
        self._look_up(store, path)
        return block

    def _look_up(self, store: Any, path: str) -> None:
        _forget(store, path)
        self.access.meter.add("requests")
        self._examine(store.info(path))

    def _examine(self, info: dict[str, Any]) -> None:
        if info["type"] == "directory":
            raise Unreadable("it is a folder. Name the shards in it.")
        self.met(int(info["size"]), **{key: info.get(key) for key in _VERSION_KEYS})


class S3Object(StoreObject):
    """An open file of s3fs sends its ETag with each range, so one look-up serves the whole object."""

    def _open(self, store: Any, path: str) -> None:
        _forget(store, path)
        self.access.meter.add("requests")
        self._file = store.open(path, "rb", cache_type="none")
        self._examine(self._file.details)

    def _read_block(self, store: Any, path: str, start: int, end: int) -> bytes:
        block: bytes = self._file._fetch_range(start, end)  # `read` moves a position, which threads cannot share
        return block


class GcsObject(StoreObject):
    """Each range names the generation that the listing gave, or else one look-up."""

    _inflated: bytes | None = None

    def _open(self, store: Any, path: str) -> None:
        if self.url in self.access.generations:
            size, self._generation = self.access.generations[self.url]
        else:
            # `info` would also ask whether the name is a folder, which costs two listings.
            self.access.meter.add("requests")
            bucket, key, generation = store.split_path(path)
            info = store.call("GET", "b/{}/o/{}", bucket, key, generation=generation, json_out=True)
            size, self._generation = int(info["size"]), info.get("generation")
            if _transcoded(info):
                self._inflated = inflated = store.cat_file(path, generation=self._generation)
                size = len(inflated)
        self.met(size, generation=self._generation)

    def _read_block(self, store: Any, path: str, start: int, end: int) -> bytes:
        if self._inflated is not None:
            return self._inflated[start:end]
        try:
            block: bytes = store.cat_file(path, start=start, end=end, generation=self._generation)
        except FileNotFoundError:
            raise Changed() from None
        return block


def _forget(store: Any, path: str) -> None:
    """Drivers answer from the folder's listing if they have it, and adlfs forgets only the very path it is given."""
    store.invalidate_cache(path)
    store.invalidate_cache(path.rpartition("/")[0])


def store_object(url: str, access: Access) -> StoreObject:
    return {"s3": S3Object, "gs": GcsObject}.get(driver_of(url) or "", StoreObject)(url, access)
