"""Finish a writer that nobody closes, unless an exception has cut its work short."""

from __future__ import annotations

import dis
import logging
import os
import sys
import weakref
from types import FrameType
from typing import Self

log = logging.getLogger("webloader")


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
