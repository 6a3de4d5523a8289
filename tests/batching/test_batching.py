"""Buckets, budgets and packing."""

from collections import Counter

import numpy as np
import pytest
import torch
from helpers import described, document, labels, make_shards, npy, stream, write_tar
from resuming import check_resume

from webloader import Buckets, Budget, MultiWebLoader, Pack, SampleError, WebLoader
from webloader.batching import sorting as buckets

BY_THREES = Buckets(lambda sample: sample["json"]["n"] % 3)
LENGTHS = Budget(24, lambda sample: sample.shape("npy")[0])


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("documents"), [40, 0, 33, 27], members=described)


def batches(loader):
    return [batch[-1].tolist() for batch in loader]


def test_a_tensor_names_a_bucket_by_its_value_and_nan_names_none(documents):
    def bucketed(by):
        return batches(WebLoader(documents, fields="cls", batch_size=8, batching=Buckets(by)))

    assert bucketed(lambda s: ("n", torch.tensor(s["cls"]) % 3)) == bucketed(BY_THREES.by)
    with pytest.raises(SampleError, match="NaN names no bucket"):
        bucketed(lambda s: float("nan"))


@pytest.mark.parametrize("shuffle", [0, 8, "all"])
def test_a_batch_is_of_one_bucket_and_only_a_buckets_last_is_short(documents, shuffle):
    found = batches(WebLoader(documents, fields="cls", batch_size=8, shuffle=shuffle, batching=BY_THREES))
    assert sorted(n for batch in found for n in batch) == list(range(100))
    assert all(len({n % 3 for n in batch}) == 1 for batch in found)
    assert sorted(map(len, found)) == [1, 1, 2] + [8] * 12 and {len(batch) for batch in found[:12]} == {8}


def test_short_buckets_are_dropped_and_counted_on_request(documents):
    loader = WebLoader(documents, fields="cls", batch_size=8, batching=BY_THREES, partial_batches=False)
    assert (len(labels(loader)), loader.stats().dropped) == (96, 4)


def test_a_rare_bucket_does_not_hold_checkpoints_back_for_long(documents, monkeypatch):
    monkeypatch.setattr(buckets, "SHORTEST_WAIT", 0), monkeypatch.setattr(buckets, "LONGEST_WAIT", 0)
    loader = WebLoader(
        documents, 200, epochs=None, fields="cls", batch_size=30, batching=Buckets(lambda s: s["cls"] == 0)
    )
    rare = [batch for batch in batches(loader) if 0 in batch]
    assert len(rare) > 4 and all(set(batch) == {0} and len(batch) < 10 for batch in rare)


