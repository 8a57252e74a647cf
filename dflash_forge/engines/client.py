"""The client for a running engine. It follows no redirect and uses no proxy."""

from __future__ import annotations

import json
import os
import re
import ssl
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from dflash_forge import __version__
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.limits import within
from dflash_forge.core.redaction import without_secrets
from dflash_forge.core.sampling import Sampling
from dflash_forge.engines.release import Release
from dflash_forge.engines.server import (
    SERVERS,
    Counters,
    Counts,
    ServedModels,
    ServerApi,
    count_of,
    lacks_counters,
    read_counters,
    text_of,
)

KEY_VARIABLE = "DFLASH_FORGE_API_KEY"
MAX_REPLY_BYTES = 32_000_000
_ENDPOINT = re.compile(r"(/v1(/(chat/)?completions|/models)?|/metrics|/health)?/*$")
_JSON = {"Content-Type": "application/json"}
_ABSENT = (404, 405, 501)
_METRICS_READS = 3
# The first is for vLLM and SGLang, the others for llama.cpp. Each ignores what it does not know.
_ASK_FOR_IDS = {"return_token_ids": True, "return_tokens": True, "verbose": True}


@dataclass(frozen=True)
class Identity:
    """What answers at an address."""

    engine: str
    release: Release  # at an unknown version where neither the user nor the server names one
    version: str | None  # in the server's own words
    model: str | None
    served: ServedModels
    url: str

    @property
    def server(self) -> ServerApi:
        return SERVERS[self.engine]


@dataclass(frozen=True)
class Completion:
    """One reply. None is what the server does not tell."""

    text: str
    seconds: float
    new_tokens: int | None
    counts: Counts | None
    reasoning: str = ""  # what the server's parser took out of the text
    reply_ids: list[int] | None = None
    prompt_ids: list[int] | None = None
    prompt_text: str | None = None  # after the server's own chat template
    prompt_length: int | None = None


class _Fetched(NamedTuple):
    status: int
    text: str
    is_delimited: bool  # by a length or by chunks; else a broken connection looks like its end


