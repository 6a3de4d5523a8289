"""List and read object stores through fsspec, and the Hugging Face Hub."""

from __future__ import annotations

import errno
import re
import threading
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

from urllib3 import BaseHTTPResponse

from ..errors import ShardError, missing_extra
from .access import CHUNK, Access, NotFound, Unreadable, label, scheme, scrub, shards_among
from .places import Changed, Range
from .readahead import Chunks
from .remote import MOST_REQUESTS, Interrupted, RemoteObject, raise_any_shortage, retry_after
from .web import Target, WebObject, get, skip_body

# Reach fsspec's drivers, and tell their passing failures from their final ones.

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "az": "az", "abfs": "az", "abfss": "az", "hf": "hf"}


def driver_of(url: str) -> str | None:
    """The name of the extra that installs this URL's driver."""
    return _EXTRAS.get(scheme(url))


def connect(url: str, access: Access) -> tuple[Any, str]:
    """The file system, and the path in it."""
    options = {name: value for name, value in access.storage_options.items() if name != "headers"}
    # S3's, GCS's and the Hub's credentials go to one endpoint. With other drivers the URL picks the host.
    if access.is_stranger(url) and driver_of(url) is None:
        options = {}
    elif access.is_stranger(url) and driver_of(url) == "az" and "@" in url.split("/")[2]:
        options = {"anon": True}
    if driver_of(url) == "s3":
        # Some servers ignore If-Match, and some send the whole object's checksum with a range of it.
        config = {"max_pool_connections": MOST_REQUESTS, "response_checksum_validation": "when_required"}
        options = {"local_expiry_check": True, **options, "config_kwargs": config | options.get("config_kwargs", {})}
    try:
        from fsspec.core import url_to_fs

        store, path = url_to_fs(url, **options)
    except Exception as error:
        raise_any_shortage(error)
        if isinstance(error, ImportError) and (extra := driver_of(url)):
            raise Unreadable(str(missing_extra(f"{scheme(url)}://", extra))) from None
        raise Unreadable(scrub(f"{error}. Check the URL's scheme and storage_options.")) from None
    return store, path


def classify(error: Exception) -> Exception:
    """Drivers share no error classes, so whatever is not known to be final is tried again."""
    raise_any_shortage(error)
    name, status, number = type(error).__name__, _status(error), getattr(error, "errno", None)
    if isinstance(error, Unreadable | Interrupted):
        return error
    if name == "FileExpired":
        return Changed()
    if isinstance(error, FileNotFoundError) or status == 404:
        return NotFound("not found. Check the URL.")
    if "requester pays" in str(error).lower():
        return Unreadable("the bucket is requester-pays. Pass storage_options={'requester_pays': 'your-project'}.")
    if name == "CredentialRetrievalError":  # there are credentials, and whatever renews them has failed this once
        return Interrupted(error)
    if isinstance(error, PermissionError) or status in (401, 403) or "Credential" in name or "Authentication" in name:
        return Unreadable(scrub(f"access refused ({error}). Check the credentials and storage_options."))
    if status in (408, 429) or status >= 500 or number == errno.EBUSY:
        return Interrupted(error, retry_after(getattr(getattr(error, "response", None), "headers", {})))
    if status >= 400 or type(error) in (TypeError, ValueError) or number == errno.EINVAL:
        return Unreadable(scrub(f"{error}. Check the URL and storage_options."))
    return Interrupted(error)


def _status(error: Exception) -> int:
    if str(error).startswith("Forbidden"):  # gcsfs raises a bare OSError for this one
        return 403
    # As huggingface_hub and Azure's client keep it, and as gcsfs does. aiohttp's `code` warns.
    status = getattr(getattr(error, "response", None), "status_code", None) or vars(error).get("code")
    return status if isinstance(status, int) else 0


# Hugging Face's Hub, whose API has a small quota. One call finds a repository's commit, and files come by HTTP.

