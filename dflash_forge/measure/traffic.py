"""Which prompts a run takes, and how the options bear on what those state themselves."""

from __future__ import annotations

from dataclasses import replace

from dflash_forge.core.options import cannot_use
from dflash_forge.measure.prompt_files import Prompts, read_prompts
from dflash_forge.measure.prompts import Prompt, Traffic
from dflash_forge.measure.suites import Suite
from dflash_forge.measure.thinking import EFFORTS, SWITCHES


def choose_prompts(
    prompts: Prompts | None, suite: str | None, limit: int | None, seed: int, by: str | None
) -> Traffic:
    """With a `suite`, `prompts` is a local copy of it."""
    if suite is None:
        return read_prompts(prompts, limit, seed, by)
    if by is not None or (limit is not None and limit < 1):
        flag = f"--limit {limit}" if by is None else "--by"
        raise cannot_use(f"{flag} with --suite", "Leave it out.")
    return Suite.named(suite).traffic(prompts, limit)


def overruled(
    traffic: Traffic, thinking: bool | None, reasoning_effort: str | None, temperature: float | None
) -> Traffic:
    """Without what its rows state of each option that was given."""
    given = SWITCHES if thinking is not None else ()
    dropped = (*given, *(EFFORTS if reasoning_effort or thinking is False else ()))

    def plain(prompt: Prompt) -> Prompt:
        stated = prompt.chat_template_kwargs or {}
        kept = {key: value for key, value in stated.items() if key not in dropped}
        sampling = prompt.sampling if temperature is None else None
        return replace(prompt, chat_template_kwargs=kept or None, sampling=sampling)

    return replace(traffic, prompts=tuple(map(plain, traffic.prompts)))
