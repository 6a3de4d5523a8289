"""The local copy of remote shards."""

import os
import shutil
import subprocess
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pytest
from commands import facts
from helpers import ROOT, eventually, labels, make_shards, run, script
from servers import Web, serving

from webloader import MultiWebLoader, ShardError, WebLoader
from webloader.storage.access import Access
from webloader.storage.excerpts import Fetcher, read_all
from webloader.storage.files import Archive


@pytest.fixture
def urls(tmp_path, web):
    return [f"{web.url}/{Path(path).name}" for path in make_shards(tmp_path, [20] * 3)]


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def numbers(urls, cache, **options):
    return labels(WebLoader(urls, fields="cls", batch_size=5, cache_dir=cache, **options))


def files(cache, kind):
    return sorted(cache.glob(f"v2/*.{kind}"))


def test_the_second_epoch_downloads_nothing(web, tmp_path, cache, suffix):
    paths = make_shards(tmp_path, [20] * 3, suffix)
    urls = [f"{web.url}/{Path(path).name}" for path in paths]
    web.faults = iter([700, 3001])
    first = numbers(urls, cache, shuffle=9)
    web.sent.clear()
    assert numbers(urls, cache, shuffle=9) == first and sorted(first) == list(range(60))
    assert web.sent == [1] * 3  # which ask for each shard's version
    assert sorted(path.read_bytes() for path in files(cache, "shard")) == sorted(Path(p).read_bytes() for p in paths)


def test_entries_are_keyed_by_the_whole_source(web, tmp_path, cache, monkeypatch):
    for name, count in ("a", 3), ("b", 4):
        (tmp_path / name).mkdir()
        make_shards(tmp_path / name, [count])
        monkeypatch.chdir(tmp_path / name)
        for url in f"{web.url}/{name}/shard-000.tar", "pipe:cat shard-000.tar":
            assert numbers(url, cache) == list(range(count))
    assert len(files(cache, "shard")) == 4


def test_what_is_unsound_is_not_kept_and_a_commands_output_serves_only_once_it_is_whole(web, urls, tmp_path, cache):
    (tmp_path / "page.tar").write_text("<html>Please log in</html>")
    with pytest.raises(ShardError, match="not a tar"):
        numbers(f"{web.url}/page.tar", cache)
    assert files(cache, "*") == []
    command = f"pipe:cat {tmp_path}/shard-000.tar"
    assert len(list(islice(WebLoader(command, batch_size=2, cache_dir=cache), 2))) == 2
    make_shards(tmp_path, [4], first=50)
    assert numbers(command, cache) == [50, 51, 52, 53]
    os.remove(tmp_path / "shard-000.tar")
    assert numbers(command, cache) == [50, 51, 52, 53]


def test_the_least_recently_used_entry_is_evicted(web, urls, tmp_path, cache):
    size = 2 * (tmp_path / "shard-000.tar").stat().st_size + 100
    for n in 0, 1, 0, 2, 0, 1:
        assert numbers(urls[n], cache, cache_size=size) == list(range(20 * n, 20 * n + 20))
        assert sum(path.stat().st_size for path in files(cache, "shard")) <= size
    assert [path[-5] for (path, _), sent in zip(web.requests, web.sent, strict=True) if sent > 1] == list("0121")


def test_a_shard_larger_than_the_cache_is_streamed(urls, cache):
    assert numbers(urls, cache, cache_size=1000) == list(range(60))
    assert files(cache, "*") == []


def test_an_entry_of_the_wrong_size_is_fetched_again(urls, cache):
    numbers(urls[0], cache)
    os.truncate(files(cache, "shard")[0], 5000)
    assert numbers(urls[0], cache) == list(range(20))


@pytest.mark.parametrize("removable", [True, False])
def test_a_damaged_entry_is_fetched_again(urls, cache, monkeypatch, removable):
    numbers(urls[0], cache)
    if not removable:
        monkeypatch.setattr("webloader.storage.cache._remove", lambda path: None)
    with open(files(cache, "shard")[0], "r+b") as entry:
        entry.write(b"damage")
    assert numbers(urls[0], cache) == list(range(20))


