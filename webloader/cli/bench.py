"""`webloader bench`: the rate on the user's own shards."""

from __future__ import annotations

import time
from typing import Any

import click

from .. import kernels
from ..decode.crops import RandomResizedCrop
from ..loader.loaders import MultiWebLoader
from ..sources.source import KeyRule, Source
from ..workers.pool import default_processes
from .output import json_option, key_option, progress, report, table, urls_argument, warnings
from .survey import survey


@click.command()
@urls_argument
@click.option("--processes", multiple=True, type=click.IntRange(0), help="A count to try. Repeat it for several.")
@click.option(
    "--seconds", default=5.0, show_default=True, type=click.FloatRange(0, min_open=True), help="For each count."
)
@click.option("--batch-size", default=64, show_default=True)
@key_option
@json_option
def bench(
    urls: tuple[str, ...], processes: tuple[int, ...], seconds: float, batch_size: int, key: KeyRule, as_json: bool
) -> None:
    """Time the loader for several process counts, and name the bottleneck.

    It loads the fields that `info` suggests, with images as uint8, and skips bad samples.
    """
    source = Source(urls, key=key)
    suggested, cores = survey(source, 200).suggestion(), default_processes()
    options = {
        "fields": suggested.fields or None,
        "transforms": [RandomResizedCrop(224) if crop else None for crop in suggested.crops] or None,
        "tensor_batches": suggested.tensor_batches,
        "batch_size": batch_size,
        "errors": "skip",
    }
    counts = processes or sorted({0, cores, *(2**n for n in range(cores.bit_length()))})
    runs = [_run(source, count, seconds, options) for count in progress(counts, "Timing", len(counts))]
    rows = [[run["processes"], f"{run['samples_per_second']:,.0f}", run["bottleneck"]] for run in runs]
    best = max(runs, key=lambda run: run["samples_per_second"])
    exhausted = best["bottleneck"] == "decode" and max(counts) >= cores
    advice = "Decoding fills the cores: add more, or store smaller images." if exhausted else best["advice"]
    errors = list(dict.fromkeys(error for run in runs for error in run["errors"]))
    lines = [
        *table([["processes", "samples/s", "bottleneck"], *rows]),
        "",
        f"Fastest with {best['processes']}. {advice}",
        f"Kernels: {kernels.instructions or 'none. Install webloader again with a C compiler to get them'}.",
        *warnings(errors),
    ]
    report(as_json, {"fields": " ".join(suggested.fields), "kernels": kernels.instructions, "runs": runs}, lines)


def _run(source: Source, processes: int, seconds: float, options: dict[str, Any]) -> dict[str, Any]:
    with MultiWebLoader(
        source, epochs=None, decode="rgb8", shuffle=1000, processes=processes, world_size=1, **options
    ) as loader:
        batches = iter(loader)
        for _ in range(2 * processes + 3):  # starting up and filling the queue are not part of the rate
            next(batches)
        started, samples = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds:
            next(batches)
            samples += options["batch_size"]
        stats = loader.stats()
    return {
        "processes": processes,
        "samples_per_second": samples / elapsed,
        "bottleneck": stats.bottleneck,
        "advice": stats.advice,
        "errors": list(dict.fromkeys(map(str, stats.skipped))),
    }
