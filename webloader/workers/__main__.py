"""What a new interpreter runs: one worker, or a fork server."""

import sys

from .forkserver import serve
from .worker import work

if __name__ == "__main__":
    role, *arguments = sys.argv[1:]
    if role == "worker":
        work(arguments[0], *map(int, arguments[1:]))
    else:
        serve(*map(int, arguments))
