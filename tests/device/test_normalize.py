"""Normalising on the CPU has a path of its own."""

import numpy as np
import pytest
import torch
from helpers import noise

from webloader import normalize

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW", "channels_last", "HWC", "empty"])
def test_every_layout_is_normalised_and_kept(layout, dtype):
    pixels = noise(2, 5, 7, 3)[{"HWC": 0, "empty": slice(0)}.get(layout, ...)]
    images = torch.from_numpy(pixels).to(dtype)
    expected = torch.from_numpy((pixels / (255 if dtype == torch.uint8 else 1) - MEAN) / np.array(STD)).float()
    if layout in ("NCHW", "channels_last"):
        images, expected = images.movedim(3, 1), expected.movedim(3, 1)
    images = images.contiguous() if layout == "NCHW" else images
    before = images.clone()
    (result,) = normalize(MEAN, STD)([images])
    torch.testing.assert_close(result, expected)
    assert images.equal(before) and (layout == "empty" or result.stride() == images.stride())


def test_gradients_pass():
    images = torch.ones(2, 2, requires_grad=True)
    (result,) = normalize(0, 0.5)([images])
    result.sum().backward()
    assert images.grad.tolist() == [[2, 2], [2, 2]]


def test_a_result_is_never_overwritten_while_any_view_of_it_is_held():
    batches = [np.full((2, 4, 4, 3) if n != 5 else (1, 4, 4, 3), n, np.float32) for n in range(9)]
    views = [lambda t: t, lambda t: t[0, 1], lambda t: t.numpy()[0], lambda t: t.clone()]
    kept = [views[n % 4](result) for n, result in enumerate(normalize(0, 1)(batches))]
    assert [np.unique(view.tolist()).tolist() for view in kept] == [[n] for n in range(9)]
