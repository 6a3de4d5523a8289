"""The Transformers trainer, taking loaders as its datasets."""

from __future__ import annotations

import copy
import json
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint, has_length

from ..batching.fit import BOUNDARIES, IGNORED_LABEL, Fit
from ..errors import LoaderError, StateError
from ..loader.delivery import LoopPosition
from ..loader.loaders import WebLoader, run_of
from .leaks import check_keeps_samples_apart
from .prepared import PreparedLoader

_OLDEST, _TOO_NEW = (5, 25), (6, 0)  # before that, the trainer has no hook with which to resume without skipping
Inputs = TypeVar("Inputs", bound="_ModelInputs")
_STATE_FILE = "webloader.json"  # in each checkpoint's folder


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """A loader must give dicts of the model's arguments. It sets the batch size, and does its own collating.

    For another trainer's features, inherit from both. TRL's trainers also take a loader of raw rows.
    """

    args: transformers.TrainingArguments
    _checkpoint: str | None = None  # the one that `train` is resuming
    _training: _TrainingInputs | None = None
    _evaluating: _EvaluationInputs | None = None
    _start: tuple[int, int] | None = None  # the epoch and the batch at which the loader resumes
    _packing_checked = False
    _extra_updates = 0  # made, beyond what this run's epoch length implies, by runs whose epochs had another length

    def __init__(self, *arguments: Any, **options: Any) -> None:
        if not _OLDEST <= tuple(map(int, transformers.__version__.split(".")[:2])) < _TOO_NEW:
            raise LoaderError(
                f"webloader's Trainer does not work with transformers {transformers.__version__}. Run: pip install "
                f"'transformers>={_OLDEST[0]}.{_OLDEST[1]},<{_TOO_NEW[0]}', or use webloader.huggingface.prepare."
            )
        if self._is_trl:
            from .for_trl import with_stand_ins

            arguments = tuple(map(with_stand_ins, arguments))
            options = {name: with_stand_ins(given) for name, given in options.items()}
        super().__init__(*arguments, **options)

    @property
    def _is_trl(self) -> bool:
        return any(base.__module__.startswith("trl.") for base in type(self).__mro__)

    def _inputs(self, kind: type[Inputs], dataset: Any) -> Inputs | None:
        """None if it is no loader, and no stand-in for one."""
        if isinstance(dataset, WebLoader):
            return kind(self.accelerator, dataset)
        if not (self._is_trl and isinstance(getattr(dataset, "loader", None), WebLoader)):
            return None
        inputs = kind(self.accelerator, dataset.loader)
        if not dataset.is_ready:
            inputs.collate = lambda items: self.data_collator(list(map(dataset.prepared, items)))
        return inputs

    def evaluate(self, eval_dataset: Any = None, *arguments: Any, **options: Any) -> Any:
        if self._is_trl:
            from .for_trl import with_stand_ins

            eval_dataset = with_stand_ins(eval_dataset)
        return super().evaluate(eval_dataset, *arguments, **options)

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        latest = resume_from_checkpoint is True
        self._checkpoint = get_last_checkpoint(self.args.output_dir) if latest else resume_from_checkpoint or None
        return super().train(resume_from_checkpoint, *arguments, **options)

    def get_train_dataloader(self) -> Any:
        self._training = self._inputs(_TrainingInputs, self.train_dataset)
        if self._training is None:
            return super().get_train_dataloader()
        run_of(self._training.loader).take_seed(self.args.seed if self.args.data_seed is None else self.args.data_seed)
        self._training.taken = deque(maxlen=self.args.gradient_accumulation_steps)
        return self._training

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        chosen = self.eval_dataset[chosen] if isinstance(chosen, str) else chosen
        return self._inputs(_EvaluationInputs, chosen) or super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._inputs(_EvaluationInputs, test_dataset) or super().get_test_dataloader(test_dataset)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader if self._start else super().get_resumed_dataloader(dataloader, num_batches)

    def num_examples(self, dataloader: Any) -> Any:
        if isinstance(dataloader, PreparedLoader):
            return len(dataloader) * dataloader.total_batch_size
        return super().num_examples(dataloader)

    def get_total_train_batch_size(self, args: Any) -> Any:
        if self._training:
            return self._training.total_batch_size * args.gradient_accumulation_steps
        return super().get_total_train_batch_size(args)

    def training_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        self._check_packing(model, inputs)
        with self._training.at(inputs) if self._training else nullcontext():
            return super().training_step(model, inputs, *arguments, **options)

    def _check_packing(self, model: Any, inputs: Any) -> None:
        """Once, at the first batch that `Fit` laid out. All ranks are here together, as a sharded model needs."""
        if not self._packing_checked and (self._training or self._evaluating) and BOUNDARIES[0] in inputs:
            self._packing_checked = True
            if hasattr(self.model, "config"):
                halves = self.args.bf16 or self.args.fp16 or any(p.element_size() < 4 for p in self.model.parameters())
                check_keeps_samples_apart(model, self.args.device, len(inputs["input_ids"]), is_half_precision=halves)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A checkpoint begins with this call, so one that is complete always holds the loader's states."""
        super().save_model(output_dir, _internal_call)
        if not (self._training and self.is_in_train and _internal_call and output_dir):
            return
        states = self._training.state_dict()
        epoch, step = states[0]["epoch"], states[0]["step"]
        if states[0]["finished"] or self.control.should_epoch_stop:
            epoch, step = epoch + 1, 0
        if self.args.should_save:
            saved = {"epoch": epoch, "updates": self._updates_before(epoch, step) + self._extra_updates}
            Path(output_dir, _STATE_FILE).write_text(json.dumps({**saved, "states": states}))

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """Load the loader's states. If epochs now have another length, let the run end where it was meant to."""
        saved = None
        if self._training and self._checkpoint and not args.ignore_data_skip:
            saved, loader = _read_states(self._checkpoint), self._training.loader
            # First, since the run's streams decide an epoch's length.
            run_of(loader).load(saved["states"], ended=saved["states"][0]["epoch"] < saved["epoch"])
            loader.set_epoch(saved["epoch"])
        epochs, updates_an_epoch, *sizes, max_steps = super().set_initial_training_values(args, dataloader)
        self._start, self._extra_updates = None, 0
        if saved:
            # The trainer's windows of accumulation must start at a multiple of their length.
            step = loader.state_dict()["step"]
            self._start = saved["epoch"], step - step % args.gradient_accumulation_steps
            if has_length(loader):
                self._extra_updates = saved["updates"] - self._updates_before(*self._start)
                if args.max_steps > 0:
                    epochs = math.ceil((max_steps - self._extra_updates) / updates_an_epoch)
                else:
                    max_steps += self._extra_updates
        return epochs, updates_an_epoch, *sizes, max_steps

    def _init_training_state(self, *arguments: Any, **options: Any) -> Any:
        """No public hook chooses the first epoch. The trainer's guess holds only if all epochs had today's length."""
        guess = super()._init_training_state(*arguments, **options)
        return self._start or guess

    def _updates_before(self, epoch: int, step: int) -> int:
        """The optimizer's steps up to a place in the data, by this run's epoch length."""
        if not self._training or not has_length(self._training):
            return int(self.state.global_step)
        window: int = self.args.gradient_accumulation_steps
        return epoch * math.ceil(len(self._training) / window) + step // window

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(dataloader, _EvaluationInputs):
            return super().evaluation_loop(dataloader, *arguments, **options)
        # The trainer repeats each loss `eval_batch_size` times, and scales it as if all ranks had as many rows.
        args, self.args = self.args, copy.copy(self.args)
        self.args.per_device_eval_batch_size, self.args.average_tokens_across_devices = 1, False
        self.gather_function = partial(dataloader.gather_rows, use_gather_object=args.eval_use_gather_object)
        self._evaluating = dataloader
        try:
            output = super().evaluation_loop(dataloader, *arguments, **options)
        finally:
            self.args, self.gather_function, self._evaluating = args, self.accelerator.gather_for_metrics, None
        samples = self.accelerator.gather(torch.tensor([dataloader.samples], device=args.device))
        if dataloader.loss_by_target is not None:  # a batch's loss is a mean over its targets, whose number varies
            loss, targets = self.accelerator.reduce(dataloader.loss_by_target, "sum").tolist()
            name = next(name for name in output.metrics if name.endswith("_loss"))
            output.metrics[name] = loss / max(targets, 1)
        return output._replace(num_samples=int(samples.sum()))

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        self._check_packing(model, inputs)
        if self._evaluating and self._is_trl:  # whose metrics would need as many rows on every rank
            self.accelerator.gather = self._evaluating.gather_rows
        try:
            loss, logits, labels = super().prediction_step(model, inputs, *arguments, **options)
        finally:
            if self._evaluating and self._is_trl:
                del self.accelerator.gather
        if self._evaluating and loss is not None:
            self._evaluating.weigh(loss)
            loss = loss.expand(self._evaluating.rows)
        return loss, logits, labels


