from types import SimpleNamespace

import pytest

from dflash_forge.commands.recover.fields import slots, sourced_fields
from dflash_forge.commands.recover.peak import likeliest_taps
from dflash_forge.commands.recover.tap_findings import taps_field
from dflash_forge.search.candidate import Candidate
from dflash_forge.search.confirm import Confirmation, Evidence, Trial
from dflash_forge.search.margin import Margin
from tests.support.recover import TRUTH, clear_peak

BEST = Candidate(TRUTH.replace(mask_token_id=7, target_layer_ids=(3,)))


def beaten(rival, nats):
    margin = Margin(nats, 0.001, 90)
    return Evidence((Trial(rival, rival.differences(BEST), margin, beaten=True, proven=True),))


def outcome(peak, nats, **rest):
    taps, mask = beaten(BEST.with_tap(0, 4), nats), beaten(BEST.but(mask_token_id=8), nats)
    confirmation = Confirmation({"target_layer_ids": taps, "mask_token_id": mask}, (taps,), True)
    usual = {"block_ties": (), "conflicts": [], "is_complete": True, "peaks": (peak,)}
    return SimpleNamespace(best=BEST, found=BEST, confirmation=confirmation, **usual, **rest)


@pytest.mark.parametrize(
    ("is_known", "twins", "source", "alternatives"),
    [(True, (), "measured", (8,)), (False, (), "assumed", (8,)), (True, (9,), "assumed", (9,))],
)
def test_a_mask_is_measured_only_if_the_weights_single_it_out_too(
    is_known, twins, source, alternatives
):
    found = outcome(clear_peak(3), 0.008, mask_is_known=is_known, mask_twins=twins)
    mask = sourced_fields({}, found)["mask_token_id"]
    assert (mask.value, mask.source, mask.alternatives) == (7, source, alternatives)


@pytest.mark.parametrize(("nats", "is_measured"), [(0.008, False), (0.3, True)])
def test_passes_overrule_a_doubted_peak_only_by_a_wide_margin(nats, is_measured):
    (slot,) = slots(outcome(clear_peak(6, halves=(6, 5)), nats))
    assert (slot.layer, slot.measured) == (3, is_measured)


@pytest.mark.parametrize(
    "flaw", [{"bar": 2000.0}, {"sharpness": 0.1}, {"halves": (5, 6)}, {"among_blunt": True}]
)
def test_any_one_flaw_makes_the_taps_assumed(flaw):
    assert taps_field([clear_peak(1), clear_peak(5)]).source == "measured"
    field = taps_field([clear_peak(1), clear_peak(5, **flaw)])
    assert (field.value, field.source) == ((1, 5), "assumed")
    assert field.reason.startswith("tap 5 is in doubt")


def test_only_a_clear_peak_may_break_the_order():
    assert likeliest_taps([clear_peak(5), clear_peak(2)]) == (5, 2)
    assert likeliest_taps([clear_peak(5), clear_peak(2, sharpness=0.1)]) == (5, 6)
