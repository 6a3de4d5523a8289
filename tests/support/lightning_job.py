"""Run by test_trainers.py, on two ranks and on one."""

import pickle

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from torch.utils.data import DataLoader
from trainer_data import (
    FOLDER,
    RANKS,
    SAMPLES,
    after_two_ranks,
    by_plain_loop,
    folder_for,
    in_turns_of_two_ranks,
    loader_for,
    of_all_ranks,
    with_and_without_length,
)

from webloader import MultiWebLoader, WebLoader, async_gpu_transfer

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen, self.evaluations = [], []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.001, momentum=0.9)

    def training_step(self, batch, batch_idx):
        self.seen.append((self.current_epoch, batch_idx, batch[0].tolist(), self.trainer.train_dataloader.padding))
        return (self.weight * torch.as_tensor(batch[0]) - 3).square().mean()

    def on_validation_start(self):
        self.evaluations.append([])

    def validation_step(self, batch):
        self.evaluations[-1] += real(batch, self.trainer.val_dataloaders)

    def test_step(self, batch, batch_idx, dataloader_idx):
        self.evaluations += real(batch, self.trainer.test_dataloaders[dataloader_idx])

    def predict_step(self, batch):
        return real(batch, self.trainer.predict_dataloaders)


def real(batch, loader):
    return batch[0].tolist()[: len(batch[0]) - loader.padding]


def trainer_for(*callbacks, **options):
    saves = any(isinstance(callback, ModelCheckpoint | OnExceptionCheckpoint) for callback in callbacks)
    return lightning.Trainer(devices=RANKS, callbacks=[*callbacks], enable_checkpointing=saves, **QUIET, **options)


def fit(loader, *callbacks, resume=None, validation=None, model=Recorder, **options):
    trainer_for(*callbacks, **options).fit(model := model(), loader, validation, ckpt_path=resume)
    return model


def saver(folder, name, **options):
    kind = type(f"Saver{name}", (ModelCheckpoint,), {})  # a Trainer takes only one of a class
    return kind(folder, name + "{step}", auto_insert_metric_name=False, save_top_k=-1, **options)


@with_and_without_length
def test_fit_validates_on_every_sample_once(counted):
    stages = {"multi_pipe": async_gpu_transfer("cpu"), "processes": 1}
    with loader_for(counted, MultiWebLoader, **stages) as loader:
        model = fit(loader, validation=loader_for(counted), max_epochs=2)
    assert model.seen == by_plain_loop(counted, 2)
    assert [sorted(of_all_ranks(labels)) for labels in model.evaluations[1:]] == [SAMPLES] * 2


@with_and_without_length
def test_validate_test_and_predict_see_every_sample_once(counted):
    trainer, model, loader = trainer_for(), Recorder(), loader_for(counted)
    trainer.validate(model, loader, verbose=False)
    assert sorted(of_all_ranks(model.evaluations.pop())) == SAMPLES
    trainer.test(model, [loader_for(True), loader, loader_for(True, batch_size=3)], verbose=False)
    assert sorted(of_all_ranks(model.evaluations)) == sorted(SAMPLES * 3)
    assert sorted(of_all_ranks([n for batch in trainer.predict(model, loader) for n in batch])) == SAMPLES
    assert sorted(of_all_ranks([n for batch in loader for n in real(batch, loader)])) == SAMPLES


@pytest.mark.parametrize(
    ("counted", "options"), [(False, {}), (True, {"val_check_interval": 2, "check_val_every_n_epoch": None})]
)
def test_the_recipes_for_filtered_samples_validate(counted, options):
    odd = {"pipeline": lambda samples: (sample for sample in samples if sample["cls"] % 2)}
    model = fit(loader_for(counted, **odd), validation=loader_for(True), max_epochs=2, **options)
    assert model.seen == by_plain_loop(counted, 2, **odd) and len(model.evaluations) >= 3


