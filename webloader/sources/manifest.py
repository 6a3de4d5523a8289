"""Manifests: JSON or text files that list shards, usually with their sample counts."""

from __future__ import annotations

import json
import operator
import os
import posixpath
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin, urlsplit

from ..errors import ShardError, raise_if_shortage
from ..index.format import Summary
from ..storage.access import (
    JSON_LINES,
    Access,
    DownloadState,
    NotFound,
    Unreadable,
    format_of,
    is_archive,
    is_web,
    label,
    named_format,
    origin,
    scheme,
    without_secrets,
)
from ..storage.cache import cached_place
from ..storage.compression import decompressed
from ..storage.drafts import write_whole
from ..storage.fetch import fetch, read_range
from ..storage.specs import MAX_SHARDS, Urls, expand, expand_braces, has_wildcard, matches
from ..storage.stores import pin_commits
from .tables import read_list

WIDS_VERSION = 1
MAX_MANIFEST_SIZE = 1 << 28  # over a million shards
MAX_COUNT = 10**12  # a shard of half a petabyte; with ten million of them the sum is near what an int64 holds

_PART = "offsets_v2"  # the key under which a shard's entry describes its part of the index
_READ_AT_ONCE = 16  # img2dataset leaves a small file for each shard, and a store takes a round trip for each
_LONGEST_ENTRY = 1 << 16  # of a manifest in JSON Lines
_EXPECTED = "Expected a list of shards, or their counts by name; `webloader index` writes one."
_MANIFEST = re.compile(r"\.(?:jsonl?|txt|list)", re.IGNORECASE)
_SPLIT = re.compile(r"(.*\.json(?:\?.*)?)#([^/]+)", re.DOTALL | re.IGNORECASE)
_SECOND_ROW = re.compile(rb"\}\s*\n\{")  # in one document there would be a comma between them
_PLAIN_NAME = re.compile(r"(?:\w[\w.-]*/)*\w[\w.-]*", re.ASCII)
# S3, GCS and Azure sign one object this way, and would refuse the signature even for a public shard.
_FOR_ONE_OBJECT = re.compile(r"(?:^|&)(?:X-(?:Amz|Goog)-Credential=|AWSAccessKeyId=|GoogleAccessId=|sr=b)", re.I)
_NAME_KEYS = ("url", "path", "filename", "name", "shard")
_COUNT_KEYS = ("nsamples", "num_samples", "samples", "count", "num_sequences")


@dataclass(frozen=True)
class Shards:
    urls: list[str]
    counts: list[int] | None  # known only when a manifest gave one for every shard
    summaries: Mapping[str, Summary]  # of the indexes that manifests name, by shard


class ManifestEntry(NamedTuple):
    url: str
    samples: int | None
    summary: Summary | None = None


def find_shards(urls: Urls, access: Access) -> Shards:
    names = [match for url in expand(urls) for match in _matches(url, access)]
    lines = [name.url for name in names if isinstance(name, _Manifest) and _suffix(name.url) == ".jsonl"]
    if lines and not _lists_shards(lines[0], access):  # the first speaks for all, which may be thousands
        names = [own.url if isinstance(own, _Manifest) and _suffix(own.url) == ".jsonl" else own for own in names]
    _note_origins(access.named, (name.url if isinstance(name, _Manifest) else name for name in names))
    manifests = iter(_read_all([name for name in names if isinstance(name, _Manifest)], access))
    found: list[str] = []
    counts: list[int] = []
    summaries: dict[str, Summary] = {}
    for name in names:
        if isinstance(name, _Manifest):
            listed = next(manifests)
            places = [url for shard in listed for url in (shard.url, shard.summary and shard.summary.place) if url]
            _note_origins(access.listed if scheme(name.url) else access.named, map(str, places))
            found += [shard.url for shard in listed]
            counts += [shard.samples for shard in listed if shard.samples is not None]
            summaries |= {shard.url: shard.summary for shard in listed if shard.summary}
        else:
            found.append(name)
    if other := next((url for url in found if format_of(url) != format_of(found[0])), None):
        raise ValueError(
            f"A source has shards of one format, but {label(found[0])} is {format_of(found[0])} and {label(other)} is "
            f'{format_of(other)}. Narrow the pattern, or mix sources, as in {{"a": "*.tar", "b": "*.parquet"}}.'
        )
    if access.cache_dir is None:  # a warm cache must serve without the network
        pin_commits(found, access)
    return Shards(found, counts if len(counts) == len(found) else None, summaries)


def _note_origins(origins: set[tuple[str, str]], urls: Iterable[str]) -> None:
    origins.update(map(origin, {"/".join(url.split("/", 3)[:3]) for url in urls if scheme(url) not in ("", "pipe")}))


