"""What RFC 9110 lets a server do, and how connections are shared, limited and reused."""

import gzip
import logging
import random
import shutil
import signal
import ssl
import subprocess
import threading
import time
import tracemalloc
from contextlib import ExitStack, closing
from email.utils import formatdate
from pathlib import Path

import pytest
import urllib3
from helpers import eventually, labels, make_shards, run, script, tar_bytes
from servers import Scripted, serving

from webloader import ShardError, WebLoader
from webloader.storage.access import Access, Transfer, Unreadable
from webloader.storage.fetch import fetch
from webloader.storage.retry import retry_after
from webloader.storage.sequential import SequentialBuffer
from webloader.storage.server import MOST_REQUESTS

MB = 1 << 20
NOISE = random.Random(0).randbytes(24 * MB)
TAR = tar_bytes(member for n in range(40) for member in ((f"{n}.cls", b"%d" % n), (f"{n}.bin", NOISE[n::9000])))
GZIP = gzip.compress(TAR)
DATE, LATER = "Mon, 05 Jan 2026 10:00:00 GMT", "Mon, 05 Jan 2026 10:00:07 GMT"


def ranged(data=TAR, **headers):
    return lambda handler: handler.send_range(data, **headers)


def whole(data=TAR, **headers):
    return lambda handler: handler.send(200, data, **headers)


def unframed(data=TAR, **headers):
    """A body that ends when the connection does."""
    return whole(data, Content_Length=None, Connection="close", **headers)


def chunked(data=TAR, cut=None, **headers):
    framed = b"%x\r\n%s\r\n0\r\n\r\n" % (len(data), data)
    return whole(framed, cut=cut, Content_Length=None, Transfer_Encoding="chunked", **headers)


def of_unknown_size(handler):
    start, end = handler.asked(len(TAR))
    end = min(end, start + 50_000)
    handler.send(206, TAR[start:end], Content_Range=f"bytes {start}-{end - 1}/*") if start < end else handler.send(416)


def numbers(url, **options):
    return labels(WebLoader(url, fields="cls", batch_size=5, **{"timeout": 10} | options))


def stream(url, ahead, progress=lambda: None, **options):
    return closing(SequentialBuffer(url, Access(**options), 0, False, ahead, progress))


SOUND = {
    "an ETag turns weak": [ranged(cut=5000, ETag='"a"'), ranged(ETag='W/"a"')],
    "a 206 has no date": [whole(cut=5000, Last_Modified=DATE), ranged()],
    "a 206 has no ETag": [whole(cut=5000, ETag='"a"', Last_Modified=DATE), ranged(Last_Modified=DATE)],
    "mirrors differ in date": [ranged(cut=9, ETag='"a"', Last_Modified=DATE), ranged(ETag='"a"', Last_Modified=LATER)],
    "a cut chunked body": [chunked(cut=5000), ranged()],
    "a cut chunked body, no ranges": [chunked(cut=5000), chunked()],
    "a cut unframed body": [unframed(cut=5120), ranged()],
    "a cut unframed body, no ranges": [unframed(cut=5120, ETag='"a"'), unframed(ETag='"a"')],
    "a whole unframed body": [unframed(), ranged()],
    "a whole unframed body, then other bytes": [unframed(), unframed(TAR + b"junk")],
    "short ranges of unknown size": [of_unknown_size],
    "stored with gzip": [ranged(GZIP, cut=5000, Content_Encoding="gzip"), ranged(GZIP, Content_Encoding="gzip")],
    "a .tgz compressed again": [chunked(gzip.compress(GZIP), Content_Encoding="gzip")],
    "gzip starts": [ranged(cut=5000, ETag='"a"'), chunked(GZIP, Content_Encoding="gzip", ETag='W/"a-gzip"')],
    "gzip only without a range": [
        chunked(GZIP, cut=5000, Content_Encoding="gzip", ETag='W/"a"'),
        lambda handler: (ranged() if handler.headers["Range"] else chunked(GZIP, Content_Encoding="gzip"))(handler),
    ],
}


@pytest.mark.parametrize("case", SOUND)
def test_a_sound_server_gives_every_sample(case):
    with serving(Scripted(*SOUND[case])) as server:
        assert numbers(f"{server.url}/x.tar") == list(range(40))
    assert len(server.requests) <= 6


