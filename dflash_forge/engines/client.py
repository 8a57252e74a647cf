"""The client for a running engine. It follows no redirect and uses no proxy."""

from __future__ import annotations

import json
import os
import re
import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode, urlsplit

from dflash_forge import __version__
from dflash_forge.core import hub
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.limits import within
from dflash_forge.core.redaction import without_secrets
from dflash_forge.core.sampling import GREEDY, Sampling
from dflash_forge.engines.completion import Completion
from dflash_forge.engines.metrics_page import lacks_counters, part_on, read_counters, read_gauge
from dflash_forge.engines.question import Question
from dflash_forge.engines.release import Release
from dflash_forge.engines.server import (
    NO_PENALTIES,
    SERVERS,
    Counters,
    ServedModels,
    ServerApi,
    count_of,
    integers_of,
    text_of,
)
from dflash_forge.engines.steps import STEP_APIS, Asked

KEY_VARIABLE = "DFLASH_FORGE_API_KEY"
MAX_REPLY_BYTES = 32_000_000
RETRY_PAUSES: tuple[float, ...] = (0.5, 1.0, 2.0, 4.0)  # in seconds; Retry-After may lengthen each
LONGEST_WAIT = 90.0  # over one request's pauses; enough for a limit by the minute
_ENDPOINT = re.compile(r"(/v1(/(chat/)?completions|/models)?|/metrics|/health)?/*$")
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
_JSON = {"Content-Type": "application/json"}
_ABSENT = (404, 405, 501)
_BUSY = (429, 503)
_BAD_REQUEST = (400, 413, 422)
_RUNNING = (None, "loaded", "sleeping")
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
    other_models: tuple[str, ...] = ()  # that it lists, aliases and adapters aside

    @property
    def server(self) -> ServerApi:
        return SERVERS[self.engine]

    def within_reach(self, name: str | None) -> str | None:
        """A hub id, or a folder of a server on this machine. Another's path may differ here."""
        with suppress(ForgeError, OSError, ValueError):
            place = hub.locate(name or "")
            is_local = urlsplit(self.url).hostname in _THIS_MACHINE
            if isinstance(place, hub.Repo) or (is_local and place.is_dir()):
                return name
        return None


class RequestRefused(ForgeError):
    """The server works, but not on this request, such as a prompt that is too long."""


class _Fetched(NamedTuple):
    status: int
    text: str
    headers: Mapping[str, str]
    seconds: float  # of the last try alone

    @property
    def is_delimited(self) -> bool:
        """By a length or by chunks; else a broken connection looks like its end."""
        return "content-length" in self.headers or "transfer-encoding" in self.headers

    @property
    def retry_after(self) -> float:
        """In seconds. A date is held against the server's own clock."""
        from email.utils import parsedate_to_datetime

        asked = self.headers.get("retry-after", "").strip()
        if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", asked):
            return float(asked)
        with suppress(ValueError, OverflowError):
            date = self.headers.get("date")
            now = parsedate_to_datetime(date).timestamp() if date else time.time()
            return max(parsedate_to_datetime(asked).timestamp() - now, 0)
        return 0


