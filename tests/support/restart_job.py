"""Run by torchrun for test_examples.py: each resume example, unbroken and then killed in mid-epoch."""

import os
import shutil
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from helpers import ROOT, SAMPLE
from torch.optim.optimizer import register_optimizer_step_pre_hook

sys.path.append(str(ROOT / "examples"))
import ddp_resume
import lightning_resume

STEPS_AN_EPOCH = 6


def train(example, name, before_step=lambda step: None):
    """Save the final weights, and how many steps this process took."""
    steps = []
    with register_optimizer_step_pre_hook(lambda *_: steps.append(before_step(len(steps)))):
        if example == "ddp":
            model = ddp_resume.train(SAMPLE, folder / f"ddp-{name}.pt")
        else:
            model = lightning_resume.train(SAMPLE, folder / f"lightning-{name}")
    if dist.get_rank() == 0:
        torch.save((len(steps), [p.detach() for p in model.parameters()]), folder / f"{example}-{name}.result")
    dist.barrier()


def keep_checkpoint(step):
    """Lightning's, from an epoch's last batch."""
    if step == 2 * STEPS_AN_EPOCH and dist.get_rank() == 0:
        shutil.copytree(folder / "lightning-unbroken", folder / "lightning-at-the-end")


def die(step):
    dist.barrier()  # rank 0 has saved the step before
    if step == STEPS_AN_EPOCH + 2 and dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    ddp_resume.join_group()
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        train("ddp", "unbroken")
        train("ddp", "killed", die)
    elif os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
        train("ddp", "killed")
        train("lightning", "unbroken", keep_checkpoint)
        train("lightning", "at-the-end")
        train("lightning", "killed", die)
    else:
        train("lightning", "killed")
