"""Read over HTTP. The standard library's client is used because it never logs a URL."""

from __future__ import annotations

import base64
import re
import ssl
import string
from collections.abc import Iterator
from functools import cache
from http.client import HTTPException, HTTPResponse, InvalidURL
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit
from urllib.request import HTTPRedirectHandler, HTTPSHandler, Request, build_opener

from .access import CHUNK, Unreadable
from .retry import Download, Interrupted, changed

_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+|\*)")
_CREDENTIALS = "Check the signature, or pass storage_options={'headers': {...}}."
_REMEDIES = {401: _CREDENTIALS, 403: _CREDENTIALS, 404: "Check the URL."}


def read_web(job: Download) -> Iterator[bytes]:
    try:
        with _open(job) as response:
            surplus = job.offset - _examine(response, job)
            while not job.transfer.stop.is_set() and (chunk := response.read1(CHUNK)):
                if surplus < len(chunk):
                    yield chunk[surplus:]
                surplus = max(surplus - len(chunk), 0)
                job.transfer.alive()
    except HTTPError as answer:
        with answer:
            raise _refusal(answer) from None
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "reason", None) or error
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise Unreadable(f"{cause.verify_message}. Point SSL_CERT_FILE at the right authority.") from None
        if isinstance(error, InvalidURL | ValueError):
            # The library's message would quote the offending text, which may be a secret.
            raise Unreadable("the URL or a header is malformed. Check urls and storage_options.") from None
        if isinstance(cause, TimeoutError):
            job.silence *= 2  # the server may be slow, not gone
        raise Interrupted(cause) from None


def _open(job: Download) -> HTTPResponse:
    parts = urlsplit(job.url)
    headers = dict(job.access.storage_options.get("headers", {}))
    if parts.username is not None:
        pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers["Authorization"] = "Basic " + base64.b64encode(pair.encode()).decode()
    if job.offset:
        headers["Range"] = f"bytes={job.offset}-"
    address = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    request = Request(quote(address, safe=string.punctuation), headers={"User-Agent": "webloader", **headers})
    opener = build_opener(_Redirects, HTTPSHandler(context=_tls()))
    response: HTTPResponse = opener.open(request, timeout=job.silence)
    return response


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()  # loading the authorities takes tens of milliseconds


class _Redirects(HTTPRedirectHandler):
    """The user's headers follow a redirect only within the same origin."""

    def redirect_request(self, req: Request, *args: Any, **kwargs: Any) -> Request | None:
        new = super().redirect_request(req, *args, **kwargs)
        if new is not None and (new.type, new.host) != urlsplit(req.full_url)[:2]:
            new.headers = {name: new.headers[name] for name in ("Range", "User-agent") if name in new.headers}
        return new


def _examine(response: HTTPResponse, job: Download) -> int:
    """Return the offset of the body's first byte: zero when the server ignores Range."""
    first, size = 0, response.length
    if response.status == 206:
        match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if not match or int(match[1]) > job.offset:
            raise Unreadable("the server answered with a range that was not asked for.")
        first, size = int(match[1]), None if match[2] == "*" else int(match[2])
    job.met(size, response.headers.get("ETag") or response.headers.get("Last-Modified"))
    return first


def _refusal(answer: HTTPError) -> Exception:
    if answer.code in (408, 429) or answer.code >= 500:
        wait = answer.headers.get("Retry-After", "")
        return Interrupted(f"HTTP {answer.code}", float(wait) if wait.isdecimal() else 0.0)
    if answer.code == 416:
        return changed()
    if answer.code == 404 and "*" in urlsplit(answer.url).path:
        return Unreadable("HTTP 404. A web server cannot be searched with *: write a range, such as {000..099}.")
    return Unreadable(f"HTTP {answer.code}. {_REMEDIES.get(answer.code, 'Check the URL and the server.')}")