@dataclass(frozen=True)
class _Manifest:
    url: str


def _matches(url: str, access: Access) -> Iterable[str | _Manifest]:
    file, split = _file_and_split(url) if _MANIFEST.search(url) and scheme(url) != "pipe" else ("", None)
    if not (file and _suffix(file)):
        found = matches(url, access)
        is_folder = found != [url] and (not has_wildcard(url) or os.path.isdir(url))
        if is_folder and format_of(found[0]) == JSON_LINES:
            _check_none_is_left_out(url, access)
        return found
    files = matches(file, access) if has_wildcard(file) else [file]
    return [_Manifest(f"{file}#{split}" if split else file) for file in files]


def _check_none_is_left_out(folder: str, access: Access) -> None:
    """Beside JSON Lines, a .json file may describe them or be one more. Of numbered ones, the first speaks for all."""
    others = [url for url in matches(posixpath.join(folder, "*"), access) if url.lower().endswith(".json")]
    for url in {re.sub(r"\d+", "", url): url for url in reversed(others)}.values():
        if _SECOND_ROW.search(_head(url, access)):
            raise ShardError(label(url), "it is JSON Lines too. Call it .jsonl, or leave it out with a pattern.")


def _head(url: str, access: Access) -> bytes:
    if not scheme(url) and not os.path.isfile(url):  # a named pipe can be read only once
        return b""
    try:
        return read_range(cached_place(url, access), 0, _LONGEST_ENTRY, lambda: None)
    except NotFound:
        return b""
    except Unreadable as error:
        raise ShardError(label(url), str(error)) from None


def _lists_shards(url: str, access: Access) -> bool:
    """Whether a .jsonl file is a manifest. A row of data may have a `url` too, as C4's have."""
    head = _head(url, access)
    try:
        first, *_ = next(decompressed(iter([head]))[1], b"").removeprefix(BOM_UTF8).lstrip().split(b"\n")
        name, count = _list_entry(entry := json.loads(first))
    except (ValueError, RecursionError, Unreadable):
        return False
    if not isinstance(name, str) or (isinstance(entry, dict) and "text" in entry):
        return False
    # A row of data may well have a name and a count.
    counts_samples = not isinstance(entry, dict) or any(key.startswith("n") and key in entry for key in _COUNT_KEYS)
    is_there = not scheme(url) and os.path.isfile(os.path.join(os.path.dirname(url), name))
    names_a_shard = counts_samples or is_there or named_format(name.partition("?")[0])
    return is_archive(name.partition("?")[0]) or bool(count is not None and names_a_shard)


def _suffix(url: str) -> str:
    """That of a manifest, or else nothing."""
    suffix = posixpath.splitext(urlsplit(url).path if is_web(url) else url)[1].lower()
    return suffix if _MANIFEST.fullmatch(suffix) and not os.path.isdir(url) else ""


def _file_and_split(url: str) -> tuple[str, str | None]:
    match = _SPLIT.fullmatch(url)
    return (match[1], match[2]) if match and not is_archive(url) and not os.path.lexists(url) else (url, None)


def _read_all(manifests: list[_Manifest], access: Access) -> list[list[ManifestEntry]]:
    read, urls = partial(read_manifest, access=access), [manifest.url for manifest in manifests]
    if sum(map(bool, map(scheme, urls))) < 2:
        return list(map(read, urls))
    with ThreadPoolExecutor(_READ_AT_ONCE, "webloader-manifest") as threads:
        return list(threads.map(read, urls))


def read_manifest(url: str, access: Access) -> list[ManifestEntry]:
    file, split = _file_and_split(url)
    try:
        locate = _locator(file)
        entries = _parsed(_download(file, access), file, split)
        if listed := [_listed(locate, access, *entry) for entry in entries]:
            return listed
        raise ValueError("it lists no shard")
    except Unreadable as error:
        problem = str(error)
    except RecursionError:
        problem = f"not a manifest (it is nested too deeply). {_EXPECTED}"
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        advice = "If it is JSON Lines, call it .jsonl." if str(error).startswith("Extra data") else _EXPECTED
        problem = f"not a manifest ({type(error).__name__}: {error}). {advice}"
    except MemoryError as error:
        raise_if_shortage(error)
    raise ShardError(label(file), problem)


