"""Photos from a server on loopback with 50 ms of latency, and half the needed bandwidth on each connection."""

import os
from pathlib import Path

from tests.support.servers import Web, serving

from . import corpus
from .contenders import webdataset, webloader_for
from .measure import in_turns, rate, run_table


def rows(rounds):
    os.environ["no_proxy"] = "127.0.0.1"
    paths = corpus.shards("photos")
    size = sum(map(os.path.getsize, paths)) / corpus.SAMPLES["photos"]
    loaders = {
        "webloader, shuffled, corpus once": lambda shards: webloader_for("photos", shards).__iter__,
        "webloader, shuffled, three times": lambda shards: webloader_for("photos", shards * 3).__iter__,
        "webloader, in order, corpus once": lambda shards: webloader_for("photos", shards, shuffle=0).__iter__,
        "webloader, in order, three times": lambda shards: webloader_for("photos", shards * 3, shuffle=0).__iter__,
        "webdataset, corpus once": lambda shards: webdataset("photos", shards),
    }
    with serving(Web(Path(paths[0]).parent)) as web:
        places = {"local": paths, "remote": [f"{web.url}/{Path(path).name}" for path in paths]}
        epochs = {f"{name} {place}": loaders[name](places[place]) for name in loaders for place in places}
        for epoch in epochs.values():
            rate(epoch())
        web.latency, web.bandwidth = 0.05, rate(epochs["webloader, shuffled, three times local"]()) * size / 2
        rates = in_turns(rounds, **{name: lambda epoch=epochs[name]: rate(epoch()) for name in epochs})
    yield "cap on each connection", f"{web.bandwidth / 1e6:.0f} MB/s"
    for name in loaders:
        remote, local = rates[f"{name} remote"], rates[f"{name} local"]
        figures = f"{remote:,.0f} samples/s, {remote / local:.0%} of its local rate"
        yield name, figures


if __name__ == "__main__":
    run_table("remote", __doc__, rows)
