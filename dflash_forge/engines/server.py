"""Each engine's HTTP API: how a running server describes itself, and how it counts drafts."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, NamedTuple

LARGEST_COUNT = 2**53
MOST_ROUNDING = 0.01  # of an increase
_MOST_POSITIONS = 1024
# A server's own default would change even a greedy reply.
NO_PENALTIES = {"presence_penalty": 0.0, "frequency_penalty": 0.0}


@dataclass(frozen=True)
class Counts:
    """Speculation over some requests. `reached[j]` steps accepted draft position j + 1."""

    steps: int
    accepted: int
    drafted: int
    reached: tuple[int, ...] = ()  # empty where the engine does not say
    estimated: bool = False  # worked out from token counts, because the engine gives no steps
    past_end: int = 0  # drafts that the engine accepted after the reply had ended

    @classmethod
    def pooled(cls, parts: Sequence[Counts]) -> Counts:
        """Positions are kept only if every part has them."""
        positions = zip_longest(*(part.reached for part in parts), fillvalue=0)
        return cls(
            steps=sum(part.steps for part in parts),
            accepted=sum(part.accepted for part in parts),
            drafted=sum(part.drafted for part in parts),
            reached=tuple(map(sum, positions)) if all(p.reached for p in parts if p.steps) else (),
            estimated=any(part.estimated for part in parts),
            past_end=sum(part.past_end for part in parts),
        )

    def within(self, tokens: int) -> Counts:
        """Of one reply, without what its last step accepted past the limit or the stop token.

        No counter says which step was the last, so the positions come off the longest one.
        """
        extra = 1 + self.steps + self.accepted - tokens  # the prefill gives the first token
        longest = sum(map(bool, self.reached))
        if not 0 < extra <= longest:
            return self
        reached = (n - (longest - extra <= at < longest) for at, n in enumerate(self.reached))
        return replace(self, accepted=self.accepted - extra, reached=tuple(reached), past_end=extra)


class Rounding(NamedTuple):
    """The most by which each figure can be off."""

    steps: float = 0
    accepted: float = 0
    drafted: float = 0
    tokens: float = 0


@dataclass(frozen=True)
class Counters:
    """Totals over one model's requests on one server, data-parallel engines included."""

    counts: Counts
    tokens: int | None  # generated, by speculation or not
    requests: int | None = None  # finished
    process: Hashable = None  # differs after a restart and between replicas, if the page tells
    rounding: Rounding = Rounding()  # noqa: RUF009  it is immutable
    is_derived: bool = False  # accepted and drafted were worked out, and so may fall

    def since(self, earlier: Counters) -> Counters | None:
        """The increase. None unless both can be reads of one process."""
        now, then = self.counts, earlier.counts
        reached = tuple(a - b for a, b in zip_longest(now.reached, then.reached, fillvalue=0))
        steps, accepted = now.steps - then.steps, now.accepted - then.accepted
        drafted = now.drafted - then.drafted
        if self.is_derived:
            accepted, drafted = max(accepted, 0), steps * now.drafted // max(now.steps, 1)
        tokens = None if self.tokens is None else self.tokens - (earlier.tokens or 0)
        requests = None if self.requests is None else self.requests - (earlier.requests or 0)
        least = min(steps, accepted, drafted, *reached, tokens or 0, requests or 0)
        if self.process != earlier.process or least < 0:
            return None
        rounding = Rounding(*map(sum, zip(self.rounding, earlier.rounding, strict=True)))
        counts = Counts(steps, accepted, drafted, reached)
        return replace(self, counts=counts, tokens=tokens, requests=requests, rounding=rounding)

    @property
    def is_precise(self) -> bool:
        """Of an increase: whether it is so large that rounding hardly moves it."""
        counts = self.counts
        committed = counts.steps + counts.accepted
        sizes = counts.steps, committed, counts.drafted, self.tokens or 0
        return all(a <= MOST_ROUNDING * b for a, b in zip(self.rounding, sizes, strict=True))


class ServedModels(NamedTuple):
    """What a server says that it runs. Paths are those of its own machine."""

    method: str | None = None  # of speculation, in lower case
    drafter: str | None = None
    target: str | None = None

    @property
    def may_be_dflash(self) -> bool:
        return self.method in (None, "dflash", "dspark")