def _listed(locate: Callable[[str], str], access: Access, name: Any, count: Any, entry: Any = None) -> ManifestEntry:
    url, samples = locate(_name(name)), _count(count, name)
    if entry is None or samples is None or not isinstance(part := entry.get(_PART), dict):
        return ManifestEntry(url, samples)
    place = locate(_name(part["url"]))
    numbers = [operator.index(n) for n in (*part["head"], samples, entry["filesize"], part["archive_size"])]
    if len(numbers) != 5 or min(numbers) < 0 or max(numbers) >= 1 << 63:
        raise ValueError(f"the entry of {label(url)} is damaged")
    place = place if scheme(place) else os.path.join(access.folder, place)
    facts = str(part["stamp"]), part["key"] == "last_dot", None, part.get("keys"), part.get("probe")
    return ManifestEntry(url, samples, Summary._make([place, *numbers, *facts, ()]))


def write_manifest(url: str, shards: Iterable[ManifestEntry], access: Access) -> None:
    """Write wids's format. Shards that lie near it are named relative to it, so the folder can be moved."""
    shardlist = [_written_entry(url, shard) for shard in shards]
    document = {"__kind__": "wids-shard-index-v1", "wids_version": WIDS_VERSION, "shardlist": shardlist}
    write_whole(url, f"{json.dumps(document, indent=1)}\n".encode(), access)


def name_in(manifest: str, url: str) -> str:
    if scheme(url):
        return without_secrets(url).removeprefix(f"{manifest.rpartition('/')[0]}/" if scheme(manifest) else "")
    return os.path.relpath(url, os.path.dirname(os.path.abspath(manifest)))


def _written_entry(manifest: str, shard: ManifestEntry) -> dict[str, Any]:
    entry: dict[str, Any] = {"url": name_in(manifest, shard.url), "nsamples": shard.samples}
    if summary := shard.summary:
        entry["filesize"] = summary.size
        entry[_PART] = {
            "url": name_in(manifest, str(summary.place)),
            "head": [summary.head_size, summary.head_checksum],
            "archive_size": summary.archive_size,
            "stamp": summary.stamp,
            "key": "last_dot" if summary.last_dot else "first_dot",
            "keys": summary.keys,
            "probe": summary.probe,
        }
    elif not scheme(shard.url):
        entry["filesize"] = os.path.getsize(shard.url)
    return entry


def _download(url: str, access: Access) -> bytearray:
    data, transfer = bytearray(), DownloadState()
    with closing(fetch(url, 0, access, transfer)) as stored:
        for chunk in decompressed(stored)[1]:
            data += chunk
            if max(len(data), transfer.size or 0) > MAX_MANIFEST_SIZE:
                raise Unreadable(f"a manifest may hold at most {MAX_MANIFEST_SIZE:,} bytes. Split it.")
    return data


def _parsed(data: bytearray, file: str, split: str | None) -> Iterable[tuple[Any, ...]]:
    if _suffix(file) == ".json":
        return _entries(json.loads(data), file, split)
    if _suffix(file) == ".jsonl":
        return map(_open_lm_entry, map(json.loads, filter(str.strip, data.decode("utf-8-sig").splitlines())))
    lines = _names_in_list(data, file)
    if lines and not scheme(file) and not scheme(lines[0]) and _from_working_folder(lines[0], file):
        lines = [line if scheme(line) else os.path.abspath(line) for line in lines]
    return map(_list_entry, lines)


def _names_in_list(data: bytearray, file: str) -> list[str]:
    names: list[str] = []
    for line in (line for line in map(str.strip, read_list(data)) if not line.startswith("#")):
        is_literal = "{" not in line or os.path.lexists(os.path.join(os.path.dirname(file), line))
        names += [line] if is_literal else expand_braces(line)
        if "*" in line.partition("?")[0]:
            raise Unreadable("a list cannot hold patterns with *. Write a range, or pass the pattern as urls.")
        if len(names) > MAX_SHARDS:
            raise Unreadable(f"it lists more than {MAX_SHARDS:,} shards, which is a fixed limit.")
    return names


def _from_working_folder(name: str, file: str) -> bool:
    """Lists that `ls` or `find` wrote name shards from where they ran, and not from the list's own folder."""
    return os.path.exists(name) and not os.path.exists(os.path.join(os.path.dirname(file), name))


def _open_lm_entry(item: Any) -> tuple[Any, Any]:
    """open_lm leaves out each shard's suffix."""
    name, count = _list_entry(item)
    bare = isinstance(item, dict) and "num_sequences" in item and isinstance(name, str) and not is_archive(name)
    return f"{name}.tar" if bare else name, count


