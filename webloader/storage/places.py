"""Where a shard's stored bytes lie. Every kind of place gives any range of them."""

from __future__ import annotations

import math
import os
import selectors
import signal
import stat
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from io import FileIO
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired

from ..errors import raise_if_shortage
from .access import CHUNK, PIPE as PREFIX, TICK, Access, DownloadState, NotFound, Unreadable, scrub
from .readahead import Chunks


@dataclass
class Range:
    """The bytes from `offset` to `end` that are still to come. With no `end`, they are all the rest."""

    offset: int
    end: int | None
    transfer: DownloadState
    failures: int = 0  # since the last new byte


class Changed(Unreadable):
    def __init__(self) -> None:
        super().__init__("the object changed while it was being read. Start again once it is stable.")


class Place:
    """Several threads may read it at once. What it tells of itself, it learns by reading."""

    size: int | None = None
    stated_size: int | None = None  # unlike one found by reaching the end, it does not depend on timing
    version = ""  # its time or ETag, if it has one
    serves_ranges = False

    def __init__(self, url: str, access: Access) -> None:
        self.url, self.access = url, access

    def read(self, part: Range) -> Chunks:
        """Yield the range's bytes and advance its offset. A place that can only give all the rest removes its end."""
        raise NotImplementedError

    def missing(self, part: Range) -> float:
        end = min((end for end in (part.end, self.size) if end is not None), default=math.inf)
        return max(end - part.offset, 0)

    def judge(self, *, sound: bool) -> None:
        """Called when its bytes have been read to their end, or have turned out wrong."""


class LocalFile(Place):
    def read(self, part: Range) -> Chunks:
        try:
            with FileIO(os.path.join(self.access.folder, self.url)) as file:
                if stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):  # and not a named pipe
                    self.size = self.stated_size = status.st_size
                    file.seek(part.offset)
                while chunk := file.read(int(min(self.missing(part), CHUNK // 2))):  # what is inflated in one step
                    part.offset += len(chunk)
                    yield chunk
        except OSError as error:
            raise unreadable_file(error) from None


def unreadable_file(error: OSError) -> Unreadable:
    raise_if_shortage(error)
    kind = NotFound if isinstance(error, FileNotFoundError) else Unreadable
    return kind(f"{error.strerror}. Check the path and its permissions.")


# Read a shard from the output of a `pipe:` command.

_STDERR_KEPT = 2000
# Leads the command's process group, and ends it when our end of its input closes, even after `kill -9`.
_GUARD = "read _; kill -9 0"


class Command(Place):
    def read(self, part: Range) -> Chunks:
        part.end, position = None, 0
        with closing(_run(self.url.removeprefix(PREFIX), self.access, part.transfer)) as chunks:
            for chunk in chunks:
                position += len(chunk)
                if (new := position - part.offset) > 0:
                    part.offset = position
                    yield chunk[-new:]
        if not part.transfer.stop.is_set():
            self.size = position


def _run(command: str, access: Access, transfer: DownloadState) -> Chunks:
    with ExitStack() as stack:
        guard = stack.enter_context(Popen(_GUARD, shell=True, stdin=PIPE, process_group=0))
        process = stack.enter_context(
            Popen(
                command,
                shell=True,
                stdin=DEVNULL,
                stdout=PIPE,
                stderr=PIPE,
                cwd=access.folder if os.path.isdir(access.folder) else None,
                process_group=guard.pid,
            )
        )
        stack.callback(_end_group, guard.pid)
        stderr = bytearray()
        access.meter.add("requests")
        for chunk in _output(process, stderr, transfer):
            access.meter.add("fetched", len(chunk))
            yield chunk
        while process.returncode is None and not transfer.stop.is_set():
            with suppress(TimeoutExpired):
                process.wait(TICK)
        if process.returncode:
            said = scrub(stderr.decode(errors="replace").strip()) or "nothing"
            raise Unreadable(f"the command ended with exit status {process.returncode}, and said: {said}")


def _output(process: Popen[bytes], stderr: bytearray, transfer: DownloadState) -> Iterator[bytes]:
    assert process.stdout and process.stderr
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        selector.register(process.stderr, selectors.EVENT_READ)
        while selector.get_map() and not transfer.stop.is_set():
            events = selector.select(TICK)
            if not events and process.stdout not in selector.get_map() and process.poll() is not None:
                return  # something that it left running holds stderr open
            for ready, _ in events:
                chunk = os.read(ready.fd, CHUNK)
                if not chunk:
                    selector.unregister(ready.fileobj)
                elif ready.fileobj is process.stdout:
                    transfer.alive()
                    yield chunk
                else:
                    stderr += chunk
                    if len(stderr) > _STDERR_KEPT:
                        # Half a URL would escape `scrub`, so the cut falls between words.
                        stderr[:] = b" ".join(stderr[-_STDERR_KEPT:].split(None, 1)[1:])


def _end_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
