"""Recognise a shard whose samples' members lie apart, as `tar` leaves them without `--sort=name`."""

from __future__ import annotations

from collections import Counter, defaultdict
from contextlib import suppress

from ..storage.access import Access, Unreadable
from ..storage.files import FileBuffer
from ..tar.fields import is_image
from ..tar.table import text
from ..tar.walk import walk
from .members import open_shard, split_name

# Within how many bytes past the first samples a key must come back. A stream has to be read for that, a file not.
_STREAM_SEARCH, _FILE_SEARCH = 1 << 28, 1 << 32


def fields_if_unsorted(url: str, samples: int, key_rule: str) -> list[list[str]]:
    """The fields that most of the first `samples` have, each as its alternatives. Empty if it is sorted."""
    found = _first_samples(url, samples, key_rule)
    counts = Counter(field for fields in found for field in fields)
    pictures = [field for field in counts if is_image(field) and "." not in field]
    exclusive = all(len(fields.intersection(pictures)) <= 1 for fields in found)
    groups = [pictures] * exclusive + [[field] for field in counts if not (exclusive and field in pictures)]
    return [sorted(names) for names in groups if 2 * sum(counts[name] for name in names) > len(found)]


def _first_samples(url: str, samples: int, key_rule: str) -> list[set[str]]:
    """The fields of each of the first keys, from all over the shard, if any of those keys comes back."""
    found: defaultdict[bytes, set[str]] = defaultdict(set)
    previous, unsorted, latest = None, False, 0
    with open_shard(url, Access()) as source, suppress(Unreadable):  # the loader reports damage
        search = _FILE_SEARCH if isinstance(source, FileBuffer) else _STREAM_SEARCH
        for start, name, *_ in walk(source):
            if name is None or (start > latest + search and not unsorted):
                break
            key, field = split_name(name, key_rule) or (b"", b"")
            if field and (key in found or len(found) < samples):
                unsorted |= key != previous and key in found and text(field).lower() not in found[key]
                found[key].add(text(field).lower())
                latest = start
            previous = key if field else previous
    return list(found.values()) if unsorted else []
