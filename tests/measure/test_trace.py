import copy
import json
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from dflash_forge.core.findings import ForgeError
from dflash_forge.drafters.model import LiveDrafts, ReplayDrafts, Vocabulary
from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.replay import replay
from dflash_forge.measure.trace import Trace, every_layer
from dflash_forge.targets.facts import NORMED
from dflash_forge.targets.load import load_target
from dflash_forge.targets.model import TargetModel
from dflash_forge.targets.target import Target
from tests.support.models import DEPTH, DFLASH2, VOCABULARY, random_drafter, zlab_twin
from tests.support.targets import fitted_drafter, random_target
from tests.support.traces import record, replies, speculate

PROMPTS = [
    [3, 4, 5, 6, 7, 8, 9, 10],
    [3, 4, 5, 60, 61, 62, 63, 64, 65, 66],
    [3, 4, 5, 90, 2, 1, 7, 7],
]
NEW = 30
KINDS = {
    "dflash": {},
    "sliding": {"layer_types": ("sliding_attention", "full_attention"), "sliding_window": 4},
    "last layer": {"target_layer_ids": (1, DEPTH - 1)},
    "dflash2": DFLASH2,
    "from the anchor": {"sample_from_anchor": True},
}


@cache
def pair(kind):
    target = TargetModel(random_target())
    texts = [text[: 8 + NEW] for text in replies(target, PROMPTS, NEW, ())]
    drafter = fitted_drafter(target.model, texts, 35, **KINDS[kind])
    if selector := getattr(
        drafter, "candidate_selector", None
    ):  # untrained, so made loud enough to matter
        selector.predecessor_codebook.mul_(30), selector.successor_codebook.mul_(30)
    return (
        target,
        drafter,
        tuple(NORMED if tap == DEPTH - 1 else tap for tap in drafter.config.target_layer_ids),
    )


def recorded(target, path, stops=(), **options):
    return record(target, PROMPTS, NEW, every_layer(DEPTH), path, stops, **options)


def live(target, drafter, layers, stops=()):
    return speculate(target, drafter, PROMPTS, NEW, stops, layers=layers)


@pytest.mark.parametrize("kind", ["dflash", "sliding", "last layer", "dflash2"])
def test_every_step_is_zlabs(kind, monkeypatch):
    zlab = pytest.importorskip("dflash.model")
    monkeypatch.setattr(zlab, "_cuda_time", lambda: 0.0)
    target, drafter, layers = pair(kind)
    decoded = live(target, drafter, layers)
    assert len({*chain(*(each.steps for each in decoded))}) >= 4
    for prompt, ours in zip(PROMPTS, decoded, strict=True):
        theirs = zlab.dflash_generate(
            zlab_twin(drafter), target.model, torch.tensor([prompt]), NEW, None, return_stats=True
        )
        assert ours.tokens == theirs.output_ids[0].tolist()
        assert ours.steps == theirs.acceptance_lengths


