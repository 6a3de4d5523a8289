"""Decode on other machines, through Ray."""

from importlib.util import find_spec

from ..errors import missing_extra

if find_spec("ray") is None:
    raise missing_extra("Decoding on a cluster", "ray")

from .pool import Workers

__all__ = ["Workers"]
