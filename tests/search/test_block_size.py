import numpy as np
import pytest

from dflash_forge.search.block_size import first_untrained

DISTANCES = np.arange(1, 20)
EVEN = 2.9 + 0.8 * np.log(DISTANCES)


def noisy(curve, rng, prompts=40, noise=0.1):
    """Each step of each prompt's curve is off by about as much as on real text."""
    return curve + rng.normal(0, noise, (prompts, len(curve))).cumsum(1)


@pytest.mark.parametrize("block", [5, 8, 12, 16])
def test_the_range_holds_the_first_distance_that_was_not_trained(block):
    rng, curve = np.random.default_rng(block), EVEN + 0.15 * np.clip(DISTANCES - block + 1, 0, 3)
    found = [first_untrained(noisy(curve, rng)) for _ in range(100)]
    assert sum(block in each.within for each in found if each) >= 90
    assert np.median([len(each.within) for each in found if each]) <= 4
    assert sum(each.likeliest == block for each in found if each) >= 80


@pytest.mark.parametrize(
    "curve",
    [
        EVEN,
        5 + 0.2 * np.log(DISTANCES) + 0.02 * np.clip(DISTANCES - 5, 0, 3),  # hardly trained
        3 * (1 - np.exp(-DISTANCES / 6)),  # a strong drafter, whose slope steepens at first
        np.minimum(EVEN, EVEN[5]) + 0.3 * (DISTANCES > 16),  # a bump where it knows nothing
    ],
)
def test_a_curve_without_a_turn_gives_no_range(curve):
    rng = np.random.default_rng(0)
    assert sum(bool(first_untrained(noisy(curve, rng))) for _ in range(100)) <= 5


def test_a_cliff_after_faultless_drafts_is_found():
    rng = np.random.default_rng(0)
    found = [first_untrained(noisy(8.0 * (DISTANCES >= 7), rng, noise=0.01)) for _ in range(20)]
    assert {each and each.likeliest for each in found} == {7}


def test_a_few_prompts_give_no_range():
    curve = EVEN + (DISTANCES >= 8)
    assert not first_untrained(noisy(curve, np.random.default_rng(0), prompts=6))