@pytest.mark.parametrize(("counted", "limit"), [(True, "max_epochs"), (True, "max_steps"), (False, "max_epochs")])
def test_every_kind_of_checkpoint_resumes_with_the_same_batches(counted, limit):
    expected, folder = by_plain_loop(counted, 3), folder_for(f"lightning-{counted}-{limit}")
    length, options = len(by_plain_loop(counted, 1)), {limit: 3 if limit == "max_epochs" else len(expected)}
    savers = [
        saver(folder, "batch", every_n_train_steps=1),
        saver(folder, "validation", every_n_epochs=1, save_on_train_epoch_end=False),
        saver(folder, "epoch", save_on_train_epoch_end=True),
    ]
    unbroken = fit(loader_for(counted), *savers, validation=loader_for(counted), **options)
    assert unbroken.seen == expected
    batches = [("batch", step) for step in (1, length - 1, length, length + 2)]
    for kind, step in *batches, ("validation", length), ("epoch", length):
        path = folder / f"{kind}{step}.ckpt"
        model = fit(loader_for(counted), resume=path, validation=loader_for(counted), **options)
        assert (model.seen, model.weight) == (expected[step:], unbroken.weight), path.name
        assert model.trainer.global_step == len(expected)


@with_and_without_length
def test_a_run_that_is_stopped_again_and_again_goes_on_where_it_was(counted):
    expected, path = by_plain_loop(counted, 3), folder_for("lightning-stopped") / f"{counted}.ckpt"
    length, seen = len(by_plain_loop(counted, 1)), []
    for steps in 2, 3, length, length + 1, len(expected):
        model = fit(loader_for(counted), resume=path if seen else None, max_steps=steps)
        model.trainer.save_checkpoint(path)
        seen += model.seen
    assert seen == expected


@with_and_without_length
def test_a_checkpoint_from_validation_in_mid_epoch(counted):
    folder, options = folder_for(f"lightning-interval-{counted}"), {"max_epochs": 2, "val_check_interval": 3}
    unbroken = fit(loader_for(counted), saver(folder, ""), validation=loader_for(counted), **options)
    resumed = fit(loader_for(counted), resume=folder / "3.ckpt", validation=loader_for(counted), **options)
    assert resumed.seen == by_plain_loop(counted, 2)[3:] and resumed.evaluations[-1] == unbroken.evaluations[-1]


def test_a_step_that_takes_its_own_batches_has_none_taken_ahead():
    class Fetching(Recorder):
        def training_step(self, dataloader_iter):
            next(dataloader_iter)
            self.seen.append(self.trainer.train_dataloader.state_dict()["step"])
            return self.weight.square()

    assert fit(loader_for(False), model=Fetching, max_steps=3).seen == [1, 2, 3]


def test_a_checkpoint_holds_every_rank_so_nothing_consumed_is_decoded():
    class Scheduled(Recorder):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches  # which sets the loader up before the loops are restored
            return super().configure_optimizers()

    decoded, path = [], folder_for("lightning-decoded") / "saved.ckpt"
    # With errors="skip", a rank that had only rank 0's state would decode its way to the place.
    options = {"errors": "skip", "uneven": "drop", "transforms": lambda n: decoded.append(n) or n}
    first = fit(loader_for(True, **options), max_steps=2)
    first.trainer.save_checkpoint(path)
    decoded.clear()
    rest = fit(loader_for(True, **options), resume=path, model=Scheduled, max_epochs=1)
    assert decoded and not set(first.seen[0][2]) & set(decoded)
    assert first.seen + rest.seen == by_plain_loop(True, 1, uneven="drop")


def test_a_checkpoint_from_before_the_callback_still_resumes():
    path = folder_for("lightning-plain") / "batch2.ckpt"
    forget = LambdaCallback(on_save_checkpoint=lambda trainer, module, checkpoint: checkpoint.pop("webloader"))
    trainer = trainer_for(saver(path.parent, "batch", every_n_train_steps=2), max_epochs=1)
    trainer.callbacks.append(forget)
    trainer.fit(Recorder(), loader_for(True))
    assert fit(loader_for(True), resume=path, max_epochs=2).seen == by_plain_loop(True, 2)[2:]


@with_and_without_length
def test_a_checkpoint_from_an_exception_goes_on_after_the_batch_that_failed(counted):
    def fail(trainer, module, batch, batch_idx):
        if batch_idx == 1:
            raise KeyError

    folder, failing = folder_for(f"lightning-exception-{counted}"), LambdaCallback(on_train_batch_start=fail)
    with pytest.raises(KeyError):
        fit(loader_for(counted), failing, OnExceptionCheckpoint(folder), max_epochs=2)
    model = fit(loader_for(counted), resume=folder / "on_exception.ckpt", max_epochs=2)
    assert model.seen == by_plain_loop(counted, 2)[2:]


