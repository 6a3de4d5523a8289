"""What the first samples of some shards hold, and the loader arguments that follow from it."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..decode.audio import Audio
from ..decode.members import Codecs
from ..decode.sample import name_of
from ..decode.video import Video
from ..errors import LoaderError, SampleError
from ..formats.tar_headers import walk
from ..loader.loaders import WebLoader
from ..samples.fields import KEY, LEFT_AS_BYTES, URL, extension, is_image
from ..samples.table import is_member, text
from ..sources.manifest import find_shards
from ..sources.source import Source
from ..storage.access import PARQUET, TAR, Access, Unreadable, format_of, label
from ..storage.files import FileBuffer, OpenFiles
from .catalog import key_and_field, open_shard

_FEW_CLASSES = 64  # values in one picture; a photograph has more
_LOOKED_AT = 16  # pictures of a field, to tell if they hold classes or depths
_NAMES_VALUES = re.compile(r"mask|seg|label|annot|depth|disp|\bgt\b").search
_FOOTERS = 32  # that are looked at, at most
_CODINGS = "__Codings__"


@dataclass
class FieldSurvey:
    name: str
    extension: str | None  # None for a column of values, which need no decoder
    sizes: list[int] = field(default_factory=list)
    types: Counter[str] = field(default_factory=Counter)
    shapes: Counter[tuple[int, ...]] = field(default_factory=Counter)
    has_nulls: bool = False
    is_text: bool = True  # though its extension may not say so
    is_lossless: bool = True
    is_one_band_of_values: bool = True  # few ones, or of more than 8 bits

    @property
    def image(self) -> bool:
        return "image" in self.types or is_image(self.extension or "")

    @property
    def video(self) -> bool:
        return "video" in self.types

    def add(self, stored: Any, coding: str, codecs: Codecs) -> str | None:
        """Count a member or a value in. Return what is wrong with it, if anything."""
        if not is_member(coding):
            self.sizes.append(getattr(stored, "nbytes", None) or len(str(stored).encode(errors="replace")))
            self._add_value(stored, None)
            return None
        self.sizes.append(len(stored))
        choice = codecs.choice(self.name, coding)
        try:
            value = codecs.decoder(self.name, (), coding)(stored)
        except Exception as error:
            self.is_text = False
            self.types["pickle" if choice == "pickle" else "unreadable"] += 1
            return None if choice == "pickle" else str(error) or repr(error)
        self._add_value(value, "image" if choice == codecs.mode else "video" if isinstance(choice, Video) else None)
        self.is_text = self.is_text and choice == "bytes" and _is_text(stored)
        if choice == codecs.mode and len(self.sizes) <= _LOOKED_AT:
            self._look_at_picture(stored)
        return None

    def _add_value(self, value: Any, kind: str | None) -> None:
        self.types[kind or str(getattr(value, "dtype", type(value).__name__))] += 1
        if hasattr(value, "shape"):
            self.shapes[tuple(value.shape[kind == "video" :][:2] if kind else value.shape)] += 1

    def _look_at_picture(self, data: bytes) -> None:
        try:
            values = Codecs(None, {"png": "raw"}).decoder("png")(data)
        except Exception:  # whatever "raw" refuses is no map of values
            self.is_lossless = False
            return
        self.is_lossless &= not data.startswith(b"\xff\xd8")
        self.is_one_band_of_values &= values.ndim == 2 and (
            values.itemsize > 1 or len(np.unique(values)) <= _FEW_CLASSES
        )

    def holds_values(self, *, beside_a_picture: bool) -> bool:
        """Whether its pixels are classes or depths, which no scaling or blending may touch."""
        looks_so = _NAMES_VALUES(self.name) or (self.is_one_band_of_values and beside_a_picture)
        return bool(self.image and self.is_lossless and looks_so)


def _is_text(data: bytes) -> bool:
    try:
        return b"\0" not in data and bool(data.decode())
    except UnicodeDecodeError:
        return False


class Suggestion(NamedTuple):
    """Arguments for a loader. The decoders and the crops are Python's source."""

    fields: list[str]
    decoders: dict[str, str]
    crops: list[str | None]
    tensor_batches: bool


