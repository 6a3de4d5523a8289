"""Replacing bad samples, the limits on losses, and what is no loss at all."""

import os
import signal
import sys

import pytest
from helpers import labels, make_manifest, make_shards, numbered, real_labels, run, script, tar_bytes, write_tar
from resuming import check_resume

from webloader import MultiWebLoader, SampleError, ShardError, WebLoader

BAD = {3, 19, *range(10, 15), *range(25, 30)}


@pytest.fixture
def damaged(tmp_path):
    """Sample 19 has no label, 3 and 10 to 14 have broken images, and the second shard ends after 24."""
    members = [(n, b"?" if n[-3:] == "png" and int(n[:5]) in BAD - {19} else d) for n, d in numbered(range(20))]
    first = write_tar(tmp_path / "a.tar", [member for member in members if member[0] != "00019.cls"])
    cut = write_tar(tmp_path / "b.tar", numbered(range(20, 30)))
    os.truncate(cut, 5 * 3072 + 600)
    return make_manifest([first, cut, write_tar(tmp_path / "c.tar", numbered(range(30, 38)))], [20, 10, 8])


@pytest.mark.parametrize("processes", [0, 2])
def test_a_bad_samples_place_goes_to_a_repeat_from_its_batch(damaged, processes):
    loader = MultiWebLoader(damaged, fields="png cls", batch_size=5, errors="replace", processes=processes)
    steps = [(classes.tolist(), loader.padding) for _, classes in loader]
    assert [padding for _, padding in steps] == [1, 0, 5, 1, 0, 5, 0, 0] and len(loader) == 8
    assert (steps[0][0], steps[3][0], steps[-1][0]) == ([0, 1, 2, 4, 0], [15, 16, 17, 18, 15], [35, 36, 37])
    assert {len(numbers) for numbers, _ in steps[:-1]} == {5} and not BAD & {n for numbers, _ in steps for n in numbers}
    losses = [getattr(error, "key", os.path.basename(error.url)) for error in loader.stats().skipped]
    assert sorted(losses) == [f"{n:05d}" for n in sorted(BAD) if n < 20] + ["b.tar"]


@pytest.mark.parametrize("shuffle", [0, 9])
@pytest.mark.parametrize("batch_size", [None, 5])
def test_replacing_resumes_at_every_step(damaged, shuffle, batch_size):
    steps = check_resume(damaged, fields="png cls", batch_size=batch_size, shuffle=shuffle, errors="replace")
    assert len(steps) == (8 if batch_size else 38) and sum(padding for _, padding, _ in steps) == len(BAD)


def test_replacing_keeps_ranks_in_step_without_a_process_group(damaged):
    options = {"fields": "png cls", "batch_size": 4, "errors": "replace", "shuffle": 8, "world_size": 2}
    loaders = [WebLoader(damaged, rank=rank, **options) for rank in range(2)]
    assert sorted(n for loader in loaders for n in real_labels(loader)) == sorted(set(range(38)) - BAD)
    assert [(len(loader), loader.stats().batches) for loader in loaders] == [(5, 5)] * 2


def test_max_errors_may_be_a_fraction(shards):
    options = {"fields": "cls", "batch_size": 10, "errors": "skip", "transforms": lambda n: n // (n > 4)}
    assert len(labels(WebLoader(shards, max_errors=0.05, **options))) == 95
    with pytest.raises(SampleError, match=r"5 of 100 samples are bad.*max_errors=0\.04"):
        list(WebLoader(shards, max_errors=0.04, **options))
    with pytest.raises(SampleError, match=r"max_errors=0\.001"):
        list(WebLoader(shards, epochs=None, max_errors=0.001, **options))


@pytest.mark.parametrize("errors", ["skip", "replace"])
def test_a_sample_that_kills_its_worker_behind_a_pipeline_that_reads_ahead_is_lost_alone(shards, errors):
    def fatal(sample):
        return os.kill(os.getpid(), signal.SIGKILL) if sample["cls"] == 12 else sample

    more = {"pipeline": lambda samples: map(fatal, list(samples))} if errors == "skip" else {"map": fatal}
    loader = MultiWebLoader(shards[0], fields="cls", batch_size=10, errors=errors, processes=1, **more)
    assert real_labels(loader) == [n for n in range(30) if n != 12]
    assert [error.key for error in loader.stats().skipped] == ["00012"]


def test_a_shortage_is_no_bad_data(tmp_path):
    shards = make_shards(tmp_path, [30] * 100, members=lambda ids: ((f"{n}.bin", bytes(2000)) for n in ids))
    code = f"""
        import os, resource
        from webloader import LoaderError, WebLoader
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        loaders = [WebLoader({shards}, fields="bin", shuffle=1024, seed=n, errors="skip") for n in range(2)]
        print(sum(1 for _ in zip(*loaders)), [loader.stats().skipped for loader in loaders])
        for fault in lambda data: bytes(1 << 50), lambda data: [open(os.devnull) for _ in range(200)]:
            try:
                list(WebLoader({shards}, errors="skip", transforms=fault))
            except LoaderError as error:
                print(error)
    """
    whole, memory, descriptors = run(*script(tmp_path, code)).stdout.splitlines()
    assert whole == "3000 [[], []]" and "the memory limit" in memory and "ulimit -n" in descriptors


def test_a_tar_that_lacks_only_its_end_mark_keeps_its_last_sample(tmp_path):
    (path := tmp_path / "x.tar").write_bytes(
        tar_bytes([(f"{n}.{f}", b"1") for n in "ab" for f in ("cls", "id")])[:4096]
    )
    loader = WebLoader(path, fields="cls id __key__", errors="skip")
    assert [key for _, _, key in loader] == ["a", "b"]
    assert [type(error) for error in loader.stats().skipped] == [ShardError]
    os.truncate(path, 3072)
    assert [key for _, _, key in loader] == ["a"]


def test_webdatasets_metadata_is_no_sample_but_a_class_with_underscores_is(tmp_path):
    names = ["__meta__/info.json", *(f"__background__/{n}.cls" for n in range(30)), "./__meta__/0.cls"]
    loader = WebLoader(write_tar(tmp_path / "x.tar", [(name, b"1") for name in names]), fields="cls __key__")
    assert [key for _, key in loader] == [name[:-4] for name in names[1:-1]]


def test_a_loader_that_skips_has_no_length(damaged):
    loader = WebLoader(damaged, fields="png cls", batch_size=5, errors="skip")
    assert len(labels(loader)) == 26
    with pytest.raises(TypeError, match='errors="replace"'):
        len(loader)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_no_room_for_a_batch_is_a_prompt_error(shards, tmp_path):
    code = f"""
        import mmap, resource, numpy, psutil
        from webloader import LoaderError, MultiWebLoader
        resource.setrlimit(resource.RLIMIT_AS, (1500 << 20,) * 2)
        large = lambda n: numpy.zeros(100 << 20 if n == 9 else 1, numpy.uint8)
        loader = MultiWebLoader({shards}, fields="cls", batch_size=1, processes=1, queue_size=1, transforms=large)
        next(batches := iter(loader))
        model = mmap.mmap(-1, (1450 << 20) - psutil.Process().memory_info().vms)
        try:
            list(batches)
        except LoaderError as error:
            print(error, loader.stats().restarts)
    """
    assert run(*script(tmp_path, code), timeout=60).stdout.endswith("max_memory or processes. 0\n")
