"""Small reads from the Hugging Face hub. Tokens, proxies and redirects are huggingface_hub's."""

from __future__ import annotations

import json
import os
import posixpath
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from dflash_forge.core import files, limits
from dflash_forge.core.findings import Finding, ForgeError, info, warning

TIMEOUT_SECONDS = 15.0
RETRY_WAITS = (0.25, 0.5, 1.0, 2.0, 4.0)  # seconds before each new try
RETRY_SECONDS = 20.0  # no new try starts later than this after the first

# By finding code: what happened, and what to do.
_FAILURES = {
    "hub-disabled": (
        "{repo} has been disabled on the hub, so no token can read it.",
        "See https://huggingface.co/{repo.id} for why, and use another repo or a local copy.",
    ),
    "hub-egress-limit": (
        "The hub refused {repo}: your account has reached its egress (download) limit. {detail}",
        "Wait for the allowance to renew, raise it in your plan, or give a local path.",
    ),
    "hub-forbidden": (
        "The hub refused access to {repo} (HTTP {detail}).",
        "Check that your token is valid and may read this repo (`hf auth login`).",
    ),
    "hub-gated": (
        "{repo} is gated, and your token, if any, has no access to it.",
        "Request access at https://huggingface.co/{repo.id}, "
        "then run `hf auth login` or set HF_TOKEN.",
    ),
    "hub-not-found": (
        "{repo} was not found, as a path or on the hub (a private repo looks the same).",
        "Check the spelling; for a private repo, run `hf auth login` or set HF_TOKEN.",
    ),
    "hub-offline": (
        "{repo} is not on this machine, and HF_HUB_OFFLINE forbids asking the hub.",
        "Unset HF_HUB_OFFLINE, or give a local path.",
    ),
    "hub-rate-limited": (
        "The hub's rate limit stopped the request for {repo}.",
        "Try again in {detail}; logging in (`hf auth login`) raises the limit.",
    ),
    "hub-revision-not-found": (
        "{repo.id} has no revision {detail}.",
        "Check the branch, tag or commit after the @.",
    ),
    "hub-unreachable": (
        "The hub cannot be reached to read {repo}: {detail}.",
        "Check the network, any proxy and HF_ENDPOINT, or give a local path to work offline.",
    ),
}
ACCESS_FAILURES = tuple(_FAILURES)  # the hub gave no file, as opposed to one that is unusable

_TRANSIENT = (408, 429, 500, 502, 503, 504)
_NAME = r"\w[\w.-]{0,95}"
_HUB_ID = re.compile(rf"(?:hf://)?({_NAME}/{_NAME})/?(?:@(\S+))?", re.ASCII)
_HUB_URL = re.compile(
    rf"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/({_NAME}/{_NAME})"
    r"(?:/(tree|blob|resolve|raw)/(refs/\w+/[^/?#]+|[^/?#]+)(?:/([^?#]*))?)?/?(?:[?#].*)?",
    re.ASCII,
)
_FILE_SUFFIXES = (".safetensors", ".json", ".gguf", ".pt", ".pth", ".bin", ".ckpt")


@dataclass(frozen=True)
class Repo:
    id: str
    revision: str | None = None
    path: str = ""  # the file or folder that a pasted URL points to

    @property
    def folder(self) -> str:
        """A file is known by its suffix: a folder's name can have a dot too, as in v1.5."""
        is_file = self.path.lower().endswith(_FILE_SUFFIXES)
        return posixpath.dirname(self.path) if is_file else self.path

    def __str__(self) -> str:
        return f"{self.id}@{self.revision}" if self.revision else self.id


class _Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    data: bytes


def locate(source: files.PathLike) -> Path | Repo:
    """A path if one exists under that name, else the hub id or hub URL that it spells."""
    path = files.as_path(source)
    text = os.fspath(source).strip()
    if not text:
        raise ForgeError("file-not-found", "An empty path was given.", "Name a file or a hub id.")
    if files.occupied(path):
        return path
    if isinstance(source, str):
        if url := _HUB_URL.fullmatch(text):
            revision = unquote(url[3]) if url[3] not in (None, "main") else None
            return Repo(url[1], revision, unquote(url[4] or "").strip("/"))
        if (name := _HUB_ID.fullmatch(text)) and not name[1].endswith(_FILE_SUFFIXES):
            return Repo(name[1], name[2])
    raise ForgeError(
        "file-not-found",
        f"{os.fspath(source)} does not exist, and is not a hub id.",
        "Give a path, or a hub id such as org/name or org/name@revision.",
    )


def read_file(repo: Repo, name: str, limit: int) -> bytes | None:
    """A whole file, or None if the repo does not have it."""
    reply = _get_file(repo, name, limit + 1, {})
    if reply and len(reply.data) > limit:
        raise files.too_large(f"{repo}/{name}", limit)
    return reply.data if reply else None


