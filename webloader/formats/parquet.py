"""Parquet as a shard: each row is a sample. Row groups are decoded a chunk at a time, and only the wanted columns."""

from __future__ import annotations

import zlib
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import ShardError, raise_if_shortage
from ..samples.fields import KEY, LABELS, Selection, check_column_names
from ..samples.lines import as_key
from ..samples.table import Table
from ..storage.access import TICK, Access, Unreadable, label, scheme
from ..storage.files import OpenFiles
from ..storage.readahead import run_in_thread
from ..storage.seekable import PlannedFile, Seekable
from .parquet_cells import cells_of, features_of, media_kind, table_of
from .walker import Damaged, SampleRun, Walker

_MAGIC = b"PAR1"
_TAIL = 1 << 14  # holds most footers of a few row groups
_BUFFER = 1 << 16  # for each column
# These decide the order, through how many files are open and where damage is noticed.
_WRITTEN_TOGETHER = 1024  # values; only then do writers look at the size of a page
_USUAL_PAGE = _CHUNK_SIZE = 1 << 20
_FIRST_CHUNK, _LONGEST_CHUNK, _LOST_AT_A_TIME = 16, 1024, 64


class Footer:
    """Raises `Damaged` if the file is not whole."""

    def __init__(self, stored: Seekable, waiting: Callable[[], None]) -> None:
        tail = stored.read(max(stored.size - _TAIL, 0), _TAIL, waiting)
        length = int.from_bytes(tail[-8:-4], "little") + 8
        if not tail.endswith(_MAGIC) or length > stored.size:
            raise Damaged(0, "it does not end as a Parquet file does, so it is cut short or is none. Copy it again.")
        if length > len(tail):
            tail = stored.read(stored.size - length, length - len(tail), waiting) + tail
        self.checksum = zlib.crc32(tail[-length:])
        try:
            self.metadata = pq.read_metadata(pa.BufferReader(_MAGIC + tail[-length:]))
            self.schema = self.metadata.schema.to_arrow_schema()
            self.groups = [self.metadata.row_group(number) for number in range(self.metadata.num_row_groups)]
            check_column_names(self.schema.names)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise_if_shortage(error)
            raise Damaged(0, f"its footer cannot be used: {_cause(error)}.") from None
        self.starts = list(accumulate((max(group.num_rows, 0) for group in self.groups), initial=0))
        if self.starts[-1] != self.metadata.num_rows:
            raise Damaged(0, "its footer is damaged: the row groups do not add up. Copy it again.")
        self.features = features_of(self.schema)

    @property
    def media(self) -> dict[str, str]:
        """The fields that hold files, each with their kind."""
        kinds = {field.name.lower(): media_kind(field.type, self.features.get(field.name)) for field in self.schema}
        return {field: kind for field, kind in kinds.items() if kind is not None}

    @property
    def with_nulls(self) -> set[str]:
        """The fields of plain values that have some, as far as the writer has counted."""
        chunks = (group.column(leaf) for group in self.groups for leaf in range(group.num_columns))
        return {chunk.path_in_schema.lower() for chunk in chunks if chunk.is_stats_set and chunk.statistics.null_count}

    @property
    def open_size(self) -> int:
        """About the most memory that reading a row group takes: a page of each column, as stored and decoded."""
        pages = (
            min(group.total_byte_size, _WRITTEN_TOGETHER * group.total_byte_size // group.num_rows + _USUAL_PAGE)
            for group in self.groups
            if group.num_rows > 0
        )
        return int(2 * max(pages, default=0))


class ParquetShard:
    """A remote one is opened in a thread. Nothing is raised before `enter`, so a failure keeps its place."""

    plain = True
    size: int | None = None

    def __init__(self, url: str, access: Access, files: OpenFiles, progress: Callable[[], None]) -> None:
        self.url, self.progress, self._opening = label(url), progress, (url, access, files)
        self._opened: Future[None] = Future()
        self._stored: Seekable | None = None
        self._closed = False
        if scheme(url):
            run_in_thread(lambda: self._open(self._unless_closed))

    def enter(self, offset: int = 0) -> None:
        if not scheme(self._opening[0]) and not self._opened.done():
            self._open(self.progress)
        while not wait([self._opened], TICK).done:
            self.progress()
        self._opened.result()

    def _open(self, waiting: Callable[[], None]) -> None:
        try:
            self._stored = Seekable(*self._opening, waiting)
            self.size, self.footer = self._stored.size, Footer(self._stored, waiting)
            self._opened.set_result(None)
        except Exception as error:
            self._opened.set_exception(error)

    def _unless_closed(self) -> None:
        if self._closed:
            raise Unreadable("it was closed")

    def file(self, ranges: Sequence[tuple[int, int]], ahead: int) -> PlannedFile:
        assert self._stored
        return PlannedFile(self._stored, ranges, ahead, self.progress)

    def judge(self, *, sound: bool) -> None:
        if self._stored:
            self._stored.judge(sound=sound)

    def close(self) -> None:
        self._closed = True
        if self._stored:
            self._stored.close()


class RowChunk:
    """Rows of one row group. They are made a table only if some of them are wanted."""

    def __init__(self, first: int, count: int, make: Callable[[], Table]) -> None:
        self.first, self.stop, self.table = first, first + count, make


class RowGroups:
    """Reads some of an entered shard's row groups, each forward. Their first bytes are requested at once."""

    def __init__(self, shard: ParquetShard, groups: Sequence[int], selection: Selection, ahead: int) -> None:
        self._shard, self._footer, self._selection = shard, shard.footer, selection
        names = {name.lower(): name for name in self._footer.schema.names}
        if selection.key_column and selection.key_column not in names:
            raise Unreadable(f"it has no key column {selection.key_column!r}, only {list(names)[:20]}.")
        self._key = names.get(selection.key_column or KEY)
        lacks_one = any(not field.find(names) for field in selection.required)  # its error will list the others
        wanted = (field for field in names if field not in LABELS and (lacks_one or selection.wants(field)))
        self._fields = {field: names[field] for field in wanted}
        self._columns = list(dict.fromkeys([*self._fields.values(), *filter(None, [self._key])]))
        paths = pq.ParquetFile(pa.BufferReader(b""), metadata=self._footer.metadata).reader.column_paths
        self._leaves = [leaf for leaf, path in enumerate(paths) if path[0] in self._columns]
        self._file = shard.file([part for group in groups for part in self._ranges(group)], ahead)

    def _ranges(self, group: int) -> Iterator[tuple[int, int]]:
        for chunk in map(self._footer.groups[group].column, self._leaves):
            start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
            if 0 <= start < start + chunk.total_compressed_size <= (self._shard.size or 0):
                yield start, start + chunk.total_compressed_size

    def chunks(self, group: int) -> Generator[RowChunk, None, None]:
        """A damaged page loses the rest of its row group, whose rows keep their places as errors."""
        first, stop = self._footer.starts[group : group + 2]
        try:
            for batch in self._batches(group, stop - first) if stop > first else ():
                if first + (count := batch.num_rows) > stop:
                    raise ValueError("it has more rows than its footer says")
                yield RowChunk(first, count, lambda first=first, batch=batch: self._table(group, first, batch))  # type: ignore[misc]
                first += count
            if first < stop:
                raise ValueError("it has fewer rows than its footer says")
        except (pa.ArrowException, OSError, ValueError) as error:
            if self._file.failure:
                raise self._file.failure from None
            lost = self._lost(group, first, stop, error)
            for start in range(first, stop, _LOST_AT_A_TIME):
                rows = range(start, min(start + _LOST_AT_A_TIME, stop))
                yield RowChunk(start, len(rows), lambda rows=rows: self._faulty(lost, rows))  # type: ignore[misc]

    def _batches(self, group: int, rows: int) -> Iterator[Any]:
        """Each has about a megabyte, as judged by the one before, since a footer knows only the encoded sizes."""
        if not self._columns:
            for start in range(0, rows, _LONGEST_CHUNK):
                yield pa.record_batch([pa.nulls(min(rows - start, _LONGEST_CHUNK))], ["rows"])
            return
        options = {"buffer_size": _BUFFER, "pre_buffer": False, "page_checksum_verification": True}
        file = pq.ParquetFile(pa.PythonFile(self._file, "r"), metadata=self._footer.metadata, **options)
        length = min(max(_CHUNK_SIZE * rows // max(self._footer.groups[group].total_byte_size, 1), 1), _FIRST_CHUNK)
        for batch in file.reader.iter_batches(length, [group], self._leaves, use_threads=False):
            self._shard.progress()
            fitting = _CHUNK_SIZE * batch.num_rows // max(batch.get_total_buffer_size(), 1)
            file.reader.set_batch_size(min(max(fitting, 1), _LONGEST_CHUNK))
            yield batch

    def _table(self, group: int, first: int, batch: Any) -> Table:
        selection, rows = self._selection, range(first, first + batch.num_rows)
        try:
            batch.validate()
            features = self._footer.features
            columns = {field: cells_of(batch[name], features.get(name)) for field, name in self._fields.items()}
            own_keys = batch[self._key].to_pylist() if self._key else ()
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            return self._faulty(self._lost(group, rows.start, rows.stop, error), rows)
        table = table_of(self._shard.url, selection.source, selection.row_keys(self._shard.url, rows), columns)
        for row, key in enumerate(own_keys):
            try:
                if key is not None or selection.key_column:
                    table.keys[row] = as_key(key, str(self._key))
            except ValueError as error:
                table.lose(row, None, str(error))
        if table.sizes.max(initial=0) > (limit := selection.max_member_size):
            for row in (table.sizes.max(1) > limit).nonzero()[0]:
                problem = f"it has {table.sizes[row].max():,} bytes, over max_member_size={limit:,}."
                field = table.layouts[row].fields[table.sizes[row].argmax()]
                table.lose(row, field, f"{problem} Raise that if it is real.")
        return table

    def _lost(self, group: int, first: int, stop: int, error: Exception) -> ShardError:
        raise_if_shortage(error)
        self._shard.judge(sound=False)
        problem = f"rows {first:,} to {stop - 1:,} cannot be read ({_cause(error)}). Copy or write it again."
        return ShardError(self._shard.url, problem, min(self._ranges(group), default=(1,))[0])

    def _faulty(self, error: ShardError, rows: range) -> Table:
        return Table.of([(error, b"", ())] * len(rows))

    def close(self) -> None:
        self._file.close()


class RowWalker(Walker):
    """An offset is a row's number. It reads up to row `stop`, and `counted` is how many there should be."""

    def __init__(
        self, shard: ParquetShard, selection: Selection, ahead: int, stop: int | None, counted: int | None
    ) -> None:
        self._shard, self._selection, self._ahead, self._stop, self._counted = shard, selection, ahead, stop, counted

    def runs(self, start: int, first: int = 0) -> Iterator[SampleRun]:
        starts = self._shard.footer.starts
        if self._counted not in (None, starts[-1]):
            raise Unreadable(
                f"it has {starts[-1]:,} rows, and was counted with {self._counted:,}. "
                "Build the loader again, and run `webloader index` if a manifest lists it."
            )
        groups = range(bisect_right(starts, start) - 1, len(starts) - 1)
        wanted = [group for group in groups if self._stop is None or starts[group] < self._stop]
        with closing(RowGroups(self._shard, wanted, self._selection, self._ahead)) as reader:
            for chunk in (chunk for group in wanted for chunk in reader.chunks(group) if chunk.stop > start):
                skipped = max(start - chunk.first, 0)
                run = SampleRun(chunk.table()[skipped:], range(chunk.first + skipped + 1, chunk.stop + 1))
                yield from run.cut_after_errors() if run.table.has_sample else [run]

    def mark(self, table: Table, row: int) -> int | None:
        """A key may tell no more than its place."""
        return self._shard.footer.checksum


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:200].rstrip(".")
