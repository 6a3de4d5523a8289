"""Everything that goes wrong while loading is a `LoaderError`."""

from __future__ import annotations

import errno
import pickle
from contextlib import suppress
from typing import Any

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_LARGEST_CAUSE = 1 << 16  # bytes; an exception may hold all of a member


class LoaderError(Exception):
    """The root of webloader's errors."""


class ShardError(LoaderError):
    """A shard cannot be read. `offset` counts bytes of the uncompressed archive, where it is known."""

    def __init__(self, url: str, problem: str, offset: int | None = None) -> None:
        super().__init__(url, problem, offset)
        self.url, self.offset = url, offset

    def __str__(self) -> str:
        where = "" if self.offset is None else f", byte {self.offset}"
        return f"{self.url}{where}: {self.args[1]}"


class OriginalTraceback(Exception):
    """The text of an exception whose frames are gone."""


class SampleError(LoaderError):
    """A sample cannot be delivered. Any exception behind it is its cause, whose text is `traceback`."""

    def __init__(self, url: str, key: str, field: str | None, problem: str, traceback: str | None = None) -> None:
        super().__init__(url, key, field, problem, traceback)
        self.url, self.key, self.field, self.traceback = url, key, field, traceback
        self.forget_cause()

    def forget_cause(self) -> None:
        """Keep only its text, since its frames hold on to their samples."""
        self.__traceback__ = self.__context__ = None
        self.__cause__ = OriginalTraceback(f"\n{self.traceback.rstrip()}") if self.traceback else None

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        cause = b""
        with suppress(Exception):
            if self.traceback and not isinstance(self.__cause__, OriginalTraceback):
                cause = cloudpickle.dumps(self.__cause__)
        return type(self), self.args, cause if 0 < len(cause) < _LARGEST_CAUSE else None

    def __setstate__(self, pickled_cause: Any) -> None:
        """Frames cannot leave their process, so their text stands behind the cause."""
        with suppress(Exception):
            cause = pickle.loads(pickled_cause)
            cause.__cause__, self.__cause__ = self.__cause__, cause

    def __str__(self) -> str:
        field = "" if self.field is None else f", field {self.field!r}"
        return f"{self.url}, key {self.key!r}{field}: {self.args[3]}"


class MissingField(SampleError):
    """A sample lacks a required field."""


class ProgramError(SampleError):
    """A function failed in a way that no data causes, so the sample is never skipped."""


class WorkerError(LoaderError):
    """Work cannot be sent to a worker process, or keeps killing it."""


class StateError(LoaderError):
    """A saved state is damaged, or belongs to another loader."""


class Shortage(LoaderError):
    """The process is out of descriptors or memory. That is no fault of the data, so it is never skipped."""


def raise_if_shortage(error: BaseException) -> None:
    if isinstance(error, Shortage):
        raise error
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in _SHORTAGES):
        remedy = "`ulimit -n`" if getattr(error, "errno", None) in _SHORTAGES[:2] else "the memory limit"
        cause = getattr(error, "strerror", None) or "Out of memory"
        raise Shortage(f"{cause}. Raise {remedy}, or lower shuffle, max_memory or processes.") from error


def forked() -> LoaderError:
    return LoaderError("An iterator cannot be carried through a fork. Start iterating in the new process.")


def missing_extra(purpose: str, extra: str) -> LoaderError:
    return LoaderError(f"{purpose} needs the {extra!r} extra. In webloader's folder, run: pip install '.[{extra}]'")


def restated(error: LoaderError, template: str) -> LoaderError:
    """The same error, of the same class, with its problem put into the template's braces."""
    arguments = list(error.args)
    problem = 3 if isinstance(error, SampleError) else 1 if isinstance(error, ShardError) else 0
    arguments[problem] = template.format(arguments[problem])
    other = type(error)(*arguments)
    other.__cause__ = error.__cause__
    return other
