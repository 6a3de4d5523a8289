"""How many workers a rank should start."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

_MOST_BY_DEFAULT = 16
_CGROUP = Path("/sys/fs/cgroup")
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")


def default_processes() -> int:
    """The usable cores, shared between those of this host's ranks that can use them too."""
    host = os.cpu_count() or 1
    own = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else host
    ranks = _local_ranks()
    # torchrun's ranks inherit one set of cores, unless it has bound each to some of them.
    if "TORCHELASTIC_RUN_ID" in os.environ and hasattr(os, "sched_getaffinity"):
        with suppress(OSError):
            host = len(os.sched_getaffinity(os.getppid()))
    return min(max(min(own, min(host, _quota() or host) // ranks), 1), _MOST_BY_DEFAULT)


def _local_ranks() -> int:
    for name in _LOCAL_RANKS:
        if (value := os.environ.get(name, "")).isdecimal() and int(value):
            return int(value)
    return min(int(os.environ.get("WORLD_SIZE") or 1), 8)  # a host seldom has more


def _quota() -> int | None:
    """A container's cores, under either version of cgroups. "max" and -1 mean that there is no limit."""
    for names in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((_CGROUP / name).read_text() for name in names).split())
            return -(-quota // period) if quota > 0 else None
    return None
