"""What validate passes, transformers builds; and what is written here, validate passes."""

import json
import random
from copy import deepcopy

import numpy as np
import pytest

from dflash_forge import ForgeError, export, infer_config, validate
from dflash_forge.config.kinds import ACTIVATIONS
from dflash_forge.config.rope import ROPE_TYPES
from tests.support.checkpoints import drafter_shapes, write_sparse, write_target
from tests.support.cli import refusal
from tests.support.validate import GONE, changed, severities, write_config

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
SCALINGS = [
    YARN,
    LLAMA3,
    LONGROPE,
    {"type": "linear", "factor": 2},
    {**YARN, "rope_type": "dynamic"},
]
IN_SCALING = {
    "rope_type": [GONE, None, "yran", "default", "linear", "llama3", "proportional", 3],
    "factor": [GONE, None, 0, -2, "4", "big", 0.5, 8, [2]],
    "original_max_position_embeddings": [GONE, None, 0, "1024", 512.0, 2048],
    "low_freq_factor": [GONE, None, 0, "1"],
    "short_factor": [GONE, [1.0], "x", [1.0] * 8],
    "beta_fast": [None, 0, "x", 16],
    "mscale": [0, 1.0, "x"],
    "attention_factor": [None, 1, "x"],
    "rope_theta": [None, 1, 5e5],
}
FIELDS = {
    "rope_theta": [None, 0, 1, 0.5, 1e4, "1e6", 1e308],
    "partial_rotary_factor": [None, 0, 0.01, 0.125, 0.2, 0.5, 1, 1.5, 1e308],
    "rms_norm_eps": [None, 0, 1, 1e-5, "1e-5"],
    "dtype": [None, "bf16", "auto", "torch.bfloat16", "float16", "int4", 16],
    "hidden_act": [None, "gelu", "swiglu", "SiLU"],
    "max_position_embeddings": [None, 0, 8192, 8192.0, "8192"],
    "layer_types": [
        None,
        ["full_attention"],
        ["full_attention", "local"],
        ["sliding_attention"] * 2,
    ],
    "sliding_window": [None, 0, 64, "64"],
    "block_size": [None, 1, 8],
    "vocab_size": [None, 100, 200, 300],
    "num_target_layers": [None, 3, 12],
    "head_dim": [None, 16, 8],
    "attention_bias": [None, False, "false"],
    "eos_token_id": [None, 2, [1, 2], "2"],
    "pad_token_id": [None, -1, 0, 500],
    "quantization_config": [None, {"quant_method": "fp8"}],
}
OTHER_KEYS = {
    "torch_dtype": ["fp16", "float32"],
    "attention_dropout": [None, 0, "0.0"],
    "initializer_range": [None, 0, 1, 0.02],
    "tie_word_embeddings": [None, "false", 0],
    "use_cache": [None, "true"],
    "use_sliding_window": [None, True, 1],
    "max_window_layers": [None, 1, 2.0],
    "rope_parameters": [None, {}, {"full_attention": {"rope_type": "default"}}],
}


@pytest.fixture
def pair(tmp_path):
    weights = write_sparse(tmp_path / "drafter/model.safetensors", drafter_shapes())
    return weights.parent, write_target(tmp_path / "target")


def build(folder):
    from dflash.model import DFlashDraftModel
    from transformers import Qwen3Config

    return DFlashDraftModel(Qwen3Config.from_pretrained(folder))


def random_scaling(rng):
    keys = rng.sample(sorted(IN_SCALING), rng.randint(0, 2))
    return changed({key: rng.choice(IN_SCALING[key]) for key in keys}, rng.choice(SCALINGS))


def random_changes(rng, choices, rope_keys):
    changes = {
        key: rng.choice(choices[key]) for key in rng.sample(sorted(choices), rng.randint(0, 2))
    }
    return deepcopy(
        changes | ({rng.choice(rope_keys): random_scaling(rng)} if rng.random() < 0.5 else {})
    )


