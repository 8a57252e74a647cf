"""Does the loaded target predict text that any language model finds easy?"""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dflash_forge.core.findings import Finding, ForgeError, warning
from dflash_forge.targets.base_model import use_the_base
from dflash_forge.targets.quiet import quiet_transformers
from dflash_forge.targets.target_files import TargetFiles

# A chat, because some chat models are lost in plain text; and an answer with little to choose.
_QUESTION = "Count to eight in words, then name the days of the week."
_ANSWER = (
    "One, two, three, four, five, six, seven, eight. "
    "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday."
)
SCORED_TOKENS = 24  # at the end of the answer
# Guessing evenly scores 1. Models that work score near 0.1, and broken ones 1 or more.
_WORST_SHARE = 0.5


def sample_tokens(files: TargetFiles) -> list[int]:
    """Empty where a tokenizer spells out these common words, as those of toy models do."""
    tokenizer = files.tokenizer()
    with quiet_transformers():
        if not SCORED_TOKENS < len(tokenizer(_ANSWER).input_ids) < len(_ANSWER) / 2:
            return []
        tokens = _chat(tokenizer) or tokenizer(f"{_QUESTION}\n{_ANSWER}").input_ids
    longest = files.facts.max_position_embeddings or len(tokens)
    return list(tokens) if max(tokens) < files.facts.vocab_size and len(tokens) <= longest else []


def check_loss(files: TargetFiles, tokens: list[int], logits: Tensor) -> list[Finding]:
    """`logits` are those of the last SCORED_TOKENS + 1 of `tokens`, or of more."""
    if not tokens:
        return []
    loss, even = sample_loss(tokens, logits), math.log(logits.shape[-1])
    if loss <= _WORST_SHARE * even or math.isnan(loss):  # NaN has a finding of its own
        return []
    facts = files.facts
    message = (
        f"{facts.name} cannot predict simple built-in text: its loss is {loss:.1f}, where a "
        f"working model has under 2 and guessing {even:.1f}."
    )
    if files.weights.quantized or facts.adapter or files.checkpoint.format == "gguf":
        raise ForgeError(
            "target-garbled",
            f"{message} It is damaged, quantized too hard, or not decoded here as in its server.",
            use_the_base(facts),
        )
    fix = "Unless it is untrained, download it again: no figure here says anything of the drafter."
    return [warning("target-garbled", message, fix)]


def sample_loss(tokens: list[int], logits: Tensor) -> float:
    answer = torch.tensor(tokens[-SCORED_TOKENS:], device=logits.device)
    return float(F.cross_entropy(logits[-SCORED_TOKENS - 1 : -1].float(), answer))


def _chat(tokenizer: Any) -> list[int] | None:
    messages = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
    with suppress(Exception):  # there is no template, or it raises what it likes
        return list(tokenizer.apply_chat_template(messages, continue_final_message=True).input_ids)
    return None
