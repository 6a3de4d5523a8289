"""What RFC 9110 lets a server do."""

import gzip
import time
from email.utils import formatdate
from pathlib import Path

import pytest
from answers import MB, NOISE, TAR, numbers, ranged, whole
from helpers import labels
from servers import Scripted, serving

from webloader import ShardError, WebLoader
from webloader.storage.access import Access, DownloadState
from webloader.storage.fetch import fetch
from webloader.storage.remote import retry_after

GZIP = gzip.compress(TAR)
DATE, LATER = "Mon, 05 Jan 2026 10:00:00 GMT", "Mon, 05 Jan 2026 10:00:07 GMT"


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
        assert list(fetch(server.url, 0, Access(), DownloadState())) == []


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


def test_a_redirect_is_followed_once_for_a_shard_and_again_when_it_expires():
    def signed(handler):
        handler.send(403) if len(cdn.requests) == 3 else handler.send_range(NOISE[: 6 * MB])

    with serving(Scripted(signed)) as cdn, serving(Scripted(lambda h: h.send(307, Location=cdn.url))) as front:
        assert b"".join(fetch(front.url, 0, Access(), DownloadState(room=MB))) == NOISE[: 6 * MB]
    assert (len(front.requests), len(cdn.requests)) == (2, 7)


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
