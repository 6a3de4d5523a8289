"""What the footers of a source's Parquet files tell: the counts, the row groups and the columns that hold files."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import NamedTuple

from ..common import waiting_for
from ..errors import ShardError, missing_extra
from ..formats.walker import Damaged
from ..index.format import Summary
from ..storage.access import Access, NotFound, Unreadable, label, scheme
from ..storage.files import OpenFiles

_READ_AT_ONCE = 32


class Footers(NamedTuple):
    summaries: Mapping[str, Summary] = {}
    media: Mapping[str, str] = {}  # the fields that hold files: "Image", "Audio", "Video", or "" if it is unknown
    open_size: int = 0  # the memory that reading one row group takes, as the first file has it


def check_extra() -> None:
    """Without importing pyarrow, which may be needed only by the reader."""
    if importlib.util.find_spec("pyarrow") is None:
        raise missing_extra("Reading Parquet", "parquet")


def read_footers(urls: Sequence[str], access: Access) -> Footers:
    check_extra()
    with (
        waiting_for(lambda: f"the footers of {len(urls):,} Parquet files. A manifest and a window would save that"),
        ThreadPoolExecutor(_READ_AT_ONCE if scheme(urls[0]) else 1, "webloader-footer") as threads,
    ):
        found = list(threads.map(partial(_read, access=access), urls))
    return Footers(
        {url: summary for own in found for url, summary in own.summaries.items()},
        {field: kind for own in reversed(found) for field, kind in own.media.items()},
        next((own.open_size for own in found if own.open_size), 0),
    )


def _read(url: str, access: Access) -> Footers:
    """A file that is missing or damaged has no rows, and is reported when it is read. Other failures may pass."""
    from ..formats.parquet import ParquetShard

    with closing(OpenFiles()) as files, closing(ParquetShard(url, access, files, lambda: None)) as shard:
        try:
            shard.enter()
        except (Damaged, NotFound) as error:
            shard.judge(sound=False)
            return Footers({url: Summary(b"", 0, 0, 0, -1, 0, "", False, [str(error), None])})
        except Unreadable as error:
            raise ShardError(label(url), str(error)) from None
    footer = shard.footer
    sizes = footer.starts[-1], shard.size or 0, sum(group.total_byte_size for group in footer.groups)
    groups = [group.num_rows for group in footer.groups]
    summary = Summary(b"", 0, 0, *sizes, "", False, keys=footer.checksum, row_groups=groups)
    return Footers({url: summary}, footer.media, footer.open_size)
