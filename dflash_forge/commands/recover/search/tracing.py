"""Recording the one trace that a search needs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import torch

from dflash_forge.acceptance.prompts import Prompt
from dflash_forge.acceptance.questions import built_in_questions
from dflash_forge.commands.recover.search.clock import Clock
from dflash_forge.commands.recover.search.sample import NEW_TOKENS
from dflash_forge.io.writing import Output
from dflash_forge.progress import Progress
from dflash_forge.runtime.chat import Chat
from dflash_forge.runtime.devices import Placement
from dflash_forge.runtime.greedy import record_trace
from dflash_forge.runtime.target import NORMED, loaded_target
from dflash_forge.runtime.target_files import TargetFiles
from dflash_forge.runtime.trace import Trace, TraceInfo

ENOUGH_PROMPTS = 40  # of the user's own
BUDGET_SHARE = 0.4
FEWEST_TOKENS = 24  # of each reply, whatever the budget


def every_layer(depth: int) -> tuple[int, ...]:
    return (*range(depth), NORMED)


def prompts_to_trace(own: Sequence[Prompt], count: int) -> list[Prompt]:
    """The user's prompts, and built-in ones too if those are too few to separate close layers."""
    extra = [] if len(own) >= ENOUGH_PROMPTS else built_in_questions()
    distinct = {repr(prompt.messages): prompt for prompt in (*own, *extra)}
    return list(distinct.values())[:count]


def record_every_layer(
    files: TargetFiles,
    placement: Placement,
    chat: Chat,
    prompts: Sequence[Prompt],
    output: Output,
    *,
    clock: Clock,
    progress: Progress,
) -> Trace:
    """The target is unloaded again before this returns."""
    layers = every_layer(files.facts.num_hidden_layers)
    about = TraceInfo(
        files.facts.name, files.fingerprint, layers, tuple(prompts), NEW_TOKENS, chat.thinking
    )
    encoded = chat.encode(prompts, NEW_TOKENS)
    stops = _Stops(chat.stop_ids, clock, FEWEST_TOKENS * len(prompts))
    with loaded_target(files, placement, progress) as target, clock.catching_interrupt():
        return record_trace(
            target,
            about,
            encoded,
            stops,
            output,
            dtype=torch.float16 if placement.dtype == torch.float16 else torch.bfloat16,
            spare=placement.spare,
            progress=lambda _, done, total: progress("Tracing the target", done, total),
        )


class _Stops(Collection[int]):
    """Once time is up every token is a stop token, which leaves a shorter but whole trace."""

    def __init__(self, ids: Collection[int], clock: Clock, fewest: int) -> None:
        self.ids, self.clock, self.owed = ids, clock, fewest

    def __contains__(self, token: object) -> bool:
        self.owed -= 1
        out_of_time = self.owed < 0 and self.clock.spent(BUDGET_SHARE)
        return token in self.ids or out_of_time or self.clock.interrupted

    def __iter__(self) -> Iterator[int]:
        return iter(self.ids)

    def __len__(self) -> int:
        return len(self.ids)
