from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from benchmarks.training.questions import questions
from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.commands.text_source import TextSource
from dflash_forge.drafters.loader import load_drafter
from dflash_forge.drafters.variant import assumed
from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.questions import built_in_questions
from dflash_forge.measure.trace import open_trace
from dflash_forge.search import masks
from dflash_forge.search import scorer as scoring
from dflash_forge.search.candidate import Candidate
from dflash_forge.search.clock import Clock
from dflash_forge.search.margin import Losses, Margin, margin
from dflash_forge.search.race import reads_the_target
from dflash_forge.search.replays import Replays
from dflash_forge.search.rivals import Rivals
from dflash_forge.search.sample import MOST_PROMPTS, Effort, split
from dflash_forge.search.tracing import text_to_trace
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.load import load_target
from dflash_forge.targets.target_files import TargetFiles
from tests.support.models import zlab_twin
from tests.support.recover import ITS_TWIN, MASK, TRUTH

THOROUGH = Effort.of(1800, on_cpu=True)


def test_the_score_is_the_cross_entropy_of_zlabs_drafter(planted):
    pytest.importorskip("dflash")
    trace = open_trace(planted.trace)
    embedding, head = TargetFiles.fetch(load_target(planted.target)).vocabulary()
    drafter = load_drafter(open_checkpoint(planted.drafter), TRUTH, lambda: (embedding, head))
    batch = split(trace, THOROUGH)[0].batches[-1]
    scorer = scoring.Scorer(drafter, trace, batch.prompts, Clock())
    ours = scorer.loss_with_mask(
        Candidate(TRUTH, raw_last=True), batch, embedding[TRUTH.mask_token_id]
    )

    twin, total, weight = zlab_twin(drafter), 0.0, 0.0
    for index, anchors in zip(batch.prompts, batch.anchors, strict=True):
        tokens = trace.rollouts[index].tokens
        for at in anchors:
            hidden = twin(
                position_ids=torch.arange(at + TRUTH.block_size)[None],
                noise_embedding=embedding[[tokens[at], *[TRUTH.mask_token_id] * 4]][None],
                target_hidden=trace.features(index, TRUTH.target_layer_ids)[None, :at],
            )[0, 1:]
            for position, (state, token) in enumerate(zip(hidden, tokens[at + 1 :], strict=False)):
                loss = F.cross_entropy(head @ state, torch.tensor(token)).item()
                total += scoring.DECAY**position * loss
                weight += scoring.DECAY**position
    assert float(ours) == pytest.approx(total / weight, rel=1e-4)


@pytest.mark.parametrize(("gain", "expected"), [(0.0, False), (0.3, True)])
def test_a_faint_use_of_the_target_is_not_taken_for_none(gain, expected):
    class Noisy:
        def margin(self, first, second, batches):
            return Margin(gain, 0.3 / len(batches) ** 0.5, 8 * len(batches))

    assert reads_the_target(Noisy(), Candidate(TRUTH), range(19)) is expected


def losses_of(logits, labels):
    moments = scoring._moments(logits, labels).double().numpy()
    return Losses(moments[..., None], np.ones((len(labels), 1)), np.arange(len(labels)))


def test_blurring_an_overconfident_drafter_gains_nothing():
    torch.manual_seed(0)
    logits = 2 * torch.randn(4000, 50)
    labels = logits.softmax(-1).multinomial(1)[:, 0]
    plain = F.cross_entropy(1.15 * logits, labels) - F.cross_entropy(logits, labels)
    calibrated = margin(losses_of(logits, labels), losses_of(1.15 * logits, labels))
    assert plain > 0.015
    assert abs(calibrated.nats) < 0.002


def test_the_standard_error_counts_prompts_not_their_correlated_parts():
    rng, prompts = np.random.default_rng(0), np.repeat(np.arange(30), 8)

    def noise():
        moments = np.zeros((3, len(prompts), 1))
        moments[0, :, 0] = rng.normal(size=30)[prompts] + rng.normal(size=len(prompts))
        return Losses(moments, np.ones((len(prompts), 1)), prompts)

    scores = [margin(noise(), noise(), by_prompt=True).z for _ in range(400)]
    assert np.std(scores) == pytest.approx(1, abs=0.12)


