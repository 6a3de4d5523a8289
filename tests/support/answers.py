"""Answers for a scripted server to give, and two ways to read them."""

import random
from contextlib import closing

from helpers import labels, tar_bytes

from webloader import WebLoader
from webloader.storage.access import Access
from webloader.storage.sequential import SequentialBuffer

MB = 1 << 20
NOISE = random.Random(0).randbytes(24 * MB)
TAR = tar_bytes(member for n in range(40) for member in ((f"{n}.cls", b"%d" % n), (f"{n}.bin", NOISE[n::9000])))


def ranged(data=TAR, **headers):
    return lambda handler: handler.send_range(data, **headers)


def whole(data=TAR, **headers):
    return lambda handler: handler.send(200, data, **headers)


def numbers(url, **options):
    return labels(WebLoader(url, fields="cls", batch_size=5, **{"timeout": 10} | options))


def stream(url, ahead, progress=lambda: None, **options):
    return closing(SequentialBuffer(url, Access(**options), 0, False, ahead, progress))
