"""Read ranges over HTTP, and judge by RFC 9110 whether each answer continues the ones before."""

from __future__ import annotations

import base64
import logging
import os
import re
import ssl
import threading
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from functools import lru_cache, partial
from http.client import HTTPException, IncompleteRead, InvalidURL
from itertools import chain
from typing import Any, NamedTuple
from urllib.parse import SplitResult, unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

from urllib3 import BaseHTTPResponse, PoolManager, ProxyManager
from urllib3.exceptions import HTTPError

from .access import CHUNK, Access, NotFound, Unreadable, is_web, origin, signature_expiry
from .compression import inflate
from .places import Changed, Range
from .readahead import Chunks
from .remote import MOST_REQUESTS, Interrupted, RemoteObject, causes, raise_any_shortage, retry_after

_FIRST_SILENCE = 20.0  # after this, a new connection is a better bet than more waiting
_CONTENT_RANGE = re.compile(r"bytes (?:(\d{1,20})-\d+|\*)/(?:(\d{1,20})|\*)", re.IGNORECASE)
_CODINGS = {"gzip": "gzip", "x-gzip": "gzip", "zstd": "zstd"}
_UNREADABLE_CODINGS = ("br", "deflate", "compress")  # any other word, such as S3's aws-chunked, changes no byte


