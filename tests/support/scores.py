"""Scores of made-up steps, and samples from made-up traffic."""

import random
from dataclasses import replace
from functools import cache

from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.score import Score
from dflash_forge.measure.texts import Text

# Of a prompt: the chance that a drafter knows a token, and the tokens in the reply.
TRAFFIC = {
    "mixed": lambda chance: (chance.uniform(0.3, 0.95), 47),
    "a few easy": lambda chance: (0.95 if chance.random() < 0.15 else 0.4, 47),
    "weak": lambda chance: (0.1 + 0.8 * chance.random() ** 2, 47),
    "a few hard": lambda chance: (0.35 if chance.random() < 0.15 else 0.85, 47),
    "uneven replies": lambda chance: (chance.uniform(0.3, 0.95), chance.randint(8, 120)),
}


def scored(lengths, starts=None, drafts=7):
    """`lengths` are each prompt's steps, and `starts` each prompt's tokens."""
    starts = enumerate(starts or [1] * len(lengths))
    texts = [Text(Prompt.from_text(f"Q{n}"), [], start, 0) for n, start in starts]
    return Score.of_steps(texts, lengths, drafts)


def walk(known, block=8):
    """The steps of a drafter that gets exactly the `known` tokens of a text right."""
    steps, at = [], 0
    while at < len(known):
        steps.append([*known[at : min(at + block, len(known)) - 1], False].index(False) + 1)
        at += steps[-1]
    return steps


@cache
def traffic(mix, *forgets):
    """On the same 600 prompts, a drafter for each share of known tokens that it forgets."""
    chance = random.Random(0)
    prompts = (TRAFFIC[mix](chance) for _ in range(600))
    texts = [[chance.random() < rate for _ in range(size)] for rate, size in prompts]
    return [
        scored([walk([known and chance.random() >= share for known in text]) for text in texts])
        for share in forgets
    ]


def drawn(size, times, *scores):
    """Samples of the same prompts from each score."""
    chance = random.Random(size)
    pools = [[replace(each, key=None) for each in score.prompts] for score in scores]
    for _ in range(times):
        picked = chance.choices(range(len(pools[0])), k=size)
        yield [Score(tuple(pool[at] for at in picked)) for pool in pools]
