"""Randomness as a pure function of the seed and a place in the stream."""

from __future__ import annotations

import hashlib
import random
import sys
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from ..decode import crops

T = TypeVar("T")
SeedKey = tuple[int | str, ...]


def _words(identity: SeedKey) -> list[int]:
    digest = hashlib.sha256(repr(identity).encode()).digest()
    words: list[int] = np.frombuffer(digest, "<u4", 4).tolist()
    return words


def number(identity: SeedKey) -> int:
    first, second, _, _ = _words(identity)
    return first << 32 | second


def permutation(count: int, identity: SeedKey) -> np.ndarray:
    # Saved positions depend on this, and NumPy promises never to change what these two classes give.
    return np.random.RandomState(np.random.PCG64(_words(identity))).permutation(count)


def with_seeded_crops(identity: SeedKey, work: Callable[[], T]) -> T:
    """The crops draw what they would under `seeded`, but no global generator is touched."""
    token = crops.generator.set(random.Random(number(identity)))
    try:
        return work()
    finally:
        crops.generator.reset(token)


def seeded(identity: SeedKey, work: Callable[[], T]) -> T:
    """Run `work` with the global generators of `random`, NumPy and torch seeded, and restore them."""
    torch = sys.modules.get("torch")
    saved = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state() if torch else None
    first, second, third, fourth = _words(identity)
    random.seed(first << 32 | second)
    np.random.seed([second, third, fourth])
    if torch:
        torch.default_generator.manual_seed(third << 32 | fourth)
    try:
        result = work()
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])
        if torch:
            torch.set_rng_state(saved[2])
    # If the work itself imported torch, it drew from a generator that nobody had seeded.
    return seeded(identity, work) if not torch and "torch" in sys.modules else result
