"""Reach fsspec's drivers, and tell their passing failures from their final ones."""

from __future__ import annotations

import errno
from typing import Any

from ..errors import missing_extra
from .access import Access, NotFound, Unreadable
from .places import Changed
from .remote import Interrupted, raise_any_shortage, retry_after
from .server import MOST_REQUESTS
from .urls import scheme, scrub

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