@pytest.mark.parametrize(
    ("answers", "problem"),
    [
        ([ranged(cut=5000, ETag='"a"'), ranged(ETag='W/"b"')], "changed"),
        ([ranged(cut=5000, Last_Modified=DATE), ranged(ETag='"b"', Last_Modified=LATER)], "changed"),
        ([ranged(cut=9, ETag='"a"'), ranged(cut=9), ranged(ETag='"b"')], "changed"),
        ([ranged(cut=5000), ranged(TAR + bytes(512))], "changed"),
        ([ranged(cut=5000), ranged(TAR[:4000])], "changed"),
        ([chunked(cut=5000), chunked(TAR[:4000])], "changed"),
        ([chunked(cut=5000), ranged(TAR[:4000])], "changed"),
        ([unframed(cut=5120)], "cut short"),
        ([ranged(Content_Encoding="br")], "Content-Encoding: br"),
        ([lambda handler: handler.send(206, TAR, Content_Range="bytes 5-9/10")], "not asked for"),
        ([lambda handler: handler.send(302, Location="/again")], "redirects more than"),
        ([lambda handler: handler.send(302, Location="file:///x.tar")], "other than HTTP"),
    ],
)
def test_an_unsound_server_is_an_error(answers, problem):
    with serving(Scripted(*answers)) as server, pytest.raises(ShardError, match=problem):
        numbers(f"{server.url}/x.tar")


def test_an_empty_object_is_empty():
    with serving(Scripted(ranged(b""))) as server:
        assert list(fetch(server.url, 0, Access(), Transfer())) == []


@pytest.mark.parametrize(
    ("value", "seconds"),
    [("3", 3), (LATER, 7), ("Monday, 05-Jan-26 10:01:00 GMT", 60), ("Mon Jan  5 10:00:09 2026", 9), ("soon", 0)],
)
def test_retry_after_is_seconds_or_a_date_on_the_servers_clock(value, seconds):
    assert retry_after({"Retry-After": value, "Date": DATE}) == seconds


def test_no_request_is_made_before_retry_after():
    def busy(handler):
        handler.send(503, Retry_After=formatdate(time.time() + 3600, usegmt=True))

    with serving(Scripted(busy, ranged())) as server, pytest.raises(ShardError, match="HTTP 503"):
        numbers(f"{server.url}/x.tar", timeout=0.3)
    assert len(server.requests) == 1


def test_a_manifest_may_be_sent_with_gzip():
    with serving(Scripted(chunked(gzip.compress(b'{"x.tar": 40}'), Content_Encoding="gzip"))) as server:
        assert len(WebLoader(f"{server.url}/sizes.json")) == 40


def test_connections_are_reused(web, tmp_path):
    make_shards(tmp_path, [2] * 30)
    assert numbers(f"{web.url}/shard-{{000..029}}.tar") == list(range(60))
    assert len(web.requests) == 30 and len(web.connections) <= 6


def test_a_shard_that_the_reader_waits_for_comes_over_several_connections():
    together, ticks = threading.Barrier(4, timeout=10), []

    def first(handler):
        eventually(lambda: len(ticks) > 1, 10)  # the reader is waiting
        handler.send_range(NOISE)

    def with_three_others(handler):
        together.wait()
        handler.send_range(NOISE)

    answers = [first, *[with_three_others] * 4, ranged(NOISE)]
    with serving(Scripted(*answers)) as server, stream(server.url, 100 * MB, lambda: ticks.append(0)) as source:
        assert source.read(0, len(NOISE) + 1) == NOISE
    assert not together.broken and len(server.requests) <= 10


@pytest.mark.parametrize("ahead", [1, 12 * MB, 200 * MB])
def test_faults_in_any_of_many_ranges_change_nothing(ahead):
    rng = random.Random(ahead)
    cuts = [ranged(NOISE, cut=rng.randrange(MB)) for _ in range(10)]
    faults = [*cuts, *[ranged(NOISE)] * 6, whole(NOISE), lambda handler: handler.send(503)]
    rng.shuffle(faults)
    with serving(Scripted(*faults, ranged(NOISE))) as server, stream(server.url, ahead) as source:
        assert source.read(0, len(NOISE) + 1) == NOISE