@pytest.mark.parametrize("stopping", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_replay_equals_the_live_loop(kind, stopping, tmp_path):
    target, drafter, layers = pair(kind)
    stops = {replies(target, PROMPTS[:1], 14, ())[0][-1]} if stopping else ()
    expected = [each.steps for each in live(target, drafter, layers, stops)]
    trace = recorded(target, tmp_path / "trace", stops)
    assert max(chain(*expected)) > 2
    assert replay(drafter, trace, layers).lengths == expected
    assert replay(drafter, trace, layers, indices=[2, 0]).lengths == [expected[2], expected[0]]


def test_replay_sees_a_winner_that_the_text_never_uses(tmp_path):
    target, fitted, layers = pair("dflash")
    trace, drafter = recorded(target, tmp_path / "trace"), copy.deepcopy(fitted)
    used = [*dict.fromkeys(trace.texts[0].tokens[9:])]
    unused = sorted(set(range(1, VOCABULARY)).difference(*(r.tokens for r in trace.texts)))
    drafter.head[unused[:6]] = drafter.head[used[:6]] * 1.1
    steps = replay(drafter, trace, layers).lengths
    assert steps == [each.steps for each in live(target, drafter, layers)]
    assert steps != replay(fitted, trace, layers).lengths


class Bigrams(LiveDrafts, ReplayDrafts):
    """Drafts a token at a time from the one before, with no logits that replay could rank."""

    drafts_per_step = 4

    def __init__(self, texts):
        self.next = torch.zeros(VOCABULARY, dtype=torch.long)
        for text in texts:
            self.next[text[:-1]] = torch.tensor(text[1:])

    def live(self):
        return self

    def replaying(self, features, texts):
        return self

    def propose(self, features, text, limit, pick):
        chain = text[-1:]
        while len(chain) <= min(self.drafts_per_step, limit - len(text) - 1):
            chain.append(int(self.next[chain[-1]]))
        return torch.tensor(chain)[1:], None

    def states(self, rows, anchors, limits):
        return torch.zeros(len(rows), self.drafts_per_step, 1)

    def choose(self, states, previous):
        return self.next[torch.cat(previous)]


def test_a_proposer_of_another_kind_replays_as_it_runs(tmp_path):
    target = pair("dflash")[0]
    trace = recorded(target, tmp_path / "trace")
    drafter = Bigrams(text.tokens for text in trace.texts)
    steps = replay(drafter, trace, (0,)).lengths
    assert steps == [each.steps for each in live(target, drafter, (0,))]
    assert {1, 2, 3} <= {*chain(*steps)}


def test_replay_of_a_reduced_vocabulary(tmp_path):
    target, fitted, layers = pair("dflash")
    ids = torch.arange(VOCABULARY - 1, 20, -1)
    drafter = random_drafter(vocabulary=Vocabulary(fitted.embedding, fitted.head[ids], ids))
    drafter.load_state_dict(fitted.state_dict())
    steps = replay(drafter, recorded(target, tmp_path / "trace"), layers).lengths
    assert steps == [each.steps for each in live(target, drafter, layers)]
    assert max(chain(*steps)) > 2


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])
def test_a_trace_holds_transformers_hidden_states(family, tmp_path):
    model = random_target(family)
    trace = recorded(TargetModel(model), tmp_path / "trace")
    stored = load_file(trace.path)  # by the safetensors library
    for index, text in enumerate(trace.texts):
        states = model(torch.tensor([text.tokens[:-1]]), output_hidden_states=True).hidden_states
        for layer, expected in [(0, states[1]), (2, states[3]), (NORMED, states[DEPTH])]:
            torch.testing.assert_close(
                trace.hidden(index, layer), expected[0], atol=2e-3, rtol=1e-3
            )
        raw = trace.hidden(index, DEPTH - 1)
        torch.testing.assert_close(model.model.norm(raw), trace.hidden(index, NORMED))
        assert torch.equal(stored["hidden.3"][trace.runs[index][0].start :][: len(raw)], raw)
    assert trace.texts.prompts[1] == Prompt.from_text("é 1")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("trace") / "trace"
    return recorded(TargetModel(random_target()), path, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("metadata", "tensors", "code"),
    [
        ({"version": "4"}, {}, "format-too-new"),
        ({"version": "one"}, {}, "trace-invalid"),
        ({"format": "pt"}, {}, "trace-invalid"),
        ({"info": json.dumps({"target": 3})}, {}, "trace-invalid"),
        ({}, {"lengths": torch.tensor([9, 9, 999])}, "trace-invalid"),
        ({}, {"hidden.2": torch.zeros(3, 32)}, "trace-invalid"),
    ],
)
def test_a_trace_that_cannot_be_trusted_is_refused(saved, tmp_path, metadata, tensors, code):
    with safe_open(saved.path, "pt") as file:
        metadata = file.metadata() | metadata
    save_file(load_file(saved.path) | tensors, tmp_path / "bad", metadata)
    with pytest.raises(ForgeError) as refusal:
        Trace.open(tmp_path / "bad")
    assert refusal.value.finding.code == code


@pytest.mark.parametrize(
    ("name", "stored"), [("dense-awq", "7a5cd26918d16a77"), ("hybrid-gguf", "5c8eb5b03ffe3182")]
)
def test_a_fingerprint_is_the_one_that_stored_traces_hold(name, stored):
    folder = Path(__file__).parents[1] / "fixtures" / "formats" / name
    assert Target(load_target(folder)).fingerprint.startswith(stored)


def test_a_missing_layer_is_named(saved):
    with pytest.raises(ForgeError, match=r"hidden\.2"):
        replace(saved, layers=(0,)).require_layers([0, 2])


@settings(max_examples=300)
@given(at=st.integers(0, 1200), byte=st.sampled_from(b'09-"[]{}\\,: \xff\x00'))
def test_a_damaged_trace_is_read_or_refused(saved, at, byte):
    data, path = bytearray(saved.path.read_bytes()), saved.path.with_name("damaged")
    data[at] = byte
    path.write_bytes(data)
    try:
        trace = Trace.open(path)
    except ForgeError:
        return
    for index, text in enumerate(trace.texts):
        assert len(trace.features(index, trace.layers)) == len(text.tokens) - 1
        assert isinstance(trace.texts.prompts[index].label, str)
