"""DSpark and Domino in the live loop and in replay."""

from collections import Counter
from itertools import chain

import pytest
import torch

from dflash_forge.core.sampling import Sampling
from dflash_forge.drafters.model import Vocabulary
from dflash_forge.measure.decode import Sampler
from dflash_forge.measure.replay import replay
from tests.support.chained import NEW, PROMPTS, decoded, fitted, target_and_texts
from tests.support.models import CHAINED, random_drafter
from tests.support.targets import plain_text
from tests.support.traces import record


def steps(drafter, stops=()):
    return [reply.steps for reply in decoded(drafter, stops)]


@pytest.mark.parametrize("kind", CHAINED)
def test_the_output_is_the_targets_own(kind):
    model, replies = target_and_texts()[0].model, decoded(fitted(kind))
    assert len({*chain(*(reply.steps for reply in replies))}) >= 4  # some accepted, some not
    assert [reply.tokens for reply in replies] == [plain_text(model, p, NEW) for p in PROMPTS]


@pytest.mark.parametrize("kind", CHAINED)
def test_replay_equals_the_live_loop(kind, tmp_path):
    (target, texts), drafter = target_and_texts(), fitted(kind)
    taps, stops = drafter.config.target_layer_ids, {texts[0][21]}
    trace = record(target, PROMPTS, NEW, taps, tmp_path / "trace", stops)
    assert replay(drafter, trace, taps).lengths == steps(drafter, stops)


@pytest.mark.parametrize("kind", ["vanilla", "domino", "domino unshifted"])
def test_the_other_reading_of_the_anchor_loses_drafts(kind):
    drafter = fitted(kind)
    other = drafter.config.replace(sample_from_anchor=not drafter.config.sample_from_anchor)
    assert len([*chain(*steps(drafter.with_config(other)))]) > 1.15 * len([*chain(*steps(drafter))])


@pytest.mark.parametrize("kind", CHAINED)
def test_choosing_along_its_own_drafts_gives_them_again(kind):
    ids = torch.arange(40) * 2
    vocabulary = Vocabulary(torch.randn(96, 32), torch.randn(40, 32) * 0.1, ids)
    drafter = random_drafter(vocabulary=vocabulary, draft_vocab_size=40, **CHAINED[kind])
    hidden, anchor = torch.randn(5, 32), torch.tensor([7])
    drafts, _ = drafter.propose(hidden, anchor, Sampler(Sampling()).pick)
    previous = torch.cat([anchor, drafts[:-1]])
    assert torch.equal(ids[drafter.draft_logits(hidden, previous).argmax(-1)], drafts)


@pytest.mark.parametrize("kind", ["rnn", "domino"])
def test_sampling_keeps_the_targets_distribution(kind):
    torch.manual_seed(0)
    vocabulary = Vocabulary(torch.randn(6, 32), torch.randn(6, 32) * 0.1)
    drafter = random_drafter(vocabulary=vocabulary, vocab_size=6, **CHAINED[kind])
    hidden, sampler = torch.randn(2, 32) * 0.3, Sampler(Sampling(temperature=0.8))
    logits = torch.tensor([[2.0, 1.5, 0, 1, -9, 0.5], [0, 1, 2, 0, -9, 1], [1, 0, 0, 0, 0, 0]])
    outputs = [
        sampler.accept(*drafter.propose(hidden, torch.tensor([1]), sampler.pick), logits)
        for _ in range(1000)
    ]
    for position in (0, 1):
        counts = Counter(output[position] for output in outputs if len(output) > position)
        seen = torch.tensor([counts[token] / counts.total() for token in range(6)])
        assert counts.total() > 150
        assert (
            seen - (logits[position] / 0.8).softmax(-1)
        ).abs().max() < 1.8 / counts.total() ** 0.5
