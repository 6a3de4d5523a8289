"""Whether forks of this process would behave as new interpreters that had made the same imports."""

from __future__ import annotations

import fcntl
import gc
import os
import random
import sys
from contextlib import suppress

# The generators in these modules and their classes are seeded for each task, or decide nothing about samples.
_TRUSTED = {"numpy", "random", "sympy", "tempfile", "webloader"}
_NUMPY_KINDS = "BitGenerator", "Generator", "RandomState", "SeedSequence"
_STATELESS = ("/dev/null", "/dev/random", "/dev/urandom")


def open_descriptors() -> dict[int, str]:
    found = {}
    for name in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # the listing's own
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return found


def obstacle(before: dict[int, str]) -> str | None:
    """What the imports did that stands in the way. CUDA does both of the first two."""
    if len(os.listdir("/proc/self/task")) > 1:
        return "start a thread, which a fork would lack"
    for descriptor, target in open_descriptors().items() - before.items():
        if target not in _STATELESS and not fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND:
            return f"leave {target} open, in which forks would disturb each other"
    if _holds_a_generator():
        gc.collect()  # it may be garbage, as the job's own are by now
        if _holds_a_generator():
            return "make a random generator, from which all forks would draw the same numbers"
    return None


def _holds_a_generator() -> bool:
    """torch's do not count: without a seed, they start alike in every process."""
    numpy = sys.modules.get("numpy.random")
    bases = random.Random, *(getattr(numpy, name) for name in _NUMPY_KINDS if numpy)
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, bases) and kind is not random.SystemRandom}
    generators = [value for value in objects if type(value) in kinds]
    del objects
    trusted = [owner for owner in gc.get_referrers(*generators) if _module_of(owner).partition(".")[0] in _TRUSTED]
    return bool(set(map(id, generators)) - set(map(id, gc.get_referents(*trusted))))


def _module_of(owner: object) -> str:
    """Of a module's or a class's namespace, or of an object."""
    return str(owner.get("__name__") or owner.get("__module__") if type(owner) is dict else type(owner).__module__)