@pytest.mark.parametrize("errors", ["replace", "skip"])
def test_padding_and_losses_never_mix_buckets(documents, errors):
    options = {"fields": "cls", "batch_size": 8, "batching": BY_THREES, "transforms": lambda n: n // (n % 10 > 0)}
    loader, seen = WebLoader(documents, streams=2, errors=errors, uneven="pad", **options), []
    for (batch,) in loader:
        assert len(batch) == 8 and len(set(batch % 3)) == 1
        seen += batch[: 8 - loader.padding].tolist()
    assert sorted(seen) == [n for n in range(100) if n % 10]


@pytest.mark.parametrize("cap", [None, 3])
def test_a_budgets_batches_fit_and_come_in_shuffled_order(documents, cap):
    found = batches(WebLoader(documents, fields="cls", shuffle=100, batching=LENGTHS, batch_size=cap))
    lengths = [[len(document(n)) for n in batch] for batch in found]
    assert sorted(n for batch in found for n in batch) == list(range(100))
    assert all(len(batch) * max(batch) <= 24 and len(batch) <= (cap or 24) for batch in lengths)
    assert sum(map(sum, lengths)) > 0.93 * sum(len(batch) * max(batch) for batch in lengths)
    assert sorted(map(max, lengths)) != list(map(max, lengths)) and len(found) < 45


def test_a_sample_over_the_budget_is_a_bad_sample(documents):
    options = {"fields": "cls", "batching": Budget(10, LENGTHS.length)}
    with pytest.raises(SampleError, match="its length is 11, which is not within total=10"):
        list(WebLoader(documents, **options))
    loader = WebLoader(documents, errors="skip", **options)
    assert sorted(labels(loader)) == [n for n in range(100) if len(document(n)) <= 10]
    assert len(loader.stats().skipped) == 9


@pytest.mark.parametrize("separator", [None, 0])
@pytest.mark.parametrize("processes", [0, 2])
def test_packed_rows_are_the_documents_end_to_end(documents, separator, processes):
    ends = [separator] * (separator is not None)
    pairs = [pair for n in list(range(100)) * 4 for pair in enumerate([*document(n).tolist(), *ends])]
    rows = [pairs[start : start + 9] for start in range(0, len(pairs) - 8, 9)]
    expected = np.array([[(token, min(place, column)) for column, (place, token) in enumerate(row)] for row in rows])
    loader = MultiWebLoader(
        documents, epochs=4, fields="npy", batch_size=7, batching=Pack(9, separator), processes=processes
    )
    assert stream(loader) == stream(tuple(expected[n : n + 7].transpose(2, 0, 1)) for n in range(0, len(rows), 7))
    assert len(pairs) % 9 and (loader.stats().dropped, loader.stats().dropped_tokens) == (1, len(pairs) % 9)


def test_a_document_may_span_batches_and_be_a_list_or_empty(tmp_path):
    path = write_tar(tmp_path / "x.tar", [("a.txt", b"x" * 13), ("b.txt", b""), ("c.txt", b"yyy")])
    loader = WebLoader(
        path, fields={"ids": "txt"}, transforms=lambda t: list(t.encode()), batch_size=1, batching=Pack(4)
    )
    found = [(bytes(tokens[0].tolist()), positions[0].tolist(), loader.origins) for tokens, positions in loader]
    assert found[2:] == [
        (b"xxxx", [0, 1, 2, 3], [(path, "a")]),
        (b"xyyy", [0, 0, 1, 2], [(path, key) for key in "abc"]),
    ]


@pytest.mark.parametrize(
    "member", [("0.txt", b"text"), ("0.npy", npy(np.zeros(3))), ("0.npy", npy(np.eye(2, dtype=int)))]
)
def test_a_field_that_is_not_integers_cannot_be_packed_or_skipped(tmp_path, member):
    with pytest.raises(SampleError, match=r"key '0'.*Pack needs a sequence of integers"):
        list(
            WebLoader(
                write_tar(tmp_path / "x.tar", [member]), fields="txt;npy", batch_size=1, batching=Pack(2), errors="skip"
            )
        )


@pytest.mark.parametrize("shuffle", [0, 12])
@pytest.mark.parametrize(
    "options",
    [
        {"fields": "cls", "batch_size": 8, "batching": BY_THREES},
        {"fields": "cls", "batching": Budget(60, LENGTHS.length)},
        {
            "fields": "npy",
            "batch_size": 4,
            "batching": Pack(30, 0),
            "epochs": 3,
            "batch_transforms": np.random.permutation,
        },
    ],
    ids=["buckets", "budget", "pack"],
)
def test_batching_resumes_at_every_step(documents, shuffle, options):
    check_resume(documents, shuffle=shuffle, **options)


def test_buckets_stay_within_the_memory_bound(documents):
    loader = WebLoader(documents, fields="cls", batch_size=50, batching=BY_THREES, max_memory=40_000)
    with pytest.warns(RuntimeWarning, match="cannot hold the buckets"):
        found = batches(loader)
    assert Counter(n for batch in found for n in batch) == Counter(range(100)) and max(map(len, found)) < 18


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batching": BY_THREES}, "needs a batch_size"),
        ({"batching": Pack(4), "batch_size": 2, "fields": "npy cls"}, "one field"),
        ({"batching": 4}, "Buckets"),
    ],
)
def test_wrong_batching_is_refused(documents, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        WebLoader(documents, **options)


@pytest.mark.parametrize("options", [{"batching": LENGTHS}, {"select": bool}, {"shuffle": "all", "errors": "skip"}])
def test_a_length_is_exact_or_says_how_to_get_one(documents, options):
    with pytest.raises(TypeError, match="batches=N with epochs=None"):
        len(WebLoader(documents, **options))
    assert len(WebLoader(documents, 5, epochs=None, **options)) == 5


@pytest.mark.parametrize("shuffle", [0, "all"])
def test_packing_that_select_stopped_goes_on_past_the_sample_under_skip(documents, shuffle):
    order = labels(WebLoader(documents, fields="cls", batch_size=8, shuffle=shuffle))
    for bad in order[20], order[-1]:
        options = {"fields": "npy", "batch_size": 1, "shuffle": shuffle, "batching": Pack(1)}
        options["select"] = lambda sample, bad=bad: 1 / (sample["cls"] - bad)
        stopped, resumed = WebLoader(documents, **options), WebLoader(documents, errors="skip", **options)
        before = []
        with pytest.raises(SampleError, match="select failed"):
            before.extend(stopped)
        resumed.load_state_dict(stopped.state_dict())
        assert stream(before) + stream(resumed) == stream(WebLoader(documents, errors="skip", **options))
        assert len(resumed.stats().skipped) == 1


@pytest.mark.parametrize("stored", [b"null", b'""', b"{}", b"[1.5]"])
def test_pack_skips_what_is_no_document_or_stops_before_it(tmp_path, stored):
    shard = write_tar(tmp_path / "a.tar", [(f"{n}.json", stored if n == 3 else b"[%d]" % n) for n in range(9)])
    options, seen = {"fields": "json", "batching": Pack(1), "batch_size": 2}, []
    with pytest.raises(SampleError, match="key '3'"):
        seen += (stopped := WebLoader(shard, **options))
    (loader := WebLoader(shard, errors="skip", **options)).load_state_dict(stopped.state_dict())
    assert [int(token) for tokens, _ in [*seen, *loader] for token in tokens[:, 0]] == [0, 1, 2, 4, 5, 6, 7, 8]
    assert [error.key for error in loader.stats().skipped] == ["3"] and loader.stats().filtered == 0
