"""Carry what a program has set at run time to its workers, which have only imported its modules.

That is each variable of the user's own modules and classes that the functions name, the public numbers, flags and
texts of the packages that they use, Pillow's registered formats and torch's default type.
"""

from __future__ import annotations

import importlib.abc
import importlib.util
import pickle
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .holdings import holdings_of
from .wire import dumps

# By module and dotted name, each value's pickle.
Settings = dict[str, dict[str, bytes]]

_LARGEST = 1 << 26  # a variable past this is taken for data that the import loads
_SCALARS = (bool, int, float, str, type(None))
_WITHOUT_SETTINGS = {*sys.stdlib_module_names, "__main__", "numpy", "torch", "webloader"}
# These stand for a name where a setting is no variable.
_FORMATS, _DEFAULT_TYPE = "<formats>", "<default type>"

_applied: dict[tuple[str, str], int] = {}  # in a worker, a hash of what the parent last sent for each


def settings_for(functions: Iterable[Any]) -> Settings:
    held = holdings_of(functions)
    variables = {place: value for place, value in held.variables.items() if not isinstance(value, ModuleType)}
    packages = (held.packages | {"PIL"}) - _WITHOUT_SETTINGS
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in packages and issubclass(type(module), ModuleType):
            public = ((key, value) for key, value in list(vars(module).items()) if not key.startswith("_"))
            variables |= {(name, key): value for key, value in public if type(value) in _SCALARS}
    if (pillow := sys.modules.get("PIL.Image")) and any(formats := _added_formats(pillow)):
        variables["PIL.Image", _FORMATS] = formats
    if torch := sys.modules.get("torch"):
        variables["torch", _DEFAULT_TYPE] = str(torch.get_default_dtype()).removeprefix("torch.")

    settings: Settings = {}
    for (module_name, name), value in variables.items():
        # What cannot be pickled, such as a lock or a file, is for each process to make.
        if module_name != "__main__" and (pickled := _pickled(value)) is not None:
            settings.setdefault(module_name, {})[name] = pickled
    return settings


def _added_formats(pillow: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its readers and decoders that are not Pillow's own."""
    readers = {name: entry for name, entry in pillow.OPEN.items() if not entry[0].__module__.startswith("PIL.")}
    return readers, {name: kind for name, kind in pillow.DECODERS.items() if not kind.__module__.startswith("PIL.")}


def _pickled(value: Any) -> bytes | None:
    try:
        return pickle.dumps(value) if type(value) in _SCALARS else dumps(value, _LARGEST)
    except Exception:
        return None


class WithSettings:
    """It unpickles as its job, once the settings are made."""

    def __init__(self, job: Any, settings: Settings) -> None:
        self._job, self._settings = job, settings

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_settings, (self._job, self._settings)


def _with_settings(job: Any, settings: Settings) -> Any:
    sys.meta_path[:] = [_OnImport(settings), *(finder for finder in sys.meta_path if not isinstance(finder, _OnImport))]
    for name in [name for name in settings if name in sys.modules]:
        _apply(sys.modules[name], settings[name])
    return job


def _apply(module: Any, values: Mapping[str, bytes]) -> None:
    """Only what the parent has changed is set, so that a worker keeps what it has cached in a global."""
    for name, pickled in values.items():
        if _applied.get((module.__name__, name)) == hash(pickled):
            continue
        if name == _DEFAULT_TYPE:
            module.set_default_dtype(getattr(module, pickle.loads(pickled)))
        elif name == _FORMATS:
            readers, decoders = pickle.loads(pickled)
            for format_name, entry in readers.items():
                module.register_open(format_name, *entry)
            module.DECODERS.update(decoders)
        else:
            with suppress(AttributeError):  # its class does not exist here, or is an enum
                *path, last = name.split(".")
                owner = reduce(getattr, path, module)
                if last not in vars(owner) or _pickled(vars(owner)[last]) != pickled:
                    setattr(owner, last, pickle.loads(pickled))
        _applied[module.__name__, name] = hash(pickled)


class _OnImport(importlib.abc.MetaPathFinder):
    """Makes a module's settings when it is imported, so that a worker imports nothing just for them."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._settings:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            spec.loader = _SettingLoader(spec.loader, self._settings[name])
        return spec


class _SettingLoader(importlib.abc.Loader):
    def __init__(self, loader: Any, values: Mapping[str, bytes]) -> None:
        self._loader, self._values = loader, values

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _apply(module, self._values)
