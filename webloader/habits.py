"""What trainers expect of a DataLoader, and the mistakes that its habits lead to."""

from __future__ import annotations


class DataLoaderHabits:
    def _check_caller(self) -> None:
        """Called as an iteration begins."""
