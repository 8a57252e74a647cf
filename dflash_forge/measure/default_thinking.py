"""probe turns thinking off, which a server's own clients may never do. So both are measured."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, replace

from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.core.progress import Progress
from dflash_forge.core.sampling import GREEDY
from dflash_forge.core.typed_json import HIDDEN, inline_property, json_property
from dflash_forge.engines.client import Client, Identity
from dflash_forge.measure.prober import Figures, Probed, Prober, figures_of
from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.score import Score
from dflash_forge.measure.thinking import OPENS, question_of, states_thinking

THINKING_TOKENS = 256  # reasoning opens by repeating the question, which is easy to draft
MOST_PROMPTS = 32
KEPT = 0.85  # of the length; a smaller loss is not warned of
_GLIMPSE = 8  # tokens
_THINKS = {False: "The server thinks unless told not to.", True: "The server always thinks."}


@dataclass(frozen=True)
class DefaultThinking:
    """The prompts that say nothing of thinking, as the server answers them when nobody does."""

    probed: Probed = field(metadata=HIDDEN)
    off: Score = field(metadata=HIDDEN)
    max_new_tokens: int
    always: bool = field(metadata=HIDDEN)  # so `off` is only the opening of its thinking

    @inline_property
    def figures(self) -> Figures:
        return figures_of(self.probed.score)

    @json_property
    def prompts(self) -> int:
        return len(self.probed.exchanges)

    @json_property
    def without_thinking(self) -> float | None:
        """The acceptance length of the same prompts in the main run; None if it thought there."""
        return None if self.always else self.off.length

    @property
    def is_worse(self) -> bool:
        gap = self.probed.score.against(self.off)
        return gap.outcome == "worse" and gap.ratio < KEPT

    @property
    def finding(self) -> Finding:
        message = (
            f"{_THINKS[self.always]} It then commits {self.probed.score.length:.2f} tokens a step, "
            f"over the first {self.max_new_tokens:,} of each reply. "
            f"{'On shorter replies' if self.always else 'With thinking off'}, as in the other "
            f"figures, the same prompts give {self.off.length:.2f}."
        )
        if not self.is_worse:
            return info("thinks-by-default", message)
        off = "" if self.always else ", or turn thinking off in the server's template options"
        return warning("slow-when-thinking", message, f"Use a drafter trained on reasoning{off}.")


def default_thinking(
    client: Client, server: Identity, off: Probed, new_tokens: int | None, progress: Progress
) -> tuple[DefaultThinking | None, list[Finding]]:
    """`off` is the main run. None where the server is not seen to think by default."""
    silent = [each for each in off.exchanges if each.templated and not states_thinking(each.prompt)]
    if not (silent and off.settings and off.score.steps) or off.is_void:
        return None, []
    silent = silent[:: -(-len(silent) // MOST_PROMPTS)]
    new_tokens = new_tokens or max(off.settings.max_new_tokens, THINKING_TOKENS)
    settings = replace(off.settings, thinking=True, max_new_tokens=new_tokens)
    fix = "Give `dflash-forge probe` --thinking, or --no-thinking if your clients turn it off."
    always = 2 * sum(each.has_thought for each in silent) > len(silent)
    is_longer = new_tokens > off.settings.max_new_tokens  # else that was measured already
    shortest = min(silent, key=lambda each: each.prompt_length).prompt
    try:
        if not (is_longer if always else thinks_by_default(client, shortest)):
            return None, []
    except ForgeError as failure:
        message = f"Whether the server thinks by default is not known. {failure.finding.message}"
        return None, [info("thinks-by-default", message, fix)]
    probed, asked = Probed(Score()), [replace(each.prompt, later_turns=()) for each in silent]
    with suppress(ForgeError):
        probed = Prober(client, server, settings).send(asked, progress)
    if probed.is_void or not (probed.score.steps and probed.exchanges[0].templated):
        message = f"{_THINKS[always]} That gave no sound figure."
        return None, [warning("thinks-by-default", message, fix)]
    same = Score(tuple(each.score for each in silent if not each.polluted))
    measured = DefaultThinking(probed, same, new_tokens, always)
    return measured, [measured.finding]


def thinks_by_default(client: Client, prompt: Prompt) -> bool:
    """By the prompt that its template makes, as far as it tells, and by how its reply opens."""

    def seen(thinking: bool | None) -> tuple[object, ...]:
        reply = client.chat(question_of(prompt, thinking), GREEDY, _GLIMPSE, ids=True)
        shows_it = bool(reply.reasoning.strip()) or OPENS in reply.text
        return shows_it, reply.prompt_length, reply.prompt_ids or reply.prompt_text

    default = seen(None)
    return default != seen(False) and default == seen(True)