class _ModelInputs(PreparedLoader):
    collate: Callable[[list[Any]], Any] | None = None  # the trainer's own, if the loader is to give lists of items

    def _batches(self) -> Iterator[Any]:
        if self.collate is None:
            yield from self.loader
            return
        run = run_of(self.loader)
        run.options = run.options.collating(list)
        try:
            yield from map(self.collate, self.loader)
        finally:
            run.options = run.options.collating(None)

    def __iter__(self) -> Iterator[Any]:
        for batch in super().__iter__():
            if not isinstance(batch, Mapping):
                raise TypeError(
                    f"Trainer needs dicts of the model's arguments, but the loader gave a {type(batch).__name__}. "
                    'Name its fields, as in fields={"pixel_values": "jpg", "labels": "cls"}, or pass collate.'
                )
            yield batch


class _TrainingInputs(_ModelInputs):
    """The trainer takes a whole window of accumulation before it trains on the first batch."""

    taken: deque[tuple[int, LoopPosition]]  # that window's positions by a batch's id, the latest first

    def __iter__(self) -> Iterator[Any]:
        for batch in super().__iter__():
            self.taken.appendleft((id(batch), run_of(self.loader).loop_position))
            yield batch

    @contextmanager
    def at(self, batch: Any) -> Iterator[None]:
        """Let the loader's `padding` and `origins` speak of this batch."""
        run = run_of(self.loader)
        run.in_use = next((position for taken, position in self.taken if taken == id(batch)), None)
        try:
            yield
        finally:
            run.in_use = None


