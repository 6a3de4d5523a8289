"""Send HTTP requests through urllib3: pooled connections, the environment's proxies, and redirects."""

from __future__ import annotations

import base64
import logging
import os
import ssl
import threading
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import SplitResult, unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

from urllib3 import BaseHTTPResponse, PoolManager, ProxyManager

from .access import CHUNK, Unreadable
from .server import MOST_REQUESTS
from .urls import is_web, origin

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