def test_a_shard_that_is_read_ahead_takes_few_long_ranges():
    with serving(Scripted(ranged(NOISE))) as server, stream(server.url, 100 * MB) as source:
        assert eventually(lambda: len(server.requests) == 3, 10)
        assert source.read(0, len(NOISE) + 1) == NOISE
    assert len(server.requests) == 3


def test_no_more_is_requested_than_there_is_room_for():
    with serving(Scripted(ranged(NOISE))) as server, stream(server.url, 8 * MB) as source:
        assert source.read(0, 10) == NOISE[:10]
        time.sleep(0.2)
        assert max(int(headers["Range"].partition("-")[2]) for _, headers in server.requests) < 10 * MB


def test_a_redirect_is_followed_once_for_a_shard_and_again_when_it_expires():
    def signed(handler):
        handler.send(403) if len(cdn.requests) == 3 else handler.send_range(NOISE[: 6 * MB])

    with serving(Scripted(signed)) as cdn, serving(Scripted(lambda h: h.send(307, Location=cdn.url))) as front:
        assert b"".join(fetch(front.url, 0, Access(), Transfer(room=MB))) == NOISE[: 6 * MB]
    assert (len(front.requests), len(cdn.requests)) == (2, 7)


def limited(answer, places, wait):
    """At most `places` answers at a time. Others get a 503, or wait their turn."""
    free = threading.Semaphore(places)

    def guarded(handler):
        if not free.acquire(blocking=wait):
            return handler.send(503)
        try:
            answer(handler)
        finally:
            free.release()

    return guarded


@pytest.mark.parametrize("wait", [False, True], ids=["503", "queue"])
@pytest.mark.parametrize("answer", [ranged, whole])
def test_more_open_shards_than_the_server_has_places(answer, wait):
    data = NOISE[: 12 * MB]  # too much for the sockets' buffers
    with serving(Scripted(limited(answer(data), 2, wait))) as server, ExitStack() as stack:
        sources = [stack.enter_context(stream(f"{server.url}/{n}", 2 * MB, timeout=5)) for n in range(5)]
        for offset in range(0, len(data), 4 * MB):
            for source in sources:
                assert source.read(offset, 4 * MB) == data[offset : offset + 4 * MB]


def test_a_server_that_counts_idle_connections_too():
    served = []

    def two_connections(handler):
        with lock:
            if handler.connection not in served and sum(other.fileno() >= 0 for other in served) < 2:
                served.append(handler.connection)
        handler.send_range(NOISE) if handler.connection in served else handler.send(503, Connection="close")

    lock = threading.Lock()
    with serving(Scripted(two_connections)) as server, ExitStack() as stack:
        sources = [stack.enter_context(stream(f"{server.url}/{n}", 8 * MB, timeout=5)) for n in range(6)]
        assert all(source.read(0, len(NOISE)) == NOISE for source in sources)


def test_a_connection_that_was_asked_to_close_is_not_used_again():
    asked_to_close = []

    def slow_to_close(handler):
        if handler.headers["Connection"] == "close":
            asked_to_close.append(handler.connection)
        handler.close_connection = False
        handler.send_range(NOISE[: 4 * MB])

    with serving(Scripted(lambda handler: handler.send(503), slow_to_close)) as server:
        assert b"".join(fetch(server.url, 0, Access(), Transfer(room=MB))) == NOISE[: 4 * MB]
    assert len(set(asked_to_close)) == len(asked_to_close) > 1


def test_the_limit_is_shared_by_all_readers_of_a_process_but_never_holds_up_the_one_that_waits():
    go_on = threading.Event()

    def held(handler):
        if handler.path != "/wanted":
            go_on.wait(20)
        handler.send_range(TAR)

    with serving(Scripted(held)) as server, ExitStack() as stack:
        sources = [stack.enter_context(stream(f"{server.url}/{n}", MB)) for n in range(80)]
        assert eventually(lambda: len(server.requests) >= MOST_REQUESTS, 10)
        with stream(f"{server.url}/wanted", MB) as wanted:
            assert wanted.read(0, MB) == TAR
        assert len(server.requests) == MOST_REQUESTS + 1
        go_on.set()
        assert [source.read(0, MB) for source in sources] == [TAR] * 80


