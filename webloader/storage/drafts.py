"""Write files so that they appear whole or not at all."""

from __future__ import annotations

import os
import uuid
from contextlib import closing, suppress
from typing import IO

from ..errors import LoaderError
from .access import Access, Unreadable, is_web, label, scheme

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class Draft:
    """A file in progress. Where the system allows, it has no name, so that not even a kill leaves it behind."""

    def __init__(self, folder: str, mode: int = 0o666) -> None:
        os.makedirs(folder, exist_ok=True)
        self._name = os.path.join(folder, f".{uuid.uuid4().hex}.part")
        self._nameless = _can_name_later(folder, self._name)
        created = _nameless(folder, mode) if self._nameless else os.open(self._name, _NEW_FILE, mode)
        self.file: IO[bytes] = open(created, "wb")  # noqa: SIM115

    def finish(self) -> str:
        """Bring it to the disk, and return a hidden name from which to move or link it."""
        self.file.flush()
        os.fsync(self.file.fileno())
        if self._nameless:
            _give_name(self.file.fileno(), self._name)
        return self._name

    def disown(self) -> None:
        """In a forked child, whose copy of the buffer would be written into the parent's file."""
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self.file.fileno())

    def close(self) -> None:
        with suppress(OSError):
            self.file.close()
        with suppress(FileNotFoundError):
            os.unlink(self._name)


def _nameless(folder: str, mode: int = 0o600) -> int:
    return os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode)


def _give_name(descriptor: int, name: str) -> None:
    os.link(f"/proc/self/fd/{descriptor}", name, src_dir_fd=descriptor)  # only with that does Python follow the link


def _can_name_later(folder: str, name: str) -> bool:
    with suppress(OSError, AttributeError), open(_nameless(folder), "wb") as trial:
        _give_name(trial.fileno(), name)
        os.unlink(name)
        return True
    return False


def check_writable(url: str) -> None:
    if is_web(url) or scheme(url) == "pipe":
        raise ValueError(f"{label(url)} cannot be written to. Name a file, or a place in a bucket.")


def write_whole(url: str, data: bytes, access: Access, mode: int = 0o666) -> None:
    """To a local file or an object store, in place of what was there."""
    if not scheme(url):
        path = os.path.join(access.folder, url)
        with closing(Draft(os.path.dirname(path), mode)) as draft:
            draft.file.write(data)
            os.replace(draft.finish(), path)
        return
    from .stores import classify, connect

    try:
        store, path = connect(url, access)
        store.pipe_file(path, data)
    except Exception as error:
        raise LoaderError(f"{label(url)} cannot be written: {classify(error)}") from None


def exists(url: str, access: Access) -> bool:
    if not scheme(url):
        return os.path.exists(os.path.join(access.folder, url))
    from .stores import connect

    try:
        store, path = connect(url, access)
    except Unreadable as error:
        raise LoaderError(f"{label(url)}: {error}") from None
    return bool(store.exists(path))
