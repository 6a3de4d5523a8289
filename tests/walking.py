"""Read bytes as a shard in two ways, for the property tests and the fuzzer."""

from unittest import mock

from webloader.storage.access import Unreadable
from webloader.storage.buffers import Buffer
from webloader.tar import grouping
from webloader.tar.fields import Selection, parse_fields


class Memory(Buffer):
    def __init__(self, data):
        super().__init__(0)
        self.data = data

    def _load(self, offset, need):
        return self.data[offset:]


def groups(data, fields=None, *, bulk=True):
    """Every sample or error with its cursor, and last what ended the walk."""
    selection = Selection(fields and parse_fields(fields), 1 << 12)
    found = []
    finder = grouping.find_stretch if bulk else lambda *arguments: None
    with mock.patch.multiple(grouping, find_stretch=finder, _WORTH_BULK=1):
        try:
            for table, ends, stray in grouping.Grouper("x", Memory(data), selection, 1 << 14, lambda: None).runs(0):
                rows = [
                    (getattr(kind, "fields", str(kind)), key, [c for c in cells if c[0]])
                    for kind, key, cells in table.rows()
                ]
                found += [rows] if stray else zip(rows, ends, strict=True)
        except Unreadable as error:
            found.append((error.offset, str(error)))
    return found


def with_checksums(data):
    """Mend the checksums of whatever looks like a header, so that damage gets past that check."""
    mended = bytearray(data)
    for start in range(0, len(data) - 511, 512):
        if mended[start + 257 : start + 261] == b"usta":
            mended[start + 148 : start + 156] = b" " * 8
            mended[start + 148 : start + 156] = b"%06o\0 " % sum(mended[start : start + 512])
    return bytes(mended)
