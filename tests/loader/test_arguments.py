"""An argument works as written, or is refused by name."""

import numpy as np
import pytest
from helpers import SAMPLE, encoded, noise, write_tar

from webloader import (
    Blocks,
    Budget,
    CenterCrop,
    LoaderError,
    SampleError,
    ShardDataset,
    Source,
    WebLoader,
    tonumpy,
    totorch,
)

FLAGS = "allow_pickle partial_batches tensor_batches shardshuffle verbose rewind split use_torch_mp".split()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        *(({flag: "False"}, f"{flag}='False'") for flag in FLAGS),
        ({"max_errors": 1.0}, "max_errors=1.0"),
        ({"batching": Budget(9, len), "partial_batches": False}, "partial_batches"),
        ({"fields": {"png", "cls"}}, "fields=.*is a set"),
        ({"fields": 3}, "fields=3"),
        ({"storage_options": "token"}, "storage_options must be a dict, not a str"),
        ({"cache_dir": True}, "cache_dir=True"),
        ({"cache_dir": "s3://bucket/cache"}, "cache_dir=.*local"),
        ({"decoders": {0: "raw"}}, "decoders="),
        ({"fields": {"all": "*.png"}, "decoders": {"all": "raw"}}, "decoders has an entry for the output 'all'"),
        ({"urls": {"web": {"urls": SAMPLE, "weight": 2}}}, "'web' has a dict.*Source"),
        ({"urls": {SAMPLE: 0.5}}, "has a float.*Source"),
        ({"urls": Source(SAMPLE, on="id")}, "on='id'"),
        ({"urls": Source(SAMPLE, join=SAMPLE, on=len)}, "on="),
    ],
)
def test_a_loaders_argument_is_refused_by_name(options, named):
    with pytest.raises((TypeError, ValueError), match=named):
        WebLoader(**{"urls": SAMPLE} | options)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: Source({SAMPLE: 2}), "not a dict"),
        (lambda: Source(SAMPLE, join=""), "join=''"),
        (lambda: Source(SAMPLE, weight=True), "weight=True"),
        (lambda: Budget(True, len), "total=True"),
        (lambda: ShardDataset(SAMPLE, allow_pickle="no"), "allow_pickle"),
        (lambda: totorch(transpose="no"), "transpose"),
        (lambda: tonumpy("no"), "transpose"),
        (lambda: CenterCrop(8)(noise(6, 20, 30)), "T×H×W"),
    ],
)
def test_other_arguments_are_refused_by_name(make, named):
    with pytest.raises((TypeError, ValueError), match=named):
        make()


@pytest.mark.parametrize("select", [lambda s: (name == "x" for name in s), lambda s: s["__key__"].isdigit])
def test_a_select_whose_answer_is_always_true_is_refused(select):
    with pytest.raises(SampleError, match=r"select failed.*must return True or False"):
        next(iter(WebLoader(SAMPLE, select=select)))


@pytest.mark.parametrize(
    "options",
    [
        {"fields": "png cls", "decoders": {"pgn": "raw"}},
        {"decoders": {"pgn": "raw"}},
        {"fields": "png", "map": dict, "decoders": {"pgn": "raw"}},
        {"transforms": {"pgn": len}},
        {"converters": {"pgn": "torch"}},
    ],
)
def test_a_misspelt_member_is_refused(options):
    with pytest.raises((ValueError, LoaderError), match="has an entry for 'pgn'"):
        list(WebLoader(SAMPLE, **options))


@pytest.mark.parametrize("shuffle", ["all", Blocks()])
def test_a_shuffle_across_shards_cannot_keep_their_order(shuffle):
    with pytest.raises(ValueError, match="shardshuffle=False"):
        WebLoader(SAMPLE, shuffle=shuffle, shardshuffle=False)


def test_a_decoder_may_be_given_by_an_outputs_name(tmp_path):
    shard = write_tar(tmp_path / "a.tar", [("0.png", encoded(noise(2, 2))), ("0.mask.png", encoded(noise(2, 2)))])
    (item,) = WebLoader(shard, fields={"image": "png", "mask": "mask.png"}, decoders={"mask": "raw"})
    assert np.array_equal(item["mask"], noise(2, 2)) and item["image"].shape == (2, 2, 3)
