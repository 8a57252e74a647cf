"""Small DSpark and Domino drafters that have partly learnt their target's replies."""

from functools import cache

from dflash_forge.measure.decode import Speculator
from dflash_forge.measure.greedy import generate
from dflash_forge.measure.sampler import Sampler, Sampling
from dflash_forge.targets.model import Target
from tests.support.models import CHAINED
from tests.support.targets import fitted_drafter, random_target

PROMPTS = [[3, 4, 5, 6, 7, 8, 9, 10], [3, 4, 5, 60, 61, 62, 63, 64], [3, 4, 5, 90, 2, 1, 7, 7]]
NEW = 30


@cache
def target_and_texts():
    target = Target(random_target())
    return target, generate(target, PROMPTS, NEW, ())


@cache
def fitted(kind):
    target, texts = target_and_texts()
    return fitted_drafter(target.model, texts, 22, **CHAINED[kind])


def decoded(drafter, stops=(), sampling=None):
    loop = Speculator(target_and_texts()[0], drafter, drafter.spec.target_layer_ids)
    return [loop.decode(prompt, NEW, stops, Sampler(sampling or Sampling())) for prompt in PROMPTS]
