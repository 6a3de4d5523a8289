"""Manifests: lists of shards with their sample counts, in wids's or open_clip's format."""

from __future__ import annotations

import json
import os
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

from ..errors import ShardError
from ..storage.access import Access, Transfer, Unreadable
from ..storage.fetch import fetch
from ..storage.specs import Urls, expand, matches
from ..storage.urls import is_web, label, scheme

WIDS_VERSION = 1
MAX_MANIFEST_SIZE = 1 << 28  # over a million shards

_EXPECTED = "Expected wids's shardindex.json or open_clip's sizes.json; `webloader index` writes one."


@dataclass(frozen=True)
class Shards:
    urls: list[str]
    counts: list[int] | None  # known only when every shard came from a manifest


def find_shards(urls: Urls, access: Access) -> Shards:
    found: list[str] = []
    counts: list[int] = []
    for url in expand(urls):
        if _is_manifest(url):
            listed = read_manifest(url, access)
            found += [shard for shard, _ in listed]
            counts += [count for _, count in listed]
        else:
            found += matches(url, access)
    return Shards(found, counts if len(counts) == len(found) else None)


def _is_manifest(url: str) -> bool:
    if ".json" not in url or scheme(url) == "pipe":
        return False
    return (urlsplit(url).path if is_web(url) else url).endswith(".json")


def read_manifest(url: str, access: Access) -> list[tuple[str, int]]:
    try:
        return [(_locate(name, url), count) for name, count in _entries(json.loads(_download(url, access)))]
    except Unreadable as error:
        raise ShardError(label(url), str(error)) from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        problem = f"not a manifest ({type(error).__name__}: {error}). {_EXPECTED}"
        raise ShardError(label(url), problem) from None


def write_manifest(path: str, shards: Iterable[tuple[str, int]]) -> None:
    """Write wids's format. Local shards are named relative to it, so the folder can be moved."""
    folder = os.path.dirname(os.path.abspath(path))
    shardlist = [
        {"url": url, "nsamples": count}
        if scheme(url)
        else {"url": os.path.relpath(url, folder), "nsamples": count, "filesize": os.path.getsize(url)}
        for url, count in shards
    ]
    document = {"__kind__": "wids-shard-index-v1", "wids_version": WIDS_VERSION, "shardlist": shardlist}
    with open(path, "w", encoding="utf-8") as file:
        print(json.dumps(document, indent=1), file=file)


def _download(url: str, access: Access) -> bytearray:
    data = bytearray()
    for chunk in fetch(url, 0, access, Transfer()):
        data += chunk
        if len(data) > MAX_MANIFEST_SIZE:
            raise Unreadable(f"a manifest may hold at most {MAX_MANIFEST_SIZE:,} bytes. Split it.")
    return data


def _entries(document: Any) -> list[tuple[str, int]]:
    if "wids_version" not in document:
        entries = list(document.items())
    elif document["wids_version"] != WIDS_VERSION or document.get("datasets"):
        raise ValueError(f"only a plain shardlist of wids_version {WIDS_VERSION} can be read")
    else:
        base = document.get("base") or ""
        entries = [
            (shard["url"] if scheme(shard["url"]) else posixpath.join(base, shard["url"]), shard["nsamples"])
            for shard in document["shardlist"]
        ]
    if not entries:
        raise ValueError("it lists no shard")
    for name, count in entries:
        if type(count) is not int or count < 0:
            raise ValueError(f"the count of {label(name)!r} is not a whole number")
    return entries


def _locate(name: str, manifest: str) -> str:
    if scheme(name) == "pipe":
        raise Unreadable("it lists a pipe: command. Commands run only when the program passes them itself.")
    if scheme(name) == "file":
        if scheme(manifest):
            raise Unreadable("a remote manifest may not name local files.")
        return os.path.abspath(name.removeprefix("file://"))
    if scheme(name):
        return name
    if is_web(manifest):
        return urljoin(manifest, quote(name, safe="/%?&="))
    if scheme(manifest):
        return f"{manifest.rpartition('/')[0]}/{name}"
    return os.path.join(os.path.dirname(manifest) or ".", name)