@pytest.mark.slow
def test_what_validate_passes_transformers_builds(pair, tmp_path):
    (folder, target), rng, passed = pair, random.Random(0), 0
    sound = infer_config(folder, target).config
    for _ in range(CASES := 250):
        changes = random_changes(rng, FIELDS | OTHER_KEYS, ["rope_scaling", "rope_parameters"])
        write_config(folder / "config.json", sound | changes)
        if validate(folder, engine="z-lab").ok or validate(folder, use_references=False).ok:
            passed += 1
            try:
                build(folder)
            except Exception as failure:
                pytest.fail(f"{changes} passed, but: {failure!r}")
    assert CASES / 5 < passed < CASES * 4 / 5


@pytest.mark.slow
def test_what_set_writes_validate_passes_and_transformers_builds(pair):
    (folder, target), rng, written = pair, random.Random(1), 0
    for _ in range(CASES := 150):
        overrides = random_changes(rng, FIELDS, ["rope_scaling"])
        try:
            config = infer_config(folder, target, overrides=overrides).config
        except ForgeError:
            continue
        written += 1
        write_config(folder / "config.json", config)
        assert validate(folder).ok, overrides
        build(folder)
    assert CASES / 5 < written < CASES * 4 / 5


@pytest.mark.slow
def test_what_export_writes_validate_passes_and_transformers_builds(pair, tmp_path):
    (folder, target), rng, written = pair, random.Random(2), 0
    sound = infer_config(folder, target).config
    for case in range(CASES := 60):
        changes = random_changes(rng, FIELDS | OTHER_KEYS, ["rope_scaling", "rope_parameters"])
        write_config(folder / "config.json", sound | changes)
        try:
            export(folder, output := tmp_path / str(case), engine="vllm")
        except ForgeError:
            continue
        written += 1
        assert validate(output).ok, changes
        build(output)
    assert CASES / 5 < written < CASES


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_scaling": {"rope_type": "yarn"}}, "no factor"),
        ({"rope_parameters.rope_type": "linear"}, "no factor"),
        ({"rope_scaling": {**YARN, "rope_type": "yran"}}, "yran"),
        ({"rope_parameters": YARN, "rope_scaling": {"type": "yarn"}}, "no factor"),
        ({"dtype": "bf16"}, "bf16"),
        ({"partial_rotary_factor": 1e308}, "at most 1"),
        ({"hidden_act": None}, "null"),
    ],
)
def test_the_cause_is_named(pair, changes, named):
    folder, target = pair
    write_config(folder / "config.json", changed(changes, infer_config(folder, target).config))
    first = validate(folder).findings[0]
    assert first.severity == "error" and named in first.message


def test_fix_spells_a_dtype_out(pair):
    folder, target = pair
    path = write_config(folder / "config.json", infer_config(*pair).config | {"dtype": "bf16"})
    assert severities(validate(folder, target=target, fix=True)) == {}
    assert json.loads(path.read_text())["dtype"] == "bfloat16"


def test_smoke_refuses_a_huge_factor_before_it_loads_anything(pair):
    folder, _ = pair
    write_config(
        folder / "config.json", infer_config(*pair).config | {"partial_rotary_factor": 1e308}
    )
    assert refusal("smoke", folder)["code"] == "config-value-invalid"


def test_numpy_values_are_overrides_like_any_others(pair):
    plain = {
        "block_size": 8,
        "target_layer_ids": [2, 5, 8],
        "is_causal": True,
        "rope_scaling": YARN,
    }
    arrays = {name: np.array(value)[()] for name, value in plain.items()}
    arrays["rope_scaling"] = YARN | {"factor": np.float32(4)}
    assert (
        infer_config(*pair, overrides=arrays).config == infer_config(*pair, overrides=plain).config
    )


def test_the_names_are_those_of_transformers():
    from transformers.activations import ACT2FN
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    assert set(ROPE_TYPES) <= set(ROPE_INIT_FUNCTIONS)
    assert set(ACT2FN) <= set(ACTIVATIONS)