@pytest.mark.parametrize("processes", [0, 1])
@pytest.mark.parametrize("has_version", [True, False])
@pytest.mark.parametrize("count", [20, 25])
def test_a_shard_that_is_replaced_in_the_store_is_fetched_again(urls, tmp_path, cache, processes, has_version, count):
    with MultiWebLoader(urls[0], fields="cls", batch_size=5, cache_dir=cache, processes=processes) as loader:
        assert labels(loader) == list(range(20))
        if not has_version:
            whole = files(cache, "shard")[0]  # as format 1 has it
            (cache / "v1").mkdir(), whole.rename(cache / "v1" / whole.name), files(cache, "blocks")[0].unlink()
        make_shards(tmp_path, [count], first=50)
        os.utime(tmp_path / "shard-000.tar", (1, 1))
        assert labels(loader) == labels(loader) == list(range(50, 50 + count))


def test_the_copy_serves_while_the_store_is_away(tmp_path, cache, caplog):
    with serving(Web(tmp_path)) as web:
        urls = [f"{web.url}/{Path(path).name}" for path in make_shards(tmp_path, [20] * 3)]
        numbers(urls, cache)
    assert numbers(urls, cache, timeout=2) == list(range(60)) and "from the cache unchecked" in caplog.text


def test_an_entry_that_vanishes_is_fetched_again(urls, cache):
    numbers(urls[0], cache)
    files(cache, "shard")[0].unlink()
    assert numbers(urls[0], cache) == list(range(20))


def test_filling_the_cache_lists_it_only_now_and_then(web, tmp_path, cache, monkeypatch):
    urls = [f"{web.url}/{Path(path).name}" for path in make_shards(tmp_path, [1] * 150)]
    listings, glob = [], Path.glob
    monkeypatch.setattr(Path, "glob", lambda folder, pattern: listings.append(folder.name) or glob(folder, pattern))
    assert numbers(urls, cache, cache_size=100 * 10_240) == list(range(150))
    assert listings.count("v2") < 10 and 85 < len(files(cache, "shard")) <= 100


def test_a_full_disk_falls_back_to_streaming(urls, cache, tmp_path):
    code = f"""
        import resource
        from webloader import MultiWebLoader
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        print(len(list(MultiWebLoader({urls}, fields="cls", cache_dir={str(cache)!r}, processes=1))))
    """
    result = run(*script(tmp_path, code))
    assert result.stdout == "60\n" and result.stderr.count("streamed without the cache") == 3
    assert files(cache, "*") == []


def test_jobs_share_a_cache_with_one_killed_in_mid_download(web, urls, cache):
    loader = f"WebLoader({urls}, fields='cls', cache_dir={str(cache)!r}, timeout=8)"
    code = f"from webloader import *; print(len(list({loader})))"
    web.faults = iter(["stall"] * 3)
    with subprocess.Popen([sys.executable, "-c", code]) as victim:
        assert eventually(lambda: len(web.requests) == 3, 30)
        assert numbers(urls[0], cache, timeout=4) == list(range(20))
        victim.kill()
    jobs = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in range(3)]
    assert [job.communicate()[0] for job in jobs] == [b"60\n"] * 3
    assert len(files(cache, "shard")) == 3


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_cache_of_each_format_still_serves(cache, version):
    shutil.copytree(ROOT / "tests/legacy/fixtures/cache" / version, cache / version)
    assert numbers("nowhere://bucket/0.tgz", cache) == numbers("nowhere://bucket/0.tgz", cache) == list(range(12))


def test_the_excerpts_in_a_cache_of_format_1_still_serve(cache):
    url, data = "nowhere://bucket/0.tgz", b"some member"
    (cache / "v1").mkdir(parents=True)
    name = next(ROOT.glob("tests/legacy/fixtures/cache/v1/*")).with_suffix(".excerpts").name
    (cache / "v1" / name).write_bytes(bytes(9) + data)
    wanted = [(Archive(url), (9, len(data), zlib.crc32(data), 0, None))]
    assert read_all(Fetcher(Access(cache_dir=str(cache), cache_size=1 << 20)), wanted, lambda: None) == [data]


