"""Measuring tools, and the place where results are published."""

import argparse
import os
import platform
import re
import statistics
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.servers import Web, serving

DOCS = Path(__file__).parent.parent / "docs"
TIMES_AT_START = psutil.cpu_times()


def family():
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds():
    return sum(sum(process.cpu_times()[:2]) for process in family())


def memory():
    """Bytes in all our processes, with each shared page counted once."""
    total = 0
    for process in family():
        with suppress(psutil.Error):
            info = process.memory_full_info()
            total += getattr(info, "pss", info.uss)
    return total


def rate(batches):
    """Samples a second over a whole epoch, its start included."""
    started = time.perf_counter()
    samples = sum(len(batch[-1]) for batch in batches)
    return samples / (time.perf_counter() - started)


def first_batch(build, state=None):
    """Seconds, from before the loader is built."""
    started = time.perf_counter()
    with build() as loader:
        if state:
            loader.load_state_dict(state)
        next(iter(loader))
        return time.perf_counter() - started


@contextmanager
def served(folder):
    """A server on loopback that waits 30 ms before each answer, and a function from a path to its URL."""
    os.environ["no_proxy"] = "127.0.0.1"
    with serving(Web(folder)) as web:
        web.latency = 0.03
        yield web, lambda path: f"{web.url}/{Path(path).relative_to(folder)}"


def in_turns(rounds, **trials):
    """Run each trial once a round, and return each one's median."""
    results = {name: [] for name in trials}
    for _ in range(rounds):
        for name, trial in trials.items():
            results[name].append(trial())
    return {name: statistics.median(values) for name, values in results.items()}


def ratios(rounds, base, **trials):
    """The base's median, and for each trial the median of its ratios to the base in the same round."""
    results = [[trial() for trial in (base, *trials.values())] for _ in range(rounds)]
    medians = [statistics.median(row[n] / row[0] for row in results) for n in range(1, len(trials) + 1)]
    return statistics.median(row[0] for row in results), dict(zip(trials, medians, strict=True))


def steal():
    """The share of the cores' time, since this program began, that a virtual machine's host gave to others."""
    spent = {name: value - getattr(TIMES_AT_START, name) for name, value in psutil.cpu_times()._asdict().items()}
    return spent.get("steal", 0) / (sum(spent.values()) or 1)


def hardware():
    name = platform.processor() or platform.machine()
    with suppress(OSError, TypeError):
        name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    size = psutil.virtual_memory().total / 2**30
    cores = f"{os.cpu_count()} cores ({steal():.0%} steal time)"
    return f"{name}, {cores}, {size:.0f} GiB, {platform.system()}, Python {platform.python_version()}"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def publish(name, text, write):
    """Print a result. With `write`, also put it between its markers in docs/benchmarks.md."""
    print(text, flush=True)
    if write:
        page = DOCS / "benchmarks.md"
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        before, _, rest = page.read_text().partition(start)
        page.write_text(f"{before}{start}\n{text}\n{end}{rest.partition(end)[2]}")


def run_table(name, description, rows):
    """A benchmark's main function. `rows(rounds)` yields what was measured, and the result."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="update the table in docs/")
    arguments = parser.parse_args()
    found = table(["measure", "result"], list(rows(arguments.rounds)))
    publish(name, f"{found}\n\n`python -m benchmarks.{name}` on {hardware()}.", arguments.write)
