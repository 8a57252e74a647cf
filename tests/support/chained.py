"""Small DSpark and Domino drafters that have partly learnt their target's replies."""

from functools import cache

from dflash_forge.core.sampling import GREEDY
from dflash_forge.targets.model import TargetModel
from tests.support.models import CHAINED
from tests.support.targets import fitted_drafter, random_target
from tests.support.traces import replies, speculate

PROMPTS = [[3, 4, 5, 6, 7, 8, 9, 10], [3, 4, 5, 60, 61, 62, 63, 64], [3, 4, 5, 90, 2, 1, 7, 7]]
NEW = 30


@cache
def target_and_texts():
    target = TargetModel(random_target())
    return target, replies(target, PROMPTS, NEW)


@cache
def fitted(kind):
    target, texts = target_and_texts()
    return fitted_drafter(target.model, texts, 22, **CHAINED[kind])


def decoded(drafter, stops=(), sampling=GREEDY):
    return speculate(target_and_texts()[0], drafter, PROMPTS, NEW, stops, sampling)
