"""Write samples as ordinary tar archives: the same bytes for the same samples."""

from __future__ import annotations

import bz2
import dis
import gzip
import hashlib
import io
import itertools
import json
import logging
import lzma
import operator
import os
import pickle
import sys
import tarfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from types import FrameType
from typing import IO, Any, Self

import msgpack
import numpy as np
from PIL import Image

from ..common import checks
from ..samples.fields import KEY, URL, extension, member_type
from ..storage.access import label, scheme
from ..storage.compression import wants_point, zstd
from ..storage.drafts import Draft
from .tar_headers import BLOCK

log = logging.getLogger("webloader")


# Finish a writer that nobody closes, unless an exception has cut its work short.


class Finishing:
    """It closes at the end of a `with` or of the program, or when it is dropped. After an exception it discards."""

    _closed = False
    _has_written = False

    def close(self) -> None:
        raise NotImplementedError

    def _discard(self) -> None:
        raise NotImplementedError

    def _disown(self) -> None:
        """In a forked child: leave the files to the parent."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        if kind is None:
            self.close()
        else:
            self._discard()

    def _finish_when_dropped(self, name: str) -> None:
        # A finalizer must not refer to its object, so it gets a twin with the same attributes. Unlike `__del__`, that
        # keeps the garbage collector from closing the files first.
        twin = object.__new__(type(self))
        twin.__dict__ = self.__dict__
        self._finalizer = weakref.finalize(self, twin._finish, name, os.getpid())

    def _note_write(self) -> None:
        """An exception that came before a write did not end the writing."""
        self._has_written, self._exceptions_before = True, _exceptions()

    def _finish(self, name: str, owner: int) -> None:
        if self._closed:
            return
        if os.getpid() != owner:
            self._disown()
        elif not self._has_written:
            self._discard()
        elif _exceptions() - self._exceptions_before or _ends_a_handler(sys._getframe(1).f_back):
            log.warning("The unfinished shard of %s is discarded, since an exception ended its writing.", name)
            self._discard()
        else:
            self.close()


def _exceptions() -> set[int]:
    """The one that is being handled, and the last that nobody caught."""
    return {id(error) for error in (sys.exception(), getattr(sys, "last_value", None)) if error is not None}


def _ends_a_handler(frame: FrameType | None) -> bool:
    """Whether this frame is leaving an `except` or a `with`, and so drops what an exception's traceback kept alive.

    By then Python has forgotten the exception, so only the instruction at hand tells.
    """
    steps = (
        [step.opname for step in dis.get_instructions(frame.f_code) if step.offset <= frame.f_lasti] if frame else []
    )
    clears_the_name = steps[-3:-1] == ["POP_EXCEPT", "LOAD_CONST"] and steps[-1].startswith("STORE_")
    return clears_the_name or steps[-1:] == ["POP_EXCEPT"]


EncodedMembers = list[tuple[str, bytes]]

_LONGEST_GAP = 1000  # in the numbers of an earlier run's shards
_BLANK_HEADER = tarfile.TarInfo().tobuf(tarfile.PAX_FORMAT)
_BLANK_SUM = int(_BLANK_HEADER[148:154], 8) - sum(_BLANK_HEADER[124:135])  # less the size's digits

_Compressor = tuple[Callable[[IO[bytes]], Any], int | None]  # and the way to flush it that leaves a seek point

# A second gzip member would hide the rest from `tarfile`'s stream mode, and so from webdataset. A full flush does not.
_COMPRESSORS: dict[tuple[str, ...], _Compressor] = {
    (".gz", ".tgz"): (lambda file: gzip.GzipFile("", "wb", 6, file, mtime=0), zlib.Z_FULL_FLUSH),
    (".zst", ".zstd", ".tzst"): (
        partial(zstd.ZstdFile, mode="w", options={zstd.CompressionParameter.checksum_flag: 1}),
        zstd.ZstdFile.FLUSH_FRAME,
    ),
    (".xz", ".txz"): (partial(lzma.LZMAFile, mode="w"), None),
    (".bz2", ".tbz", ".tbz2"): (partial(bz2.BZ2File, mode="w"), None),
}


class TarWriter(Finishing):
    """One shard, compressed as its suffix says. It appears under its name when it is closed.

    With `overwrite` it replaces a file that was there when it was opened. Any other is a `FileExistsError`.
    """

    def __init__(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        self._path = os.fspath(path)
        if scheme(self._path):
            raise ValueError(f"path={label(self._path)!r} must be local. Write the shard, then upload it.")
        self._replaced = _version(self._path)
        if not checks.flag("overwrite", overwrite) and self._replaced:
            raise FileExistsError(f"{self._path} exists. Pass overwrite=True, or choose another name.")
        self._draft = Draft(os.path.dirname(os.path.abspath(self._path)))
        self._files = ExitStack()
        file: Any = self._draft.file
        self._flush_mode = None
        for suffixes, (compressor, flush_mode) in _COMPRESSORS.items():
            if self._path.lower().endswith(suffixes):
                file, self._flush_mode = self._files.enter_context(compressor(file)), flush_mode
        self._file, self._size = file, 0
        self._keys: set[str] = set()
        self._finish_when_dropped(self._path)

    def write(self, sample: Mapping[str, Any]) -> None:
        """`sample` has a `__key__`, and values that are bytes or fit their field's extension."""
        self._add(*_encoded(sample))

    def _comment(self, text: str) -> None:
        """On the whole archive, in a header that readers pass over. A sample must follow."""
        self._size += self._file.write(tarfile.TarInfo.create_pax_global_header({"comment": text}))

    def _add(self, key: str, members: EncodedMembers) -> None:
        if self._closed:
            raise ValueError(f"{self._path} is closed.")
        if key in self._keys:
            raise ValueError(f"__key__={key!r} is in {self._path} already. Keys must differ within a shard.")
        if self._flush_mode and wants_point(len(self._keys), self._size):
            self._file.flush(self._flush_mode)
        self._keys.add(key)
        self._note_write()
        try:
            for field, data in members:
                for part in _header(f"{key}.{field}", len(data)), data, bytes(-len(data) % BLOCK):
                    self._size += self._file.write(part)
        except BaseException:  # half a sample cannot be taken back
            self._discard()
            raise

    def close(self) -> None:
        if not self._closed:
            try:
                self._file.write(bytes(2 * BLOCK + -(self._size + 2 * BLOCK) % tarfile.RECORDSIZE))
                self._files.close()
                _publish(self._draft.finish(), self._path, self._replaced)
            finally:
                self._discard()

    def _discard(self) -> None:
        self._closed = True
        with suppress(OSError):
            self._files.close()
        self._draft.close()

    def _disown(self) -> None:
        self._draft.disown()


