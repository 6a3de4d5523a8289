"""What the callback does in a program that has one of our loaders."""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

from ..loader.habits import LoaderWrapper
from ..loader.loaders import WebLoader, run_of


class Hooks:
    def __init__(self, key: str) -> None:
        self._key = key  # of our part of a checkpoint
        self._epoch, self._begun = 0, False  # the training epoch, and whether it has had a batch
        self._saved: dict[str, Any] | None = None  # our part of the checkpoint that is being resumed
        # While attached, the strategy's own `process_dataloader`, if it had one.
        self._replaced: list[Any] | None = None

    def attach(self, trainer: Any) -> None:
        # Lightning takes its first batch before any callback sees the loader. Only this method comes earlier.
        if self._replaced is None:
            strategy, own = trainer.strategy, vars(trainer.strategy).get("process_dataloader")
            self._replaced = [own] if own else []
            strategy.process_dataloader = partial(self._process_dataloader, trainer, strategy.process_dataloader)

    def detach(self, trainer: Any) -> None:
        if self._replaced:
            trainer.strategy.process_dataloader = self._replaced[0]
        elif self._replaced is not None:
            vars(trainer.strategy).pop("process_dataloader", None)
        self._replaced = None

    def _process_dataloader(self, trainer: Any, process: Any, loader: Any) -> Any:
        if isinstance(loader, _Adapter):  # a CombinedLoader keeps them from one run to the next
            loader = loader.loader
        if isinstance(loader, WebLoader):
            run_of(loader).trainer_ranks = _data_parallel_ranks(trainer)
            if trainer.training:
                run_of(loader).pad_by_default()  # an empty batch would give a loss of NaN to every rank
                if (seed := os.environ.get("PL_GLOBAL_SEED", "")).isdecimal():  # from seed_everything
                    run_of(loader).take_seed(int(seed))
            loader = _Adapter(loader, trainer)
            if trainer.training:
                self._restore(loader)
        return process(loader)

    def note_progress(self, epoch: int, *, begun: bool) -> None:
        self._epoch, self._begun = epoch, begun

    def save(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        if states := [adapter.state_dict() for adapter in _training_adapters(trainer)]:
            ranks = _gathered(trainer, states)
            ended = self._begun and (trainer.is_last_batch or all(state["finished"] for state in states))
            checkpoint[self._key] = {
                "epoch": self._epoch + ended,
                "begun": self._begun and not ended,
                "states": [list(of_loader) for of_loader in zip(*ranks, strict=True)],
            }

    def load(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint[self._key]
        self._epoch, self._begun, self._saved = saved["epoch"], saved["begun"], {**saved, "states": [*saved["states"]]}
        _set_epoch_progress(checkpoint["loops"]["fit_loop"], self._epoch, self._begun)
        for adapter in _training_adapters(trainer):  # `estimated_stepping_batches` may have asked for them already
            self._restore(adapter)

    def _restore(self, adapter: _Adapter) -> None:
        if self._saved and self._saved["states"]:
            adapter.restore(self._saved["states"].pop(0), self._epoch, self._begun)

    def start_training(self, trainer: Any) -> None:
        saved, self._saved = self._saved, None
        if saved is None or not (adapters := _training_adapters(trainer)):
            return
        loop = trainer.fit_loop.epoch_loop
        if not self._begun:
            loop.restarting = False  # with max_steps, Lightning would carry its batch count into the new epoch
        elif len(adapters) == 1 and trainer.train_dataloader is adapters[0]:
            # On another number of ranks, the same place in the epoch is another step.
            counts = loop.batch_progress.current
            shift = adapters[0].first_step - counts.processed
            for name in "ready", "started", "processed", "completed":
                setattr(counts, name, getattr(counts, name) + shift)


class _Adapter(LoaderWrapper):
    """A loader as Lightning's loops see it. They name an epoch only after they have begun to take its batches."""

    loader: WebLoader

    def __init__(self, loader: WebLoader, trainer: Any) -> None:
        self.loader, self._trainer = loader, trainer
        self.first_step = 0
        self._next_epoch: int | None = trainer.current_epoch
        self._resumed_epoch: int | None = None
        self._restored = False
        self._left_at: dict[str, Any] | None = None  # the state when the loop was left with a batch taken ahead

    def __iter__(self) -> Iterator[Any]:
        loader, run, self._left_at = self.loader, run_of(self.loader), None
        if self._next_epoch is not None:
            loader.set_epoch(self._next_epoch)
        try:
            for batch in loader:
                run.in_use = run.delivery.previous if _takes_ahead(self._trainer) else None
                yield batch
            self._next_epoch = None  # a CombinedLoader may go round again, which should be in a new order
        except GeneratorExit:
            self._left_at = loader.state_dict() if run.in_use and not run.delivery.drifted else None
            raise
        finally:
            run.in_use = None

    @property
    def sampler(self) -> Any:
        return SimpleNamespace(set_epoch=self._name_epoch)

    def _name_epoch(self, epoch: int) -> None:
        self._next_epoch = None if epoch == self._resumed_epoch else epoch

    def state_dict(self) -> dict[str, Any]:
        return self._left_at or self.loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Lightning's own copy, which is rank 0's alone. It counts only if the checkpoint has no other."""
        if not self._restored:
            self.restore(state_dict, self._trainer.current_epoch, begun=True)

    def restore(self, states: Any, epoch: int, begun: bool) -> None:
        first = states[0] if isinstance(states, list) else states
        run_of(self.loader).load(states, ended=first["epoch"] < epoch)
        self._restored, self._resumed_epoch, self._left_at = True, epoch if begun else None, None
        self._name_epoch(epoch)
        self.first_step = self.loader.state_dict()["step"]


def _training_adapters(trainer: Any) -> list[_Adapter]:
    """From Lightning's own list, so that no object of the user's is looked into."""
    combined = trainer.fit_loop._combined_loader
    return [loader for loader in combined.flattened if isinstance(loader, _Adapter)] if combined is not None else []


def _data_parallel_ranks(trainer: Any) -> tuple[int, int] | None:
    """What Lightning would give a DistributedSampler, if several processes are to get the same batches."""
    sampler = getattr(trainer.strategy, "distributed_sampler_kwargs", None)
    return (
        (sampler["rank"], sampler["num_replicas"]) if sampler and sampler["num_replicas"] < trainer.world_size else None
    )


def _takes_ahead(trainer: Any) -> bool:
    """Without a length, Lightning holds one batch ahead of its loop to learn which is the last."""
    if trainer.training:
        step, limits = "training_step", trainer.num_training_batches
    elif trainer.sanity_checking:
        step, limits = "validation_step", trainer.num_sanity_val_batches
    elif trainer.validating:
        step, limits = "validation_step", trainer.num_val_batches
    elif trainer.testing:
        step, limits = "test_step", trainer.num_test_batches
    elif trainer.predicting:
        step, limits = "predict_step", trainer.num_predict_batches
    else:
        return False
    unknown = math.inf in (limits if isinstance(limits, list) else [limits])
    return unknown and "dataloader_iter" not in inspect.signature(getattr(trainer.lightning_module, step)).parameters


def _gathered(trainer: Any, value: Any) -> list[Any]:
    """Every rank's value. After an exception the other ranks may never come, so this rank's must do."""
    import torch.distributed as dist

    if trainer.world_size == 1 or trainer.interrupted or not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _set_epoch_progress(loop: dict[str, Any], epoch: int, begun: bool) -> None:
    """Put a saved fit loop inside `epoch`, or just before it.

    Lightning counts an epoch that `max_steps` or `should_stop` cut short as done, and one that was saved at its last
    batch as not done.
    """
    batches = loop["epoch_loop.batch_progress"]
    if not begun and loop["epoch_progress"]["current"]["processed"] < epoch:
        # It was saved before the loop had counted the last batch.
        batches["total"]["completed"] = batches["total"]["processed"]
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] += 1
    counts = {"ready": epoch + begun, "started": epoch + begun, "processed": epoch, "completed": epoch}
    loop["epoch_progress"] = {"total": counts, "current": {**counts}}
    batches["is_last_batch"] = False
