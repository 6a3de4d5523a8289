"""Read a shard from the output of a `pipe:` command."""

from __future__ import annotations

import os
import selectors
import signal
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired

from .access import CHUNK, TICK, Access, Transfer, Unreadable
from .places import Place, Range
from .readahead import Chunks
from .urls import PIPE as PREFIX, scrub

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


def _run(command: str, access: Access, transfer: Transfer) -> Chunks:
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


def _output(process: Popen[bytes], stderr: bytearray, transfer: Transfer) -> Iterator[bytes]:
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
