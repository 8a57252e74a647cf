"""MTP heads and EAGLE-3 drafters: live, replayed, and refused. tests/oracles has their oracles."""

from itertools import chain

import pytest

from dflash_forge import ForgeError
from dflash_forge.core.sampling import Sampling
from dflash_forge.measure.replay import replay
from dflash_forge.targets.facts import layers_for
from dflash_forge.targets.model import TargetModel
from tests.support.models import DEPTH
from tests.support.stepwise import (
    NEW,
    PROMPTS,
    add_mtp_head,
    fit,
    load_entry,
    texts_and_features,
    write_eagle3,
)
from tests.support.targets import random_target, save_target
from tests.support.traces import record, speculate


@pytest.mark.parametrize(
    ("kind", "family"),
    [("mtp", "qwen3.5"), ("mtp", "qwen3.5-multimodal"), ("eagle3", "qwen3"), ("reduced", "llama")],
)
def test_replay_equals_the_live_loop_which_is_lossless(kind, family, tmp_path):
    model = random_target(family)
    folder = save_target(model, tmp_path / "target")
    if kind == "mtp":
        drafter = load_entry("mtp", add_mtp_head(model, folder), model)
    else:
        drafter = load_entry(
            write_eagle3(tmp_path / "d", 96 if kind == "eagle3" else 80), folder, model
        )
    texts, features = texts_and_features(model, drafter)
    fit(drafter, texts, features)
    target, layers = TargetModel(model), layers_for(drafter.config.target_layer_ids, DEPTH)
    live = speculate(target, drafter, PROMPTS, NEW, layers=layers)
    assert [reply.tokens for reply in live] == texts.tolist()
    assert {1, 4} <= {*chain(*(reply.steps for reply in live))}
    trace = record(target, PROMPTS, NEW, layers, tmp_path / "trace")
    assert replay(drafter, trace, layers).lengths == [reply.steps for reply in live]
    (sampled,) = speculate(target, drafter, PROMPTS[:1], NEW, (), Sampling(1.0, top_k=1), layers)
    assert sampled.steps == live[0].steps


@pytest.mark.parametrize(
    ("changes", "taps"),
    [
        ({}, (0, 1, 2)),
        (
            {
                "eagle_aux_hidden_state_layer_ids": None,
                "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]},
            },
            (1, 2, 3),
        ),
        ({"eagle_aux_hidden_state_layer_ids": None}, (1, 1, 0)),
    ],
)
def test_eagle3_taps_are_numbered_as_their_place_in_the_config_says(changes, taps, tmp_path):
    model = random_target()
    drafter = load_entry(
        write_eagle3(tmp_path / "d", **changes), save_target(model, tmp_path / "t"), model
    )
    assert drafter.config.target_layer_ids == taps


def test_a_target_without_a_head_is_refused_by_name(tmp_path):
    model = random_target("qwen3.5")
    with pytest.raises(ForgeError) as refusal:
        load_entry("mtp", save_target(model, tmp_path), model)
    assert refusal.value.finding.code == "tensor-missing"


def test_another_familys_head_is_not_run_as_qwens(tmp_path):
    model = random_target("qwen3")
    with pytest.raises(ForgeError) as refusal:
        load_entry("mtp", add_mtp_head(model, save_target(model, tmp_path)), model)
    assert refusal.value.finding.code == "variant-unsupported"
