import random
from itertools import chain

import pytest

from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.score import Acceptance, Score
from dflash_forge.measure.texts import Text
from dflash_forge.rules.verdict import judge


def simulated(rate, steps, drafts=15, seed=0):
    """Each draft is accepted with one probability, until the first that is not."""
    chance, lengths = random.Random(seed), []
    for _ in range(steps):
        run = next((i for i in range(drafts) if chance.random() >= rate), drafts)
        lengths.append(run + 1)
    return Acceptance.of(lengths, drafts)


def walk(known, block=8):
    """The steps of a drafter that gets exactly the `known` tokens of a text right."""
    steps, at = [], 0
    while at < len(known):
        steps.append([*known[at : min(at + block, len(known)) - 1], False].index(False) + 1)
        at += steps[-1]
    return steps


def scored(lengths, starts=None):
    texts = [Text(Prompt.from_text("Q"), [], start, 0) for start in starts or [1] * len(lengths)]
    return Score.of_steps(texts, lengths, 7)


def paired_difference(first, second):
    return scored(first).against(scored(second))


def test_steps_are_banded_by_their_context():
    bands = scored([[4, 2, 1], [3]], starts=[250, 1030]).by_depth
    assert [(b.start, b.below, b.steps, b.acceptance_length) for b in bands] == [
        (0, 256, 2, 3.0), (256, 512, 1, 1.0), (1024, 2048, 1, 3.0),
    ]  # fmt: skip


def test_length_and_positions_are_pooled_over_steps():
    acceptance = Acceptance.of([1, 4, 2, 1], 3)
    assert (acceptance.length, acceptance.per_position) == (2.0, (0.5, 0.25, 0.25))
    assert Acceptance.of([], 3).interval == (1.0, 4.0)


@pytest.mark.parametrize(("rate", "steps"), [(0.05, 60), (0.5, 30), (0.8, 100)])
def test_the_interval_covers_the_truth(rate, steps):
    truth = (1 - rate**16) / (1 - rate)
    intervals = [simulated(rate, steps, seed=seed).interval for seed in range(400)]
    assert 0.92 < sum(low <= truth <= high for low, high in intervals) / 400 < 0.998


def compare(seed, first_loses, second_loses):
    chance = random.Random(seed)
    texts = [[chance.random() < rate for _ in range(47)] for rate in (0.3, 0.6, 0.9) * 3]
    return [
        [walk([known and chance.random() >= loses for known in text]) for text in texts]
        for loses in (first_loses, second_loses)
    ]


@pytest.mark.parametrize("loses", [0.01, 0.1])
def test_equally_good_drafters_are_seldom_told_apart(loses):
    clear = [paired_difference(*compare(seed, loses, loses)).is_clear for seed in range(400)]
    assert sum(clear) / 400 < 0.06


def test_pairing_sees_a_small_loss_that_separate_intervals_hide():
    paired = unpaired = 0
    for seed in range(100):
        sides = compare(seed, 0.0, 0.06)
        better, worse = (Acceptance.of(chain(*side), 7) for side in sides)
        difference = paired_difference(*sides)
        assert difference.value == pytest.approx(better.length - worse.length)
        paired += difference.interval[0] > 0
        unpaired += better.interval[0] > worse.interval[1]
    assert paired > 85
    assert unpaired < 5


def test_identical_steps_are_not_told_apart():
    assert not paired_difference([[1, 3, 2], []], [[1, 3, 2], []]).is_clear
    assert not paired_difference([[]], [[]]).is_clear


@pytest.mark.parametrize(
    ("rate", "steps", "name"),
    [
        (0.0, 50, "broken"),
        (0.0, 49, "inconclusive"),
        (0.05, 300, "broken"),
        (0.15, 300, "weak"),
        (0.3, 300, "weak"),
        (0.44, 300, "inconclusive"),
        (0.6, 150, "healthy"),
        (0.85, 40, "healthy"),
        (0.85, 4, "inconclusive"),
    ],
)
def test_verdicts(rate, steps, name):
    verdict = judge(simulated(rate, steps))
    assert verdict.name == name
    assert (verdict.finding.severity == "error") == (name == "broken")
    assert verdict.finding.fix
    assert name not in ("weak", "broken") or "dflash-forge recover" in verdict.finding.fix


def test_a_healthy_drafter_on_prose_is_never_broken():
    runs = (simulated(0.41, steps, seed=seed) for steps in (5, 50, 200) for seed in range(200))
    assert "broken" not in {judge(run).name for run in runs}


def test_code_that_goes_well_outweighs_prose():
    assert judge(simulated(0.35, 300), code=simulated(0.85, 40)).name == "healthy"
    assert judge(simulated(0.35, 300), code=simulated(0.6, 40)).name != "healthy"


def test_a_block_of_two_can_be_healthy():
    assert judge(simulated(0.8, 200, drafts=1)).name == "healthy"