@given(st.data(), st.integers(1, 12))
def test_every_tap_move_is_to_a_real_layer_that_no_other_slot_reads(data, depth):
    taps = tuple(sorted(data.draw(st.sets(st.integers(0, depth - 1), min_size=1))))
    start = Candidate(TRUTH.replace(num_target_layers=depth, target_layer_ids=taps))
    rivals = Rivals(start, TargetFacts("target", "local", 32, depth, 96), 100)
    for slot in range(len(taps)):
        moves = rivals.taps(start, slot)
        assert {move.taps[slot] for move in moves} == set(range(depth)) - set(taps) | {taps[slot]}
        assert all(len(set(move.taps)) == len(taps) for move in moves)


def test_a_variants_conventions_name_its_rivals(monkeypatch):
    conventions = {"selector_top_k": assumed(16, "usual", 4, 8)}
    variant = SimpleNamespace(conventions=lambda layers: conventions)
    monkeypatch.setattr(f"{Rivals.__module__}.variant_named", lambda name: variant)
    monkeypatch.setattr(f"{Rivals.__module__}.NAMED_FIELDS", ("selector_top_k",))
    start = Candidate(TRUTH.replace(selector_top_k=2))
    *named, anchor = Rivals(start, TargetFacts("target", "local", 32, 8, 96), 100).named(start)
    assert [rival.stated("selector_top_k") for rival in named] == [2, 16, 4, 8]
    assert anchor.differences(start) == ["sample_from_anchor"]


@pytest.mark.parametrize(("start", "expected"), [(4, 4), (8, 8), (16, 16)])
def test_a_slight_gain_restores_the_block_but_does_not_lengthen_it(start, expected):
    class Slight(Replays):
        def _replay(self, candidate):
            return [[1] * (500 - candidate.block) + [2] * candidate.block] * 12

    short = Candidate(TRUTH.replace(block_size=4))
    assert Slight(None, None, ()).drafting_more(short, (8, 16), start).block == expected


def test_the_weights_know_the_mask_and_its_twin(planted):
    vocabulary = TargetFiles.fetch(load_target(planted.target)).vocabulary
    drafter = load_drafter(open_checkpoint(planted.drafter), TRUTH, vocabulary)
    assert sorted(masks.rows_the_weights_know(drafter, 2)) == [MASK, ITS_TWIN]
    assert masks.twins(drafter, MASK) == [ITS_TWIN]
    assert masks.without_twins(drafter, [ITS_TWIN, 3, MASK]) == [ITS_TWIN, 3]


def test_no_token_is_both_searched_and_held_out(planted):
    searched, held_out = split(open_trace(planted.trace), THOROUGH)
    assert not set(searched.prompts) & set(held_out.prompts)
    places = [
        (prompt, at)
        for batch in searched.batches + held_out.batches
        for prompt, anchors in zip(batch.prompts, batch.anchors, strict=True)
        for at in anchors
    ]
    assert len(places) == len(set(places)) == 40 * 47


def test_the_search_prompts_are_distinct_and_never_trained_on():
    asked = [prompt.messages[0]["content"] for prompt in built_in_questions()]
    assert len(set(asked)) == len(asked) >= MOST_PROMPTS
    assert not set(asked) & set(questions(768))


def test_only_a_short_list_of_prompts_is_topped_up():
    own = [Prompt.from_text(f"question {n}") for n in range(50)]

    def traced(prompts):
        texts = [prompt.messages[0]["content"] for prompt in prompts]
        return list(text_to_trace(TextSource.parse(prompts=texts), 1800).prompts)

    assert traced(own + own) == own
    topped_up = traced(own[:6])
    assert topped_up[:6] == own[:6] and len(topped_up) == MOST_PROMPTS
