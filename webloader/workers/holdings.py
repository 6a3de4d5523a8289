"""What users' functions hold or refer to: their random generators, and the settings that they read.

The search follows closures, attributes and containers everywhere. It follows the names in code only through the user's
own modules, since an installed library's code refers to most of that library.
"""

from __future__ import annotations

import gc
import pickle
import random
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})


@dataclass
class Holdings:
    generators: list[Any] = field(default_factory=list)  # in an order that is the same in every process
    variables: dict[tuple[str, str], Any] = field(default_factory=dict)  # by module and dotted name
    packages: set[str] = field(default_factory=set)  # that anything found comes from


def holdings_of(functions: Iterable[Any]) -> Holdings:
    found = Holdings()
    seen: dict[int, Any] = {}  # it keeps them alive, so that no id is used again
    waiting = list(functions)[::-1]
    while waiting:
        if type(value := waiting.pop()) in _ATOMS or id(value) in seen:
            continue
        seen[id(value)] = value
        found.packages.add(_module_name(value).partition(".")[0])
        if is_generator(value):
            found.generators.append(value)
        else:
            waiting += list(_parts(value, found))[::-1]
    return found


def _module_name(value: Any) -> str:
    if issubclass(type(value), ModuleType):
        return str(vars(value).get("__name__"))
    return str((value if issubclass(type(value), type | FunctionType) else type(value)).__module__)


@cache
def _is_users_own(module: str) -> bool:
    if module == "__main__" or module not in sys.modules:  # as in a notebook, or code that was run with exec
        return True
    path = str(vars(sys.modules[module]).get("__file__") or "")
    is_installed = "site-packages" in path or "dist-packages" in path or path.startswith(sysconfig.get_path("stdlib"))
    return bool(path) and not is_installed and module.partition(".")[0] != "webloader"


def _parts(value: Any, found: Holdings) -> Iterable[Any]:
    kind = type(value)
    if kind is FunctionType:
        return _function_parts(value, found)
    if issubclass(kind, type):
        return _class_parts(value, found) if _is_users_own(_module_name(value)) else ()
    if issubclass(kind, ModuleType | FrameType | CodeType) or _module_name(value).startswith("webloader.loader"):
        return ()
    if kind in (list, tuple, dict):
        return list(value.values() if kind is dict else value)
    with suppress(AttributeError, TypeError):  # an object's attributes come first, and in the order of their making
        return [*object.__getattribute__(value, "__dict__").values(), kind, *gc.get_referents(value)]
    return gc.get_referents(value)


def _function_parts(function: FunctionType, found: Holdings) -> Iterator[Any]:
    held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values(), *vars(function).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is not assigned yet
            held.append(cell.cell_contents)
    yield from held
    if not _is_users_own(module := _module_name(function)):
        return
    names = list(dict.fromkeys(_names_in(function.__code__)))
    own = {name: function.__globals__[name] for name in names if name in function.__globals__}
    if "<" not in function.__qualname__:  # a lambda or an inner function is sent with its globals
        found.variables |= {(module, name): value for name, value in own.items()}
    yield from own.values()

    imported = (sys.modules[name] for name in names if name in sys.modules)
    modules = [value for value in (*held, *own.values(), *imported) if issubclass(type(value), ModuleType)]
    for other in modules:  # the list grows by their submodules
        yield other
        for name in (name for name in names if _is_users_own(_module_name(other)) and name in vars(other)):
            yield (value := vars(other)[name])
            found.variables[_module_name(other), name] = value
            if issubclass(type(value), ModuleType) and value not in modules:
                modules.append(value)


def _names_in(code: CodeType) -> Iterator[str]:
    """Of globals and attributes. Text counts too, since it may be given to `getattr`."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


def _class_parts(kind: type, found: Holdings) -> Iterator[Any]:
    yield from kind.__bases__
    for name, value in vars(kind).items():
        yield value
        if not name.startswith("__") and not hasattr(type(value), "__get__") and "<" not in kind.__qualname__:
            found.variables[kind.__module__, f"{kind.__qualname__}.{name}"] = value


# Seed and restore the random generators of `random`, NumPy and torch.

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