class _EvaluationInputs(_ModelInputs):
    """A loss is a mean over the batch, so no padding is put beside real rows. A batch of padding alone counts for
    nothing, but is run all the same, since a sharded model needs every rank."""

    rows = 0  # in the current batch
    samples = 0
    loss_by_target: torch.Tensor | None = None  # with `Fit`, the sum of all targets' losses, and their number
    _targets: int | None = None  # that count in the current batch

    def weigh(self, loss: torch.Tensor) -> None:
        if self._targets is not None:
            own = torch.tensor([loss.item() * self._targets if self._targets else 0, self._targets], device=loss.device)
            self.loss_by_target = own.float() + (0 if self.loss_by_target is None else self.loss_by_target)

    def __iter__(self) -> Iterator[Any]:
        run = run_of(self.loader)
        options, self.samples, self.loss_by_target = run.options, 0, None
        run.options = replace(options, mode=replace(options.mode, mixes_in_repeats=False))
        if options.rewind is None:
            run.options = replace(run.options, rewind=True)
        self.loader.set_epoch(0)  # so that evaluations can be compared, also after a restart
        try:
            for batch in super().__iter__():
                step = run.loop_position.step
                assert step is not None
                self.rows = step.size
                self.samples += step.size - step.padding if self.speaks_for_peers else 0
                if isinstance(options.mode.argument, Fit) and torch.is_tensor(labels := batch.get("labels")):
                    counts = self.speaks_for_peers and not step.padding
                    self._targets = int((labels != IGNORED_LABEL).sum()) if counts else 0
                yield batch
        finally:
            run.options = options


def _read_states(checkpoint: str) -> Any:
    try:
        return json.loads(Path(checkpoint, _STATE_FILE).read_text())
    except (FileNotFoundError, ValueError) as error:
        raise StateError(
            f"{checkpoint} holds no loader state that can be read ({error}). "
            "Use another checkpoint, or pass ignore_data_skip=True to start its epoch again."
        ) from None