class WebObject(RemoteObject):
    how_to_log_in = "Check the signature, or pass storage_options={'headers': {...}}."

    def __init__(self, url: str, access: Access) -> None:
        super().__init__(url, access)
        self._silence = min(_FIRST_SILENCE, access.timeout / 5)  # how long to wait on one connection
        self._redirected: Target | None = None  # later ranges go straight there, for as long as that works
        self._coding: str | None = None  # of the bytes passed on so far
        self._only_whole = False
        self._closed_at: int | None = None  # where a body that had no stated end was seen to stop

    def target(self) -> Target:
        headers = {} if self.access.is_stranger(self.url) else self.access.storage_options.get("headers", {})
        return Target(self.url, headers)

    def attempt(self, part: Range) -> Chunks:
        redirected = self._redirected
        target, before, silence = redirected or self.target(), part.offset, self._silence
        self.access.meter.add("requests")
        try:
            response, source = self._request(target, self._headers(part), silence)
            try:
                yield from self._answer(response, part, source, may_have_expired=redirected is not None)
            finally:
                release(response)
        except (Interrupted, HTTPError, HTTPException, OSError, ValueError) as error:
            self._redirected = None
            failure = error if isinstance(error, Interrupted) else self._failure(error, silence)
            if isinstance(failure, Interrupted) and part.offset == before:
                close_idle(target.url)
            raise failure from None

    def _request(self, target: Target, headers: dict[str, str], silence: float) -> tuple[BaseHTTPResponse, Target]:
        return get(target, headers, silence)

    def _headers(self, part: Range) -> dict[str, str]:
        last = "" if part.end is None else part.end - 1
        extent = {} if self._only_whole else {"Range": f"bytes={part.offset}-{last}"}
        return extent | ({"Connection": "close"} if self.server.crowded else {})

    def _answer(self, response: BaseHTTPResponse, part: Range, source: Target, *, may_have_expired: bool) -> Chunks:
        if response.status in (200, 203, 206):
            self._redirected = source if source.url != self.url else None
            yield from self._content(response, part)
            return
        skip_body(response)
        if response.status == 416:
            self._past_the_end(response, part)
        elif response.status in (408, 429) or response.status >= 500 or may_have_expired:
            raise Interrupted(f"HTTP {response.status}", retry_after(response.headers))
        else:
            kind = NotFound if response.status in (404, 410) else Unreadable
            raise kind(f"HTTP {response.status}. {self._remedy(response.status)}")

    def _past_the_end(self, response: BaseHTTPResponse, part: Range) -> None:
        size = _extent(response)[1]
        if self._coding is None:  # nothing has been read: it is empty, or shorter than when a state was saved
            self.met(size)
        elif self.size is not None or size not in (None, part.offset):
            raise Changed()
        self.size = min(part.offset, part.offset if size is None else size)

    def _content(self, response: BaseHTTPResponse, part: Range) -> Chunks:
        whole = response.status != 206
        position, size = (0, response.length_remaining) if whole else _extent(response)
        tag, date = response.headers.get("ETag", "").removeprefix("W/"), response.headers.get("Last-Modified")
        # A connection that is cut within the headers looks as if they had ended. Only a body shows that they are whole.
        self.server.answered = True
        if not (first := response.read1(CHUNK)) and size != 0:
            if not whole:
                raise Interrupted("the body ended early")
            tag, date = "", None
        if position is None or position > part.offset:
            raise Unreadable("the server answered with a range that was not asked for.")
        body: Iterator[bytes] = chain([first], iter(partial(response.read1, CHUNK), b""))
        if coding := self._coding_to_undo(response, part):
            body, size, tag = inflate(body, coding), None, tag.replace(f"-{coding}", "")
        self.met(size, tag=tag, date=date)
        self._note_ranges(response, part)
        if whole and part.offset == self._closed_at and not (size or tag or date):
            self.size = part.offset  # nothing could show that a second body has the same bytes as the first
        while self.missing(part) and not part.transfer.stop.is_set() and (chunk := next(body, b"")):
            skipped, position = part.offset - position, position + len(chunk)
            if skipped < len(chunk):
                yield chunk[skipped : int(min(len(chunk), skipped + self.missing(part)))]
            elif part.failures <= 1:  # being sent the same bytes over and over is no progress
                part.transfer.alive()
        if self.size is None and self.missing(part):
            self._ended(response, part, position)

    def _coding_to_undo(self, response: BaseHTTPResponse, part: Range) -> str:
        """Compressed content is passed on as it is, since ranges count its bytes. Only a change needs care."""
        names = re.findall(r"[\w-]+", response.headers.get("Content-Encoding", "").lower())
        if unreadable := [name for name in names if name in _UNREADABLE_CODINGS]:
            raise Unreadable(f"it is sent with Content-Encoding: {unreadable[0]}. Serve it as it is, or with gzip.")
        coding = next((_CODINGS[name] for name in names if name in _CODINGS), "")
        if self._coding is None:
            self._coding = "" if part.offset else coding
        if coding == self._coding:
            return ""
        if response.status == 206 or self._coding:
            self._only_whole = True
            raise Interrupted("its Content-Encoding changed", 0.0)
        return coding

    def _note_ranges(self, response: BaseHTTPResponse, part: Range) -> None:
        if response.status == 206:
            self.serves_ranges = True
        elif not self.serves_ranges:
            part.end = None
            self.server.ignores_ranges |= part.offset > 0 or response.headers.get("Accept-Ranges") == "none"

    def _ended(self, response: BaseHTTPResponse, part: Range, position: int) -> None:
        """A body that ends by closing its connection may have been cut, so the rest is asked for once more."""
        chunked = "chunked" in response.headers.get("Transfer-Encoding", "").lower()
        if response.status != 206 and (chunked or position == self._closed_at):
            if position < part.offset:
                raise Changed()
            self.size = position
        elif position == part.offset:
            self._closed_at = position

    def _failure(self, error: Exception, silence: float) -> Exception:
        raise_any_shortage(error)
        *_, cause = causes(error)
        if isinstance(cause, ssl.SSLCertVerificationError):
            return Unreadable(f"{cause.verify_message}. Point SSL_CERT_FILE at the right authority.")
        if isinstance(error, InvalidURL | ValueError):
            # The library's message would quote the offending text, which may be a secret.
            return Unreadable("the URL, a header or the proxy is malformed. Check them.")
        if isinstance(cause, TimeoutError):
            self._silence = 2 * silence  # the server may be slow, not gone
        return Interrupted("the body ended early" if isinstance(cause, IncompleteRead) else cause)

    def _remedy(self, status: int) -> str:
        if status in (400, 401, 403) and (expiry := signature_expiry(self.url)) and expiry < datetime.now(UTC):
            return (
                f"Its signature expired on {expiry:%Y-%m-%d at %H:%M} UTC. Sign it again, for as long as the job runs."
            )
        if status in (401, 403) and self.access.is_stranger(self.url) and "headers" in self.access.storage_options:
            return "Only a remote manifest names this host, so it got no headers. Download the manifest, and pass that."
        if status in (401, 403):
            return self.how_to_log_in
        if status == 404 and "*" in urlsplit(self.url).path:
            return "A web server cannot be searched with *: write a range, such as {000..099}."
        return "Check the URL." if status == 404 else "Check the URL and the server."


def _extent(response: BaseHTTPResponse) -> tuple[int | None, int | None]:
    """The offset of the body's first byte and the object's size, as far as Content-Range tells them."""
    match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", "").strip())
    first, size = (None if number is None else int(number) for number in (match.groups() if match else (None, None)))
    return first, size


# Send HTTP requests through urllib3: pooled connections, the environment's proxies, and redirects.

