"""What the first samples of some shards hold, and the loader arguments that follow from it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..decode.members import Codecs
from ..errors import LoaderError, SampleError
from ..loader import WebLoader
from ..tar.fields import KEY, URL, is_image, member_type


@dataclass
class FieldSurvey:
    sizes: list[int] = field(default_factory=list)
    types: Counter[str] = field(default_factory=Counter)
    shapes: Counter[tuple[int, ...]] = field(default_factory=Counter)


@dataclass
class Survey:
    samples: int
    fields: dict[str, FieldSurvey]
    errors: list[LoaderError]

    def arguments(self) -> dict[str, Any]:
        """Images first and labels last. Image formats that stand in for one another are joined."""
        sometimes = [name for name in self.fields if is_image(name) and len(self.fields[name].sizes) < self.samples]
        joined = sum(len(self.fields[name].sizes) for name in sometimes) == self.samples
        groups = [sometimes] * joined + [[name] for name in self.fields if not (joined and name in sometimes)]
        groups = [names for names in groups if member_type(names[0]) != "pickle" and " " not in names[0]]
        groups.sort(key=lambda names: (not is_image(names[0]), member_type(names[0]) == "integer", len(names[0])))
        optional = [sum(len(self.fields[name].sizes) for name in names) < self.samples for names in groups]
        ragged = [len({shape for name in names for shape in self.fields[name].shapes}) > 1 for names in groups]
        cropped = [varies and is_image(names[0]) for names, varies in zip(groups, ragged, strict=True)]
        return {
            "fields": " ".join(";".join(names) + "?" * rare for names, rare in zip(groups, optional, strict=True)),
            "cropped": cropped,
            "tensor_batches": ragged == cropped,
        }


def survey(urls: Sequence[str], samples: int) -> Survey:
    loader = WebLoader(urls, samples, decode=False, errors="skip", max_errors=None, world_size=1)
    codecs = Codecs("rgb8", {})
    fields: defaultdict[str, FieldSurvey] = defaultdict(FieldSurvey)
    errors: list[LoaderError] = []
    for sample in loader:
        for name, data in sample.items():
            if name in (KEY, URL):
                continue
            fields[name].sizes.append(len(data))
            try:
                value = codecs.decoder(name)(data)
            except Exception as error:
                pickled = member_type(name) == "pickle"
                fields[name].types["pickle" if pickled else "unreadable"] += 1
                if not pickled:
                    errors.append(SampleError(sample[URL], sample[KEY], name, str(error)))
                continue
            kind = "image" if is_image(name) else getattr(value, "dtype", type(value).__name__)
            fields[name].types[str(kind)] += 1
            if hasattr(value, "shape"):
                fields[name].shapes[tuple(value.shape[:2] if is_image(name) else value.shape)] += 1
    stats = loader.stats()
    if not stats.samples:
        raise stats.skipped[0] if stats.skipped else LoaderError("The shards hold no samples.")
    return Survey(stats.samples, dict(fields), stats.skipped + errors)
