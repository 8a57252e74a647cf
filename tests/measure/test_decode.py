from collections import Counter
from functools import cache
from itertools import cycle

import pytest
import torch

from dflash_forge.core.sampling import Sampling
from dflash_forge.drafters.dflash.model import DFlashModel
from dflash_forge.drafters.model import Vocabulary
from dflash_forge.measure.decode import Decoding, Sampler, Speculator
from dflash_forge.targets.facts import NORMED
from dflash_forge.targets.model import TargetModel
from tests.support.models import DFLASH2, VOCABULARY, random_drafter
from tests.support.targets import FAMILIES, plain_text, random_target
from tests.support.traces import replies

PROMPT, NEW = [7, 30, 2, 55, 81, 9, 14], 31
GREEDY = Sampler(Sampling())
# How many of its five drafts each step gets right, and the step lengths that must follow.
SCRIPTS = {
    "in full": ([5], [6] * 5),
    "in part": ([2, 0, 5, 1, 4, 3], [3, 1, 6, 2, 5, 4, 3, 1, 5]),
    "not at all": ([0], [1] * 30),
}


@cache
def family_and_text(family):
    model = random_target(family, seed=1)
    return TargetModel(model), plain_text(model, PROMPT, NEW)


def speculator(target, **changes):
    drafter = random_drafter(vocabulary=Vocabulary(*target.tables()), **changes)
    return Speculator(target, drafter, drafter.config.target_layer_ids)


def script_drafts(monkeypatch, text, start, right):
    """Replace the drafts by the text's own tokens, spoiled from a scripted position on."""
    counts, known = cycle(right), [start + 1]

    def propose(drafter, hidden, anchor, sampler):
        count, drafts = next(counts), torch.tensor(text[known[0] :][: len(hidden)], dtype=int)
        drafts[count:] = (drafts[count:] + 1) % VOCABULARY
        known[0] += count + 1
        return drafts, None

    monkeypatch.setattr(DFlashModel, "propose", propose)


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_output_is_plain_greedy_decoding(family, script, monkeypatch):
    (target, text), (right, steps) = family_and_text(family), SCRIPTS[script]
    assert len(set(text)) > 12
    script_drafts(monkeypatch, text, len(PROMPT), right)
    decoded = speculator(target).decode(PROMPT, NEW, (), GREEDY)
    assert (decoded.tokens, decoded.steps) == (text, steps)


@pytest.mark.parametrize("likely", range(5))
@pytest.mark.parametrize("family", ["qwen3.5", "gemma3"])
def test_verifying_in_two_stages_takes_the_same_steps(family, likely, monkeypatch):
    (target, text), (right, steps) = family_and_text(family), SCRIPTS["in part"]
    script_drafts(monkeypatch, text, len(PROMPT), right)
    monkeypatch.setattr(Decoding, "_likely", lambda _, drafts: min(likely, drafts))
    before = target.passes
    decoded = speculator(target).decode(PROMPT, NEW, (), GREEDY)
    assert (decoded.tokens, decoded.steps) == (text, steps)
    assert target.passes - before == 1 + len(steps) + sum(step > likely + 1 for step in steps)


@pytest.mark.parametrize("family", ["qwen3.5", "gemma3"])
def test_a_prompt_of_one_token(family):
    target, _ = family_and_text(family)
    assert speculator(target).decode([7], 9, (), GREEDY).tokens == plain_text(target.model, [7], 9)


def test_a_stop_token_inside_an_accepted_run_ends_the_reply(monkeypatch):
    target, text = family_and_text("qwen3")
    stop = text[len(PROMPT) + 3]
    script_drafts(monkeypatch, text, len(PROMPT), [5])
    expected = text[: text.index(stop, len(PROMPT)) + 1]
    assert speculator(target).decode(PROMPT, NEW, {stop}, GREEDY).tokens == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_batched_generation_is_plain_greedy_decoding(family, monkeypatch):
    monkeypatch.setattr("dflash_forge.targets.model.PREFILL_POSITIONS", 8)
    target, text = family_and_text(family)
    prompts = [[*PROMPT, 1, 2, 3, 4, 5, 6], [*PROMPT[:3], 8, 8, 8, 8], PROMPT, [*PROMPT, 4]]
    stop, expected = text[len(PROMPT) + 2], []
    for prompt in prompts:
        reply = plain_text(target.model, prompt, 9)[len(prompt) :]
        expected.append(prompt + reply[: [*reply, stop].index(stop) + 1])
    assert replies(target, prompts, 9, {stop}) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_taps_are_transformers_hidden_states(family):
    (target, _), taken = family_and_text(family), {}
    with target.capture([0, 2, NORMED], taken.__setitem__):
        target.prefill(torch.tensor([PROMPT]), target.new_cache())
    states = target.model(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states
    torch.testing.assert_close(taken, {0: states[1], 2: states[3], NORMED: states[4]})


@pytest.mark.parametrize("kind", ["plain", "reduced", "dflash2", "nan"])
def test_sampling_keeps_the_targets_distribution(kind):
    torch.manual_seed(0)
    ids = torch.tensor([0, 2, 5]) if kind == "reduced" else None
    vocabulary = Vocabulary(torch.randn(6, 32), torch.randn(6 if ids is None else 3, 32) * 0.2, ids)
    drafter = random_drafter(vocabulary=vocabulary, **(DFLASH2 if kind == "dflash2" else {}))
    hidden = torch.randn(2, 32) * (torch.nan if kind == "nan" else 1)
    logits = torch.tensor([[2.0, 1.5, 0, 1, -9, 0.5], [0, 1, 2, 0, -9, 1], [1, 0, 0, 0, 0, 0]])
    sampler, runs = Sampler(Sampling(temperature=0.8)), 1500
    outputs = [
        sampler.accept(*drafter.propose(hidden, torch.tensor([1]), sampler.pick), logits)
        for _ in range(runs)
    ]
    for position in (0, 1):
        counts = Counter(output[position] for output in outputs if len(output) > position)
        seen = torch.tensor([counts[token] / counts.total() for token in range(6)])
        slack = 1.8 / counts.total() ** 0.5
        assert counts.total() > 150
        assert (seen - (logits[position] / 0.8).softmax(-1)).abs().max() < slack


@pytest.mark.parametrize("changes", [{}, DFLASH2, {"sample_from_anchor": True}])
def test_sampling_from_the_top_token_alone_is_greedy(changes):
    target, text = family_and_text("qwen3")
    for sampling in (Sampling(1.0, top_k=1), Sampling(1.0, top_p=1e-6), Sampling(1e-9)):
        decoded = speculator(target, **changes).decode(PROMPT, 12, (), Sampler(sampling))
        assert decoded.tokens == text[: len(PROMPT) + 12]