class ShardWriter(Finishing):
    """Numbered shards, as in "train-%06d.tar", of at most `maxcount` samples and about `maxsize` bytes.

    With `overwrite` it replaces the pattern's shards, and when it is closed removes those that it has not replaced.
    """

    def __init__(
        self, pattern: str | os.PathLike[str], maxcount: int = 100_000, maxsize: int = 10**9, *, overwrite: bool = False
    ) -> None:
        self._pattern = os.fspath(pattern)
        try:
            numbered = self._pattern % 0 != self._pattern % 1
        except (TypeError, ValueError):
            numbered = False
        if not numbered:
            raise ValueError(f"pattern={self._pattern!r} needs one number in it, as in 'train-%06d.tar'.")
        self._maxcount, self._maxsize = checks.whole("maxcount", maxcount), checks.whole("maxsize", maxsize)
        self._earlier = _numbered(self._pattern)
        if not checks.flag("overwrite", overwrite) and self._earlier:
            raise FileExistsError(f"{min(self._earlier)} exists. Pass overwrite=True, or choose another pattern.")
        self._shard: TarWriter | None = None
        self._path, self._size = "", 0
        self.counts: dict[str, int] = {}  # the samples in each shard so far
        self._finish_when_dropped(self._pattern)

    def write(self, sample: Mapping[str, Any]) -> None:
        self._add(*_encoded(sample))

    def _add(self, key: str, members: EncodedMembers) -> None:
        if self._closed:
            raise ValueError(f"The writer of {self._pattern} is closed.")
        size = sum(BLOCK + len(data) + -len(data) % BLOCK for _, data in members)
        if self._shard is None or self.counts[self._path] == self._maxcount or self._size + size > self._maxsize:
            if self._shard is not None:
                self._shard.close()
            self._path, self._size = self._pattern % len(self.counts), 0
            self._shard, self.counts[self._path] = TarWriter(self._path, overwrite=self._path in self._earlier), 0
            self._shard._finalizer.detach()  # ours speaks for it
        self._note_write()
        self._shard._add(key, members)
        self.counts[self._path] += 1
        self._size += size

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._shard is not None:
            self._shard.close()
        for stale in self._earlier - self.counts.keys():
            with suppress(FileNotFoundError):
                os.unlink(stale)

    def _discard(self) -> None:
        self._closed = True
        if self._shard is not None:
            self._shard._discard()

    def _disown(self) -> None:
        if self._shard is not None and not self._shard._closed:
            self._shard._disown()


def _numbered(pattern: str) -> set[str]:
    """The files that the pattern names, also those after a gap."""
    paths = (pattern % number for number in itertools.count())
    blocks = iter(lambda: set(filter(os.path.lexists, itertools.islice(paths, _LONGEST_GAP))), set())
    return set().union(*blocks)


def _header(name: str, size: int) -> bytes:
    """The header that `tarfile` gives a member. Filling in a blank one is many times faster, where that is enough."""
    if len(name) > 100 or not name.isascii() or size >= 8**11:
        member = tarfile.TarInfo(name)
        member.size = size
        return member.tobuf(tarfile.PAX_FORMAT, "utf-8")
    blank, stored, digits = _BLANK_HEADER, name.encode(), b"%011o" % size
    checksum = b"%06o" % (_BLANK_SUM + sum(stored) + sum(digits))
    return b"".join([stored, blank[len(stored) : 124], digits, blank[135:148], checksum, blank[154:]])


