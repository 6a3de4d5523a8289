"""`Fit`. The property tests try it with every other choice, and the trainers' job with a real model."""

import numpy as np
import pytest
from helpers import described, document, make_shards, stream

from webloader import Fit, MultiWebLoader, SampleError, WebLoader
from webloader.batching.fit import best_fit


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("fit"), [60, 45], members=described)


def example(sample):
    ids = sample["npy"]
    return {
        "input_ids": ids.tolist(),
        "labels": ids.astype(np.uint16),
        "weights": ids / 2,
        "n": sample["cls"],
        "key": "k",
    }


def loader(texts, make=WebLoader, fit=None, **options):
    return make(
        texts, **{"map": example, "batch_size": 3, "shuffle": 50, "batching": fit or Fit(16, buffer=40)} | options
    )


def test_whole_samples_lie_end_to_end(texts):
    fitted, seen = loader(texts, fit=Fit(16, buffer=40, fill={"input_ids": 7})), []
    for batch in fitted:
        numbers = iter(batch["n"])
        assert [f"{n:05d}" for n in batch["n"]] == [key for _, key in fitted.origins] and set(batch["key"]) == {"k"}
        for ids, labels, weights, positions in zip(
            *map(batch.get, ["input_ids", "labels", "weights", "position_ids"]), strict=True
        ):
            for piece in np.split(np.arange(16), np.flatnonzero(positions == 0)[1:]):
                assert positions[piece].tolist() == list(range(len(piece)))
                if ids[piece[0]] == 7:
                    assert piece[-1] == 15 and {*labels[piece]} == {-100} and {*weights[piece]} == {0}
                    continue
                seen.append(n := next(numbers))
                assert ids[piece].tolist() == document(n).tolist() == (2 * weights[piece]).tolist()
                assert labels[piece].tolist() == [-100, *document(n)[1:]]
    assert sorted(seen) == list(range(105))


def test_workers_and_converters_give_the_same_rows(texts):
    options = {"converters": "torch", "batch_transforms": {"position_ids": lambda positions: positions + 1}}
    assert stream(loader(texts, MultiWebLoader, processes=2, **options)) == stream(loader(texts, **options))


def test_collate_gets_rows_of_items(texts):
    fit = Fit(30, lambda item: 2 * len(item[0]))
    rows = [
        row for batch in WebLoader(texts, fields="npy cls", batching=fit, batch_size=4, collate=list) for row in batch
    ]
    assert max(sum(len(ids) for ids, _ in row) for row in rows) == 15
    assert sorted(n for row in rows for _, n in row) == list(range(105))


def test_rows_are_nearly_full_and_in_no_order_of_length():
    lengths = np.random.default_rng(0).lognormal(6, 0.9, 256).astype(int).clip(1, 4096).tolist()
    rows = best_fit(lengths, 4096)
    assert len(rows) <= sum(lengths) / 4096 + 1.5 and max(sum(lengths[n] for n in row) for row in rows) <= 4096
    assert abs(np.corrcoef(range(len(rows)), [lengths[row[0]] for row in rows])[0, 1]) < 0.4


def test_a_sample_over_the_total_is_bad(texts):
    with pytest.raises(SampleError, match=r"length is 1[01], which is not within total=9"):
        list(loader(texts, fit=Fit(9)))
    skipping = loader(texts, fit=Fit(9), errors="skip")
    seen = [n for batch in skipping for n in batch["n"]]
    assert sorted(seen) == [n for n in range(105) if len(document(n)) <= 9]
    assert len(skipping.stats().skipped) == 105 - len(seen)


def test_mistakes_are_named(texts):
    for options, problem in [
        ({"map": None, "fields": "npy"}, "items that are dicts"),
        ({"fit": Fit(16, fill={"ids": 1}), "collate": list}, "fill has no effect"),
        ({"batch_size": None}, "needs a batch_size"),
    ]:
        with pytest.raises(ValueError, match=problem):
            loader(texts, **options)
    for options, problem in [
        ({"fit": Fit(16, fill={"input_id": 1})}, "fill has an entry for 'input_id'"),
        ({"map": lambda s: {"text": "not tokens"}}, "Tokenize it"),
        ({"map": lambda s: {"input_ids": s["npy"], "labels": s["npy"][1:]}}, "'labels' must have a value for each"),
    ]:
        with pytest.raises(SampleError, match=problem):
            list(loader(texts, **options))
    masked = loader(texts, map=lambda s: {"input_ids": s["npy"], "attention_mask": s["npy"] * 0 + 1})
    assert "attention_mask" not in next(iter(masked))
