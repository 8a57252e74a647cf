"""The Hugging Face hub. Tokens, proxies, redirects and downloads are huggingface_hub's.

Its client takes longer to import than a header command takes to run, so nothing loads it until a
request can be sent.
"""

from __future__ import annotations

import json
import math
import os
import posixpath
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from dflash_forge.core import files, limits
from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.core.progress import Progress

TIMEOUT_SECONDS = 15.0
RETRY_WAITS = (0.25, 0.5, 1.0, 2.0, 4.0)  # seconds before each new try
RETRY_SECONDS = 20.0  # no new try starts later than this after the first

# By finding code: what happened, and what to do.
_FAILURES = {
    "download-failed": (
        "{repo} could not be downloaded: {detail}.",
        "Check the network and the free disk space, or run `hf download {repo.id}`.",
    ),
    "hub-disabled": (
        "{repo} has been disabled on the hub, so no token can read it.",
        "See https://huggingface.co/{repo.id} for why, and use another repo or a local copy.",
    ),
    "hub-egress-limit": (
        "The hub refused {repo}: your account has reached its egress (download) limit ({detail}).",
        "Wait for the allowance to renew, raise it in your plan, or give a local path.",
    ),
    "hub-forbidden": (
        "The hub refused access to {repo} ({detail}).",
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
        "Try again in {wait}; logging in (`hf auth login`) raises the limit.",
    ),
    "hub-revision-not-found": (
        "{repo.id} has no revision {revision}.",
        "Check the branch, tag or commit after the @.",
    ),
    "hub-unreachable": (
        "The hub cannot be reached to read {repo}: {detail}.",
        "Check the network, any proxy and HF_ENDPOINT, or give a local path to work offline.",
    ),
}
# The hub gave no file, as opposed to one that is unusable.
ACCESS_FAILURES = tuple(code for code in _FAILURES if code != "download-failed")
# By huggingface_hub's error, and else by the status.
_CODES: dict[str | int, str] = {
    "GatedRepoError": "hub-gated",
    "DisabledRepoError": "hub-disabled",
    "RevisionNotFoundError": "hub-revision-not-found",
    "HFValidationError": "hub-not-found",
    "EgressLimitError": "hub-egress-limit",
    401: "hub-not-found",  # what the hub says of a private repo, and of none
    402: "hub-egress-limit",
    403: "hub-forbidden",
    404: "hub-not-found",
    429: "hub-rate-limited",
}

_NAME = r"\w[\w.-]{0,95}"
_HUB_ID = re.compile(rf"(?:hf://)?({_NAME}/{_NAME})/?(?:@(\S+))?", re.ASCII)
_HUB_URL = re.compile(
    rf"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/({_NAME}/{_NAME})"
    r"(?:/(tree|blob|resolve|raw)/(refs/\w+/[^/?#]+|[^/?#]+)(?:/([^?#]*))?)?/?(?:[?#].*)?",
    re.ASCII,
)
_FILE_SUFFIXES = (".safetensors", ".json", ".gguf", ".pt", ".pth", ".bin", ".ckpt")

Start = tuple[bytes, int | None]  # a file's first bytes, and its size unless a server withheld it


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


def file_url(repo: Repo, name: str) -> str:
    """How one file or folder of a repo is named, so that `locate` finds it again."""
    kind = "blob" if name.lower().endswith(_FILE_SUFFIXES) else "tree"
    revision = quote(repo.revision or "main", safe="")
    return f"https://huggingface.co/{repo.id}/{kind}/{revision}/{quote(name)}"


def is_hub_id(name: str) -> bool:
    with suppress(ForgeError):
        return isinstance(locate(name), Repo)
    return False


def read_file(repo: Repo, name: str, limit: int) -> bytes | None:
    """A whole file, or None if the repo does not have it."""
    found = _get_file(repo, name, limit + 1, {})
    if found and len(found[0]) > limit:
        raise files.too_large(f"{repo}/{name}", limit)
    return found[0] if found else None


