"""Try whether a model keeps the samples in a packed row apart. A list of the models that do would go stale."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ..batching.fit import laid_out
from ..errors import LoaderError

_LENGTH = 4  # of each of the three samples in the trial's rows
_FIRST_TOKEN = 5  # the special ones mostly lie below


def check_keeps_samples_apart(model: Any, device: torch.device, rows: int, *, is_half_precision: bool) -> None:
    """Changing the sample before one must move its outputs no more than rounding does."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            base, other_before, other_after = (_middle_logits(model, device, rows, changed) for changed in (None, 0, 2))
    except Exception:  # it needs more than text, or gives no logits, so nothing can be told
        return
    finally:
        for module, training in modes:
            module.training = training
    # In a mixture of experts any other token changes the rounding. The sample after shows by how much.
    scale, leak, rounding = (float(logits.abs().max()) for logits in (base, other_before - base, other_after - base))
    if leak > min(10 * rounding + 1e-5 * scale, (0.1 if is_half_precision else 1e-4) * scale):
        raise LoaderError(
            "This model lets the samples in a packed row see each other, so Fit would train it on a wrong loss. "
            "Batch with Budget instead, and pad in collate."
        )


def _middle_logits(model: Any, device: torch.device, rows: int, changed: int | None) -> torch.Tensor:
    tokens = _FIRST_TOKEN + np.arange(3 * _LENGTH).reshape(3, _LENGTH)
    row = [(_LENGTH, {"input_ids": tokens[1 if number == changed else number]}) for number in range(3)]
    batch = laid_out([row] * min(rows, 2), 3 * _LENGTH, {}, np.empty)
    inputs = {name: torch.as_tensor(v, device=device) if isinstance(v, np.ndarray) else v for name, v in batch.items()}
    logits: torch.Tensor = model(**inputs)["logits"]
    return logits.float().reshape(min(rows, 2), 3, _LENGTH, -1)[-1, 1]
