"""Lightning, Accelerate and Transformers. Their imports are slow, so each launch runs all of the jobs' tests."""

import sys

import pytest
from helpers import ROOT, make_manifest, make_shards, run, script, torchrun
from trainer_data import COUNTS, with_entry_points

pytestmark = pytest.mark.slow
JOBS = [
    "-m",
    "pytest",
    "-qx",
    "-pno:cacheprovider",
    "-Wignore",
    "tests/support/lightning_job.py",
    "tests/support/huggingface_job.py",
    "tests/support/trl_job.py",
]


def environment_for(folder):
    return with_entry_points(folder) | {
        "TRAINER_FOLDER": str(folder),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "-o addopts= --tb=short",
        "HF_HOME": str(folder / "hub"),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


@pytest.mark.timeout(900)
def test_trainers_on_two_ranks_and_then_on_one(tmp_path):
    make_manifest(make_shards(tmp_path, COUNTS), COUNTS)
    environment = environment_for(tmp_path)
    torchrun(2, *JOBS, "tests/support/recipes_job.py", cwd=ROOT, env=environment, timeout=440)
    run(sys.executable, *JOBS, cwd=ROOT, env=environment, timeout=440)


@pytest.mark.timeout(400)
def test_a_mesh_of_two_by_two(tmp_path):
    make_manifest(make_shards(tmp_path, COUNTS), COUNTS)
    torchrun(4, "tests/support/mesh_job.py", cwd=ROOT, env=environment_for(tmp_path), timeout=300)


@pytest.mark.timeout(300)
def test_a_lightning_job_is_left_alone_until_it_builds_a_loader(tmp_path):
    make_shards(tmp_path, COUNTS)
    code = """
        import collections, dataclasses, sys, lightning, torch

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer, self.seen = torch.nn.Linear(1, 1), []
            def training_step(self, batch):
                self.seen.append((batch[0].tolist(), dict(vars(self.trainer.strategy))))
                return self.layer.weight.sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)
            def train_dataloader(self):
                from webloader import WebLoader
                return WebLoader("shard-*.tar", fields="cls", batch_size=2)

        @dataclasses.dataclass
        class Batches:
            settings: collections.ChainMap
            late: int = dataclasses.field(init=False)
            def __iter__(self):
                return iter([torch.ones(4, 1)] * 2)

        def fit(steps, *loader, **options):
            trainer = lightning.Trainer(max_steps=steps, accelerator="cpu", logger=False, enable_progress_bar=False)
            trainer.fit(model := Model(), *loader, **options)
            trainer.save_checkpoint("saved.ckpt")
            return model.seen

        seen = fit(2, batches := Batches(collections.ChainMap({"scale": 3})))
        assert batches.settings["scale"] == 3 and "process_dataloader" not in seen[0][1]
        assert "webloader.loader" not in sys.modules and "webloader" not in torch.load("saved.ckpt")
        fit(2)  # the loader is first imported in the middle of this
        assert [labels for labels, _ in fit(4, ckpt_path="saved.ckpt")] == [[4, 5], [6, 7]]
    """
    done = run(*script(tmp_path, code), cwd=tmp_path, env=environment_for(tmp_path), timeout=280)
    assert "entry point" not in done.stdout + done.stderr
