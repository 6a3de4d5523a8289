"""What users' functions hold or refer to: their random generators, and the settings that they read.

The search follows closures, attributes and containers everywhere. It follows the names in code only through the user's
own modules, since an installed library's code refers to most of that library.
"""

from __future__ import annotations

import gc
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from .generators import is_generator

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
