from dataclasses import fields

import pytest

from dflash_forge.measure.score import Score
from dflash_forge.search.outcome import Outcome, Trial, Trials
from dflash_forge.search.rivals import Start, with_tap
from dflash_forge.search.smooth_score import Margin
from dflash_forge.search.taps import likeliest_taps, taps_field
from tests.support.recover import clear_peak, reading

BEST = reading(mask_token_id=7, target_layer_ids=(3,))


def outcome(peak, nats, **rest):
    """The tap and the mask have each beaten one rival by so many nats."""
    trials = Trial(BEST, with_tap(BEST, 0, 4)), Trial(BEST, BEST.changed(mask_token_id=8))
    for trial in trials:
        trial.margin, trial.beaten, trial.proven = Margin(nats, 0.001, 90), True, True
    values = dict.fromkeys(each.name for each in fields(Outcome))
    values |= {"start": Start(BEST, None, {}, (), (), ()), "best": BEST, "found": BEST}
    values |= {"is_alive": True, "is_complete": True, "peaks": (peak,), "trials": Trials(trials)}
    return Outcome(**values | rest)


@pytest.mark.parametrize(
    ("is_known", "twins", "source", "alternatives"),
    [(True, (), "measured", (8,)), (False, (), "assumed", (8,)), (True, (9,), "assumed", (9,))],
)
def test_a_mask_is_measured_only_if_the_weights_single_it_out_too(
    is_known, twins, source, alternatives
):
    found = outcome(clear_peak(3), 0.008, mask_is_known=is_known, mask_twins=twins)
    mask = found.fields["mask_token_id"]
    assert (mask.value, mask.source, mask.alternatives) == (7, source, alternatives)


@pytest.mark.parametrize(("nats", "is_measured"), [(0.008, False), (0.3, True)])
def test_passes_overrule_a_doubted_peak_only_by_a_wide_margin(nats, is_measured):
    (slot,) = outcome(clear_peak(6, halves=(6, 5)), nats).slots
    assert (slot.layer, slot.measured) == (3, is_measured)


@pytest.mark.parametrize(("is_beaten", "source"), [(True, "measured"), (False, "read")])
def test_a_clear_peak_is_measured_only_once_its_rivals_draft_worse(is_beaten, source):
    found = outcome(clear_peak(3), 0.008, mask_is_known=True)
    found.trials[0].beaten = found.trials[0].proven = is_beaten
    assert (found.fields["target_layer_ids"].source, found.slots[0].measured) == (source, is_beaten)


@pytest.mark.parametrize("costs", [False, True])
def test_a_peak_shows_a_given_tap_wrong_only_if_that_also_drafts_worse(costs):
    found = outcome(clear_peak(3), 0.001, mask_is_known=True)
    found.trials[0].beaten = found.trials[0].proven = False
    assert found.is_wrong({"target_layer_ids": (4,)}, costs=costs, scores_worse=False) is costs


@pytest.mark.parametrize(
    "flaw", [{"bar": 2000.0}, {"sharpness": 0.1}, {"halves": (5, 6)}, {"among_blunt": True}]
)
def test_any_one_flaw_makes_the_taps_assumed(flaw):
    assert taps_field([clear_peak(1), clear_peak(5)]).source == "read"
    field = taps_field([clear_peak(1), clear_peak(5, **flaw)])
    assert (field.value, field.source) == ((1, 5), "assumed")
    assert field.reason.startswith("tap 5 is in doubt")


def test_taps_that_fc_contradicts_are_wrong_though_acceptance_ties():
    tie = {"costs": False, "scores_worse": False}
    assert outcome(clear_peak(3), 0.008).is_wrong({"target_layer_ids": (4,)}, **tie)
    doubted = outcome(clear_peak(6, halves=(6, 5)), 0.008)
    assert not doubted.is_wrong({"target_layer_ids": (4,)}, **tie)


def test_a_value_that_ties_is_not_wrong():
    found = outcome(clear_peak(3), 0.008, mask_is_known=True, mask_twins=(9,))
    assert not found.is_wrong({"mask_token_id": 9}, costs=True, scores_worse=True)
    assert not found.is_wrong({"mask_token_id": 8}, costs=False, scores_worse=True)
    assert found.is_wrong({"mask_token_id": 8}, costs=True, scores_worse=False)
    found.trials[1].beaten = False
    assert not found.is_wrong({"mask_token_id": 8}, costs=True, scores_worse=False)


@pytest.mark.parametrize(("sizes", "is_wrong"), [(range(0), False), (range(5, 7), True)])
def test_a_block_is_not_wrong_just_because_a_longer_one_accepts_more(sizes, is_wrong):
    found = outcome(clear_peak(3), 0.008, block_range=sizes)
    assert found.is_wrong({"block_size": 4}, costs=True, scores_worse=False) is is_wrong


@pytest.mark.parametrize("obstacle", [{"is_own_text": False}, {"is_complete": False}])
def test_the_answer_gives_the_taps_even_where_it_cannot_tell_the_rest(obstacle):
    unjudged = {"score": Score(), "start_score": Score(), "changes": ()} | obstacle
    assert outcome(clear_peak(3), 0.008, **unjudged).answer.startswith("fc reads taps [3]. ")
    assert outcome(clear_peak(3, sharpness=0.1), 0.008, **unjudged).answer.startswith("Cannot tell")


def test_only_a_clear_peak_may_break_the_order():
    assert likeliest_taps([clear_peak(5), clear_peak(2)]) == (5, 2)
    assert likeliest_taps([clear_peak(5), clear_peak(2, sharpness=0.1)]) == (5, 6)