@dataclass(frozen=True)
class ServerApi:
    owner: str  # `owned_by` in /v1/models, and the prefix of its Prometheus metrics
    version_at: tuple[str, str]  # path and key
    read_reply: Callable[[dict[str, Any]], Counts | None]
    token_counter: str  # of generated tokens
    queue_gauge: str  # of requests that wait for a place in the batch
    neutral: dict[str, float]  # turns off the penalties and samplers that Sampling does not have
    request: dict[str, Any]  # further fields for a chat request
    how_to_enable: str
    count_flag: str  # the setting for the number of drafts
    count_offset: int  # what that setting holds beyond the number of drafts
    likely_causes: tuple[str, ...]  # of a good drafter doing badly in this engine
    logged_rate: str  # how its log shows accepted / drafted; a format string
    how_to_count: str  # makes /metrics hold the counters
    info_paths: tuple[str, ...] = ()  # pages that may describe it, tried in turn
    read_info: Callable[[dict[str, Any]], ServedModels] = lambda info: ServedModels()
    # Of steps, tokens and finished requests, where no counter gives the accepted drafts.
    request_counters: tuple[str, ...] = ()
    start_metric: str | None = None  # keeps one value for as long as the process lives
    digits: int | None = None  # to which the totals are rounded
    native_path: str | None = None  # an endpoint that reports counts where chat replies do not


def text_of(source: Any, key: str) -> str | None:
    value = source.get(key) if isinstance(source, dict) else None
    return value if isinstance(value, str) and value else None


def count_of(source: Any, *keys: str) -> int | None:
    """The first of `keys` under which a server's reply holds a plausible count."""
    values = (source.get(key) for key in keys) if isinstance(source, dict) else ()
    return next(filter(_is_count, values), None)


def integers_of(source: Any, *keys: str) -> list[int] | None:
    """The first of `keys` that holds some, such as token ids."""
    found = (source.get(key) for key in keys) if isinstance(source, dict) else ()
    lists = (each for each in found if isinstance(each, list) and each)
    return next((each for each in lists if all(type(item) is int for item in each)), None)


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < LARGEST_COUNT


