"""Read bytes as a shard in two ways, for the property tests and the fuzzer."""

import os
import tempfile
from contextlib import ExitStack, closing
from unittest import mock

from webloader import kernels
from webloader.formats.tar_samples import Grouper
from webloader.samples.fields import Selection, parse_fields
from webloader.storage.access import Unreadable
from webloader.storage.files import ChunkBuffer, File, FileBuffer, OpenFiles


def in_memory(data, chunk=1 << 20):
    return ChunkBuffer((data[at : at + chunk] for at in range(0, len(data), chunk)), 0)


def groups(data, fields=None, *, kernel=True, chunk=1 << 20, last_dot=False):
    """Every sample or error with its cursor, and last what ended the walk. With no `chunk` it is read as a file."""
    selection = Selection(fields and parse_fields(fields), 1 << 14, last_dot)
    found = []
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(kernels, "instructions", kernels.instructions if kernel else None))
        if chunk:
            buffer = in_memory(data, chunk)
        else:
            file = stack.enter_context(tempfile.NamedTemporaryFile(buffering=0))
            file.write(data)
            buffer = FileBuffer(File.of(file.name, os.stat(file.name)), stack.enter_context(closing(OpenFiles())), int)
        try:
            for table, ends, stray in Grouper("x", buffer, selection, 1 << 15, int).runs(0):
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