def read_start(repo: Repo, name: str, count: int) -> tuple[bytes, int | None] | None:
    """The first bytes of a file and its whole size, or None if the repo does not have it.

    A server that ignores Range sends the whole file; the connection closes after `count` bytes.
    """
    headers = {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
    if (reply := _get_file(repo, name, count, headers)) is None:
        return None
    if reply.status == 416:
        return b"", 0
    size_header = "content-range" if reply.status == 206 else "content-length"
    size = reply.headers.get(size_header, "").rpartition("/")[2]
    return reply.data, int(size) if size.isdecimal() else None


def list_files(repo: Repo) -> list[str]:
    """The repo's file names; none if the server keeps no listing, as some mirrors do not."""
    from huggingface_hub import constants

    _check_online(repo)
    url = f"{constants.ENDPOINT}/api/models/{repo.id}"
    if repo.revision:
        url += f"/revision/{quote(repo.revision, safe='')}"
    reply = _get(repo, url, limits.LARGE_JSON_BYTES, {})
    if reply.status in _TRANSIENT:
        raise refusal(repo, reply.status, reply.headers)
    try:
        return [str(each["rfilename"]) for each in json.loads(reply.data)["siblings"]]
    except (LookupError, RecursionError, TypeError, ValueError):
        return []


def cached_file(repo: Repo, name: str) -> Path | None:
    """By the cache's documented layout: the library's own look-up is slow to import."""
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, "models--" + repo.id.replace("/", "--"))
    revision = repo.revision or "main"
    with suppress(OSError, ValueError):  # a commit has no ref
        revision = (folder / "refs" / revision).read_text().strip()
    path = folder / "snapshots" / revision / name
    return path if os.path.isfile(path) else None  # noqa: PTH113  Path.is_file raises on a long name


def cache_notice(repo: Repo, cached: Path, failure: ForgeError) -> Finding:
    """For a drafter that was read from the cache because the hub did not serve it."""
    message = f"The hub cache's copy of {repo} was used, and may be out of date: {cached.parent}."
    if failure.finding.code == "hub-offline":
        return info("drafter-not-live", f"{message} HF_HUB_OFFLINE is set.")
    return warning("drafter-not-live", f"{message} {failure.finding.message}", failure.finding.fix)


def refusal(repo: Repo, status: int, headers: Mapping[str, str]) -> ForgeError:
    reason, said = headers.get("x-error-code"), headers.get("x-error-message", "")
    if reason == "GatedRepo":
        return _failure("hub-gated", repo)
    if reason == "RevisionNotFound":
        return _failure("hub-revision-not-found", repo, repo.revision or "main")
    if reason == "EgressLimitReached" or status == 402:
        return _failure("hub-egress-limit", repo, said[:300])
    if said == "Access to this resource is disabled.":
        return _failure("hub-disabled", repo)
    if status == 403 or "Invalid credentials" in said:
        return _failure("hub-forbidden", repo, status)
    if status in (401, 404):
        return _failure("hub-not-found", repo)
    if status == 429:
        wait = _requested_wait(status, headers)
        return _failure("hub-rate-limited", repo, f"{wait} seconds" if wait else "a few minutes")
    return unreachable(repo, f"it answered HTTP {status}")


def unreachable(repo: Repo, cause: str) -> ForgeError:
    return _failure("hub-unreachable", repo, cause)


def _failure(code: str, repo: Repo, detail: object = "") -> ForgeError:
    message, fix = (text.format(repo=repo, detail=detail).strip() for text in _FAILURES[code])
    return ForgeError(code, message, fix)


def _check_online(repo: Repo) -> None:
    """Fail at once where no request could succeed, before any HTTP library is loaded."""
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        raise _failure("hub-offline", repo)
    if any(name.lower().endswith("_proxy") for name in os.environ):
        return
    import socket

    try:
        socket.getaddrinfo(urlsplit(constants.ENDPOINT).hostname, None)
    except (OSError, ValueError):
        raise unreachable(repo, "its address does not resolve") from None


def _get_file(repo: Repo, name: str, count: int, headers: dict[str, str]) -> _Response | None:
    _check_online(repo)
    from huggingface_hub import hf_hub_url

    try:
        url = hf_hub_url(repo.id, name, revision=repo.revision)
    except ValueError:
        raise _failure("hub-not-found", repo) from None
    reply = _get(repo, url, count, headers)
    if reply.status == 404 and reply.headers.get("x-error-code") in (None, "EntryNotFound"):
        return None
    if reply.status not in (200, 206, 416):
        raise refusal(repo, reply.status, reply.headers)
    return reply


def _get(repo: Repo, url: str, count: int, headers: dict[str, str]) -> _Response:
    """Retries what huggingface_hub does, whose own loop waits out a rate limit for minutes."""
    deadline = time.monotonic() + RETRY_SECONDS
    for wait in RETRY_WAITS:
        try:
            reply = _get_once(repo, url, count, headers)
        except ForgeError:
            if time.monotonic() + wait > deadline:
                raise
        else:
            wait = max(wait, _requested_wait(reply.status, reply.headers))
            if reply.status not in _TRANSIENT or time.monotonic() + wait > deadline:
                return reply
        time.sleep(wait)
    return _get_once(repo, url, count, headers)


def _get_once(repo: Repo, url: str, count: int, headers: dict[str, str]) -> _Response:
    """At most `count` bytes of the body."""
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    data, deadline = bytearray(), time.monotonic() + 20 * TIMEOUT_SECONDS
    try:
        with get_session().stream(
            "GET",
            url,
            headers={**build_hf_headers(library_name="dflash-forge"), **headers},
            timeout=TIMEOUT_SECONDS,
            follow_redirects=True,
        ) as response:
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= count:
                    break
                if time.monotonic() > deadline:
                    raise TimeoutError
            return _Response(response.status_code, response.headers, bytes(data[:count]))
    except Exception as failure:  # the HTTP library, and so its errors, differ between releases
        # Only the type is shown: the text of a header error would hold the token.
        raise unreachable(repo, type(failure).__name__) from None


def _requested_wait(status: int, headers: Mapping[str, str]) -> int:
    """In seconds. Every reply has a RateLimit header, which counts only once nothing remains."""
    reset = re.search(r"\br=0; ?t=([0-9]{1,9})", headers.get("ratelimit", ""))
    if status == 429 and reset:
        return int(reset[1])
    after = headers.get("retry-after", "")
    return int(after) if re.fullmatch("[0-9]{1,9}", after) else 0
