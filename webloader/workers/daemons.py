"""What a process in the background needs: open standard streams, and an end to what it started."""

from __future__ import annotations

import os
import signal
from contextlib import suppress


def open_standard_streams() -> None:
    """Otherwise our own files would get their numbers, which a child process takes for its streams."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def kill_group(leader: int) -> None:
    """Whatever a user's function started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
