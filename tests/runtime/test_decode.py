from collections import Counter
from functools import cache
from itertools import cycle

import pytest
import torch
from transformers import DynamicCache

from dflash_forge.layers.decoder import Vocabulary
from dflash_forge.runtime import rewind
from dflash_forge.runtime.decode import Speculator, decode_plainly, divergence
from dflash_forge.runtime.greedy import generate
from dflash_forge.runtime.sampling import Sampler, Sampling
from dflash_forge.runtime.target import NORMED, Target
from dflash_forge.variants.dflash.model import Drafter
from tests.support.models import DFLASH2, VOCABULARY, random_drafter
from tests.support.targets import FAMILIES, plain_text, random_target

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
    return Target(model), plain_text(model, PROMPT, NEW)


def speculator(target, **changes):
    drafter = random_drafter(vocabulary=Vocabulary(*target.vocabulary()), **changes)
    return Speculator(target, drafter, drafter.spec.target_layer_ids)


def script_drafts(monkeypatch, text, start, right):
    """Replace the drafts by the text's own tokens, spoiled from a scripted position on."""
    counts, known = cycle(right), [start + 1]

    def propose(drafter, hidden, anchor, sampler):
        count, drafts = next(counts), torch.tensor(text[known[0] :][: len(hidden)], dtype=int)
        drafts[count:] = (drafts[count:] + 1) % VOCABULARY
        known[0] += count + 1
        return drafts, None

    monkeypatch.setattr(Drafter, "propose", propose)


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_output_is_plain_greedy_decoding(family, script, monkeypatch):
    (target, text), (right, steps) = family_and_text(family), SCRIPTS[script]
    assert len(set(text)) > 12
    script_drafts(monkeypatch, text, len(PROMPT), right)
    decoded = speculator(target).decode(PROMPT, NEW, (), GREEDY)
    assert (decoded.tokens, decoded.steps) == (text, steps)


@pytest.mark.parametrize("family", ["qwen3.5", "gemma3"])
def test_restoring_a_copy_is_as_good_as_cutting(family, monkeypatch):
    target, text = family_and_text(family)
    script_drafts(monkeypatch, text, len(PROMPT), SCRIPTS["in part"][0])
    loop = speculator(target)
    loop.cut = False
    assert loop.decode(PROMPT, NEW, (), GREEDY).tokens == text


@pytest.mark.parametrize("kept", range(1, 7))
def test_rollback_restores_the_recurrent_state(kept):
    target, text = family_and_text("qwen3.5")
    tokens, cache = torch.tensor(text), target.new_cache()
    target.prefill(tokens[None, :7], cache)
    verifier = rewind.Verifier(target, cache, 6, cut=rewind.cache_is_croppable(target, 6))
    verifier.verify(torch.cat([tokens[7 : 7 + kept], torch.full((6 - kept,), 3)]), 7)
    verifier.keep(kept)
    logits = verifier.verify(tokens[7 + kept : 13 + kept], 7 + kept)
    expected = target.model(tokens[None]).logits[0, 7 + kept : 13 + kept]
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)


def test_a_cache_that_keeps_too_few_states_is_not_cut(monkeypatch):
    monkeypatch.setattr(
        rewind, "_record", lambda cache, _: DynamicCache.activate_past_recording(cache)
    )
    assert not rewind.cache_is_croppable(family_and_text("qwen3.5")[0], 6)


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
    assert decode_plainly(target, PROMPT, NEW, {stop}, GREEDY).tokens == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_batched_generation_is_plain_greedy_decoding(family, monkeypatch):
    monkeypatch.setattr("dflash_forge.runtime.target.PREFILL_POSITIONS", 8)
    target, text = family_and_text(family)
    prompts = [[*PROMPT, 1, 2, 3, 4, 5, 6], [*PROMPT[:3], 8, 8, 8, 8], PROMPT, [*PROMPT, 4]]
    stop, expected = text[len(PROMPT) + 2], []
    for prompt in prompts:
        reply = plain_text(target.model, prompt, 9)[len(prompt) :]
        expected.append(prompt + reply[: [*reply, stop].index(stop) + 1])
    assert generate(target, prompts, 9, {stop}) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_taps_are_transformers_hidden_states(family):
    (target, _), taken = family_and_text(family), {}
    with target.capture([0, 2, NORMED], taken.__setitem__):
        target.prefill(torch.tensor([PROMPT]), target.new_cache())
    states = target.model(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states
    torch.testing.assert_close(taken, {0: states[1], 2: states[3], NORMED: states[4]})


def test_a_near_tie_is_told_from_a_divergence():
    model = random_target()
    text = plain_text(model, PROMPT, 2)
    twin, stranger = (text[-1] + 1) % VOCABULARY, (text[-1] + 2) % VOCABULARY
    model.lm_head.weight[twin] = model.lm_head.weight[text[-1]] * 0.995
    assert divergence(Target(model), text, text) is None
    assert not divergence(Target(model), [*text[:-1], twin], text).is_near_tie
    rounded = Target(model.bfloat16())
    assert divergence(rounded, [*text[:-1], twin], text).is_near_tie
    assert not divergence(rounded, [*text[:-1], stranger], text).is_near_tie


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
