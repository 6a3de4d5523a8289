"""What functions return is collated as torch's `default_collate` does it."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from helpers import described, make_manifest, make_shards
from torch.utils.data import default_collate

from webloader import MultiWebLoader, SampleError, WebLoader
from webloader.device.devices import leaves

Box = collections.namedtuple("Box", "corner area")


@dataclasses.dataclass(frozen=True)
class Target:
    boxes: object
    name: object


NESTED = [
    lambda n: {"ids": np.arange(3) + n, "more": {"weight": n / 2, "name": str(n), "flag": n > 1}},
    lambda n: (np.full(2, n), torch.full((5,), -n), [n, 2 * n]),
    lambda n: Box(np.full(2, n), {"n": n}),
    lambda n: collections.UserDict(input_ids=[n, 7, 8], attention_mask=np.ones(3, bool)),  # as a tokenizer's output is
    lambda n: collections.OrderedDict(a=n),
]


def plain(value):
    if hasattr(value, "dtype"):
        return str(value.dtype).removeprefix("torch."), value.tolist()
    if hasattr(value, "items"):
        return type(value), {name: plain(part) for name, part in value.items()}
    return (type(value), list(map(plain, value))) if isinstance(value, list | tuple) else value


@pytest.mark.parametrize("make", NESTED)
@pytest.mark.parametrize("errors", ["raise", "skip"])
def test_a_transforms_result(shards, make, errors):
    found = [own for (own,) in WebLoader(shards[0], fields="cls", transforms=make, batch_size=20, errors=errors)]
    assert list(map(plain, found)) == [
        plain(default_collate(list(map(make, own)))) for own in (range(20), range(20, 30))
    ]


def test_a_maps_result_from_a_worker_while_stored_records_stay_a_list(tmp_path):
    shards = make_shards(tmp_path, [4], members=described)
    with MultiWebLoader(
        shards, map=lambda s: {"json": s["json"], "x": NESTED[0](s["cls"])}, batch_size=4, processes=1
    ) as loader:
        (batch,) = loader
    assert plain(batch["x"]) == plain(default_collate(list(map(NESTED[0], range(4)))))
    assert [record["n"] for record in batch["json"]] == [0, 1, 2, 3]


def test_pictures_go_channels_first_and_boxes_stay_as_they_are(shards):
    def made(image):
        return image, Target(np.zeros((5, 4), np.float32), "cat")

    (((images, target),),) = WebLoader(shards[1], fields="png", transforms=made, batch_size=7, converters="torch")
    assert (images.shape, target.boxes.shape, target.name) == ((7, 3, 20, 20), (7, 5, 4), ["cat"] * 7)


@pytest.mark.parametrize(
    "make",
    [lambda n: {"boxes": np.zeros((n, 4))}, lambda n: {n: 1}, lambda n: {"ids": [0] * n}, lambda n: 5 if n else {}],
)
def test_unlike_results_are_refused_unless_lists_are_asked_for(shards, make):
    with pytest.raises(SampleError, match="tensor_batches=False"):
        list(WebLoader(shards[0], fields="cls", transforms=make, batch_size=4))
    (found,) = next(iter(WebLoader(shards[0], fields="cls", transforms=make, batch_size=4, tensor_batches=False)))
    assert plain(found) == plain([make(n) for n in range(4)])


@pytest.mark.parametrize("make", [*NESTED[:3], lambda n: Target(np.zeros(4), (n, n))])
def test_a_rank_that_has_run_short_gets_the_same_form_with_no_rows(tmp_path, make):
    manifest = make_manifest(make_shards(tmp_path, [3]), [3])
    whole, empty = WebLoader(manifest, fields="cls", transforms=make, batch_size=1, rank=1, world_size=2)
    arrays = [[leaf.shape for leaf in leaves(batch) if hasattr(leaf, "shape")] for batch in (whole, empty)]
    assert arrays[1] == [(0, *shape[1:]) for shape in arrays[0]]
