"""A clock for timeouts, which does not count the time that this process was suspended."""

from __future__ import annotations

import time

_LONGEST_GAP = 1.0  # every wait looks at its clock far more often than this, unless the process is stopped


class Clock:
    """Seconds spent waiting. A gap between two readings counts for at most a second, so read it in a polling loop."""

    def __init__(self) -> None:
        self._read, self._elapsed = time.monotonic(), 0.0

    def now(self) -> float:
        previous, self._read = self._read, time.monotonic()
        self._elapsed += min(self._read - previous, _LONGEST_GAP)
        return self._elapsed