_HUB_NAME = re.compile(
    r"(?:(?i:hf)://)?(?P<root>(?:(?P<kind>dataset|space|model|kernel|bucket)s/)?(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr/\d+|convert/[\w.-]+)|[^/]+))?)(?P<path>/.*)?"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_API_TIMEOUT = 10.0  # huggingface_hub's own for a look-up

_asking = threading.Lock()  # so that 64 shards that open together make one call


class HubObject(WebObject):
    how_to_log_in = "Check the name, and for a private or gated repository set HF_TOKEN."

    def __init__(self, url: str, access: Access) -> None:
        super().__init__(url, access)
        self._resolving = threading.Lock()

    def _request(self, target: Target, headers: dict[str, str], silence: float) -> tuple[BaseHTTPResponse, Target]:
        """The Hub signs its redirect for the range that was asked, so that is resolved first, once and with none."""
        with self._resolving:
            if (resolved := self._redirected) is None:
                response, resolved = get(target, {}, silence, "HEAD")
                if response.status >= 400:
                    return response, resolved
                skip_body(response)
                self._redirected = resolved
        return get(resolved, headers, silence)

    def target(self) -> Target:
        try:
            name, store = _parse_hub_name(self.url), connect("hf://", self.access)[0]
            from huggingface_hub.utils import build_hf_headers

            version = "" if name["kind"] == "bucket" else f"/{_commit(name, self.access)}"
            url = f"{store.endpoint}/{_repository(name)}/resolve{version}{quote(name['path'] or '')}"
            return Target(url, build_hf_headers(token=store.token, library_name="webloader"))
        except Exception as error:
            raise classify(error) from None


def pin_commits(urls: list[str], access: Access) -> None:
    """Fix each repository's commit now. A failure is left for the first read, which retries or reports it."""
    named = (name for url in urls if url.startswith("hf://") and (name := _HUB_NAME.fullmatch(url)))
    for url in {name["root"]: name.string for name in named}.values():
        with suppress(Unreadable, Interrupted):
            at_commit(url, access)


def at_commit(url: str, access: Access) -> str:
    name = _parse_hub_name(url)
    if name["kind"] == "bucket":  # these have no history
        return url
    return f"hf://{_repository(name)}@{_commit(name, access)}{name['path'] or ''}"


def as_named(listed: str, url: str) -> str:
    """A file that was listed at a commit, under the revision that `url` names. States record that name."""
    return f"hf://{_parse_hub_name(url)['root'].removeprefix('models/')}{_parse_hub_name(listed)['path']}"


def _parse_hub_name(url: str) -> re.Match[str]:
    if name := _HUB_NAME.fullmatch(url):
        return name
    raise Unreadable("it names no repository. Write hf://datasets/owner/name/path.")


def _repository(name: re.Match[str]) -> str:
    return name["root"].partition("@")[0].removeprefix("models/")


def _commit(name: re.Match[str], access: Access) -> str:
    revision = unquote(name["revision"] or "main")
    if _COMMIT.fullmatch(revision):
        return revision
    key = f"{_repository(name)}@{revision}"
    with _asking:
        if key not in access.commits:
            access.commits[key] = _ask_for_commit(name, revision, access)
        return access.commits[key]


def _ask_for_commit(name: re.Match[str], revision: str, access: Access) -> str:
    store, _ = connect("hf://", access)
    from huggingface_hub import HfApi

    api = HfApi(endpoint=store.endpoint, token=store.token)
    try:
        info = api.repo_info(
            name["repository"], revision=revision, repo_type=name["kind"], timeout=_API_TIMEOUT, expand=["sha"]
        )
    except Exception as error:
        raise classify(error) from None
    return str(info.sha or quote(revision, safe=""))


# List and read object stores through fsspec.

_VERSION_KEYS = ("ETag", "etag", "LastModified", "last_modified", "mtime")
# A driver gives a block whole or not at all, so blocks shrink on a bad line and grow on a good one.
_SMALLEST_BLOCK = 1 << 12
_LARGEST_BLOCK = 1 << 23


def list_store(url: str, access: Access, *, wild: bool) -> list[str]:
    """The objects that a pattern matches, the shards in a folder, or the object itself."""
    try:
        store, path = connect(at_commit(url, access) if scheme(url) == "hf" else url, access)
        store.invalidate_cache()
        if wild:
            entries = store.glob(path, detail=True).values()
        elif store.isdir(path):
            listed = {entry["name"]: entry for entry in store.ls(path, detail=True)}
            entries = [listed[name] for name in shards_among(listed)]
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
        return as_named(name, url)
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