@pytest.fixture
def large(web, tmp_path):
    """Two shards of 12 MB, which is more than a reader with little memory fetches ahead."""
    paths = make_shards(tmp_path, [120] * 2, members=lambda ids: (m for n in ids for m in heavy(n)))
    return [f"{web.url}/{Path(path).name}" for path in paths], sum(map(os.path.getsize, paths))


def heavy(n):
    return (f"{n}.bin", bytes([n]) * 100_000), (f"{n}.cls", b"%d" % n)


def reader(urls, cache, **options):
    loader = WebLoader(urls, fields="bin cls", cache_dir=cache, max_memory=1 << 24, **options)
    return (n for data, n in loader if data == bytes([n]) * 100_000)


def test_ranks_that_share_a_cache_fetch_a_shard_once_and_wait_for_no_ones_loop(web, large, cache):
    urls, size = large
    paused = reader(urls, cache)
    assert next(paused) == 0
    assert list(reader(urls, cache)) == list(range(240)) and list(paused) == list(range(1, 240))
    assert sum(n for n in web.sent if n > 1) == size
    assert len(files(cache, "shard")) == 2


@pytest.mark.parametrize("replaced", [False, True])
def test_a_download_that_its_rank_leaves_is_finished_by_another(web, large, cache, tmp_path, replaced):
    url, size = large[0][0], large[1]
    leaving, staying = reader(url, cache), reader(url, cache)
    assert next(leaving) == next(staying) == 0
    leaving.close()
    if replaced:
        os.utime(tmp_path / "shard-000.tar", (1, 1))
        with pytest.raises(ShardError, match="changed"):
            list(staying)
    else:
        assert list(staying) == list(range(1, 120)) and sum(web.sent) < 0.8 * size
        assert [path.read_bytes() for path in files(cache, "shard")] == [(tmp_path / "shard-000.tar").read_bytes()]


@pytest.mark.parametrize("shuffle", ["9", "Blocks(20)"])
def test_processes_that_start_together_fetch_everything_once(web, large, cache, tmp_path, shuffle):
    facts("index", *tmp_path.glob("shard-*"), "-o", tmp_path / "all.json", "--offsets", "--processes", 1)
    web.latency = 0.2
    loader = f"WebLoader('{web.url}/all.json', fields='bin', shuffle={shuffle}, cache_dir={str(cache)!r})"
    code = f"from webloader import Blocks, WebLoader; print(len(list({loader})))"
    jobs = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in range(3)]
    assert [job.communicate()[0] for job in jobs] == [b"240\n"] * 3
    assert sum(web.sent) < 1.02 * large[1]


def test_a_block_that_is_half_written_to_the_cache_is_waited_for(web, cache, tmp_path, monkeypatch):
    (tmp_path / "x.tar").write_bytes(data := os.urandom(2000))
    halves = [data[:1000], data[1000:]]
    wanted = [(Archive(f"{web.url}/x.tar"), (1000 * n, 1000, zlib.crc32(halves[n]), 0, None)) for n in range(2)]
    half_written, pwrite = threading.Event(), os.pwrite

    def read():
        return read_all(Fetcher(Access(cache_dir=str(cache), cache_size=1 << 20)), wanted, lambda: None)

    def slowly(descriptor, half, offset):
        if offset and not half_written.is_set():
            half_written.set()
            time.sleep(0.5)
        return pwrite(descriptor, half, offset)

    monkeypatch.setattr(os, "pwrite", slowly)
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(read)
        assert half_written.wait(10) and read() == first.result() == halves
    assert web.sent == [2000]


def test_a_rank_that_reads_along_keeps_the_shard_that_the_other_leaves(web, large, cache):
    leaving, staying = (reader(large[0][0], cache) for _ in range(2))
    assert next(leaving) == next(staying) == 0
    assert list(staying) == list(range(1, 120))
    leaving.close()
    assert list(reader(large[0][0], cache)) == list(range(120)) and sum(n for n in web.sent if n > 1) == large[1] // 2
