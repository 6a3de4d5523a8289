"""Lets what is installed in every program wait until this one has a loader."""

from collections.abc import Callable

_waiting: dict[object, Callable[[], None]] = {}
_used = False


def call_when_used(owner: object, function: Callable[[], None]) -> None:
    if _used:
        function()
    else:
        _waiting[owner] = function


def forget(owner: object) -> None:
    _waiting.pop(owner, None)


def announce() -> None:
    global _used
    _used = True
    while _waiting:
        _waiting.popitem()[1]()
