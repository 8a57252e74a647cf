"""Written replies, held against what the target would have chosen after each of their tokens."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from dflash_forge.core.sampling import Sampling
from dflash_forge.measure.texts import Text
from dflash_forge.targets.streamed import StreamedTarget

USUAL_TEMPERATURE = 1.0  # OpenAI's default; a model's own is rarely higher


class Choices(NamedTuple):
    """After the prompt, and after each later token that has states."""

    tokens: list[int]  # the greedy ones
    chances: list[float] | None  # that sampling draws each of them; None for a greedy reply


def choices_after(
    texts: Sequence[Text], normed: Sequence[Tensor], model: StreamedTarget, sampling: Sampling
) -> list[Choices]:
    """`sampling` is that of the texts which state none."""
    rows = [states[x.prompt_length - 1 :].clone() for x, states in zip(texts, normed, strict=True)]
    counts, temperatures = [*map(len, rows)], [_temperature(text, sampling) for text in texts]
    scales = torch.tensor(temperatures).repeat_interleave(torch.tensor(counts)).clamp(min=1e-3)
    tokens: list[int] = []
    chances: list[float] = []
    for logits in model.logits(torch.cat(rows)):
        if any(temperatures):
            scale = scales[len(tokens) :][: len(logits), None].to(logits.device)
            chances += (logits / scale).softmax(-1).amax(-1).nan_to_num().tolist()
        tokens += logits.argmax(-1).tolist()
    found, start = [], 0
    for count, temperature in zip(counts, temperatures, strict=True):
        span, start = slice(start, start + count), start + count
        found.append(Choices(tokens[span], chances[span] if temperature else None))
    return found


def _temperature(text: Text, sampling: Sampling) -> float:
    stated, reply = (text.prompt.sampling or sampling).temperature, text.prompt.reply
    return stated or (USUAL_TEMPERATURE if reply and reply.is_sampled else 0.0)


def with_own_counts(
    texts: Sequence[Text], chosen: Sequence[Choices], stop_ids: Collection[int]
) -> list[Text]:
    """The texts, with how much of each is the target's choice, and with the ends that they had.

    Text holds neither its stop token nor the token limit that it was written under, and both
    shape the last steps. A reply ended if the target would stop there. If one of the longest did
    not end, its length was the limit.
    """
    pairs = list(zip(texts, chosen, strict=True))
    longest = max(len(text.reply) for text in texts)
    were_cut = any(
        0 < len(text.reply) == longest
        and not text.ends_in(stop_ids)
        and choices.tokens[-1] not in stop_ids
        for text, choices in pairs
    )
    result = []
    for text, (greedy, chances) in pairs:
        if were_cut:
            text = replace(text, limit=text.prompt_length + longest)
        may_end = not text.ends_in(stop_ids) and len(text.tokens) < text.limit
        if may_end and (greedy[-1] in stop_ids or not text.reply):
            text = replace(text, tokens=[*text.tokens, greedy[-1]])
        own = sum(token == choice for token, choice in zip(text.reply, greedy, strict=False))
        expected = None if chances is None else round(sum(chances[: len(text.reply)]))
        limit = text.limit if text.ends_in(stop_ids) else len(text.tokens)
        result.append(replace(text, limit=limit, own=own, expected=expected))
    return result
