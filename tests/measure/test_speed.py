import random

import pytest

from dflash_forge.measure.live import Speed, Turn


def turns(count, noise, seed=0, spells=0.0):
    """A step gives two tokens and costs 1.25 plain steps, so the true speed-up is 1.6."""
    draw, made, load = random.Random(seed), [], 1.0
    for index in range(count):
        if index % 5 == 0:
            load = draw.lognormvariate(0, spells)
        drafting = sum(1.25 * draw.lognormvariate(0, noise) for _ in range(3))
        made.append(Turn(3, 6, drafting * load, draw.lognormvariate(0, noise) * load))
    return made


def test_steady_timings_give_the_exact_ratio():
    found = Speed.of(turns(12, noise=0))
    assert (found.speedup, *found.speedup_interval) == pytest.approx((1.6, 1.6, 1.6))


def test_a_slow_spell_that_hits_both_ways_leaves_the_ratio_alone():
    assert Speed.of(turns(60, noise=0, spells=1.0)).speedup_interval == pytest.approx((1.6, 1.6))


@pytest.mark.parametrize("count", [8, 60])
def test_the_interval_covers_the_truth_95_times_in_100(count):
    found = [Speed.of(turns(count, 0.1, seed, spells=0.2)) for seed in range(400)]
    covered = sum(each.speedup_interval[0] < 1.6 < each.speedup_interval[1] for each in found)
    assert 0.92 < covered / len(found) < 0.98


def test_no_ratio_is_given_from_few_turns_or_from_stalls():
    assert Speed.of(turns(5, noise=0)).speedup is None
    assert Speed.of([*turns(40, noise=0.05), Turn(3, 6, 200.0, 1.0)]).speedup is None
