"""webloader beside webdataset, DALI and the bare codec. Each run is a fresh process, and they take turns."""

import argparse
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

from . import corpus
from .chart import draw
from .contenders import BATCH, CONTENDERS, WORKERS, dali_indexes
from .measure import DOCS, cpu_seconds, hardware, memory, publish, rate, table

# Importing is not part of the time to the first batch.
IMPORTS = {"webloader": ["webloader"], "webdataset": ["webdataset", "torchvision"], "DALI": ["nvidia.dali"]}


def shards_for(name, workload, photos):
    compressed = workload == "small" and name.startswith("web")  # DALI reads only plain tar
    return corpus.shards(workload, ".tgz" if compressed else ".tar", photos)


def forget(paths):
    """Drop files from the page cache."""
    os.sync()
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def one_run(name, workload, photos):
    """One epoch gives the start-up time and the memory, and the next the rate. A cold one has a loader of its own."""
    shards = shards_for(name, workload, photos)
    for module in IMPORTS.get(name.partition(",")[0], []):
        importlib.import_module(module)
    cold = None
    if workload == "photos" and name != "codec alone" and hasattr(os, "posix_fadvise"):
        forget(shards)
        cold = rate(CONTENDERS[name](workload, shards)())
        gc.collect()
    started = time.perf_counter()
    epoch = CONTENDERS[name](workload, shards)
    first, peak, samples = None, 0, 0
    for step, (_, labels) in enumerate(epoch()):
        first = first or time.perf_counter() - started
        samples += len(labels)
        if step % max(corpus.SAMPLES[workload] // BATCH[workload] // 16, 1) == 0:
            peak = max(peak, memory())
    assert samples == corpus.SAMPLES[workload], samples
    cpu = cpu_seconds()
    result = {"rate": rate(epoch()), "cpu": (cpu_seconds() - cpu) / samples, "first": first, "memory": peak}
    if cold:
        result["cold"] = cold
    return result


def entrants(workload):
    names = list(CONTENDERS)
    if workload == "tokens":  # there is no codec to choose or to run alone
        names = [name for name in names if name not in ("webdataset, torchvision", "codec alone")]
    has_dali = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")
    return [name for name in names if name != "DALI" or has_dali]


def compare(workload, arguments):
    names = [name for name in entrants(workload) if not arguments.only or name.startswith(tuple(arguments.only))]
    if "DALI" in names:
        dali_indexes(shards_for("DALI", workload, arguments.photos))
    runs = {name: [] for name in names}
    for _ in range(arguments.rounds):
        for name in names:
            for path in shards_for(name, workload, arguments.photos):
                with open(path, "rb") as file:
                    while file.read(1 << 24):
                        pass
            request = json.dumps([name, workload, arguments.photos])
            command = [sys.executable, "-m", "benchmarks.peers", "--one-run", request]
            runs[name].append(json.loads(subprocess.check_output(command).splitlines()[-1]))
            print(workload, name, runs[name][-1], file=sys.stderr)
    return runs


def report(results, rounds):
    rows = []
    for workload, runs in results.items():
        medians = {name: {k: statistics.median(r[k] for r in each) for k in each[0]} for name, each in runs.items()}
        for name, median in medians.items():
            rates = [run["rate"] for run in runs[name]]
            loader = name != "codec alone"
            rows.append(
                [
                    workload,
                    "webdataset" if workload == "tokens" and name.startswith("webdataset") else name,
                    f"{median['rate']:,.0f} ({min(rates):,.0f}–{max(rates):,.0f})",
                    f"{medians['webloader']['rate'] / median['rate']:.2f}",
                    f"{median['cold']:,.0f}" if "cold" in median else "",
                    f"{median['cpu'] * 1e6:,.1f}",
                    f"{median['first']:.2f}" if loader else "",
                    f"{median['memory'] / 1e6:,.0f}" if loader else "",
                ]
            )
    header = "workload|loader|samples/s (range)|webloader ÷ this|cold samples/s|CPU µs a sample|first batch, s|peak MB"
    packages = {"torch", "webdataset", "nvidia-dali-cuda130"}
    versions = sorted(f"{d.name} {d.version}" for d in importlib.metadata.distributions() if d.name in packages)
    method = f"Medians of {rounds} runs with {WORKERS} workers or threads. {hardware()}; {', '.join(versions)}."
    return f"{table(header.split('|'), rows)}\n\n{method}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(corpus.SAMPLES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--photos", help="a folder of your own JPEGs")
    parser.add_argument("--only", nargs="*", help="the peers to run beside webloader")
    parser.add_argument("--write", action="store_true", help="update the table and the chart in docs/")
    parser.add_argument("--one-run", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one_run:
        print(json.dumps(one_run(*json.loads(arguments.one_run))))
        return
    if arguments.only is not None:
        arguments.only.append("webloader")
    results = {workload: compare(workload, arguments) for workload in arguments.workloads}
    publish("peers", report(results, arguments.rounds), arguments.write)
    if arguments.write:
        draw(results, DOCS / "benchmarks.png")


if __name__ == "__main__":
    main()
