from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from benchmarks.training.questions import questions
from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.drafters.loader import load_draft_model
from dflash_forge.drafters.reading import Reading
from dflash_forge.measure.prompts import built_in_questions
from dflash_forge.measure.trace import Trace
from dflash_forge.search.budget import MOST_PROMPTS
from dflash_forge.search.smooth_score import (
    DECAY,
    Margin,
    SmoothScorer,
    _moments,
    compare,
    reads_the_target,
    split,
)
from dflash_forge.targets.load import load_target
from dflash_forge.targets.target import Target
from tests.support.models import zlab_twin
from tests.support.recover import TRUTH


def test_the_score_is_the_cross_entropy_of_zlabs_drafter(planted):
    pytest.importorskip("dflash")
    trace = Trace.open(planted.trace)
    embedding, head = Target(load_target(planted.target)).tables()
    reading = Reading(open_checkpoint(planted.drafter), TRUTH, raw_last_tap=True)
    drafter = load_draft_model(reading, lambda: (embedding, head))
    batch = split(trace, MOST_PROMPTS, on_cpu=True)[0].batches[-1]
    scorer = SmoothScorer(drafter, trace, batch.prompts)
    ours = scorer.loss_with_mask(reading, batch, embedding[TRUTH.mask_token_id])

    twin, total, weight = zlab_twin(drafter), 0.0, 0.0
    for index, anchors in zip(batch.prompts, batch.positions, strict=True):
        tokens = trace.texts[index].tokens
        for at in anchors:
            hidden = twin(
                position_ids=torch.arange(at + TRUTH.block_size)[None],
                noise_embedding=embedding[[tokens[at], *[TRUTH.mask_token_id] * 4]][None],
                target_hidden=trace.features(index, TRUTH.target_layer_ids)[None, :at],
            )[0, 1:]
            for position, (state, token) in enumerate(zip(hidden, tokens[at + 1 :], strict=False)):
                loss = F.cross_entropy(head @ state, torch.tensor(token)).item()
                total += DECAY**position * loss
                weight += DECAY**position
    assert float(ours) == pytest.approx(total / weight, rel=1e-4)


@pytest.mark.parametrize(("gain", "expected"), [(0.0, False), (0.3, True)])
def test_a_faint_use_of_the_target_is_not_taken_for_none(gain, expected):
    def noisy(reading, batches):
        return Margin(gain, 0.3 / len(batches) ** 0.5, 8 * len(batches))

    assert reads_the_target(SimpleNamespace(over_control=noisy), None, range(19)) is expected


def losses_of(logits, labels):
    moments = _moments(logits, labels).double().numpy()
    return np.vstack([moments, np.ones(len(labels))])[..., None]


def test_blurring_an_overconfident_drafter_gains_nothing():
    torch.manual_seed(0)
    logits = 2 * torch.randn(4000, 50)
    labels = logits.softmax(-1).multinomial(1)[:, 0]
    plain = F.cross_entropy(1.15 * logits, labels) - F.cross_entropy(logits, labels)
    calibrated = compare(losses_of(logits, labels), losses_of(1.15 * logits, labels))
    assert plain > 0.015
    assert abs(calibrated.nats) < 0.002


def test_the_standard_error_counts_prompts_not_their_correlated_parts():
    rng, prompts = np.random.default_rng(0), np.repeat(np.arange(30), 8)

    def noise():
        moments = np.zeros((5, len(prompts), 1))
        moments[4] = 1
        moments[0, :, 0] = rng.normal(size=30)[prompts] + rng.normal(size=len(prompts))
        return moments

    scores = [compare(noise(), noise(), list(prompts)).z for _ in range(400)]
    assert np.std(scores) == pytest.approx(1, abs=0.12)


def test_no_token_is_both_searched_and_held_out(planted):
    searched, held_out = split(Trace.open(planted.trace), MOST_PROMPTS, on_cpu=True)
    assert not set(searched.prompts) & set(held_out.prompts)
    places = [
        (prompt, at)
        for batch in searched.batches + held_out.batches
        for prompt, anchors in zip(batch.prompts, batch.positions, strict=True)
        for at in anchors
    ]
    assert len(places) == len(set(places)) == 40 * 47


def test_the_search_prompts_are_distinct_and_never_trained_on():
    asked = [prompt.messages[0]["content"] for prompt in built_in_questions()]
    assert len(set(asked)) == len(asked) >= MOST_PROMPTS
    assert not set(asked) & set(questions(768))