_MOST_REDIRECTS = 10
_PROXY_VARIABLES = "http_proxy https_proxy no_proxy HTTP_PROXY HTTPS_PROXY NO_PROXY".split()

_pools: dict[str, PoolManager] = {}  # by proxy
_pools_lock = threading.Lock()
os.register_at_fork(before=_pools_lock.acquire, after_in_parent=_pools_lock.release, after_in_child=_pools_lock.release)
os.register_at_fork(after_in_child=_pools.clear)  # a child must not talk on its parent's sockets

# urllib3 logs each URL with its signature. Its records are dropped in our threads, and left alone in the program's.
_thread = threading.local()
for _logger in "urllib3.connectionpool", "urllib3.connection":
    logging.getLogger(_logger).addFilter(lambda _: not hasattr(_thread, "is_ours"))


class Target(NamedTuple):
    url: str
    private_headers: Mapping[str, str]  # these may hold secrets, so they never go to another origin


def get(
    target: Target, headers: Mapping[str, str], timeout: float, method: str = "GET"
) -> tuple[BaseHTTPResponse, Target]:
    """The answer, with its body unread, and where it came from. Call this in a thread of webloader's own.

    HEAD stops at a redirect to another origin, whose address may be signed for GET alone, and gives that address.
    """
    _thread.is_ours = True
    for _ in range(_MOST_REDIRECTS + 1):
        response = _send(method, target, headers, timeout)
        if not (location := response.get_redirect_location()):
            return response, target
        skip_body(response)
        url = urljoin(target.url, location)
        if not is_web(url):
            raise Unreadable("the server redirects to something other than HTTP. Check the URL.")
        stays = origin(url) == origin(target.url)
        target = Target(url, target.private_headers if stays else {})
        if method == "HEAD" and not stays:
            return response, target
    raise Unreadable(f"the server redirects more than {_MOST_REDIRECTS} times. Check the URL.")


def skip_body(response: BaseHTTPResponse) -> None:
    """A short body is read, which keeps its connection fit for the next request."""
    if response.length_remaining is not None and response.length_remaining < CHUNK:
        response.drain_conn()
    release(response)


def release(response: BaseHTTPResponse) -> None:
    response.close()  # a connection whose body was read to the end is back in its pool already, and stays open
    response.release_conn()


def close_idle(url: str) -> None:
    """A server that limits connections counts the idle ones too."""
    pools = _pools_for(urlsplit(url))
    pool = pools.connection_from_url(url)
    pools.clear()
    pool.close()


def _send(method: str, target: Target, headers: Mapping[str, str], timeout: float) -> BaseHTTPResponse:
    parts = urlsplit(target.url)
    sent = {"User-Agent": "webloader", **target.private_headers, **_login(parts, "Authorization"), **headers}
    response = _pools_for(parts).urlopen(
        method,
        _without_login(parts),
        headers={name.title(): value for name, value in sent.items()},
        timeout=timeout,
        retries=False,
        redirect=False,
        preload_content=False,
        decode_content=False,
    )
    if headers.get("Connection") == "close":
        _retire(response.connection)
    return response


def _retire(connection: Any) -> None:
    """Keep a socket from serving another request. urllib3 does so only if the server says that it will close too."""
    if connection and connection.sock:
        connection.sock.close()  # it stays open for as long as the response reads from it
        connection.sock = None


def _pools_for(parts: SplitResult) -> PoolManager:
    proxy = _proxy_for(parts.scheme, parts.netloc.rpartition("@")[2], tuple(map(os.environ.get, _PROXY_VARIABLES)))
    with _pools_lock:
        if proxy not in _pools:
            _pools[proxy] = _new_pools(proxy)
        return _pools[proxy]


@lru_cache(256)
def _proxy_for(scheme: str, host: str, variables: object) -> str:
    """Finding it reads the whole environment, which takes as long as a request."""
    proxy = getproxies().get(scheme, "")
    return "" if not proxy or proxy_bypass(host) else proxy


def _new_pools(proxy: str) -> PoolManager:
    # With one context, the authorities are loaded once. That takes tens of milliseconds.
    options: dict[str, Any] = {"maxsize": MOST_REQUESTS, "ssl_context": ssl.create_default_context()}
    if not proxy:
        return PoolManager(**options)
    parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    return ProxyManager(_without_login(parts), proxy_headers=_login(parts, "Proxy-Authorization"), **options)


def _login(parts: SplitResult, header: str) -> dict[str, str]:
    if parts.username is None:
        return {}
    pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
    return {header: "Basic " + base64.b64encode(pair.encode()).decode()}


def _without_login(parts: SplitResult) -> str:
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment="").geturl()
