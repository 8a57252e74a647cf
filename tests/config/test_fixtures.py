"""Each dialect of config, as a raw file, through the public API."""

import json
import shutil
from pathlib import Path

import jsonschema
import pytest

from dflash_forge import Geometry, diff, export, infer_config, inspect, validate
from tests.support.checkpoints import write_sparse
from tests.support.fixtures import BLOCK_DRAFTERS, DRAFTERS, SHAPES, TARGETS, WEIGHTS

S, F = "sliding_attention", "full_attention"

COMMON = {
    "hidden_size": 384, "num_hidden_layers": 3, "num_key_value_heads": 2, "head_dim": 64,
    "target_layer_ids": [1, 7, 14, 21], "mask_token_id": 4990, "block_size": 12,
    "rope_theta": 250000, "rms_norm_eps": 1e-5,
}  # fmt: skip
FULL = {"layer_types": [F] * 3, "is_causal": [False] * 3}
SLIDING = {"layer_types": [S] * 3, "sliding_window": 768, "is_causal": [False] * 3}
MEANINGS = {
    "flat": FULL,
    "nested": {"layer_types": [S, S, F], "sliding_window": 768, "is_causal": [True, True, False]},
    "yarn": FULL | {"attention_bias": True},
    "dflash2": SLIDING | {"selector_top_k": 6, "output_multiplier": 0.25},
    "use_swa": SLIDING | {"attention_value_scale": 0.75, "partial_rotary_factor": 0.5},
    "laguna": SLIDING | {"variant": "laguna", "is_causal": [True] * 3},
    "dspark": FULL | {"variant": "dspark"},
    "domino": FULL | {"variant": "domino"},
    "speculators": FULL | {"draft_vocab_size": 1200},
    "speculators_dflash2": SLIDING | {"variant": "dflash2", "selector_top_k": 6},
}


def with_weights(folder, name):
    write_sparse(folder / "model.safetensors", WEIGHTS[name][1])
    shutil.copy(DRAFTERS[name], folder / "config.json")
    return folder


@pytest.mark.parametrize("name", BLOCK_DRAFTERS)
def test_each_dialect_is_read_for_what_it_means(name):
    (view,) = validate(DRAFTERS[name], engine="vllm").to_json()["engines"]
    expected = COMMON | MEANINGS[name]
    assert {field: view["effective"][field]["stated"] for field in expected} == expected


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", BLOCK_DRAFTERS)
def test_no_dialect_draws_an_error(name, target):
    report = validate(DRAFTERS[name], target=TARGETS[target])
    assert [found for found in report.findings if found.severity == "error"] == []


def test_an_eagle3_config_is_named():
    report = validate(DRAFTERS["eagle3"])
    assert "eagle" in report.findings[0].message.lower()
    assert report.engines == ()


@pytest.mark.parametrize("name", ["flat", "nested", "yarn", "dflash2", "use_swa"])
def test_the_schema_accepts_the_zlab_layout(name):
    schema = Path(__file__).parents[2] / "schemas" / "drafter-config.schema.json"
    jsonschema.validate(json.loads(DRAFTERS[name].read_text()), json.loads(schema.read_text()))


@pytest.mark.parametrize("name", WEIGHTS)
def test_each_dialect_fits_its_tensors(tmp_path, name):
    folder = with_weights(tmp_path, name)
    report = inspect(folder)
    assert (report.variant, report.geometry) == (
        WEIGHTS[name][0],
        Geometry(384, 3, 8, 2, 64, 1024, 4),
    )
    assert validate(folder, target=TARGETS["dense"]).ok


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_rewritten_config_means_the_same(tmp_path, name):
    source = with_weights(tmp_path / "source", name)
    export(source, tmp_path / "out", engine="vllm", target=TARGETS["dense"])
    differences = diff(DRAFTERS[name], tmp_path / "out" / "config.json").differences
    assert [entry for entry in differences if entry.impact != "none"] == []


def test_dialects_differ_only_where_their_meanings_do():
    differences = diff(DRAFTERS["flat"], DRAFTERS["nested"]).differences
    changed = {entry.field for entry in differences if entry.impact != "none"}
    assert {"layer_types"} <= changed <= {"layer_types", "sliding_window", "is_causal"}


def test_a_trailing_comma_is_located(tmp_path):
    body = DRAFTERS["use_swa"].read_text().removesuffix("\n}\n")
    (tmp_path / "config.json").write_text(f"{body},\n}}\n")
    found = next(f for f in validate(tmp_path).findings if f.code == "json-trailing-comma")
    assert f"line {len(body.splitlines())}," in found.message


@pytest.mark.parametrize("target", TARGETS)
def test_each_kind_of_target_gives_its_text_models_facts(tmp_path, target):
    weights = write_sparse(tmp_path / "model.safetensors", SHAPES)
    fields = infer_config(weights, TARGETS[target]).fields
    expected = {"num_target_layers": 24, "vocab_size": 5000, "rope_theta": 250000}
    assert {name: fields[name].value for name in expected} == expected


def test_a_cached_copy_of_a_known_target_is_recognised(tmp_path, qwen36_weights):
    config = json.loads(TARGETS["hybrid"].read_text())
    config["text_config"] |= {
        "hidden_size": 5120, "num_hidden_layers": 64, "intermediate_size": 17408, "head_dim": 256,
        "num_attention_heads": 24, "num_key_value_heads": 4, "vocab_size": 248320,
        "layer_types": ["linear_attention", F] * 32,
    }  # fmt: skip
    (folder := tmp_path / "models--Qwen--Qwen3.6-27B" / "snapshots" / "0a1b").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    assert infer_config(qwen36_weights, folder).references == ("z-lab/Qwen3.6-27B-DFlash",)
