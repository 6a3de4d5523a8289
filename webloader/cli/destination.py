"""Where `pack` and `repack` write: their common options, the names of the files, and what may be replaced."""

from __future__ import annotations

import itertools
import os
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from ..formats.writer import EncodedMembers, ShardWriter
from ..samples.table import encoded
from ..sources.manifest import ManifestEntry, write_manifest
from ..storage.access import Access, label, scheme
from ..storage.drafts import write_whole
from .output import counted, json_option, key_option, progress, report, some

_OPTIONS = [
    click.argument("pattern"),
    click.option("--maxcount", default=10_000, show_default=True, help="The most samples in a shard."),
    click.option("--maxsize", default=500_000_000, show_default=True, help="The most bytes in a shard."),
    click.option("--seed", default=0, show_default=True, help="Of the shuffle."),
    click.option(
        "--classes", "given", type=click.Path(exists=True, path_type=Path), help="Number classes as this list does."
    ),
    click.option("--no-classes", is_flag=True, help="Do not take subfolders or inner tars for classes."),
    click.option("--overwrite", is_flag=True, help="Replace what an earlier run wrote."),
    key_option,
    json_option,
]

_MOST_LISTED = 10_000  # a note may apply to every sample

LEFT_OUT = "left out, with no extension, no class or no sample to belong to"
RENAMED = "so subset may put them on another side, and a join needs the new key"


class Note:
    """A remark in the report, and the files or keys that it is about."""

    def __init__(self, remark: str, names: Iterable[object] = ()) -> None:
        self.remark, self.names = remark, sorted(map(str, names))
        self.count = len(self.names)

    def add(self, name: str) -> None:
        self.count += 1
        if self.count <= _MOST_LISTED:
            self.names.append(name)

    def __str__(self) -> str:
        return f"{self.remark}: {some(self.names)} ({self.count:,} in all)"


def packing_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Exit by an exception when a scheduler or a closed terminal ends the run, so that a partial shard is removed."""
    fatal = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


class Destination(ShardWriter):
    """Numbered shards with their manifest and class list. The manifest exists only while all of them do."""

    def __init__(self, pattern: str, maxcount: int, maxsize: int) -> None:
        if scheme(pattern):
            raise ValueError(f"{label(pattern)} must be local. Write the shards, then upload them.")
        super().__init__(pattern, maxcount, maxsize, overwrite=True)  # `check_free` has the command's own words
        name = os.path.basename(pattern).partition("%")[0].rstrip("-_.") or "shardindex"
        self.manifest, self._class_list = (Path(pattern % 0).with_name(name + end) for end in (".json", ".classes.txt"))
        self.earlier = {path for path in (self.manifest, self._class_list) if path.exists()} | set(
            map(Path, self._earlier)
        )
        self._classes: list[str] = []
        self._fields: Counter[str] = Counter()

    @property
    def disk(self) -> Path:
        """A folder near the output, with room for a copy of the data. The system's temporary one seldom has that."""
        return next(filter(Path.is_dir, self.manifest.absolute().parents))

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with _unwinding_on_signals(), tempfile.TemporaryDirectory(prefix=".webloader-", dir=self.disk) as folder:
            yield Path(folder)

    def check_free(self, *, overwrite: bool) -> None:
        if self.earlier and not overwrite:
            raise ValueError(f"{min(self.earlier)} exists. Pass --overwrite, or choose another pattern.")

    @_unwinding_on_signals()
    def fill(self, samples: Iterable[tuple[str, EncodedMembers]], count: int, classes: Collection[str]) -> None:
        self._classes = list(classes)
        self.manifest.unlink(missing_ok=True)
        with self:
            for key, members in progress(samples, "Packing", count):
                self._add(key, sorted(members))
                self._fields.update(field.lower() for field, _ in members)
        for stale in self.earlier - set(map(Path, self.counts)):
            stale.unlink(missing_ok=True)
        if classes:
            write_whole(str(self._class_list), encoded("".join(f"{name}\n" for name in classes)), Access())
        write_manifest(str(self.manifest), itertools.starmap(ManifestEntry, self.counts.items()), Access())

    def report(self, as_json: bool, **notes: Note) -> None:
        samples, classes = sum(self.counts.values()), self._classes
        facts: dict[str, Any] = {
            "samples": samples,
            "shards": list(self.counts),
            "manifest": str(self.manifest),
            "fields": self._fields,
            "classes": classes,
            **{name: note.names for name, note in notes.items()},
            **{f"{name}_count": note.count for name, note in notes.items()},
        }
        lines = [
            f"{counted(samples, 'sample')} in {counted(len(self.counts), 'shard')}, listed in {self.manifest}",
            "fields: " + ", ".join(f"{field} ({count:,})" for field, count in self._fields.most_common(12)),
            *[f"{counted(len(classes), 'class')} ({some(classes)}), named in {self._class_list}"] * bool(classes),
            *[str(note) for note in notes.values() if note.count],
        ]
        report(as_json, facts, lines)