def _entries(document: Any, file: str, split: str | None) -> Iterable[tuple[Any, ...]]:
    if isinstance(document, dict) and isinstance(document.get("splits"), dict):
        return _timm_entries(document["splits"], file, split)
    if split is not None:
        raise Unreadable(f"it has no splits. Leave out #{split}.")
    if isinstance(document, list):
        return map(_list_entry, document)
    if not isinstance(document, dict):
        raise ValueError("it is neither a list nor an object")
    if "wids_version" in document or "shardlist" in document:
        return _wids_entries(document)
    if "successes" in document:
        return [(_img2dataset_shard(file), document["successes"])]
    if None in document.values():
        raise ValueError("it has a name with no count")
    return document.items()


def _wids_entries(document: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
    if document.get("wids_version", WIDS_VERSION) != WIDS_VERSION or document.get("datasets"):
        raise ValueError(f"only a plain shardlist of wids_version {WIDS_VERSION} can be read")
    base = document.get("base") or ""
    for shard in document["shardlist"]:
        name = shard["url"]
        yield posixpath.join(base, name) if base and not scheme(name) else name, shard["nsamples"], shard


def _timm_entries(splits: dict[str, Any], file: str, split: str | None) -> Iterable[tuple[Any, Any]]:
    if not splits:
        return []
    if split is None and len(splits) == 1:
        (split,) = splits
    if split not in splits:
        cause = "it has several splits" if split is None else f"it has no split {split!r}"
        example = f"{label(file)}#{next(iter(splits))}"
        raise Unreadable(f"{cause}. Name one of {', '.join(map(repr, list(splits)[:20]))}, as in {example!r}.")
    names, counts = splits[split]["filenames"], splits[split].get("shard_lengths")
    if not isinstance(names, list) or (counts and (not isinstance(counts, list) or len(counts) != len(names))):
        raise ValueError("filenames and shard_lengths are not two lists of one length")
    return zip(names, counts or [None] * len(names), strict=True)


def _img2dataset_shard(file: str) -> str:
    name = posixpath.basename(label(file))
    if not name.endswith("_stats.json"):
        raise Unreadable("it has img2dataset's counts, but names no shard. For 00000.tar, call it 00000_stats.json.")
    return name.removesuffix("_stats.json") + ".tar"


def _list_entry(item: Any) -> tuple[Any, Any]:
    if isinstance(item, list) and len(item) == 2:
        return item[0], item[1]
    if isinstance(item, dict):
        name, count = (next((item[key] for key in keys if key in item), None) for keys in (_NAME_KEYS, _COUNT_KEYS))
    else:
        name, count = item, None
    # Class names and annotations come as lists too.
    if count is None and isinstance(name, str) and not scheme(name) and not named_format(name.partition("?")[0]):
        raise ValueError(f"{name.partition('?')[0][:200]!r} is not the name of a shard")
    return name, count


def _name(name: Any) -> str:
    if not isinstance(name, str) or not name or "\0" in name:
        raise ValueError("an entry names no shard")
    return name


def _count(count: Any, name: str) -> int | None:
    if (isinstance(count, str) and count.strip().isdecimal()) or (isinstance(count, float) and count.is_integer()):
        count = int(count)
    if count is None or (type(count) is int and 0 <= count <= MAX_COUNT):
        return count
    raise ValueError(f"the count of {label(name).partition('?')[0][:200]!r} is not a whole number up to {MAX_COUNT:,}")


def _locator(manifest: str) -> Callable[[str], str]:
    """A function from the names in a manifest to URLs. What they share is worked out once."""
    if is_web(manifest):
        query = urlsplit(manifest).query
        query = "" if not query or _FOR_ONE_OBJECT.search(query) else f"?{query}"
        return partial(_locate_on_web, manifest, urljoin(manifest, "."), query)
    if scheme(manifest):
        return partial(_locate, f"{manifest.rpartition('/')[0]}/", True)
    return partial(_locate, os.path.join(os.path.dirname(manifest) or ".", ""), False)


def _locate(folder: str, remote: bool, name: str) -> str:
    kind = scheme(name)
    if kind == "pipe":
        raise Unreadable("it lists a pipe: command. Commands run only when the program passes them itself.")
    if kind == "file":
        if remote:
            raise Unreadable("a remote manifest may not name local files.")
        return os.path.abspath(name.removeprefix("file://"))
    return name if kind or (name.startswith("/") and not remote) else folder + name


def _locate_on_web(manifest: str, folder: str, query: str, name: str) -> str:
    """The manifest's query may be what grants access, so shards of its origin get it unless they have their own."""
    if _PLAIN_NAME.fullmatch(name):
        return folder + name + query
    url = _locate(folder, True, name) if scheme(name) else urljoin(manifest, quote(name, safe="/%?&="))
    return url + query if query and "?" not in url and origin(url) == origin(manifest) else url
