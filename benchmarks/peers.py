"""webloader beside its peers and the bare codec. Each has a process of its own, and they take turns."""

import argparse
import ctypes.util
import gc
import importlib
import importlib.metadata
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from subprocess import PIPE

from . import corpus
from .chart import draw
from .contenders import (
    BATCH,
    CONTENDERS,
    WORKERS,
    WORKLOADS,
    dali_indexes,
    turboloader_archive,
    webloader_index,
)
from .measure import DOCS, cpu_seconds, hardware, memory, publish, rate, table

# Importing is not part of the time to the first batch.
IMPORTS = {
    "webloader": ["webloader"],
    "webdataset": ["webdataset", "torchvision"],
    "DALI": ["nvidia.dali"],
    "SPDL": ["spdl.io", "spdl.pipeline"],
    "TurboLoader": ["turboloader"],
}
WORKLOAD_IMPORTS = {"web": ["tokenizers"], "recipe": ["torchvision"]}
COLD = ("photos", "small", "tokens")


def imports(name):
    return IMPORTS.get(name.partition(",")[0], [])


def shards_for(name, workload, photos):
    # DALI reads only plain tar, and shuffle="all" is meant for it.
    compressed = workload == "small" and (name in ("webloader", "webloader, Blocks") or name.startswith("webdataset"))
    shards = corpus.shards(WORKLOADS[workload].corpus, ".tgz" if compressed else ".tar", photos)
    shards = shards[: WORKLOADS[workload].shards]
    # Whole epochs would take webdataset minutes, and tell no more.
    return shards[: {"small": 4, "tokens": 2}.get(workload)] if name.startswith("webdataset") else shards


def prepare(name, workload, photos):
    """Make the shards, and whatever else a loader needs beforehand."""
    shards = shards_for(name, workload, photos)
    if name == "DALI":
        dali_indexes(shards)
    elif name == "TurboLoader":
        turboloader_archive(shards)
    elif name in ("webloader, Blocks", "webloader, shuffle all"):
        webloader_index(workload, shards)


def forget(paths):
    """Drop files from the page cache."""
    os.sync()
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Entrant:
    """One loader's trials. Each method returns some figures."""

    def __init__(self, name, workload, photos):
        for module in imports(name) + WORKLOAD_IMPORTS.get(workload, []):
            importlib.import_module(module)
        self.shards = shards_for(name, workload, photos)
        self.build = partial(CONTENDERS[name], workload, self.shards)
        self.samples = corpus.usable(WORKLOADS[workload].corpus, len(self.shards))
        self.steps = self.samples // BATCH[workload]

    def cold(self):
        forget(filter(Path.is_file, Path(self.shards[0]).parent.rglob("*")))  # with any indexes beside them
        return {"cold": rate(self.build()())}

    def start(self):
        started = time.perf_counter()
        next(batches := self.build()())
        seconds = time.perf_counter() - started
        del batches
        return {"first": seconds}

    def warm_up(self):
        self.epoch, peak, samples = self.build(), 0, 0
        for step, (_, labels) in enumerate(self.epoch()):
            samples += len(labels)
            if step % max(self.steps // 12, 1) == 0:
                peak = max(peak, memory())
        assert samples == self.samples, samples
        return {"memory": peak}

    def run(self):
        cpu = cpu_seconds()
        return {"rate": rate(self.epoch()), "cpu": (cpu_seconds() - cpu) / self.samples}


def serve(entrant):
    print("{}", flush=True)
    for line in sys.stdin:
        figures = getattr(entrant, line.strip())()
        gc.collect()
        time.sleep(0.3)  # for whatever it is still prefetching
        print(json.dumps(figures), flush=True)


def is_installed(module):
    if module == "spdl.io" and not ctypes.util.find_library("avcodec"):
        return False
    return bool(importlib.util.find_spec(module.partition(".")[0]) and importlib.util.find_spec(module))


def compare(workload, arguments):
    names = [name for name in WORKLOADS[workload].contenders if all(map(is_installed, imports(name)))]
    if arguments.only is not None:
        names = [name for name in names if name == "webloader" or name.startswith(tuple(arguments.only))]
    for name in names:
        prepare(name, workload, arguments.photos)
    runs = {name: defaultdict(list) for name in names}
    cold = ["cold"] * 3 if workload in COLD and hasattr(os, "posix_fadvise") else []
    with ExitStack() as stack:
        processes = {}
        for name in names:
            command = [
                sys.executable,
                "-m",
                "benchmarks.peers",
                "--serve",
                json.dumps([name, workload, arguments.photos]),
            ]
            processes[name] = stack.enter_context(subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True))
        for process in processes.values():
            process.stdout.readline()
        # Cold runs come first, since pages that DALI has mapped cannot be dropped.
        for trial in [*cold, *["start"] * 3, "warm_up", *["run"] * arguments.rounds]:
            for name, process in processes.items():
                if name != "codec alone" or trial in ("warm_up", "run"):
                    print(trial, file=process.stdin, flush=True)
                    for figure, value in json.loads(process.stdout.readline()).items():
                        runs[name][figure].append(value)
    return runs


def report(results, rounds):
    rows = []
    for workload, runs in results.items():
        for name, figures in runs.items():
            median = {figure: statistics.median(values) for figure, values in figures.items()}
            rates = figures["rate"]
            ratios = [ours / theirs for ours, theirs in zip(runs["webloader"]["rate"], rates, strict=True)]
            rows.append(
                [
                    workload,
                    name,
                    f"{median['rate']:,.0f} ({min(rates):,.0f}–{max(rates):,.0f})",
                    f"{statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})" * (name != "webloader"),
                    f"{median['cold']:,.0f}" if "cold" in median else "",
                    f"{median['cpu'] * 1e6:,.0f}",
                    f"{median['first']:.2f}" if "first" in median else "",
                    f"{median['memory'] / 1e6:,.0f}" if "first" in median else "",
                ]
            )
    header = "workload|loader|samples/s (range)|webloader ÷ this|cold samples/s|CPU µs a sample|first batch, s|peak MB"
    packages = {"torch", "webdataset", "nvidia-dali-cuda130", "turboloader"}
    packages |= {"spdl"} if is_installed("spdl.io") else set()
    versions = sorted(f"{d.name} {d.version}" for d in importlib.metadata.distributions() if d.name in packages)
    method = f"Medians of {rounds} rounds (3 for the cold rate and the first batch), with {WORKERS} workers or threads."
    method += f"\n{hardware()}; {', '.join(versions)}."
    return f"{table(header.split('|'), rows)}\n\n{method}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--photos", help="a folder of your own JPEGs")
    parser.add_argument("--only", nargs="*", help="the peers to run beside webloader")
    parser.add_argument("--write", action="store_true", help="update the table and the chart in docs/")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(Entrant(*json.loads(arguments.serve)))
        return
    results = {workload: compare(workload, arguments) for workload in arguments.workloads}
    publish("peers", report(results, arguments.rounds), arguments.write)
    if arguments.write:
        draw(results, DOCS / "benchmarks.png")


if __name__ == "__main__":
    main()
