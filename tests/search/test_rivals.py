from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.drafters.loader import load_draft_model
from dflash_forge.drafters.reading import Reading
from dflash_forge.drafters.variant import assumed
from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.score import Score
from dflash_forge.measure.texts import Text
from dflash_forge.search.climb import drafting_more
from dflash_forge.search.masks import Masks
from dflash_forge.search.rivals import LAYOUT, Rivals, differences, stated
from dflash_forge.targets.load import load_target
from dflash_forge.targets.target import Target
from tests.support.recover import FACTS, ITS_TWIN, MASK, TRUTH, reading


@given(st.data(), st.integers(1, 12))
def test_every_tap_move_is_to_a_real_layer_that_no_other_slot_reads(data, depth):
    taps = tuple(sorted(data.draw(st.sets(st.integers(0, depth - 1), min_size=1))))
    rivals = Rivals(reading(num_target_layers=depth, target_layer_ids=taps), FACTS, 100)
    for slot in range(len(taps)):
        moves = [move.config.target_layer_ids for move in rivals.taps(slot)]
        assert {move[slot] for move in moves} == set(range(depth)) - set(taps) | {taps[slot]}
        assert all(len(set(move)) == len(taps) for move in moves)


def test_the_nearest_rivals_each_differ_in_one_respect():
    own = reading()
    nearest = Rivals(own, FACTS, 100).nearest(masks=[3, MASK])
    changed = [set(differences(rival, own)) for rival in nearest]
    assert all(len(names) == 1 or (names and names <= set(LAYOUT)) for names in changed)
    assert set().union(*changed) >= {"target_layer_ids", "mask_token_id", "rope_theta", *LAYOUT}
    assert not any("rms_norm_eps" in names for names in changed)


def test_a_variants_conventions_name_its_rivals(monkeypatch):
    conventions = {"selector_top_k": assumed(16, "usual", 4, 8)}
    monkeypatch.setattr(Reading, "variant", SimpleNamespace(conventions=lambda _: conventions))
    monkeypatch.setattr(Reading, "is_dflash", True)
    monkeypatch.setattr(f"{Rivals.__module__}.NAMED_FIELDS", ("selector_top_k",))
    own = reading(selector_top_k=2)
    *named, anchor = Rivals(own, FACTS, 100).named()
    assert [stated(rival, "selector_top_k") for rival in named] == [2, 16, 4, 8]
    assert differences(anchor, own) == ["sample_from_anchor"]


@pytest.mark.parametrize("start", [4, 8, 16])
def test_a_slight_gain_restores_the_block_but_does_not_lengthen_it(start):
    def score(each):
        block = each.config.block_size
        steps = [1] * (1000 - 2 * block) + [2] * block
        return Score.of_steps([Text(Prompt.from_text("Hi"), [0], 1, 1)] * 12, [steps] * 12, block)

    found = drafting_more(reading(block_size=4), score, {8, 16}, start, rows=96)
    assert found.config.block_size == start


def test_the_weights_know_the_mask_and_its_twin(planted):
    tables = Target(load_target(planted.target)).tables
    masks = Masks(load_draft_model(Reading(open_checkpoint(planted.drafter), TRUTH), tables), [3])
    assert sorted(masks.known[:2]) == [MASK, ITS_TWIN]
    assert masks.twins(MASK) == [MASK, ITS_TWIN]
    assert 3 in masks.rivals(ITS_TWIN) and MASK not in masks.rivals(ITS_TWIN)