def _version(path: str) -> tuple[int, int] | None:
    """What tells the file under a name from a later one. File systems reuse inodes, hence the time."""
    with suppress(FileNotFoundError):
        status = os.lstat(path)
        return status.st_ino, status.st_mtime_ns
    return None


def _publish(finished: str, path: str, replaced: tuple[int, int] | None) -> None:
    """Give a finished shard its name, so that of several writers with one name exactly one succeeds."""
    with suppress(OSError):  # the name is taken, or the file system has no hard links
        os.link(finished, path)
        return
    # A rename cannot depend on what it replaces, so writers claim the old version first. Unlike a lock,
    # creating a folder is exclusive between the hosts of any shared disk.
    name = hashlib.sha256(repr((os.path.basename(path), replaced)).encode()).hexdigest()[:16]
    claim = os.path.join(os.path.dirname(finished), f".{name}.claim")
    remedy = "Give each writer a name of its own, as by putting the rank in it."
    try:
        os.mkdir(claim)
    except FileExistsError:
        raise FileExistsError(f"Another writer is replacing {path}. {remedy} If none is, remove {claim}.") from None
    try:
        if _version(path) not in (None, replaced):
            raise FileExistsError(f"{path} appeared while a shard of that name was being written. {remedy}")
        os.replace(finished, path)
    finally:
        os.rmdir(claim)


def _encoded(sample: Mapping[str, Any]) -> tuple[str, EncodedMembers]:
    """Encode everything first, so that a refused sample leaves nothing of itself behind."""
    if KEY not in sample:
        raise ValueError(f"A sample needs a '{KEY}'; this one has {list(sample)}.")
    key = str(sample[KEY])
    *folders, base = key.split("/")
    if not base or "." in base or "\0" in key or {"", ".", "..", "__MACOSX"} & set(folders):
        raise ValueError(f"__key__={key!r} must be a relative path with no dot in its last part.")
    fields = [field for field, value in sample.items() if field not in (KEY, URL) and value is not None]
    names = {field.lower() for field in fields if field and "/" not in field and "\0" not in field}
    if not fields or len(names) < len(fields):
        raise ValueError(f"Sample {key!r} needs fields that differ, whatever their case, and hold no slash.")
    try:
        return key, [(field, encode(field.lower(), sample[field])) for field in sorted(fields)]
    except (TypeError, ValueError) as error:
        raise ValueError(f"Sample {key!r} cannot be written: {error}") from error


# Encode a value as its field's extension says, so that the loader reads the same value back.

_PILLOW_FORMATS = {"jpg": "JPEG", "tif": "TIFF", "pgm": "PPM", "pbm": "PPM", "img": "PNG", "image": "PNG"}


def encode(field: str, value: Any) -> bytes:
    """Bytes are taken as already encoded. Under `.gz` they are compressed, unless they already are."""
    data = bytes(value) if isinstance(value, bytes | bytearray | memoryview) else _by_type(field, value)
    return gzip.compress(data, 6, mtime=0) if field.endswith(".gz") and data[:2] != b"\x1f\x8b" else data


def _by_type(field: str, value: Any) -> bytes:
    file = io.BytesIO()
    match member_type(field):
        case "image":
            kind = _PILLOW_FORMATS.get(extension(field), extension(field).upper())
            _image(field, value).save(file, kind, **({"quality": 95} if kind in ("JPEG", "WEBP") else {}))
        case "integer":
            file.write(b"%d" % (int(value) if isinstance(value, str) else operator.index(value)))
        case "json":
            file.write(json.dumps(value, ensure_ascii=False, default=_plain).encode())
        case "msgpack":
            file.write(msgpack.packb(value, default=_plain))
        case "npy":
            np.save(file, np.asarray(value), allow_pickle=False)
        case "npz" if isinstance(value, Mapping):
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in value.items():
                    archive.writestr(zipfile.ZipInfo(f"{name}.npy"), _by_type("npy", array))
        case "torch":
            import torch

            torch.save(value, file)
        case "pickle":
            pickle.dump(value, file, protocol=4)
        case "text" | None if isinstance(value, str):
            file.write(value.encode())
        case _:
            raise TypeError(f"field {field!r} cannot hold a {type(value).__name__}. Pass bytes, or rename it.")
    return file.getvalue()


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} cannot be written as JSON or msgpack.")
    return value.tolist()


def _image(field: str, value: Any) -> Image.Image:
    if isinstance(value, Image.Image):
        return value
    pixels = np.asarray(value)
    if pixels.dtype.kind == "f":
        if not 0 <= pixels.min() <= pixels.max() <= 1:
            raise ValueError(f"field {field!r} holds floats outside [0, 1]. Scale them, or use npy.")
        pixels = (pixels * 255).round().astype(np.uint8)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[:, :, 0]
    if pixels.dtype not in (np.uint8, np.uint16, np.bool_) or pixels.ndim not in (2, 3):
        raise TypeError(f"field {field!r} needs H×W or H×W×C uint8 or float, not {pixels.dtype} {pixels.shape}.")
    return Image.fromarray(pixels)
