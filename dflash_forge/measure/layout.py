"""Which rows of a trace hold a text's states. What prompts begin with is stored only once.

Reader and writer both work this out from the tokens, so it is part of the format.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

from dflash_forge.measure.texts import Text
from dflash_forge.targets.batches import shared_length

LEAST_SHARED = 256  # tokens

Runs = list[range]  # the last is the text's own, and the others belong to other texts


def laid_out(texts: Iterable[Text], capacities: Sequence[int]) -> list[Runs]:
    """A prompt shares with the one before it in sorted order, which is the most that it can."""
    prompts = [text.tokens[: text.prompt_length] for text in texts]
    order = sorted(range(len(prompts)), key=prompts.__getitem__)
    shared = [0] * len(prompts)
    for before, index in pairwise(order):
        count = shared_length(prompts[before], prompts[index])
        shared[index] = count if count >= LEAST_SHARED else 0
    ends = accumulate((a - b for a, b in zip(capacities, shared, strict=True)), initial=0)
    runs = [[range(*span)] for span in pairwise(ends)]
    for before, index in pairwise(order):
        runs[index][:0] = first_rows(runs[before], shared[index])
    return runs


def first_rows(runs: Runs, count: int) -> Iterator[range]:
    for run in runs:
        if count > 0:
            yield run[:count]
        count -= len(run)


def stored_rows(texts: Iterable[Text]) -> int:
    return laid_out(texts := list(texts), [text.capacity for text in texts])[-1][-1].stop
