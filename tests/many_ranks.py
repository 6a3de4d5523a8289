"""Ranks as threads that agree through a real store, for the tests and the benchmark."""

import time
from concurrent.futures import ThreadPoolExecutor

from webloader.order.agreement import Agreement, History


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

    def step(self, number, late):
        """Under "drop", with the last rank `late` seconds behind. Return the most requests that a rank made."""

        def vote(rank):
            store, agreement = self.histories[rank].store, self.agreements[rank]
            time.sleep(late * (rank == len(self.histories) - 1))
            before = store.requests
            agreement.vote()
            assert agreement.all_voted(number)
            return store.requests - before

        return max(self.each(vote))

    def leave(self):
        self.each(lambda rank: self.agreements[rank].leave(None))
