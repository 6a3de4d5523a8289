"""What the first samples of some shards hold, and the loader arguments that follow from it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ..decode.audio import Audio
from ..decode.members import Codecs
from ..decode.video import Video
from ..errors import LoaderError, SampleError
from ..formats.tar_headers import walk
from ..loader.loaders import WebLoader
from ..samples.fields import KEY, URL, extension, is_image, member_type
from ..samples.table import text
from ..sources.manifest import find_shards
from ..sources.source import Source
from ..storage.access import Access, Unreadable, label
from ..storage.files import FileBuffer
from .catalog import key_and_field, open_shard


@dataclass
class FieldSurvey:
    image: bool
    video: bool = False
    sizes: list[int] = field(default_factory=list)
    types: Counter[str] = field(default_factory=Counter)
    shapes: Counter[tuple[int, ...]] = field(default_factory=Counter)

    def add(self, name: str, data: bytes, codecs: Codecs) -> str | None:
        """Count a member in. Return what is wrong with it, if anything."""
        self.sizes.append(len(data))
        try:
            value = codecs.decoder(name)(data)
        except Exception as error:
            pickled = member_type(name) == "pickle"
            self.types["pickle" if pickled else "unreadable"] += 1
            return None if pickled else str(error) or repr(error)
        self.types[
            "image" if self.image else "video" if self.video else str(getattr(value, "dtype", type(value).__name__))
        ] += 1
        if hasattr(value, "shape"):
            self.shapes[tuple(value.shape[self.video :][:2] if self.image or self.video else value.shape)] += 1
        return None


@dataclass
class Survey:
    samples: int
    fields: dict[str, FieldSurvey]
    errors: list[LoaderError]
    unsorted: bool

    def arguments(self) -> dict[str, Any]:
        """Images first and labels last. Image formats that stand in for one another are joined."""
        sometimes = [
            name for name in self.fields if self.fields[name].image and len(self.fields[name].sizes) < self.samples
        ]
        joined = sum(len(self.fields[name].sizes) for name in sometimes) == self.samples
        groups = [sometimes] * joined + [[name] for name in self.fields if not (joined and name in sometimes)]
        groups = [names for names in groups if member_type(names[0]) != "pickle" and " " not in names[0]]
        groups.sort(key=lambda g: (not self.fields[g[0]].image, member_type(g[0]) == "integer", len(g[0])))
        optional = [sum(len(self.fields[name].sizes) for name in names) < self.samples for names in groups]
        ragged = [len({shape for name in names for shape in self.fields[name].shapes}) > 1 for names in groups]
        firsts = [self.fields[names[0]] for names in groups]
        cropped = [varies and (first.image or first.video) for first, varies in zip(firsts, ragged, strict=True)]
        return {
            "fields": " ".join(";".join(names) + "?" * rare for names, rare in zip(groups, optional, strict=True)),
            "cropped": cropped,
            "tensor_batches": ragged == cropped,
        }


def survey(source: Source, samples: int, decoders: Mapping[str, Any] | None = None) -> Survey:
    """`decoders` are for extensions that the loader leaves as bytes."""
    codecs = Codecs("rgb8", decoders or {})
    found, doubtful = _describe(source, samples, [], codecs)
    shards = [url for url in find_shards(source.urls, Access()).urls if label(url) in doubtful] if doubtful else []
    if required := next(filter(None, (fields_if_unsorted(url, samples, source.key) for url in shards)), None):
        found, _ = _describe(source, samples, required, codecs)
    if not found.samples:
        raise found.errors[0] if found.errors else LoaderError("The shards hold no samples.")
    return found


def _describe(source: Source, samples: int, required: list[list[str]], codecs: Codecs) -> tuple[Survey, set[str]]:
    """Also the shards that may be unsorted, which shows as lone members or as members that come too late.

    The loader brings scattered members together only if their fields are `required`.
    """
    names = [KEY, URL, *(name for group in required for name in group)]
    wanted = [*(f"{name}?" for name in names), *map(";".join, required)] if required else None
    loader = WebLoader(source, samples, fields=wanted, decode=False, errors="skip", max_errors=None, world_size=1)
    fields: dict[str, FieldSurvey] = {}
    errors: list[LoaderError] = []
    doubtful = set()
    for item in loader:
        sample = dict(zip(names, item, strict=False)) if required else item
        members = {name: data for name, data in sample.items() if name not in (KEY, URL) and data is not None}
        if len(members) == 1:
            doubtful.add(sample[URL])
        for name, data in members.items():
            image = is_image(name) or codecs.overrides.get(extension(name)) == codecs.mode
            if problem := fields.setdefault(name, FieldSurvey(image, extension(name) in codecs.clips)).add(
                name, data, codecs
            ):
                errors.append(SampleError(sample[URL], sample[KEY], name, problem))
    stats = loader.stats()
    doubtful.update(error.url for error in stats.skipped if isinstance(error, SampleError))
    return Survey(stats.samples, fields, stats.skipped + errors, unsorted=bool(required)), doubtful


# Recognise a shard whose samples' members lie apart, as `tar` leaves them without `--sort=name`.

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
            key, field = key_and_field(name, key_rule) or (b"", b"")
            if field and (key in found or len(found) < samples):
                unsorted |= key != previous and key in found and text(field).lower() not in found[key]
                found[key].add(text(field).lower())
                latest = start
            previous = key if field else previous
    return list(found.values()) if unsorted else []


# The decoders with which the commands look at audio and video.

_AUDIO = "wav flac mp3 ogg oga opus m4a".split()
_VIDEO = "mp4 m4v mov webm mkv".split()

SUGGESTED = dict.fromkeys(_AUDIO, "Audio(16_000)") | dict.fromkeys(_VIDEO, "Video(8)")


def media_decoders(frames: int) -> dict[str, Any]:
    """By extension, as far as their extras are installed."""
    decoders: dict[str, Any] = {}
    with suppress(LoaderError):
        decoders |= dict.fromkeys(_AUDIO, Audio())
    with suppress(LoaderError):
        decoders |= dict.fromkeys(_VIDEO, Video(frames))
    return decoders
