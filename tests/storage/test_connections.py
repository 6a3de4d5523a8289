"""How connections are made, shared, limited and reused."""

import logging
import random
import shutil
import ssl
import threading
import time
from contextlib import ExitStack

import pytest
import urllib3
from answers import MB, NOISE, TAR, numbers, ranged, stream, whole
from helpers import eventually, make_shards, run
from servers import Scripted, serving

from webloader import ShardError
from webloader.storage.access import Access, DownloadState, Unreadable
from webloader.storage.fetch import fetch
from webloader.storage.remote import MOST_REQUESTS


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
        assert b"".join(fetch(server.url, 0, Access(), DownloadState(room=MB))) == NOISE[: 4 * MB]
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
            list(fetch(f"{server.url}/first", 0, Access(0.2), DownloadState()))
        with stream(f"{server.url}/ahead", MB), stream(f"{server.url}/wanted", MB) as wanted:
            assert wanted.read(0, MB) == TAR
            time.sleep(0.1)
    assert [path for path, _ in server.requests] == ["/first", "/wanted"]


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
        monkeypatch.setattr("webloader.storage.web._pools", {})  # the authorities are loaded once
        assert numbers(url) == list(range(40))
