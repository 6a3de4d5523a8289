"""Ranks as threads that agree through a real store, for the tests and the benchmark."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, takewhile

from webloader.batching.records import Step
from webloader.ranks.agreement import Agreement, History
from webloader.ranks.steps import AgreedDropping


class Counting:
    """A rank's way to the store, which counts its requests and the keys in them."""

    def __init__(self, store):
        self.store, self.requests, self.most_keys = store, 0, 0

    def __getattr__(self, name):
        def request(keys, *arguments):
            self.requests += 1
            self.most_keys = max(self.most_keys, len(keys) if isinstance(keys, list) else 1)
            return getattr(self.store, name)(keys, *arguments)

        return request


def steps_of(agreement, batches=float("inf")):
    """The steps under "drop" of a rank that has so many batches."""
    policy = AgreedDropping(agreement)
    steps = (Step(0, n, None, complete=n < batches) for n in count())
    return takewhile(policy.goes_on, policy.watch(steps))


class Ranks:
    def __init__(self, clients, size):
        self.histories = [History(Counting(clients[rank % len(clients)])) for rank in range(size)]

    def each(self, work):
        with ThreadPoolExecutor(len(self.histories)) as threads:
            return list(threads.map(work, range(len(self.histories))))

    def meet(self):
        size = len(self.histories)
        self.agreements = [
            Agreement(history, n, n, size, 120, lambda: None) for n, history in enumerate(self.histories)
        ]
        self.each(lambda rank: self.agreements[rank].meet({"epoch": 0}))
        self.loops = list(map(steps_of, self.agreements))

    def step(self, late):
        """The most requests that a rank makes. The last is `late`, and all end together, as in an all-reduce."""

        def advance(rank):
            store = self.histories[rank].store
            time.sleep(late * (rank == len(self.histories) - 1))
            before = store.requests
            next(self.loops[rank])
            return store.requests - before

        return max(self.each(advance))

    def leave(self):
        self.each(lambda rank: self.agreements[rank].leave(None))
