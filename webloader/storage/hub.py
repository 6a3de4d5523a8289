"""Hugging Face's Hub, whose API has a small quota. One call finds a repository's commit, and files come by HTTP."""

from __future__ import annotations

import re
import threading
from contextlib import suppress
from urllib.parse import quote, unquote

from urllib3 import BaseHTTPResponse

from .access import Access, Unreadable
from .connections import Target, get, skip_body
from .drivers import classify, connect
from .remote import Interrupted
from .web import WebObject

_NAME = re.compile(
    r"(?:(?i:hf)://)?(?P<root>(?:(?P<kind>dataset|space|model|kernel|bucket)s/)?(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr/\d+|convert/[\w.-]+)|[^/]+))?)(?P<path>/.*)?"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_API_TIMEOUT = 10.0  # huggingface_hub's own for a look-up

_asking = threading.Lock()  # so that 64 shards that open together make one call


class HubObject(WebObject):
    how_to_log_in = "Check the name, and for a private or gated repository set HF_TOKEN."

    def __init__(self, url: str, access: Access) -> None:
        super().__init__(url, access)
        self._resolving = threading.Lock()

    def _request(self, target: Target, headers: dict[str, str], silence: float) -> tuple[BaseHTTPResponse, Target]:
        """The Hub signs its redirect for the range that was asked, so that is resolved first, once and with none."""
        with self._resolving:
            if (resolved := self._redirected) is None:
                response, resolved = get(target, {}, silence, "HEAD")
                if response.status >= 400:
                    return response, resolved
                skip_body(response)
                self._redirected = resolved
        return get(resolved, headers, silence)

    def target(self) -> Target:
        try:
            name, store = _parse(self.url), connect("hf://", self.access)[0]
            from huggingface_hub.utils import build_hf_headers

            version = "" if name["kind"] == "bucket" else f"/{_commit(name, self.access)}"
            url = f"{store.endpoint}/{_repository(name)}/resolve{version}{quote(name['path'] or '')}"
            return Target(url, build_hf_headers(token=store.token, library_name="webloader"))
        except Exception as error:
            raise classify(error) from None


def pin(urls: list[str], access: Access) -> None:
    """Fix each repository's commit now. A failure is left for the first read, which retries or reports it."""
    named = (name for url in urls if url.startswith("hf://") and (name := _NAME.fullmatch(url)))
    for url in {name["root"]: name.string for name in named}.values():
        with suppress(Unreadable, Interrupted):
            at_commit(url, access)


def at_commit(url: str, access: Access) -> str:
    name = _parse(url)
    if name["kind"] == "bucket":  # these have no history
        return url
    return f"hf://{_repository(name)}@{_commit(name, access)}{name['path'] or ''}"


def as_named(listed: str, url: str) -> str:
    """A file that was listed at a commit, under the revision that `url` names. States record that name."""
    return f"hf://{_parse(url)['root'].removeprefix('models/')}{_parse(listed)['path']}"


def _parse(url: str) -> re.Match[str]:
    if name := _NAME.fullmatch(url):
        return name
    raise Unreadable("it names no repository. Write hf://datasets/owner/name/path.")


def _repository(name: re.Match[str]) -> str:
    return name["root"].partition("@")[0].removeprefix("models/")


def _commit(name: re.Match[str], access: Access) -> str:
    revision = unquote(name["revision"] or "main")
    if _COMMIT.fullmatch(revision):
        return revision
    key = f"{_repository(name)}@{revision}"
    with _asking:
        if key not in access.commits:
            access.commits[key] = _ask(name, revision, access)
        return access.commits[key]


def _ask(name: re.Match[str], revision: str, access: Access) -> str:
    store, _ = connect("hf://", access)
    from huggingface_hub import HfApi

    api = HfApi(endpoint=store.endpoint, token=store.token)
    try:
        info = api.repo_info(
            name["repository"], revision=revision, repo_type=name["kind"], timeout=_API_TIMEOUT, expand=["sha"]
        )
    except Exception as error:
        raise classify(error) from None
    return str(info.sha or quote(revision, safe=""))
