"""Exact resume and exact `padding` under Lightning, which finds this module through an entry point.

Every Trainer in the environment loads it. So it imports nothing more, and its callback does nothing, until the program
builds one of our loaders.
"""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any

from ..common import call_when_used, forget_call

CHECKPOINT_KEY = "webloader"


class _Unannounced(list[Any]):
    """Lightning logs the callbacks that an entry point adds, unless their list is false."""

    def __bool__(self) -> bool:
        return False


def _callback(package: str = "lightning.pytorch") -> Any:
    return _Unannounced([_new_callback(package)])


def _legacy_callback() -> Any:
    return _callback("pytorch_lightning")


def _new_callback(package: str) -> Any:
    return _callback_class(package)()


@cache
def _callback_class(package: str) -> type:
    """Lightning is published under two names, each with a Callback class of its own."""
    members = {"__module__": __name__, "__reduce__": lambda self: (_new_callback, (package,))}
    return type("WebLoaderCallback", (_Dormant, importlib.import_module(package).Callback), members)


class _Dormant:
    """Hands Lightning's calls to the real hooks, once there is a loader or a checkpoint of one."""

    _hooks: Any = None

    def _wake(self, trainer: Any) -> None:
        from .hooks import Hooks

        self._hooks = self._hooks or Hooks(CHECKPOINT_KEY)
        self._hooks.attach(trainer)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        call_when_used(self, lambda: self._wake(trainer))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        forget_call(self)
        if self._hooks:
            self._hooks.detach(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and CHECKPOINT_KEY in checkpoint and "loops" in checkpoint:
            self._wake(trainer)
            self._hooks.load(trainer, checkpoint)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._hooks:
            self._hooks.save(trainer, checkpoint)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._hooks:
            self._hooks.start_training(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._hooks:
            self._hooks.note_progress(trainer.current_epoch, begun=False)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._hooks:
            self._hooks.note_progress(trainer.current_epoch, begun=True)