def read_start(repo: Repo, name: str, count: int) -> Start | None:
    """None if the repo does not have the file.

    A server that ignores Range sends the whole file; the connection closes after `count` bytes.
    """
    headers = {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
    return _get_file(repo, name, count, headers)


def list_files(repo: Repo) -> list[str]:
    """The repo's file names; none if the server keeps no listing, as some mirrors do not."""
    _check_online(repo)
    from huggingface_hub import constants

    revision = f"/revision/{quote(repo.revision, safe='')}" if repo.revision else ""
    url = f"{constants.ENDPOINT}/api/models/{repo.id}{revision}"
    try:
        listing, _ = _get(url, limits.LARGE_JSON_BYTES, {})
        return [str(each["rfilename"]) for each in json.loads(listing)["siblings"]]
    except (LookupError, RecursionError, TypeError, ValueError):
        return []
    except Exception as failure:
        if _is_transient(failure):
            raise _explained(repo, failure) from None
        return []


def known_files(repo: Repo, wanted: str = "") -> list[str]:
    """Those in the hub cache, if the hub does not list them and one has `wanted` in its name."""
    try:
        return list_files(repo)
    except ForgeError:
        if (cached := cached_files(repo)) and wanted.lower() in " ".join(cached).lower():
            return cached
        raise


def download(repo: Repo, wanted: list[str], unwanted: list[str], progress: Progress) -> Path:
    """The files that match these patterns, into the usual cache. Gives the snapshot's folder."""
    # snapshot_download turns to the cache in silence if the hub does not answer, so ask it first.
    read_start(repo, "config.json", 1)
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        """Draws nothing, and passes the bytes written on to `progress`."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self.reports = kwargs.get("unit") == "B" and "transfer" not in kwargs.get("name", "")
            super().__init__(*args, **{**kwargs, "disable": True})

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if self.reports and n:
                progress(f"Downloading {repo}", int(self.n), int(self.total or 0))

    try:
        snapshot = snapshot_download(
            repo.id,
            revision=repo.revision,
            allow_patterns=wanted,
            ignore_patterns=unwanted,
            tqdm_class=Bar,
        )
    except Exception as failure:  # the HTTP library, and so its errors, differ between releases
        raise _explained(repo, failure, "download-failed") from None
    return Path(snapshot)


def dataset_file(repo: Repo, name: str) -> Path:
    """In the usual cache. The hub is asked only for a file that is not there yet."""
    from huggingface_hub import hf_hub_download, hf_hub_url, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(repo.id, name, repo_type="dataset"), str):
        return Path(cached)
    _check_online(repo)
    try:
        _get(hf_hub_url(repo.id, name, repo_type="dataset"), 1, {})  # the download hides causes
        return Path(hf_hub_download(repo.id, name, repo_type="dataset"))
    except Exception as failure:  # the HTTP library, and so its errors, differ between releases
        raise _explained(repo, failure) from None


def cached_snapshot(repo: Repo) -> Path:
    """Where the cache would hold it, by its documented layout. The folder need not exist."""
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, "models--" + repo.id.replace("/", "--"))
    revision = repo.revision or "main"
    with suppress(OSError, ValueError):  # a commit has no ref
        revision = (folder / "refs" / revision).read_text().strip()
    return folder / "snapshots" / revision


def cached_files(repo: Repo) -> list[str]:
    folder = cached_snapshot(repo)
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def cached_file(repo: Repo, name: str) -> Path | None:
    path = cached_snapshot(repo) / name
    return path if os.path.isfile(path) else None  # noqa: PTH113  Path.is_file raises on a long name


def fall_back(repo: Repo, names: Sequence[str], failure: ForgeError) -> tuple[Path, Finding]:
    """The first of a drafter's files that is cached, and a notice of that. Else `failure` again."""
    cached = next(filter(None, (cached_file(repo, name) for name in names)), None)
    if not cached or failure.finding.code not in _FAILURES:
        raise failure
    return cached, cache_notice(repo, cached, failure)


def cache_notice(repo: Repo, cached: Path, failure: ForgeError) -> Finding:
    message = f"The hub cache's copy of {repo} was used, and may be out of date: {cached.parent}."
    if failure.finding.code == "hub-offline":
        return info("drafter-not-live", f"{message} HF_HUB_OFFLINE is set.")
    return warning("drafter-not-live", f"{message} {failure.finding.message}", failure.finding.fix)


def unreachable(repo: Repo, cause: str) -> ForgeError:
    return _failure("hub-unreachable", repo, cause)


def _failure(code: str, repo: Repo, detail: str = "", seconds: int = 0) -> ForgeError:
    wait = f"{seconds} seconds" if seconds else "a few minutes"
    parts = {"repo": repo, "revision": repo.revision or "main", "detail": detail, "wait": wait}
    return ForgeError(code, *(text.format(**parts) for text in _FAILURES[code]))


def _explained(repo: Repo, failure: Exception, otherwise: str = "hub-unreachable") -> ForgeError:
    """The failure's own text is not shown: that of a header error would hold the token."""
    kind, status = type(failure).__name__, _status(failure)
    code = _CODES.get(kind) or _CODES.get(status, "hub-unreachable" if status else otherwise)
    detail = f"HTTP {status}" if status else getattr(failure, "strerror", None) or kind
    said = getattr(failure, "server_message", None) or ""
    if "Invalid credentials" in said:
        code = "hub-forbidden"
    elif code == "hub-egress-limit":  # the hub says when the allowance renews
        detail = said[:300] or detail
    return _failure(code, repo, detail, _requested_wait(failure))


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


def _get_file(repo: Repo, name: str, count: int, headers: dict[str, str]) -> Start | None:
    _check_online(repo)
    from huggingface_hub import errors, hf_hub_url

    try:
        return _get(hf_hub_url(repo.id, name, revision=repo.revision), count, headers)
    except Exception as failure:  # the HTTP library, and so its errors, differ between releases
        is_about_repo = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError)
        if _status(failure) == 404 and not isinstance(failure, is_about_repo):
            return None
        if _status(failure) == 416:  # an empty file has no first byte
            return b"", 0
        raise _explained(repo, failure) from None