@dataclass
class Survey:
    samples: int
    fields: dict[str, FieldSurvey]
    errors: list[LoaderError]
    unsorted: bool

    def suggestion(self) -> Suggestion:
        groups = self._groups()
        pictures = [group for group in groups if group[0].image]
        # Of two pictures that both look like masks, as a scanned page does, the first is taken for the input.
        maps = [group for n, group in enumerate(pictures) if group[0].holds_values(beside_a_picture=n > 0)]
        ragged = [group for group in groups if len({shape for own in group for shape in own.shapes}) > 1]
        # A random box is shared with a mask, but two photographs would each get their own.
        crop = "CenterCrop(224, resize=224{})" if len(pictures) > 1 and not maps else "RandomResizedCrop(224{})"
        cropped = [group for group in ragged if group[0].video] + pictures * any(own in ragged for own in pictures)
        crops = [crop.format(", interpolation='nearest'" * (own in maps)) if own in cropped else None for own in groups]
        decoders = {own.name: "'raw'" for group in maps for own in group}
        for own in (own for group in groups if group not in maps for own in group):
            if decoder := _decoder_for(own):
                decoders[own.name if own.extension != extension(own.name) else extension(own.name)] = decoder
        lacks = [group[0].has_nulls or sum(len(own.sizes) for own in group) < self.samples for group in groups]
        fields = [";".join(own.name for own in group) + "?" * rare for group, rare in zip(groups, lacks, strict=True)]
        return Suggestion(fields, decoders, crops, all(group in cropped for group in ragged))

    def _groups(self) -> list[list[FieldSurvey]]:
        """Images first and labels last. Image formats that stand in for one another are joined."""
        found = [own for own in self.fields.values() if "pickle" not in own.types and not set(own.name) & set("?;*")]
        sometimes = [own for own in found if own.image and len(own.sizes) < self.samples]
        joined = sum(len(own.sizes) for own in sometimes) == self.samples
        groups = [sometimes] * joined + [[own] for own in found if not (joined and own in sometimes)]

        def rank(first: FieldSurvey) -> tuple[bool, bool, bool, int]:
            return not first.image, first.holds_values(beside_a_picture=True), "int" in first.types, len(first.name)

        return sorted(groups, key=lambda group: rank(group[0]))


def _decoder_for(found: FieldSurvey) -> str | None:
    if found.extension is None:
        return None
    if found.video:
        return "Video(8)"
    if found.extension in _AUDIO and "float32" in found.types:
        return "Audio(16_000)"
    choice = OTHER_DECODERS.get(found.extension) or ("text" if found.is_text else None)
    return choice and repr(choice)


def survey(source: Source, samples: int, decoders: Mapping[str, Any] | None = None) -> Survey:
    """`decoders` are for extensions that the loader leaves as bytes."""
    codecs = Codecs("rgb8", decoders or {})
    found, doubtful = _describe(source, samples, [], codecs)
    doubtful = {url for url in doubtful if format_of(url) == TAR}
    shards = [url for url in find_shards(source.urls, Access()).urls if label(url) in doubtful] if doubtful else []
    if required := next(filter(None, (fields_if_unsorted(url, samples, source.key) for url in shards)), None):
        found, _ = _describe(source, samples, required, codecs)
    if not found.samples:
        raise found.errors[0] if found.errors else LoaderError("The shards hold no samples.")
    _note_nulls(found, find_shards(source.urls, Access()).urls)
    return found


def _note_nulls(found: Survey, urls: list[str]) -> None:
    """Parquet's footers tell of those that come after the samples that were looked at."""
    for url in urls[:: len(urls) // _FOOTERS + 1] if format_of(urls[0]) == PARQUET else ():
        from ..formats.parquet import ParquetShard

        with (
            suppress(Unreadable),
            closing(OpenFiles()) as files,
            closing(ParquetShard(url, Access(), files, lambda: None)) as shard,
        ):
            shard.enter()
            for name in shard.footer.with_nulls & found.fields.keys():
                found.fields[name].has_nulls = True


def _describe(source: Source, samples: int, required: list[list[str]], codecs: Codecs) -> tuple[Survey, set[str]]:
    """Also the shards that may be unsorted, which shows as lone members or as members that come too late.

    The loader brings scattered members together only if their fields are `required`.
    """
    names = [KEY, URL, *(name for group in required for name in group)]
    wanted = [*(f"{name}?" for name in names), *map(";".join, required)] if required else None
    options = {"fields": wanted, "map": None if required else _with_codings, "errors": "skip", "max_errors": None}
    loader = WebLoader(source, samples, decode=False, world_size=1, **options)  # type: ignore[arg-type]
    fields: dict[str, FieldSurvey] = {}
    errors: list[LoaderError] = []
    doubtful = set()
    for item in loader:
        sample = dict(zip(names, item, strict=False)) if required else item
        codings = sample.pop(_CODINGS, {})
        members = {name: data for name, data in sample.items() if name not in (KEY, URL) and data is not None}
        if len(members) == 1:
            doubtful.add(sample[URL])
        for name, data in members.items():
            coding = codings.get(name, "")
            found = fields.setdefault(name, FieldSurvey(name, extension(name + coding) if is_member(coding) else None))
            if problem := found.add(data, coding, codecs):
                errors.append(SampleError(sample[URL], sample[KEY], name, problem))
    stats = loader.stats()
    doubtful.update(error.url for error in stats.skipped if isinstance(error, SampleError))
    return Survey(stats.samples, fields, stats.skipped + errors, unsorted=bool(required)), doubtful


def _with_codings(sample: Any) -> dict[str, Any]:
    layout, _ = name_of(sample)
    return {**sample, _CODINGS: dict(zip(layout.fields, layout.codings, strict=False))}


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

OTHER_DECODERS = LEFT_AS_BYTES | {"transcript": "text", "jsn": "json"}


def media_decoders(frames: int) -> dict[str, Any]:
    """By extension, as far as their extras are installed."""
    decoders: dict[str, Any] = {}
    with suppress(LoaderError):
        decoders |= dict.fromkeys(_AUDIO, Audio())
    with suppress(LoaderError):
        decoders |= dict.fromkeys(_VIDEO, Video(frames))
    return decoders