@with_and_without_length
def test_loaders_that_are_built_for_each_epoch_or_cut_short(counted):
    class Reloading(Recorder):
        def train_dataloader(self):
            return loader_for(counted)

    expected = by_plain_loop(counted, 3)
    assert fit(None, model=Reloading, max_epochs=3, reload_dataloaders_every_n_epochs=1).seen == expected
    folder, options = folder_for(f"lightning-cut-{counted}"), {"max_epochs": 3, "limit_train_batches": 2}
    cut = fit(loader_for(counted), saver(folder, "", every_n_train_steps=2), **options).seen
    assert cut == [batch for batch in expected if batch[1] < 2]
    assert fit(loader_for(counted), resume=folder / "2.ckpt", **options).seen == cut[2:]


def test_several_loaders_resume_together():
    class Paired(Recorder):
        def training_step(self, batch):
            self.seen.append([part[0].tolist() for part in batch.values()])
            return self.weight.square()

    def loaders():
        return {"long": loader_for(True), "short": loader_for(True, batch_size=9)}

    folder = folder_for("lightning-paired")
    seen = fit(loaders(), saver(folder, "", every_n_train_steps=3), model=Paired, max_epochs=2).seen
    for step in 3, 6:
        assert fit(loaders(), resume=folder / f"{step}.ckpt", model=Paired, max_epochs=2).seen == seen[step:]


@pytest.mark.parametrize("limit", [None, 2])
def test_epochs_that_do_not_rewind_go_on_and_resume(limit):
    def run(*callbacks, **more):
        loader = loader_for(False, epochs=None, batches=3, rewind=False)
        return [batch[2] for batch in fit(loader, *callbacks, max_epochs=3, limit_train_batches=limit, **more).seen]

    folder = folder_for(f"lightning-rewind-{limit}")
    expected = [batch[2] for batch in by_plain_loop(False, 1, epochs=None, batches=3 * (limit or 3))]
    assert run(saver(folder, "", every_n_train_steps=1)) == expected
    for step in 2, 3, 4:
        assert run(resume=folder / f"{step}.ckpt") == expected[step:]


def test_the_shards_may_change_between_epochs():
    path = folder_for("lightning-changed") / "saved.ckpt"
    fit(loader_for(False), max_epochs=1).trainer.save_checkpoint(path)
    fewer = WebLoader(FOLDER / "shard-00[02].tar", fields="cls", batch_size=4, shuffle=10)
    seen = fit(fewer, resume=path, max_epochs=2).seen
    assert set(of_all_ranks([n for batch in seen for n in batch[2]])) == set(SAMPLES) - {13, 14, 15, 16}


def test_other_loaders_are_left_alone():
    class Plain(Recorder):
        def training_step(self, batch):
            assert type(self.trainer.train_dataloader) is DataLoader
            return self.weight.square()

    path, trainer = (
        folder_for("lightning-other") / "saved.ckpt",
        fit(DataLoader(SAMPLES), model=Plain, max_steps=2).trainer,
    )
    trainer.save_checkpoint(path)
    assert "webloader" not in repr(torch.load(path)).lower()
    assert type(pickle.loads(pickle.dumps(trainer.callbacks))[0]).__name__ == "WebLoaderCallback"


@after_two_ranks
def test_the_older_package_name_gets_the_callback_too():
    import pytorch_lightning

    (callback,) = pytorch_lightning.Trainer(enable_checkpointing=False, **QUIET).callbacks
    assert isinstance(pickle.loads(pickle.dumps(callback)), pytorch_lightning.Callback)


@after_two_ranks
@pytest.mark.parametrize("name", ["batch1", "batch4", "batch6", "epoch4"])
def test_one_rank_goes_on_with_the_batches_of_two(name):
    folder, options = folder_for("lightning-True-max_epochs", 2), {"max_epochs": 3, "accumulate_grad_batches": 2}
    model = fit(loader_for(True), resume=folder / f"{name}.ckpt", **options)
    assert [batch[2] for batch in model.seen] == in_turns_of_two_ranks(3)[2 * int(name[-1]) :]
    assert model.trainer.global_step == 12
