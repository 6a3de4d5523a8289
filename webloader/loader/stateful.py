"""A loader as `torch.distributed.checkpoint` sees it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from ..errors import StateError
from .loaders import WebLoader, run_of

_KEY = "states"


def stateful(loader: WebLoader) -> Stateful:
    """Put the result beside the model in what you give to `dcp.save` and `dcp.load`."""
    if not isinstance(inner := getattr(loader, "loader", loader), WebLoader):  # a trainer's wrapper has it inside
        raise TypeError(f"stateful takes a WebLoader, not a {type(loader).__name__}.")
    return Stateful(inner)


class Stateful:
    """A checkpoint keeps one rank's copy of anything that is no tensor, so each rank's copy holds all the states."""

    def __init__(self, loader: WebLoader) -> None:
        self._loader = loader

    def state_dict(self) -> dict[str, str]:
        own = self._loader.state_dict()
        states = run_of(self._loader).save_all(own) if own["world_size"] > 1 else [own]
        by_rank = {state["rank"]: state for state in states}  # model-parallel peers have the same
        return {_KEY: json.dumps(list(by_rank.values()))}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        try:
            states = json.loads(state_dict[_KEY])
        except (KeyError, TypeError, ValueError):
            raise StateError("This is not what stateful(loader).state_dict() gave.") from None
        self._loader.load_state_dict(states)
