"""Seed and restore the random generators of `random`, NumPy and torch."""

from __future__ import annotations

import pickle
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

_GLOBAL = (("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator"))


def global_name(value: object) -> str | None:
    """If it is the generator behind a module's own functions."""
    for module, name in _GLOBAL:
        if value is getattr(sys.modules.get(module), name, NotImplemented):
            return f"{module}:{name}"
    return None


def is_generator(value: object) -> bool:
    kind, torch = type(value), sys.modules.get("torch")
    if issubclass(kind, random.Random | np.random.RandomState | np.random.BitGenerator):
        return not issubclass(kind, random.SystemRandom)
    return kind is getattr(torch, "Generator", None)


class OwnGenerators:
    """The generators that a user made. Two with equal states are meant to draw alike, so they get equal seeds."""

    def __init__(self, generators: Sequence[Any]) -> None:
        self._generators = [generator for generator in generators if not global_name(generator)]
        states = [_comparable(generator) for generator in self._generators]
        numbers = {state: number for number, state in enumerate(dict.fromkeys(states))}
        self._numbers = [numbers[state] for state in states]

    def __len__(self) -> int:
        return len(self._generators)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        saved = list(map(_state, self._generators))
        for generator, number in zip(self._generators, self._numbers, strict=True):
            _seed(generator, int(np.random.SeedSequence([seed, number]).generate_state(1, np.uint64)[0]))
        try:
            yield
        finally:
            for generator, state in zip(self._generators, saved, strict=True):
                _restore(generator, state)


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.state if isinstance(generator, np.random.BitGenerator) else generator.get_state()


def _comparable(generator: Any) -> bytes:
    state = _state(generator)
    return bytes(state.numpy()) if hasattr(state, "numpy") else pickle.dumps(state)


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    else:
        generator.set_state(state)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.RandomState):
        _restore(generator, _state(np.random.RandomState(type(generator._bit_generator)(seed))))
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    else:
        generator.manual_seed(seed)