def _get(url: str, count: int, headers: dict[str, str]) -> Start:
    """huggingface_hub's own retries would wait out a rate limit, for minutes."""
    deadline, waits = time.monotonic() + RETRY_SECONDS, iter(RETRY_WAITS)
    while True:
        try:
            return _get_once(url, count, headers)
        except Exception as failure:
            wait = max(next(waits, math.inf), _requested_wait(failure))
            if not _is_transient(failure) or time.monotonic() + wait > deadline:
                raise
        time.sleep(wait)


def _get_once(url: str, count: int, headers: dict[str, str]) -> Start:
    """At most `count` bytes of the body."""
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore

    headers = {**build_hf_headers(library_name="dflash-forge"), **headers}
    data, deadline = bytearray(), time.monotonic() + 20 * TIMEOUT_SECONDS
    with get_session().stream(
        "GET", url, headers=headers, timeout=TIMEOUT_SECONDS, follow_redirects=True
    ) as response:
        hf_raise_for_status(response)
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) >= count:
                break
            if time.monotonic() > deadline:
                raise TimeoutError
    size_header = "content-range" if response.status_code == 206 else "content-length"
    size = response.headers.get(size_header, "").rpartition("/")[2]
    return bytes(data[:count]), int(size) if size.isdecimal() else None


def _status(failure: Exception) -> int:
    """0 if the server gave no answer."""
    return getattr(getattr(failure, "response", None), "status_code", 0)


def _is_transient(failure: Exception) -> bool:
    return _status(failure) in (0, 408, 429, 500, 502, 503, 504)


def _requested_wait(failure: Any) -> int:
    """In seconds. Every reply has a RateLimit header, which counts only once nothing remains."""
    headers = failure.response.headers if _status(failure) else {}
    reset = re.search(r"\br=0; ?t=([0-9]{1,9})", headers.get("ratelimit", ""))
    seconds = reset[1] if reset and _status(failure) == 429 else headers.get("retry-after", "")
    return int(seconds) if re.fullmatch("[0-9]{1,9}", seconds) else 0
