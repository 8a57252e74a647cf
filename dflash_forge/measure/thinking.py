"""The options by which chat templates are told whether to think, and how hard."""

from __future__ import annotations

import re
from dataclasses import replace

from dflash_forge.core.options import cannot_use
from dflash_forge.engines.question import Question
from dflash_forge.measure.prompts import Prompt

# A template reads one of each, and ignores the other.
SWITCHES = ("enable_thinking", "thinking")  # the second is Kimi's and DeepSeek's
EFFORTS = ("reasoning_effort", "reasoning_strength")
OPENS, CLOSES = "<think>", "</think>"


def thinks(thinking: bool | None, reasoning_effort: str | None) -> bool | None:
    """An effort turns thinking on, as in vLLM. None if neither is given."""
    if reasoning_effort is None:
        return thinking
    if not re.fullmatch("[a-z_]{1,20}", reasoning_effort):
        fix = "Give a word such as low, medium or high."
        raise cannot_use(f"--reasoning-effort {reasoning_effort[:40]!r}", fix)
    return reasoning_effort != "none" if thinking is None else thinking


def question_of(prompt: Prompt, thinking: bool | None, effort: str | None = None) -> Question:
    """The prompt's own options go first. None leaves the choice to the template or the server."""
    options = dict(prompt.chat_template_kwargs or {})
    if stated := [options[key] for key in EFFORTS if key in options]:
        thinking = stated[0] != "none"  # as engines take it
    elif effort:
        options |= dict.fromkeys(EFFORTS, effort)
    if thinking is not None and options.keys().isdisjoint(SWITCHES):
        options |= dict.fromkeys(SWITCHES, thinking)
    if effort := options.get("reasoning_effort"):
        options.setdefault("enable_thinking", effort != "none")  # as vLLM does
    return Question(prompt.messages, prompt.tools or (), options)


def states_thinking(prompt: Prompt) -> bool:
    return not {*SWITCHES, *EFFORTS}.isdisjoint(prompt.chat_template_kwargs or ())


def has_thought(prompt: Prompt) -> bool:
    return bool(prompt.reply and (prompt.reply.reasoning or CLOSES in prompt.reply.text))


def as_answered(prompt: Prompt) -> Prompt:
    """A log need not say that its server thinks by default, but its replies show it."""
    if has_thought(prompt) and not states_thinking(prompt):
        return replace(prompt, chat_template_kwargs={**question_of(prompt, True).template_kwargs})
    return prompt
