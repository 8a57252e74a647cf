"""Small reads from the Hugging Face hub. Tokens, proxies and redirects are huggingface_hub's."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from dflash_forge.findings import ForgeError
from dflash_forge.io import files

TIMEOUT_SECONDS = 15.0
# The hub gave no file, as opposed to a file that is unusable.
ACCESS_FAILURES = (
    *("hub-forbidden", "hub-gated", "hub-not-found", "hub-offline", "hub-rate-limited"),
    *("hub-revision-not-found", "hub-unreachable"),
)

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


def read_file(repo: Repo, name: str, limit: int) -> bytes | None:
    """A whole file, or None if the repo does not have it."""
    with _request(repo, name, {}) as response:
        if response is None:
            return None
        data = _take(response, limit + 1)
    if len(data) > limit:
        raise files.too_large(f"{repo}/{name}", limit)
    return data


def read_start(repo: Repo, name: str, count: int) -> tuple[bytes, int | None] | None:
    """The first bytes of a file and its whole size, or None if the repo does not have it.

    A server that ignores Range sends the whole file; the connection closes after `count` bytes.
    """
    headers = {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
    with _request(repo, name, headers) as response:
        if response is None:
            return None
        if response.status_code == 416:
            return b"", 0
        size_header = "content-range" if response.status_code == 206 else "content-length"
        size = response.headers.get(size_header, "").rpartition("/")[2]
        return _take(response, count), int(size) if size.isdecimal() else None


def list_files(repo: Repo) -> list[str]:
    """The repo's file names; none if the server keeps no listing, as some mirrors do not."""
    from huggingface_hub import HfApi

    try:
        model = HfApi().model_info(repo.id, revision=repo.revision, timeout=TIMEOUT_SECONDS)
    except Exception:  # the listing is only a fallback; the caller reports what it lacks
        return []
    return [sibling.rfilename for sibling in model.siblings or ()]


def cached_file(repo: Repo, name: str) -> Path | None:
    """By the cache's documented layout: the library's own look-up is slow to import."""
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, "models--" + repo.id.replace("/", "--"))
    revision = repo.revision or "main"
    with suppress(OSError, ValueError):  # a commit has no ref
        revision = (folder / "refs" / revision).read_text().strip()
    path = folder / "snapshots" / revision / name
    return path if os.path.isfile(path) else None  # noqa: PTH113  Path.is_file raises on a long name


def check_online(repo: Repo) -> None:
    """Fail at once where no request could succeed, before any HTTP library is loaded."""
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        raise ForgeError(
            "hub-offline",
            f"{repo} is not on this machine, and HF_HUB_OFFLINE forbids asking the hub.",
            "Unset HF_HUB_OFFLINE, or give a local path.",
        )
    if any(name.lower().endswith("_proxy") for name in os.environ):
        return
    import socket

    try:
        socket.getaddrinfo(urlsplit(constants.ENDPOINT).hostname, None)
    except (OSError, ValueError):
        raise unreachable(repo, "its address does not resolve") from None


def unreachable(repo: Repo, cause: str) -> ForgeError:
    return ForgeError(
        "hub-unreachable",
        f"The hub cannot be reached to read {repo}: {cause}.",
        "Check the network, any proxy and HF_ENDPOINT, or give a local path to work offline.",
    )


@contextmanager
def _request(repo: Repo, name: str, headers: dict[str, str]) -> Iterator[Any]:
    check_online(repo)
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    try:
        url = hf_hub_url(repo.id, name, revision=repo.revision)
    except ValueError:
        raise _not_found(repo) from None
    try:
        with get_session().stream(
            "GET",
            url,
            headers={**build_hf_headers(library_name="dflash-forge"), **headers},
            timeout=TIMEOUT_SECONDS,
            follow_redirects=True,
        ) as response:
            reason = response.headers.get("x-error-code")
            if response.status_code == 404 and reason in (None, "EntryNotFound"):
                yield None
            elif response.status_code in (200, 206, 416):
                yield response
            else:
                raise _refusal(repo, response.status_code, response.headers)
    except ForgeError:
        raise
    except Exception as failure:  # the HTTP library, and so its errors, differ between releases
        # Only the type is shown: the text of a header error would hold the token.
        raise unreachable(repo, type(failure).__name__) from None


def _take(response: Any, count: int) -> bytes:
    data = bytearray()
    deadline = time.monotonic() + 20 * TIMEOUT_SECONDS
    for chunk in response.iter_bytes():
        data += chunk
        if len(data) >= count:
            break
        if time.monotonic() > deadline:
            raise TimeoutError
    return bytes(data[:count])


def _refusal(repo: Repo, status: int, headers: Mapping[str, str]) -> ForgeError:
    reason = headers.get("x-error-code")
    if reason == "GatedRepo":
        return ForgeError(
            "hub-gated",
            f"{repo} is gated, and your token, if any, has no access to it.",
            f"Request access at https://huggingface.co/{repo.id}, "
            "then run `hf auth login` or set HF_TOKEN.",
        )
    if reason == "RevisionNotFound":
        return ForgeError(
            "hub-revision-not-found",
            f"{repo.id} has no revision {repo.revision or 'main'}.",
            "Check the branch, tag or commit after the @.",
        )
    if status == 403 or "Invalid credentials" in headers.get("x-error-message", ""):
        return ForgeError(
            "hub-forbidden",
            f"The hub refused access to {repo} (HTTP {status}).",
            "Check that your token is valid and may read this repo (`hf auth login`).",
        )
    if status in (401, 404):
        return _not_found(repo)
    if status == 429:
        wait = re.search(
            r"(?:^|\bt=)(\d+)", headers.get("retry-after", headers.get("ratelimit", ""))
        )
        return ForgeError(
            "hub-rate-limited",
            f"The hub's rate limit stopped the request for {repo}.",
            f"Try again in {f'{wait[1]} seconds' if wait else 'a few minutes'}; "
            "logging in (`hf auth login`) raises the limit.",
        )
    return unreachable(repo, f"it answered HTTP {status}")


def _not_found(repo: Repo) -> ForgeError:
    return ForgeError(
        "hub-not-found",
        f"{repo} was not found, as a path or on the hub (a private repo looks the same).",
        "Check the spelling; for a private repo, run `hf auth login` or set HF_TOKEN.",
    )
