"""Photos from a server on loopback with 50 ms of latency, and half the needed bandwidth on each connection."""

import os
from pathlib import Path

from tests.servers import Web, serving

from . import corpus
from .contenders import webdataset, webloader_for
from .measure import in_turns, rate, run_table

COPIES = 3  # of the corpus in webloader's epochs, which would otherwise last four seconds


def rows(rounds):
    os.environ["no_proxy"] = "127.0.0.1"
    paths = corpus.shards("photos")
    size = sum(map(os.path.getsize, paths)) / corpus.SAMPLES["photos"]
    with serving(Web(Path(paths[0]).parent)) as web:
        urls = [f"{web.url}/{Path(path).name}" for path in paths]
        epochs = {
            "theirs local": webdataset("photos", paths),
            "theirs remote": webdataset("photos", urls),
            "shuffled local": webloader_for("photos", paths * COPIES).__iter__,
            "shuffled remote": webloader_for("photos", urls * COPIES).__iter__,
            "in order local": webloader_for("photos", paths * COPIES, shuffle=0).__iter__,
            "in order remote": webloader_for("photos", urls * COPIES, shuffle=0).__iter__,
        }
        for epoch in epochs.values():
            rate(epoch())
        web.latency, web.bandwidth = 0.05, rate(epochs["shuffled local"]()) * size / 2
        rates = in_turns(rounds, **{name: lambda epoch=epochs[name]: rate(epoch()) for name in epochs})
    for name, label in (
        ("shuffled", "webloader, shuffled"),
        ("in order", "webloader, in order"),
        ("theirs", "webdataset"),
    ):
        remote, local = rates[f"{name} remote"], rates[f"{name} local"]
        figures = f"{remote:,.0f} samples/s, {remote / local:.0%} of its local rate"
        yield f"{label}, {web.bandwidth / 1e6:.0f} MB/s a connection", figures, "" if name == "theirs" else "90%"


if __name__ == "__main__":
    run_table("remote", __doc__, rows)