class Client:
    """Nothing is sent until `connect` or `identify`, one of which comes before `chat`."""

    def __init__(self, url: str, api_key: str | None = None, timeout: float = 600) -> None:
        """`timeout` is in seconds, for the whole of each try of a request."""
        import httpx  # not at the top, where --help would wait for it

        self.url, self._timeout = _base_url(url), timeout
        self._key = (os.environ.get(KEY_VARIABLE, "") if api_key is None else api_key).strip()
        self._model: str | None = None
        self._api: ServerApi | None = None
        self._other_models: tuple[str, ...] = ()
        self._tool_choice: dict[str, str] = {}
        self._unpinned: tuple[str, ...] = ()
        self._metrics_path, self._had_counters = "/metrics", False
        self._given_up: dict[str, tuple[float, _Fetched]] = {}  # by path: until when, and why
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

    def connect(self, target: str | None = None, model: str | None = None) -> dict[str, Any]:
        """Choose the model to ask: `model`, the one named like `target`, or the first.

        Gives its card. Any server with OpenAI's API will do.
        """
        listed = (_object(self._fetch("/v1/models").text) or {}).get("data")
        cards = [card for card in listed if text_of(card, "id")] if isinstance(listed, list) else []
        # llama-server's router would load a model that is asked for, and may evict another.
        cards.sort(key=lambda card: text_of(card.get("status"), "value") not in _RUNNING)
        named = [card for card in cards if target and target in (card["id"], card.get("root"))]
        chosen = [card for card in cards if card["id"] == model] if model else named or cards
        card: dict[str, Any] = next(iter(chosen), {})
        owners = [each.get("owned_by") for each in cards]
        self._model = model or card.get("id")
        self._other_models = tuple(each["id"] for each in cards if not _are_kin(each, card))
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
        card = self.connect(target, model)
        name = named.engine.name if named else self._engine()
        self._api = api = SERVERS[name]
        info = next(filter(None, map(self._optional_json, api.info_paths)), {})
        path, key = api.version_at
        version = text_of(info, key) or text_of(self._optional_json(path), key)
        version = version and self.redact(version)[:100]
        release = named if named and named.is_named else Release.of_server(name, version)
        served = api.read_info(info)
        served = served._replace(target=served.target or text_of(card, "root"))
        model, others = self._model, tuple(map(self.redact, self._other_models if card else ()))
        return Identity(
            name, release, version, model and self.redact(model), served, self.url, others
        )

    def chat(
        self,
        question: Question,
        sampling: Sampling,
        max_tokens: int,
        *,
        ids: bool = False,
        **extra: Any,
    ) -> Completion:
        """`ids` asks for the token ids too, and `extra` joins the request. Safe in threads."""
        is_seeded = sampling.temperature and sampling.seed is not None
        reply, seconds = self._ask(
            "/v1/chat/completions",
            **question.fields,
            max_tokens=max_tokens,
            **sampling.filters,
            **({"seed": sampling.seed} if is_seeded else {}),
            **(_ASK_FOR_IDS if ids else {}),
            **extra,
        )
        match reply:
            case {"choices": [{"message": dict(message)} as choice, *_]}:
                usage, verbose = reply.get("usage"), reply.get("__verbose")
            case _:
                raise self.not_understood("its chat reply holds no message")
        return Completion.of(
            message,
            seconds=seconds,
            new_tokens=count_of(usage, "completion_tokens"),
            counts=self._api.read_reply(reply) if self._api else None,
            reply_ids=integers_of(choice, "token_ids", "response_token_ids")
            or integers_of(verbose, "tokens"),
            prompt_ids=integers_of(reply, "prompt_token_ids")
            or integers_of(choice, "prompt_token_ids"),
            prompt_text=text_of(verbose, "prompt"),
            prompt_length=count_of(usage, "prompt_tokens"),
        )

    def generate(self, text: str, sampling: Sampling, max_tokens: int) -> Completion | None:
        """The counts for a plain text, where the engine has an endpoint of its own for that."""
        if not (self._api and self._api.native_path):
            return None
        settings = {**self._api.neutral, **sampling.filters, "max_new_tokens": max_tokens}
        path, body = self._api.native_path, {"text": text, "sampling_params": settings}
        status, answer, _, seconds = self._send(path, body)
        reply = (_object(answer) if status == 200 else None) or {}
        tokens = count_of(reply.get("meta_info"), "completion_tokens")
        counts = self._api.read_reply(reply)
        return Completion(text_of(reply, "text") or "", seconds, tokens, counts)

    def stream(self, engine: str, asked: Asked) -> Completion:
        """A greedy reply, as tokens and with its steps."""
        assert self._api
        api, sampler = STEP_APIS[engine], self._api.neutral | GREEDY.filters
        body = api.request(asked, sampler) | {"stream": True}
        if api.path != self._api.native_path:
            body |= self._model_field | self._api.request
        response = self._post(api.path, body)
        lines = (_object(line.removeprefix("data:")) for line in response.text.split("\n"))
        events = list(filter(None, lines))
        if failure := next((each for each in events if each.get("error")), None):
            raise ForgeError(
                "server-error",
                f"{self.url} broke off a reply: {self._said(json.dumps(failure))}",
                "Look at the server's log.",
            )
        if not (events and (stream := api.read(events)).new_tokens):
            raise self.not_understood(f"its stream from {api.path} holds no token ids")
        ids, counts = stream.prompt_ids or asked.ids, self._api.read_reply(events[-1])
        return replace(
            stream, seconds=response.seconds, counts=counts, prompt_ids=ids, prompt_length=len(ids)
        )

    def reusing_prefixes(self) -> Client:
        """One that lets llama.cpp use its cache, even though that can change a greedy reply."""
        other = copy(self)
        other._unpinned = ("cache_prompt",)
        return other

    def prefill(self, tokens: list[int]) -> None:
        """Have the server run these tokens, for what it does on the way."""
        self._ask("/v1/completions", prompt=tokens, max_tokens=1)

    def counters(self) -> Counters | None:
        """The model's; None if it has none. Raises if the page is refused, or always cut off.

        A page that is cut at a line end looks whole, so absence is believed only after several
        reads, and never once the counters have been seen.
        """
        assert self._api
        is_absent = False
        for _ in range(_METRICS_READS):
            try:
                fetched = self._metrics()
            except ForgeError as failure:
                if failure.finding.code != "server-reply-incomplete":
                    raise
                continue
            if self._api.owner not in fetched.text and not fetched.text.startswith("#"):
                return None  # no page, or some other, such as a gateway's
            if not fetched.text.endswith("\n"):
                continue
            if (page := part_on(self._model, fetched.text, self._other_models)) is None:
                raise ForgeError(
                    "no-counters",
                    f"No counters at {self.url}/metrics are labelled as those of "
                    f"{self.redact(self._model or 'one model alone')}.",
                    "Give `dflash-forge probe` a model_name from that page as --model.",
                )
            started = fetched.headers.get("process-start-time-unix")
            if counters := read_counters(page, self._api, started):
                self._had_counters = True
                return counters
            is_absent |= fetched.is_delimited and lacks_counters(page, self._api)
        if is_absent and not self._had_counters:
            return None
        raise ForgeError(
            "server-reply-incomplete",
            f"The page at {self.url}/metrics is cut off, or lacks the engine's counters, so it "
            "cannot show whether the server speculates.",
            f"Give the address of the engine itself, not of a proxy. {self._api.how_to_count}",
        )

    def queued(self) -> float | None:
        """The requests that wait for a place in the batch. None if the server does not tell."""
        assert self._api
        with suppress(ForgeError):
            page = part_on(self._model, self._metrics().text, self._other_models)
            return read_gauge(page or "", self._api, self._api.queue_gauge)
        return None

    def redact(self, text: str) -> str:
        """Servers echo requests in their errors, so their text passes here before it is shown."""
        return str(without_secrets(text, [self._key]))

    def not_understood(self, cause: str) -> ForgeError:
        return ForgeError(
            "server-not-understood",
            f"{self.url} does not answer like vLLM, SGLang or llama.cpp: {cause}.",
            "Give the address of the engine itself, not of a gateway or a web page.",
        )

    def _metrics(self) -> _Fetched:
        try:
            return self._fetch(self._metrics_path)
        except RequestRefused:
            if not self._model or self._metrics_path != "/metrics":
                raise
        # llama-server's router keeps a page for each model, and would load the model to show it.
        query = {"model": self._model, "autoload": "false"}
        self._metrics_path += f"?{urlencode(query, errors='replace', quote_via=quote)}"
        return self._metrics()

    def _engine(self) -> str:
        page = ""
        with suppress(ForgeError):  # naming the engine gets round a page that is refused
            page = "" if self._api else self._fetch("/metrics").text
        for name, api in SERVERS.items():
            if api is self._api or re.search(rf"(?m)^{api.owner}[:_]", page):
                return name
        raise ForgeError(
            "server-not-understood",
            f"Neither /v1/models nor /metrics at {self.url} names vLLM, SGLang or llama.cpp.",
            "Give the engine's own address, or name it: `dflash-forge probe --engine NAME`.",
        )

    def _optional_json(self, path: str) -> dict[str, Any]:
        """Empty if the server gives anything but an object."""
        fetched = self._send(path, None)
        return (_object(fetched.text) if fetched.status == 200 else None) or {}

    @property
    def _model_field(self) -> dict[str, Any]:
        return {"model": self._model} if self._model else {}

    def _ask(self, path: str, **body: Any) -> tuple[dict[str, Any], float]:
        """The reply, and the seconds that it took."""
        pinned = self._api.neutral | self._api.request if self._api else NO_PENALTIES
        pinned = {key: pinned[key] for key in pinned if key not in self._unpinned}
        response = self._post(path, self._model_field | pinned | body)
        if (reply := _object(response.text)) is None:
            raise self.not_understood(f"its reply to {path} is not a JSON object")
        return reply, response.seconds

    def _post(self, path: str, body: dict[str, Any]) -> _Fetched:
        """A vLLM with no parser for tool calls takes tools only with the choice "none".

        It still shows them to the model. SGLang then would not, so that is not tried first.
        """
        if "tools" in body and not self._tool_choice:
            try:
                return self._fetch(path, body)
            except RequestRefused as refusal:
                if "--enable-auto-tool-choice" not in refusal.finding.message:
                    raise
            self._tool_choice = {"tool_choice": "none"}
        return self._fetch(path, body | self._tool_choice if "tools" in body else body)

    def _fetch(self, path: str, body: dict[str, Any] | None = None) -> _Fetched:
        """A refusal is an error, but a page that the server does not have is merely empty."""
        status, text, *_ = response = self._send(path, body)
        if status == 200:
            return response
        if status in _ABSENT and body is None:
            return response._replace(text="")
        if status == 403 and path == self._metrics_path:
            message = f"{self.url} forbids /metrics (HTTP 403), where the counts are kept."
            fix = "Give the address of the engine itself, or let its proxy pass /metrics."
            raise ForgeError("server-unauthorized", message, fix)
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
        said = self._said(text)
        message = f"{self.url} answered {path} with HTTP {status}" + (f": {said}" if said else ".")
        fix = "Look at the server's log."
        if status in _BUSY:
            wait = f"in {response.retry_after:.0f} s" if response.retry_after else "later"
            fix = f"It stayed busy, or is loading the model. Try again {wait}."
        raise (RequestRefused if status in _BAD_REQUEST else ForgeError)(
            "server-error", message, fix
        )

    def _said(self, error: str) -> str:
        match _object(error):
            case {"error": {"message": str(said)}} | {"message": str(said)} | {"error": str(said)}:
                error = said
        return " ".join(self.redact(error).split())[:300]

    def _send(self, path: str, body: dict[str, Any] | None) -> _Fetched:
        """A busy server is asked again. Once that has failed, it gets one try until it answers."""
        pauses, waited = RETRY_PAUSES, 0.0
        if given_up := self._given_up.get(path):
            if time.monotonic() < given_up[0]:
                return given_up[1]
            pauses = ()
        fetched = self._try(path, body)
        for least in pauses:
            pause = max(least, fetched.retry_after) if fetched.status in _BUSY else None
            if pause is None or (waited := waited + pause) > LONGEST_WAIT:
                break
            time.sleep(pause)
            fetched = self._try(path, body)
        if fetched.status in _BUSY:
            self._given_up[path] = time.monotonic() + fetched.retry_after, fetched
        else:
            self._given_up.pop(path, None)
        return fetched

    def _try(self, path: str, body: dict[str, Any] | None) -> _Fetched:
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

        began, content = time.perf_counter(), bytearray()
        # Escaped to ASCII, because a prompt can hold half a surrogate pair.
        method, sent = ("GET", None) if body is None else ("POST", json.dumps(body))
        with self._http.stream(method, self.url + path, content=sent, headers=_JSON) as reply:
            try:
                for piece in reply.iter_raw():
                    content += piece
                    if time.perf_counter() > began + self._timeout:
                        raise TimeoutError
                    if len(content) > MAX_REPLY_BYTES:
                        raise self.not_understood(f"it sent more than {MAX_REPLY_BYTES:,} bytes")
            except (httpx.RemoteProtocolError, httpx.ReadError):
                raise ForgeError(
                    "server-reply-incomplete",
                    f"The reply of {self.url} to {path} is cut off.",
                    "Look at the server's log, and give the engine's own address, not a proxy's.",
                ) from None
        text, seconds = content.decode(errors="replace"), time.perf_counter() - began
        return _Fetched(reply.status_code, text, reply.headers, seconds)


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


def _are_kin(card: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether they are one model: aliases share a root, and an adapter names its parent."""
    first, second = ({text_of(x, key) for key in ("id", "root", "parent")} for x in (card, other))
    return any(first & second)


def _object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
