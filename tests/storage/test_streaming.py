"""Reading a shard forward when memory, descriptors, the clock or the working folder are against it."""

import gzip
import signal
import subprocess
import threading
import time
import tracemalloc

from answers import MB, TAR, numbers, stream
from helpers import make_shards, run, script
from servers import Scripted, serving


def test_a_large_member_is_held_once(tmp_path):
    (tmp_path / "x.gz").write_bytes(gzip.compress(bytes(60 * MB), 1))
    with stream(str(tmp_path / "x.gz"), MB) as source:
        tracemalloc.start()
        member = source.read(512, 50 * MB)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert type(member) is bytes and member == bytes(50 * MB) and peak < 70 * MB


def test_time_spent_suspended_does_not_count(tmp_path):
    resumed = threading.Event()

    def dropped_meanwhile(handler):
        handler.send_range(TAR, cut=5000)
        resumed.wait(20)
        time.sleep(0.3)

    code = """
        import sys
        from webloader.storage.access import Access
        from webloader.storage.sequential import SequentialBuffer
        source = SequentialBuffer(sys.argv[1], Access(timeout=3), 0, False, 1 << 20, lambda: None)
        print(len(source.read(0, 5000)), flush=True)
        print(len(source.read(5000, 1 << 20)))
    """
    with (
        serving(Scripted(dropped_meanwhile, lambda handler: (time.sleep(0.3), handler.send_range(TAR)))) as server,
        subprocess.Popen([*script(tmp_path, code), server.url], stdout=subprocess.PIPE, text=True) as job,
    ):
        assert job.stdout.readline() == "5000\n"
        time.sleep(0.1)
        job.send_signal(signal.SIGSTOP)
        time.sleep(3.1)
        job.send_signal(signal.SIGCONT)
        resumed.set()
        assert job.stdout.read() == f"{len(TAR) - 5000}\n"


def test_a_shortage_of_descriptors_is_not_blamed_on_the_shard(web, tmp_path):
    (path,) = make_shards(tmp_path, [3], ".tgz")
    code = f"""
        import resource
        from webloader.errors import Shortage
        from webloader.storage.access import Access
        from webloader.storage.sequential import SequentialBuffer
        from webloader.sources.manifest import read_manifest
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
        for url in {[path, f"pipe:cat {path}", f"{web.url}/shard-000.tgz", "memory://x.tar", "sizes.json"]}:
            try:
                if url.endswith(".json"):
                    read_manifest(url, Access())
                SequentialBuffer(url, Access(), 0, False, 1, lambda: None).read(0, 1)
            except Shortage as error:
                print("ulimit -n" in str(error))
    """
    assert run(*script(tmp_path, code)).stdout.split() == ["True"] * 5


def test_a_removed_working_directory_does_not_matter(tmp_path, monkeypatch):
    (path,) = make_shards(tmp_path, [3])
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    assert numbers([path, f"pipe:cat {path}"]) == [0, 1, 2] * 2
