"""What probe needs from the JSON that `smoke --json` printed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from dflash_forge.commands.probe.stored import StoredPrompt, not_a_report, read_run
from dflash_forge.engines.client.measure import ProbeSettings
from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.texts import NEW_TOKENS


@dataclass(frozen=True)
class SmokeResult:
    verdict: str
    acceptance_length: float
    per_position: tuple[float, ...]
    replies: dict[int, str]  # by the index of the prompt
    prompts: tuple[Prompt, ...]
    settings: ProbeSettings
    drafter: str | None
    target: str | None
    config: dict[str, Any] | None
    config_source: str | None = None
    results: tuple[StoredPrompt, ...] = ()

    def length_with(self, drafts_per_step: int | None) -> float:
        """About what it would have measured with no more drafts in a step than that."""
        lost = self.per_position[drafts_per_step:] if drafts_per_step else ()
        return self.acceptance_length - sum(lost)

    def on(self, prompts: Sequence[Prompt]) -> SmokeResult:
        """With its figures pooled over these of its prompts, where it has them by prompt."""
        wanted = {prompt.texts for prompt in prompts}
        kept = [each for each in self.results if each.prompt.texts in wanted]
        steps = sum(each.steps for each in kept)
        if not steps or len(kept) == len(self.results):
            return self
        reached = ([each.steps * rate for rate in each.per_position] for each in kept)
        rates = tuple(sum(column) / steps for column in zip_longest(*reached, fillvalue=0))
        return replace(self, acceptance_length=1 + sum(rates), per_position=rates)


def read_smoke_report(path: Path) -> SmokeResult:
    run = read_run(path, "smoke")
    if run.acceptance_length is None:
        raise not_a_report(path, "smoke", "it has no acceptance length")
    if not all(each.messages for each in run.prompts):
        raise not_a_report(path, "smoke", "one of its prompts has no messages")
    return SmokeResult(
        verdict=run.verdict,
        acceptance_length=run.acceptance_length,
        per_position=run.per_position,
        replies={i: each.text for i, each in enumerate(run.prompts) if each.text is not None},
        prompts=tuple(each.prompt for each in run.prompts),
        settings=run.settings_or(NEW_TOKENS),
        drafter=run.drafter,
        target=run.target,
        config=run.config,
        config_source=run.config_source,
        results=run.prompts,
    )