def _from_histogram(histogram: Any, drafted: int | None) -> Counts | None:
    """`histogram[j]` steps accepted exactly j drafts."""
    is_list = isinstance(histogram, list) and 0 < len(histogram) <= _MOST_POSITIONS
    if not (is_list and all(map(_is_count, histogram))):
        return None
    steps = sum(histogram)
    width = max(len(histogram) - 1, min((drafted or 0) // max(steps, 1), _MOST_POSITIONS))
    reached = tuple(sum(histogram[position + 1 :]) for position in range(width))
    return Counts(steps, sum(reached), drafted or steps * width, reached)


def _vllm_counts(reply: dict[str, Any]) -> Counts | None:
    """Replies carry counts only if the server was started with per-request metrics."""
    match reply:
        case {"metrics": {"speculative_decoding": {"acceptance_histogram": histogram} as stats}}:
            return _from_histogram(histogram, count_of(stats, "num_draft_tokens"))
    return None


def _vllm_models(info: dict[str, Any]) -> ServedModels:
    """The config comes as its repr."""
    config = text_of(info, "vllm_config") or ""
    target = re.match(r"model='([^']+)'", config)
    spec = re.search(r"SpeculativeConfig\(method='([^']+)', model=(?:'([^']+)')?", config)
    method, drafter = spec.groups() if spec else (None, None)
    return ServedModels(method, drafter, target[1] if target else None)


_VLLM = ServerApi(
    owner="vllm",
    version_at=("/version", "version"),
    read_reply=_vllm_counts,
    token_counter="generation_tokens_total",
    queue_gauge="num_requests_waiting",
    neutral={**NO_PENALTIES, "repetition_penalty": 1.0},
    request={},
    how_to_enable="Start it with --speculative-config, and without --disable-log-stats.",
    count_flag="num_speculative_tokens",
    count_offset=0,
    likely_causes=(),
    logged_rate="Avg Draft acceptance rate: {:.1%}",
    how_to_count="Start it with --speculative-config, and without --disable-log-stats.",
    info_paths=("/server_info",),  # only with VLLM_SERVER_DEV_MODE=1
    read_info=_vllm_models,
    start_metric="spec_decode_num_drafts_created",  # not with several API server processes
)


def _sglang_counts(reply: dict[str, Any]) -> Counts | None:
    """Its own spec_accept_length is not used: that counts the prefill's token too."""
    match reply:
        case (
            {"choices": [{"meta_info": {"spec_verify_ct": _} as stats}, *_]}
            | {"sglext": {"spec_tokens_details": dict(stats)}}
            | {"meta_info": dict(stats)}
        ):
            return _sglang_stats(stats)
    return None


def _sglang_stats(stats: Any) -> Counts | None:
    """The second name of each pair is that of the 0.5 releases."""
    drafted = count_of(stats, "spec_num_proposed_drafts", "spec_proposed_drafts")
    histogram = stats.get("spec_correct_drafts_histogram") or stats.get("spec_accept_histogram")
    if counts := _from_histogram(histogram, drafted):
        return counts
    steps = count_of(stats, "spec_verify_ct")
    accepted = count_of(stats, "spec_num_correct_drafts", "spec_accepted_drafts")
    return Counts(steps, accepted, drafted or 0) if steps and accepted is not None else None


def _sglang_models(info: dict[str, Any]) -> ServedModels:
    method = text_of(info, "speculative_algorithm")
    drafter = text_of(info, "speculative_draft_model_path")
    revision = text_of(info, "speculative_draft_model_revision")
    if drafter and revision not in (None, "main") and not drafter.startswith(("/", ".")):
        drafter += f"@{revision}"
    return ServedModels(method and method.lower(), drafter, text_of(info, "model_path"))


_SGLANG = ServerApi(
    owner="sglang",
    version_at=("/server_info", "version"),
    read_reply=_sglang_counts,
    token_counter="generation_tokens_total",
    queue_gauge="num_queue_reqs",
    neutral={**NO_PENALTIES, "repetition_penalty": 1.0},
    request={"return_meta_info": True, "return_spec_tokens_details": True},
    how_to_enable="Start it with --speculative-algorithm DFLASH and a draft model.",
    count_flag="--speculative-num-draft-tokens",
    count_offset=1,
    likely_causes=(
        "without mask_token_id it adds a new <|MASK|> token and drafts with that",
        "it skips tensors that the config has no place for, an own embed_tokens or d2t too",
    ),
    native_path="/generate",
    logged_rate="accept rate: {:.2f}",
    how_to_count="Start it with --enable-metrics; older releases lack spec_verify_calls_total.",
    info_paths=("/server_info", "/get_server_info"),
    read_info=_sglang_models,
    request_counters=("spec_verify_calls_total", "generation_tokens_total", "num_requests_total"),
    start_metric="startup_time_seconds",  # how long it took, which no two starts share
)


def _llama_cpp_counts(reply: dict[str, Any]) -> Counts | None:
    """Each step commits one token of the target's own, and the prefill gives the first."""
    timings = reply.get("timings")
    drafted, accepted = count_of(timings, "draft_n"), count_of(timings, "draft_n_accepted")
    tokens = count_of(timings, "predicted_n") or count_of(reply.get("usage"), "completion_tokens")
    if not drafted or accepted is None or tokens is None:
        return None
    return Counts(max(tokens - 1 - accepted, 1), accepted, drafted, estimated=True)


_LLAMA_CPP = ServerApi(
    owner="llamacpp",
    version_at=("/props", "build_info"),
    read_reply=_llama_cpp_counts,
    token_counter="tokens_predicted_total",
    queue_gauge="requests_deferred",
    neutral={
        **NO_PENALTIES,
        "repeat_penalty": 1.0,
        "dry_multiplier": 0.0,
        "xtc_probability": 0.0,
        "typical_p": 1.0,
        "top_n_sigma": -1.0,
        "dynatemp_range": 0.0,
        "mirostat": 0,
    },
    # A cached prefix is evaluated in other batches, which can change a greedy reply.
    request={"cache_prompt": False},
    how_to_enable="Start it with -md DRAFTER.gguf --spec-type draft-dflash --metrics.",
    count_flag="--spec-draft-n-max",
    count_offset=0,
    likely_causes=(
        "the GGUF holds another mask id or theta than the config (`dflash-forge diff` shows)",
        "llama.cpp's converter drops a mask id outside dflash_config, and a window without "
        "use_sliding_window",
        "it has one causality for all layers",
    ),
    logged_rate="draft acceptance = {:.5f}",
    how_to_count="Start it with a drafter and --metrics.",
    digits=6,
)

SERVERS = {"vllm": _VLLM, "sglang": _SGLANG, "llama.cpp": _LLAMA_CPP}
