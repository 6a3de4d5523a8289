"""Find this process's rank and its process group."""

from __future__ import annotations

import os
import sys
from typing import Any

from ..errors import LoaderError

# Each launcher's variables for a task's number and for how many tasks there are.
_LAUNCHERS = (
    ("the node's number, LOCAL_RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
)


def find_group(group: Any) -> Any:
    """The given process group, or the default one if there is any, which there cannot be unless torch is imported."""
    module = sys.modules.get("torch.distributed")
    if group is None and module and module.is_available() and module.is_initialized():
        return module.group.WORLD
    return group


def find_rank(rank: int | None, world_size: int | None, group: Any) -> tuple[int, int]:
    if world_size == 1 and rank is None:
        return 0, 1
    if (group := find_group(group)) is not None:
        found = group.rank(), group.size()
    elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        found = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    elif rank is None and world_size is not None:
        raise ValueError(f"world_size={world_size} needs a rank. Pass rank, or start a process group.")
    else:
        found = 0, 1
    rank, world_size = found[0] if rank is None else rank, world_size or found[1]
    if not 0 <= rank < world_size:
        raise ValueError(f"rank={rank} must be below world_size={world_size}. Pass both.")
    return rank, world_size


def check_is_alone() -> None:
    """For a loader that was given no rank and found none."""
    if find_group(None) is not None or {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        return
    rank, size = next(((rank, size) for rank, size in _LAUNCHERS if size in os.environ), ("", ""))
    # A batch script that starts Python without srun has the job's number of tasks, but is the only one.
    is_script = size == "SLURM_NTASKS" and os.environ.get(rank, "0") == "0" and "SLURM_STEP_ID" not in os.environ
    if (tasks := os.environ.get(size, "")).isdecimal() and int(tasks) > 1 and not is_script:
        raise LoaderError(
            f"{size} is {tasks}, but there is no process group and no RANK, so every task would read everything. "
            f"Call init_process_group() first, or pass rank= from {rank} and world_size= from {size}. "
            "If each task should read everything, pass world_size=1."
        )
