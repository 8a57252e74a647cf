"""How much text a search traces, and when it stops for lack of time."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from dflash_forge.commands.text_source import TextSource
from dflash_forge.measure.questions import built_in_questions
from dflash_forge.search.clock import Clock
from dflash_forge.search.sample import prompt_count

ENOUGH_PROMPTS = 40  # of the user's own
BUDGET_SHARE = 0.4
FEWEST_TOKENS = 24  # of each reply, whatever the budget


def text_to_trace(source: TextSource, budget: float | None) -> TextSource:
    """No more than is searched. Too few prompts are topped up with built-in ones."""
    count = prompt_count(budget)
    if source.kind in ("text", "trace"):
        return replace(source, prompts=source.prompts[:count], replies=source.replies[:count])
    own = source.prompts if source.has_own_prompts else ()
    extra = [] if len(own) >= ENOUGH_PROMPTS else built_in_questions()
    distinct = {repr(prompt.messages): prompt for prompt in (*own, *extra)}
    return source.with_prompts(list(distinct.values())[:count])


class StopsInTime(Collection[int]):
    """Once time is up every token is a stop token, which leaves a shorter but whole trace."""

    def __init__(self, ids: Collection[int], clock: Clock, prompts: int) -> None:
        self.ids, self.clock, self.owed = ids, clock, FEWEST_TOKENS * prompts

    def __contains__(self, token: object) -> bool:
        self.owed -= 1
        out_of_time = self.owed < 0 and self.clock.spent(BUDGET_SHARE)
        return token in self.ids or out_of_time or self.clock.interrupted

    def __iter__(self) -> Iterator[int]:
        return iter(self.ids)

    def __len__(self) -> int:
        return len(self.ids)
