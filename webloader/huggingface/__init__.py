"""Loaders under Accelerate and the Transformers trainer."""

from importlib.util import find_spec

from ..errors import missing_extra

if not (find_spec("accelerate") and find_spec("transformers")):
    raise missing_extra("webloader.huggingface", "huggingface")

from .prepared import prepare
from .trainer import Trainer

__all__ = ["Trainer", "prepare"]
