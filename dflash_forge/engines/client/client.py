"""HTTP to one server and no other: no redirect is followed, and no proxy is used."""

from __future__ import annotations

import json
import os
import re
import ssl
import time
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from dflash_forge import __version__
from dflash_forge.core.deadline import within
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.redaction import without_secrets

KEY_VARIABLE = "DFLASH_FORGE_API_KEY"
MAX_REPLY_BYTES = 32_000_000
_ENDPOINT = re.compile(r"(/v1(/(chat/)?completions|/models)?|/metrics|/health)?/*$")
_JSON = {"Content-Type": "application/json"}
_ABSENT = (404, 405, 501)


class Page(NamedTuple):
    status: int
    text: str
    is_delimited: bool  # by a length or by chunks; else a broken connection looks like its end


class Client:
    def __init__(self, url: str, *, api_key: str | None, timeout: float) -> None:
        import httpx  # not at the top, where --help would wait for it

        self.url = _base_url(url)
        self._key, self._timeout = (api_key or "").strip(), timeout
        if not re.fullmatch(r"[ -~]*", self._key):
            raise ForgeError(
                "api-key-invalid",
                "The API key holds a line break or a character outside ASCII.",
                "Copy the key again.",
            )
        # A compressed reply could unpack to far more than the limit.
        headers = {"User-Agent": f"dflash-forge/{__version__}", "Accept-Encoding": "identity"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        certificates = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self.url.startswith("https:"):
            certificates.load_default_certs()  # the system's, where a company's own are kept
        self._http = httpx.Client(
            headers=headers,
            timeout=timeout,
            trust_env=False,
            verify=certificates,
            limits=httpx.Limits(max_keepalive_connections=0),  # so nothing is left to close
        )

    @classmethod
    def with_key_from_environment(cls, url: str, timeout: float) -> Client:
        return cls(url, api_key=os.environ.get(KEY_VARIABLE), timeout=timeout)

    def get_page(self, path: str) -> Page | None:
        """None if the server does not offer it."""
        page = self._exchange("GET", path, None)
        return None if page.status in _ABSENT else self._checked(path, page)

    def get_text(self, path: str) -> str | None:
        return page.text if (page := self.get_page(path)) else None

    def get_optional_json(self, path: str) -> dict[str, Any]:
        """The object at `path`; empty if the server gives anything else."""
        status, text, _ = self._exchange("GET", path, None)
        return (_object(text) if status == 200 else None) or {}

    def get_json(self, path: str) -> dict[str, Any]:
        """The object at `path`; empty if there is none. A refusal is an error."""
        return _object(self.get_text(path) or "") or {}

    def post_json(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        text = self._checked(path, self._exchange("POST", path, body)).text
        if (reply := _object(text)) is None:
            raise self.not_understood(f"its reply to {path} is not a JSON object")
        return reply

    def post_optional_json(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        status, text, _ = self._exchange("POST", path, body)
        return (_object(text) if status == 200 else None) or {}

    def not_understood(self, cause: str) -> ForgeError:
        return ForgeError(
            "server-not-understood",
            f"{self.url} does not answer like vLLM, SGLang or llama.cpp: {cause}.",
            "Give the address of the engine itself, not of a gateway or a web page.",
        )

    def _cut_off(self, path: str) -> ForgeError:
        return ForgeError(
            "server-reply-incomplete",
            f"The reply of {self.url} to {path} is cut off.",
            "Look at the server's log, and give the address of the engine itself, not of a proxy.",
        )

    def redact(self, text: str) -> str:
        """Servers echo requests in their errors, so their text passes here before it is shown."""
        return str(without_secrets(text, [self._key]))

    def _exchange(self, method: str, path: str, body: dict[str, Any] | None) -> Page:
        import httpx

        try:
            return within(self._timeout, lambda: self._request(method, path, body))
        except (TimeoutError, httpx.TimeoutException):
            raise ForgeError(
                "server-timeout",
                f"{self.url} did not answer {path} within {self._timeout:g} seconds.",
                "Wait until the server is idle, or lower --max-new-tokens; "
                "`dflash-forge probe` also has --timeout.",
            ) from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as problem:
            cause = str(problem).rstrip(".") or type(problem).__name__
            raise ForgeError(
                "server-unreachable",
                f"Cannot talk to {self.url}: {self.redact(cause).strip()[:200]}.",
                "Check the scheme, host and port, and that the server has finished starting.",
            ) from None

    def _request(self, method: str, path: str, body: dict[str, Any] | None) -> Page:
        import httpx

        deadline, content = time.monotonic() + self._timeout, bytearray()
        # Escaped to ASCII, because a prompt can hold half a surrogate pair.
        sent = None if body is None else json.dumps(body)
        with self._http.stream(method, self.url + path, content=sent, headers=_JSON) as reply:
            try:
                for piece in reply.iter_raw():
                    content += piece
                    if time.monotonic() > deadline:
                        raise TimeoutError
                    if len(content) > MAX_REPLY_BYTES:
                        raise self.not_understood(f"it sent more than {MAX_REPLY_BYTES:,} bytes")
            except (httpx.RemoteProtocolError, httpx.ReadError):
                raise self._cut_off(path) from None
            is_delimited = "content-length" in reply.headers or "transfer-encoding" in reply.headers
            return Page(reply.status_code, content.decode(errors="replace"), is_delimited)

    def _checked(self, path: str, page: Page) -> Page:
        status, text, _ = page
        if status == 200:
            return page
        if status in (401, 403):
            raise ForgeError(
                "server-unauthorized",
                f"{self.url} " + ("refused the API key." if self._key else "wants an API key."),
                f"Put the server's key in {KEY_VARIABLE}.",
            )
        if 300 <= status < 400:
            raise ForgeError(
                "server-redirect",
                f"{self.url} redirects {path} (HTTP {status}), and no redirect is followed.",
                "Give the final address; often that is https:// in place of http://.",
            )
        said = " ".join(self.redact(_error_text(text)).split())[:300]
        raise ForgeError(
            "server-error",
            f"{self.url} answered {path} with HTTP {status}" + (f": {said}" if said else "."),
            "Wait for the model to load." if status == 503 else "Look at the server's log.",
        )


def _base_url(url: str) -> str:
    """The address without the endpoint that people paste with it."""
    url = url.strip()
    # The address is not repeated in these messages: it may hold a secret.
    fix = f"Give it like http://localhost:8000, with any key in {KEY_VARIABLE}."
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        host, port = parts.hostname, parts.port
    except ValueError:
        raise ForgeError("url-invalid", "The URL's host or port is malformed.", fix) from None
    if "@" in url or parts.query:
        raise ForgeError("url-invalid", "The URL may not hold a user name or a query.", fix)
    if parts.scheme not in ("http", "https") or not host or port == 0 or " " in host:
        raise ForgeError("url-invalid", "The URL is not an http or https address.", fix)
    prefix = quote(_ENDPOINT.sub("", parts.path, count=1), safe="/%:", errors="replace")
    return f"{parts.scheme}://{parts.netloc}{prefix}"


def _object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _error_text(text: str) -> str:
    match _object(text):
        case {"error": {"message": str(said)}} | {"message": str(said)} | {"error": str(said)}:
            return said
    return text
