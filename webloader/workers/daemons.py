"""A daemon's surroundings, in which the standard streams may be closed."""

from __future__ import annotations

import os


def open_standard_streams() -> None:
    """Otherwise our own files would get their numbers, which a child process takes for its streams."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
