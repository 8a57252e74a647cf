"""Where the engines part ways. tests/oracles holds the same rules against the engines' own code."""

import pytest

from dflash_forge.config.dialects import read_stated, write_speculators
from dflash_forge.drafters.registry import TABLE
from dflash_forge.engines.engine import ENGINE_NAMES
from dflash_forge.engines.release import Release
from dflash_forge.rules.case import Case
from dflash_forge.rules.engine_view import view_of
from dflash_forge.targets.facts import bundled_target
from tests.support.validate import ALL, FAULTS, GONE, MASK, TAPS, TARGET, TRUE, F, S, changed

SPECULATORS = write_speculators(read_stated(TRUE, "true", TABLE), TARGET)
SWA = {"dflash_config.use_swa": True, "dflash_config.swa_window_size": 512, "layer_types": [F] * 5}
NESTED_FACTOR = FAULTS["nested partial rotary"].changes
DFLASH2 = {
    "architectures": ["DFlash2DraftModel"],
    "layer_types": [S] * 5,
    **{f"dflash_config.{key}": 2 for key in ("conv_kernel_size", "conv_group_size")},
    **{f"dflash_config.{key}": 16 for key in ("selector_rank", "selector_top_k")},
}


def view(engine, config):
    case = Case(target=bundled_target(TARGET).facts).with_config(config)
    return view_of(Release.parse(engine), case)


@pytest.mark.parametrize(
    ("engine", "changes", "field", "value", "status"),
    [
        ("vllm", {}, "block_size", None, "unused"),
        ("vllm", {"rope_theta": GONE}, "rope_theta", 10000, "default"),
        ("vllm", {"head_dim": GONE}, "head_dim", 128, "default"),
        ("vllm", {"sliding_window": GONE}, "sliding_window", 4096, "default"),
        ("vllm", {"model_type": "qwen3_5"}, "rope_theta", None, "unknown"),
        ("vllm", SWA, "layer_types", [S] * 5, "stated"),
        ("sglang", SWA, "layer_types", [F] * 5, "differs"),
        ("vllm", NESTED_FACTOR, "partial_rotary_factor", 0.25, "stated"),
        ("sglang", NESTED_FACTOR, "partial_rotary_factor", 1, "differs"),
        ("z-lab", NESTED_FACTOR, "partial_rotary_factor", 1, "differs"),
        ("sglang", {"dflash_config.causal": False}, "is_causal", [True] * 4 + [False], "differs"),
        ("sglang", {TAPS: GONE}, "target_layer_ids", [1, 16, 31, 46, 61], "default"),
        ("sglang", {MASK: GONE}, "mask_token_id", None, "default"),
        ("z-lab", {"dflash_config.block_size": 8}, "block_size", 8, "stated"),
        ("speculators", {"dflash_config.block_size": 8}, "block_size", 16, "differs"),
        ("llama.cpp", {}, "is_causal", [False] * 5, "differs"),
        ("llama.cpp", {"use_sliding_window": False}, "layer_types", [F] * 5, "differs"),
        ("llama.cpp", {MASK: GONE, "mask_token_id": 5}, "mask_token_id", None, "differs"),
        ("speculators", DFLASH2, "variant", "dflash", "differs"),
    ],
)
def test_effective_value(engine, changes, field, value, status):
    row = view(engine, changed(changes)).effective[field]
    assert (row.value, row.status) == (value, status)


def test_vllm_makes_full_layers_causal_in_the_speculators_layout():
    assert view("vllm", SPECULATORS).differing["is_causal"].value == [True] * 5
    assert view("speculators", SPECULATORS).differing == {}
    assert view("sglang", SPECULATORS).stops[0].code == "engine-layout"


@pytest.mark.parametrize("name", [name for name, fault in FAULTS.items() if fault.stops])
def test_stops_carry_the_code_of_their_fault(name):
    fault = FAULTS[name]
    stopped = {e: {stop.code for stop in view(e, fault.config).stops} for e in ALL.split()}
    assert stopped == {e: {fault.code} if e in fault.stops else set() for e in ALL.split()}


def test_another_activation_stops_the_servers_and_is_lost_in_llama_cpp():
    config = changed({"hidden_act": "gelu"})
    assert [e for e in ALL.split() if view(e, config).stops] == ["vllm", "sglang"]
    assert view("llama.cpp", config).differing["hidden_act"].value == "silu"


@pytest.mark.parametrize("engine", ENGINE_NAMES)
def test_every_value_names_its_source_file(engine):
    sources = {row.source for row in view(engine, TRUE).effective.values()}
    assert sources
    assert all(source.endswith((".py", ".cpp")) for source in sources)


def test_an_old_release_shows_what_it_really_uses():
    effective = view("vLLM==0.20.1", TRUE).effective
    assert effective["target_layer_ids"].value == [0, 15, 30, 45, 60]
    assert effective["layer_types"].value == [F] * 5
