"""How each engine is made to tell a reply's verify steps, one by one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from dflash_forge.engines.completion import Completion, Step
from dflash_forge.engines.question import Question
from dflash_forge.engines.server import count_of, integers_of, text_of

Events = Sequence[dict[str, Any]]  # of one streamed reply


class Asked(NamedTuple):
    question: Question
    ids: list[int]  # under the target's chat template, for an endpoint that applies none
    max_tokens: int


class StepApi(NamedTuple):
    path: str
    request: Callable[[Asked, dict[str, Any]], dict[str, Any]]  # given the sampler's settings
    read: Callable[[Events], Completion]
    how_to_tell: str  # makes its steps certain


def _between(lengths: Iterable[int]) -> tuple[Step, ...]:
    """From the lengths that the reply has had. The first is the prefill's."""
    return tuple(Step(a - 1, b - a - 1) for a, b in pairwise(sorted(set(lengths) - {0})))


def _vllm_request(asked: Asked, sampler: dict[str, Any]) -> dict[str, Any]:
    return sampler | {
        **asked.question.fields,
        "max_tokens": asked.max_tokens,
        "return_token_ids": True,
        "stream_options": {"include_usage": True},  # per-request metrics come with that
    }


def _vllm_stream(events: Events) -> Completion:
    chunks: list[list[int]] = []
    pieces, accepted, drafted = [], None, None
    for event in events:
        match event:
            case {"choices": [dict(choice), *_]}:
                chunks.append(integers_of(choice, "token_ids") or [])
                pieces.append(choice.get("delta") or choice.get("message"))
        match event:
            case {"metrics": {"speculative_decoding": stats}}:
                accepted = integers_of(stats, "per_step_accepted")
                drafted = integers_of(stats, "per_step_verified", "per_step_drafted")
    ids = [token for chunk in chunks for token in chunk]
    lengths = list(accumulate(map(len, chunks)))
    steps, told = _between(lengths), [*accumulate((n + 1 for n in accepted or ()), initial=1)]
    # A step without drafts is missing from the list, which then no longer fits the chunks.
    is_told = accepted and told[-1] >= len(ids) and {*lengths} <= {0, *told, len(ids)}
    if is_told:
        steps = _between(told)
        if drafted and len(drafted) == len(steps):
            steps = tuple(x._replace(drafted=n) for x, n in zip(steps, drafted, strict=True))
    return Completion.of(
        *pieces,
        new_tokens=len(ids),
        reply_ids=ids,
        prompt_ids=integers_of(events[0], "prompt_token_ids"),
        steps=steps,
        steps_are_chunks=not is_told,
    )


def _sglang_request(asked: Asked, sampler: dict[str, Any]) -> dict[str, Any]:
    settings = sampler | {"max_new_tokens": asked.max_tokens, "stream_interval": 1}
    return {"input_ids": asked.ids, "sampling_params": settings}


def _sglang_stream(events: Events) -> Completion:
    """A chunk holds all so far, or with --incremental-streaming-output only what is new."""
    lengths = [count_of(each.get("meta_info"), "completion_tokens") or 0 for each in events]
    chunks = [(text_of(x, "text") or "", integers_of(x, "output_ids") or []) for x in events]
    if sum(len(ids) for _, ids in chunks) > (count := lengths[-1]):
        chunks = chunks[-1:]
    ids = [token for _, chunk in chunks for token in chunk]
    text, steps = "".join(piece for piece, _ in chunks), _between(lengths)
    return Completion(text, new_tokens=count, reply_ids=ids, steps=steps, steps_are_chunks=True)


def _llama_cpp_request(asked: Asked, sampler: dict[str, Any]) -> dict[str, Any]:
    fields = {"prompt": asked.ids, "n_predict": asked.max_tokens}
    return sampler | fields | {"timings_per_token": True, "return_tokens": True}


def _llama_cpp_stream(events: Events) -> Completion:
    """Each token comes with the totals so far, which rise at the first token of a step."""
    ids: list[int] = []
    steps, drafted, accepted = [], 0, 0
    for event in events:
        if not (tokens := integers_of(event, "tokens")):
            continue
        if (count_of(event, "tokens_predicted") or 0) > len(ids) + len(tokens):
            break  # a token that ends inside a character is never sent, so the rest is of no use
        totals = [count_of(event.get("timings"), key) or 0 for key in _LLAMA_CPP_TOTALS]
        if ids and totals[0] > drafted:
            steps.append(Step(len(ids) - 1, totals[1] - accepted, totals[0] - drafted))
            drafted, accepted = totals
        ids += tokens
    text = "".join(text_of(event, "content") or "" for event in events)
    count = count_of(events[-1], "tokens_predicted") or len(ids)
    return Completion(text, new_tokens=count, reply_ids=ids, steps=tuple(steps))


_LLAMA_CPP_TOTALS = ("draft_n", "draft_n_accepted")

STEP_APIS = {
    "vllm": StepApi(
        "/v1/chat/completions",
        _vllm_request,
        _vllm_stream,
        "Start it with --per-request-spec-decode-metrics detailed (0.29.0 and later). "
        "Or probe it when it is idle, without --stream-interval and --disable-log-stats.",
    ),
    "sglang": StepApi("/generate", _sglang_request, _sglang_stream, "Probe it when it is idle."),
    "llama.cpp": StepApi("/completion", _llama_cpp_request, _llama_cpp_stream, ""),
}