class Client:
    """Nothing is sent until `connect` or `identify`, one of which comes before `chat`."""

    def __init__(self, url: str, api_key: str | None = None, timeout: float = 600) -> None:
        """`timeout` is in seconds, for the whole of each request."""
        import httpx  # not at the top, where --help would wait for it

        self.url, self._timeout = _base_url(url), timeout
        self._key = (os.environ.get(KEY_VARIABLE, "") if api_key is None else api_key).strip()
        self._model: str | None = None
        self._api: ServerApi | None = None
        self._had_counters = False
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

    def connect(self, target: str | None = None) -> dict[str, Any]:
        """Choose the model to ask: the one named like `target`, or the first. Gives its card.

        Any server with OpenAI's API will do.
        """
        listed = (_object(self._fetch("/v1/models").text) or {}).get("data")
        cards = [card for card in listed if text_of(card, "id")] if isinstance(listed, list) else []
        named = [card for card in cards if target and target in (card["id"], card.get("root"))]
        card: dict[str, Any] = next(iter(named or cards), {})
        owners = [each.get("owned_by") for each in cards]
        self._model = card.get("id")
        self._api = next((api for api in SERVERS.values() if api.owner in owners), None)
        return card

    def identify(
        self, engine: str | None = None, model: str | None = None, target: str | None = None
    ) -> Identity:
        """Connect, and find out which engine it is. `engine` and `model` overrule the server."""
        named = None if engine is None else Release.parse(engine)
        if named and named.engine.name not in SERVERS:
            message = f"{named.engine.name} has no server."
            raise ForgeError("engine-unknown", message, f"Use {', '.join(SERVERS)}.")
        card = self.connect(target)
        name = named.engine.name if named else self._engine()
        self._api, self._model = api, model = SERVERS[name], model or self._model
        info = next(filter(None, map(self._optional_json, api.info_paths)), {})
        path, key = api.version_at
        version = text_of(info, key) or text_of(self._optional_json(path), key)
        version = version and self.redact(version)[:100]
        release = named if named and named.is_named else Release.of_server(name, version)
        served = api.read_info(info)
        served = served._replace(target=served.target or text_of(card, "root"))
        return Identity(name, release, version, model and self.redact(model), served, self.url)

    def chat(
        self,
        messages: Sequence[Mapping[str, str]],
        sampling: Sampling,
        max_tokens: int,
        thinking: bool = False,
        *,
        ids: bool = False,
        **extra: Any,
    ) -> Completion:
        """`ids` asks for the token ids too, and `extra` joins the request. Safe in threads."""
        is_seeded = sampling.temperature and sampling.seed is not None
        began = time.perf_counter()
        reply = self._ask(
            "/v1/chat/completions",
            messages=list(messages),
            max_tokens=max_tokens,
            chat_template_kwargs={"enable_thinking": thinking},
            **sampling.filters,
            **({"seed": sampling.seed} if is_seeded else {}),
            **(_ASK_FOR_IDS if ids else {}),
            **extra,
        )
        seconds = time.perf_counter() - began
        match reply:
            case {"choices": [{"message": dict(message)} as choice, *_]}:
                usage, verbose = reply.get("usage"), reply.get("__verbose")
            case _:
                raise self.not_understood("its chat reply holds no message")
        return Completion(
            text=text_of(message, "content") or "",
            seconds=seconds,
            new_tokens=count_of(usage, "completion_tokens"),
            counts=self._api.read_reply(reply) if self._api else None,
            reasoning=text_of(message, "reasoning_content") or text_of(message, "reasoning") or "",
            reply_ids=_ids(choice, "token_ids", "response_token_ids") or _ids(verbose, "tokens"),
            prompt_ids=_ids(reply, "prompt_token_ids") or _ids(choice, "prompt_token_ids"),
            prompt_text=text_of(verbose, "prompt"),
            prompt_length=count_of(usage, "prompt_tokens"),
        )

    def generate(self, text: str, sampling: Sampling, max_tokens: int) -> Completion | None:
        """The counts for a plain text, where the engine has an endpoint of its own for that."""
        if not (self._api and self._api.native_path):
            return None
        body = {"text": text, "sampling_params": {**sampling.filters, "max_new_tokens": max_tokens}}
        began = time.perf_counter()
        reply = self._optional_json(self._api.native_path, body)
        tokens = count_of(reply.get("meta_info"), "completion_tokens")
        return Completion("", time.perf_counter() - began, tokens, self._api.read_reply(reply))

    def prefill(self, tokens: list[int]) -> None:
        """Have the server run these tokens, for what it does on the way."""
        self._ask("/v1/completions", prompt=tokens, max_tokens=1)

    def counters(self) -> Counters | None:
        """None if the server has none. Raises if the page is cut off each time that it is read.

        A page that is cut at a line end looks whole, so absence is believed only after several
        reads, and never once the counters have been seen.
        """
        assert self._api
        is_absent = False
        for _ in range(_METRICS_READS):
            try:
                _, page, is_delimited = self._fetch("/metrics")
            except ForgeError as failure:
                if failure.finding.code != "server-reply-incomplete":
                    raise
                continue
            if self._api.owner not in page and not page.startswith("#"):
                return None  # no page, or some other, such as a gateway's
            if not page.endswith("\n"):
                continue
            if counters := read_counters(page, self._api):
                self._had_counters = True
                return counters
            is_absent |= is_delimited and lacks_counters(page, self._api)
        if is_absent and not self._had_counters:
            return None
        raise ForgeError(
            "server-reply-incomplete",
            f"The page at {self.url}/metrics is cut off, or lacks the engine's counters, so it "
            "cannot show whether the server speculates.",
            f"Give the address of the engine itself, not of a proxy. {self._api.how_to_count}",
        )

    def redact(self, text: str) -> str:
        """Servers echo requests in their errors, so their text passes here before it is shown."""
        return str(without_secrets(text, [self._key]))

    def not_understood(self, cause: str) -> ForgeError:
        return ForgeError(
            "server-not-understood",
            f"{self.url} does not answer like vLLM, SGLang or llama.cpp: {cause}.",
            "Give the address of the engine itself, not of a gateway or a web page.",
        )

    def _engine(self) -> str:
        page = "" if self._api else self._fetch("/metrics").text
        for name, api in SERVERS.items():
            if api is self._api or re.search(rf"(?m)^{api.owner}[:_]", page):
                return name
        raise ForgeError(
            "server-not-understood",
            f"Neither /v1/models nor /metrics at {self.url} names vLLM, SGLang or llama.cpp.",
            "Give the engine's own address, or name it: `dflash-forge probe --engine NAME`.",
        )

    def _optional_json(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """Empty if the server gives anything but an object."""
        status, text, _ = self._send(path, body)
        return (_object(text) if status == 200 else None) or {}

    def _ask(self, path: str, **body: Any) -> dict[str, Any]:
        model = {"model": self._model} if self._model else {}
        response = self._fetch(path, model | (self._api.request if self._api else {}) | body)
        if (reply := _object(response.text)) is None:
            raise self.not_understood(f"its reply to {path} is not a JSON object")
        return reply

    def _fetch(self, path: str, body: dict[str, Any] | None = None) -> _Fetched:
        """A refusal is an error, but a page that the server does not have is merely empty."""
        status, text, _ = response = self._send(path, body)
        if status == 200:
            return response
        if status in _ABSENT and body is None:
            return response._replace(text="")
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
        match _object(text):
            case {"error": {"message": str(said)}} | {"message": str(said)} | {"error": str(said)}:
                text = said
        said = " ".join(self.redact(text).split())[:300]
        raise ForgeError(
            "server-error",
            f"{self.url} answered {path} with HTTP {status}" + (f": {said}" if said else "."),
            "Wait for the model to load." if status == 503 else "Look at the server's log.",
        )

    def _send(self, path: str, body: dict[str, Any] | None) -> _Fetched:
        import httpx

        try:
            return within(self._timeout, lambda: self._request(path, body))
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

    def _request(self, path: str, body: dict[str, Any] | None) -> _Fetched:
        import httpx

        deadline, content = time.monotonic() + self._timeout, bytearray()
        # Escaped to ASCII, because a prompt can hold half a surrogate pair.
        method, sent = ("GET", None) if body is None else ("POST", json.dumps(body))
        with self._http.stream(method, self.url + path, content=sent, headers=_JSON) as reply:
            try:
                for piece in reply.iter_raw():
                    content += piece
                    if time.monotonic() > deadline:
                        raise TimeoutError
                    if len(content) > MAX_REPLY_BYTES:
                        raise self.not_understood(f"it sent more than {MAX_REPLY_BYTES:,} bytes")
            except (httpx.RemoteProtocolError, httpx.ReadError):
                raise ForgeError(
                    "server-reply-incomplete",
                    f"The reply of {self.url} to {path} is cut off.",
                    "Look at the server's log, and give the engine's own address, not a proxy's.",
                ) from None
            is_delimited = "content-length" in reply.headers or "transfer-encoding" in reply.headers
            return _Fetched(reply.status_code, content.decode(errors="replace"), is_delimited)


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


def _ids(source: Any, *keys: str) -> list[int] | None:
    found = (source.get(key) for key in keys) if isinstance(source, dict) else ()
    lists = (each for each in found if isinstance(each, list) and each)
    return next((each for each in lists if all(type(token) is int for token in each)), None)


def _object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