def test_a_refusal_holds_back_reading_ahead():
    with serving(Scripted(lambda handler: handler.send(429, Retry_After=60), ranged())) as server:
        with pytest.raises(Unreadable, match="HTTP 429"):
            list(fetch(f"{server.url}/first", 0, Access(0.2), Transfer()))
        with stream(f"{server.url}/ahead", MB), stream(f"{server.url}/wanted", MB) as wanted:
            assert wanted.read(0, MB) == TAR
            time.sleep(0.1)
    assert [path for path, _ in server.requests] == ["/first", "/wanted"]


def test_a_large_member_is_held_once(tmp_path):
    (tmp_path / "x.gz").write_bytes(gzip.compress(bytes(60 * MB), 1))
    with stream(str(tmp_path / "x.gz"), MB) as source:
        tracemalloc.start()
        member = source.read(512, 50 * MB)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert type(member) is bytes and member == bytes(50 * MB) and peak < 70 * MB


def test_urllib3_logs_no_url_of_ours_but_still_the_programs(caplog):
    def with_a_broken_header(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\nno colon\r\n\r\n%s" % (len(TAR), TAR))

    answers = [lambda handler: handler.send(302, Location="/y?sig=SECRET"), with_a_broken_header, whole()]
    with serving(Scripted(*answers)) as server, caplog.at_level(logging.DEBUG):
        assert numbers(f"{server.url}/x.tar?sig=SECRET") == list(range(40))
        with urllib3.PoolManager() as pools:
            pools.request("GET", f"{server.url}/theirs")
    assert "SECRET" not in caplog.text and "/theirs" in caplog.text


@pytest.mark.parametrize(("url", "value"), [("{}/x.tar", "SECRET\nmore"), ("http://127.0.0.1:port/x?SECRET", "")])
def test_what_is_malformed_is_not_quoted(web, url, value):
    with pytest.raises(ShardError, match="malformed") as caught:
        numbers(url.format(web.url), storage_options={"headers": {"X-Key": value}})
    assert "SECRET" not in str(caught.value)


def test_a_proxy_gets_its_login_and_no_proxy_is_honoured(monkeypatch):
    with serving(Scripted(ranged())) as proxy, serving(Scripted(ranged())) as server:
        monkeypatch.setenv("http_proxy", proxy.url.replace("http://", "me:p%40ss@"))
        numbers(f"{server.url}/far.tar")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        numbers(f"{server.url}/near.tar")
    assert [(path, sent["Proxy-Authorization"]) for path, sent in proxy.requests + server.requests] == [
        (f"{server.url}/far.tar", "Basic bWU6cEBzcw=="),
        ("/near.tar", None),
    ]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_certificates_are_checked(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1".split()
    run("openssl", *request, "-keyout", key, "-out", certificate)
    context, server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), Scripted(ranged())
    context.load_cert_chain(certificate, key)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    url = server.url.replace("http", "https") + "/x.tar"
    with serving(server):
        with pytest.raises(ShardError, match="SSL_CERT_FILE"):
            numbers(url)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        monkeypatch.setattr("webloader.storage.connections._pools", {})  # the authorities are loaded once
        assert numbers(url) == list(range(40))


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


def test_a_connection_that_is_cut_within_the_headers_is_tried_again(shards):
    data = Path(shards[1]).read_bytes()
    head = b'HTTP/1.1 206 OK\r\nETag: "abc"\r\nContent-Range: bytes 0-%d/%d\r\n\r\n' % (len(data) - 1, len(data))

    def cut_at(length):
        def answer(handler):
            handler.wfile.write(head[:length])
            handler.close_connection = True

        return answer

    for length in 17, 26, 40, len(head) - 6:
        with serving(Scripted(cut_at(length), lambda handler: handler.send_range(data, ETag='"abc"'))) as server:
            assert labels(WebLoader(f"{server.url}/x.tar", fields="cls", batch_size=9)) == list(range(30, 37))
