"""The index, the true shuffle and random access."""

import os
import pickle
import random
import shutil
import subprocess
import sys
from collections import Counter
from itertools import permutations
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from commands import facts
from helpers import (
    ROOT,
    by_tarfile,
    entry,
    labels,
    make_manifest,
    make_shards,
    numbered,
    real_labels,
    script,
    stream,
    write_tar,
)
from resuming import CROPPED, check_resume

from webloader import CenterCrop, MultiWebLoader, SampleError, ShardDataset, ShardError, WebLoader
from webloader.index import store
from webloader.order.permutation import permuted

ALL = {"fields": "png cls", "shuffle": "all", "batch_size": 8}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/webloader/index-v2"


def test_each_pass_is_a_new_permutation_of_everything(shards):
    loader = MultiWebLoader(shards, epochs=2, processes=2, **ALL)
    first, second = labels(loader), labels(loader)
    passes = [first[:100], first[100:], second[:100]]
    assert [sorted(one) for one in passes] == [list(range(100))] * 3 and len(set(map(tuple, passes))) == 3
    assert len(loader) == 25 and first == labels(WebLoader(shards, epochs=2, **ALL))


def test_permutations_are_uniform():
    keys = np.random.default_rng(0).integers(1 << 63, size=4800, dtype=np.uint64)
    orders = permuted(np.tile(np.arange(4), 4800), 4, keys.repeat(4)).reshape(-1, 4)
    counts = Counter(map(tuple, orders.tolist()))
    assert set(counts) == set(permutations(range(4))) and sum((n - 200) ** 2 / 200 for n in counts.values()) < 45
    order = permuted(np.arange(100_003), 100_003, keys[:1].repeat(100_003))
    assert np.array_equal(np.sort(order), np.arange(100_003))
    classes = np.mean([len(set(batch)) for batch in (order[:99_840] // 100).reshape(-1, 256)])
    assert classes == pytest.approx(1000 * (1 - (1 - 256 / 100_003) ** 100), rel=0.005)


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("world_size", [2, 5])
def test_the_batches_do_not_depend_on_the_number_of_ranks(shards, mixed, world_size):
    urls, options = {"a": shards[:2], "b": shards[2:]} if mixed else shards, CROPPED | {"shuffle": "all", "epochs": 2}
    expected = stream(WebLoader(urls, **options))
    for rank in range(world_size):
        loader = WebLoader(urls, rank=rank, world_size=world_size, **options)
        assert stream(loader) == expected[rank::world_size] and len(loader) == 40 // world_size


@pytest.mark.parametrize("uneven", ["pad", "drop", "allow"])
@pytest.mark.parametrize("batch_size", [None, 8])
def test_lengths_are_exact_on_every_rank(shards, uneven, batch_size):
    options = {"fields": "cls", "shuffle": "all", "batch_size": batch_size, "uneven": uneven, "world_size": 3}
    loaders, seen = [WebLoader(shards, rank=rank, **options) for rank in range(3)], []
    for loader in loaders:
        seen += real_labels(loader) if batch_size else [n for (n,) in loader if not loader.padding]
        assert loader.stats().batches == len(loader)
    assert len(set(seen)) == len(seen) == 100 - sum(loader.stats().dropped for loader in loaders)
    assert uneven == "allow" or len(set(map(len, loaders))) == 1


@pytest.mark.parametrize(
    "options", [{}, {"select": lambda s: s["cls"] % 3}, {"errors": "skip"}, {"batch_size": None, "batches": 20}]
)
def test_a_true_shuffle_resumes_at_every_step(shards, options):
    check_resume(shards, **CROPPED | {"shuffle": "all", "batch_size": 9} | options)


def test_a_resume_reads_nothing_before_its_place(shards):
    asked = []
    loader = WebLoader(shards, select=lambda sample: not asked.append(sample["cls"]), **ALL)
    for step, _ in enumerate(loader):
        state = loader.state_dict() if step == 9 else locals().get("state")
    asked.clear(), loader.load_state_dict(state)
    assert labels(loader) == asked and len(asked) == 20


def test_unsorted_shards_and_links_read_whole(tmp_path):
    members = [*numbered(range(50)), ("00003.txt", b"note"), entry("00004.txt", b"1", "00003.txt")]
    random.Random(0).shuffle(members)
    samples = sorted(WebLoader(write_tar(tmp_path / "x.tar", members), shuffle="all"), key=lambda s: s["cls"])
    assert [(s["cls"], s["png"].shape, s.get("txt")) for s in samples] == [
        (n, (20, 20, 3), "note" if n in (3, 4) else None) for n in range(50)
    ]


def test_bad_samples_and_shards_are_raised_or_listed(tmp_path):
    twice = write_tar(
        tmp_path / "a.tar", [*numbered(range(5)), ("00004.cls", b"4"), ("x.cls", b"1"), *numbered([5], 99)]
    )
    cut = write_tar(tmp_path / "b.tar", numbered(range(10, 20)))
    os.truncate(cut, 3 * 3072 + 600)
    options = ALL | {"max_member_size": 9999}
    with pytest.raises(ShardError, match=r"b\.tar.*cut short"):
        list(WebLoader([twice, cut], **options))
    with pytest.raises(SampleError):
        list(WebLoader(twice, **options))
    for errors in "skip", "replace":
        loader = WebLoader([twice, cut, tmp_path / "c.tar"], errors=errors, **options)
        assert sorted(real_labels(loader)) == [0, 1, 2, 3, 10, 11, 12]
        losses = sorted(getattr(error, "key", Path(error.url).name) for error in loader.stats().skipped)
        assert losses == ["00004", "00005", "b.tar", "c.tar", "x"]


def test_a_wrong_manifest_is_noticed(tmp_path):
    with pytest.raises(ShardError, match="counts 4 samples, but it has 3"):
        len(WebLoader(make_manifest(make_shards(tmp_path, [3]), [4]), **ALL))


@pytest.mark.filterwarnings("ignore:.*times over")
def test_the_index_is_cached_small_and_rebuilt_when_stale_or_damaged(tmp_path, cache, caplog, suffix):
    shards = make_shards(tmp_path / "data", [200, 100], suffix)
    loader = WebLoader(shards, **ALL)
    expected, (_, path) = labels(loader), sorted(cache.glob("*.index"), key=lambda path: path.stat().st_size)
    assert len(os.listdir(tmp_path / "data")) == 2 and path.stat().st_size < 200 * 64 + 400
    sound, built = path.read_bytes(), path.stat().st_ino
    assert labels(WebLoader(shards, **ALL)) == expected and path.stat().st_ino == built
    for at in 0, 99, len(sound) // 2:
        for damaged in sound[:at], sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :]:
            path.unlink(), path.write_bytes(damaged), caplog.clear()
            assert labels(WebLoader(shards, **ALL)) == expected and path.read_bytes() == sound
            assert "is built again" in caplog.text
    write_tar(shards[1], numbered(range(500, 600)))
    assert sorted(labels(loader)) == [*range(200), *range(500, 600)] and len(list(cache.glob("*.index"))) == 3


def test_len_looks_at_the_shards_once(shards):
    loader = WebLoader(shards, **ALL)
    assert len(loader) == 13
    with mock.patch("os.stat", side_effect=AssertionError):
        assert len(loader) == 13


def test_nodes_with_copies_of_other_times_share_a_cache_with_no_lock(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError("no locks here")))
    shards, running = make_shards(tmp_path, [300, 300]), []
    for node in range(3):
        for shard in shards:
            os.utime(shard, (node, node))
        running.append(WebLoader(shards, **ALL))
        assert len(running[-1]) == 75
    for node, loader in enumerate(running):
        for shard in shards:
            os.utime(shard, (node, node))
        with mock.patch.object(store, "index_shard", side_effect=AssertionError):
            assert sorted(labels(loader)) == list(range(600))


def test_with_nowhere_to_write_the_index_stays_in_memory(shards, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert sorted(labels(MultiWebLoader(shards, cache_dir=tmp_path / "file", processes=1, **ALL))) == list(range(100))
    assert "kept in memory" in caplog.text


def test_processes_that_share_a_disk_build_it_once(shards, tmp_path, cache):
    code = f"""
        import time
        from webloader import WebLoader
        from webloader.index import store
        write = store.write_whole
        store.write_whole = lambda *arguments: (print("built"), time.sleep(0.2), write(*arguments))
        print(len(WebLoader({shards}, shuffle="all")))
    """
    ranks = [subprocess.Popen(script(tmp_path, code), stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert (
        sorted(word for rank in ranks for word in rank.communicate(timeout=60)[0].split())
        == ["100"] * 3 + ["built"] * 5
    )


def test_workers_build_the_same_index_with_progress_on_a_terminal(shards, cache, monkeypatch, capsys):
    len(WebLoader(shards, **ALL))
    alone = {path: path.read_bytes() for path in cache.glob("*.index")}
    shutil.rmtree(cache)
    monkeypatch.setattr(store, "_WORTH_PROCESSES", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    len(MultiWebLoader(shards, processes=2, **ALL))
    assert {path: path.read_bytes() for path in cache.glob("*.index")} == alone
    assert capsys.readouterr().err.endswith("5 of 5\n")


def test_an_index_beside_a_manifest_is_used_after_a_move(tmp_path, cache):
    facts("index", *make_shards(tmp_path / "a", [9, 4]), "-o", tmp_path / "a/train.json", "--offsets")
    os.rename(tmp_path / "a", tmp_path / "b")
    assert sorted(labels(WebLoader(tmp_path / "b/train.json", **ALL))) == list(range(13)) and not cache.exists()


def test_an_index_of_format_1_still_opens(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(store, "index_shard", None)  # it is converted, with no shard walked
    for name in "1.tar", "indexed-v1.json", "indexed-v1.index":
        os.utime(shutil.copy(ROOT / "tests/legacy/fixtures" / name, tmp_path), (1, 1))
    expected = by_tarfile(tmp_path / "1.tar")
    assert list(ShardDataset(tmp_path / "indexed-v1.json", decode=False)) == expected and cache.exists()


def test_a_dataset_gives_any_sample_by_number_or_key(shards):
    dataset, expected = ShardDataset(shards, decode=False), by_tarfile(*shards)
    assert len(dataset) == 100 and list(dataset) == expected
    assert dataset["00042"] == dataset[np.int64(42)] == dataset[-58] == expected[42]
    assert "00042" in dataset and "42" not in dataset
    with pytest.raises(KeyError, match="nope"):
        dataset["nope"]
    with pytest.raises(KeyError, match=r"samples \[0, 30\] all have"):
        ShardDataset([shards[0]] * 2)["00000"]
    with pytest.raises(SampleError, match="no field 'jpg'"):
        ShardDataset(shards, fields="jpg")[0]


def test_a_dataset_works_in_a_dataloader_with_workers_and_a_sampler(shards, tmp_path):
    options = {"fields": {"x": "png", "y": "cls"}, "transforms": {"x": CenterCrop(4)}}
    assert stream(pickle.loads(pickle.dumps(ShardDataset(shards, **options)))) == stream(WebLoader(shards, **options))
    code = f"""
        from torch.utils.data import DataLoader
        from webloader import ShardDataset
        if __name__ == "__main__":
            dataset = ShardDataset({shards}, fields="png cls")
            dataset[0]
            print([y.tolist() for _, y in DataLoader(dataset, 2, sampler=[99, 3, 3, "00050"], num_workers=2)])
    """
    assert subprocess.check_output(script(tmp_path, code), text=True, timeout=100) == "[[99, 3], [3, 50]]\n"


def test_show_finds_samples_by_key(shards, tmp_path):
    assert facts("show", *shards, "-o", tmp_path / "x.png", "--key", "00099", "--key", "00007")["keys"] == [
        "00099",
        "00007",
    ]


def test_a_tiny_member_keeps_its_zeros(tmp_path):
    values = [b"\1\0", b"\0", bytes(8), b"\0\1", b"\xff" * 8, b"a\0b\0\0"]
    shard = write_tar(tmp_path / "a.tar", [(f"{n}.bin", value) for n, value in enumerate(values)])
    assert [value for (value,) in ShardDataset(shard, fields="bin")] == values
