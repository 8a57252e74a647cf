"""The effective config against each engine's own code: the same values, and the same refusals."""

import json
from dataclasses import replace

import pytest

from dflash_forge.checks.engine_view import view_of
from dflash_forge.checks.inputs import examine
from dflash_forge.checks.meaning import NEUTRAL
from dflash_forge.config.dialects import read_spec
from dflash_forge.config.speculators import write_speculators
from dflash_forge.engines.registry import parse_engine
from dflash_forge.targets.bundled import bundled_target
from dflash_forge.targets.facts import TargetFacts
from tests.oracles.engines import ORACLES
from tests.support.validate import (
    FAULTS,
    GONE,
    TAPS,
    TARGET,
    TRUE,
    F,
    S,
    changed,
    published_configs,
    write_config,
)

pytestmark = pytest.mark.oracle

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
_SWA = {"dflash_config.use_swa": True, "dflash_config.swa_window_size": 512}
# Legal spellings on which the engines part ways.
SPELLINGS = {
    "true": {},
    "use_swa, full layers": {**_SWA, "layer_types": [F] * 5, "use_sliding_window": False},
    "use_swa, mixed layers": _SWA,
    "use_swa, window switched off": {**_SWA, "use_sliding_window": False},
    "sliding by position": {"layer_types": GONE, "max_window_layers": 2},
    "nested causal": {"dflash_config.causal": True},
    "both causal keys": {"dflash_config.causal": True, "is_causal": False},
    "is_neox_style": {"is_neox_style": False},
    "rope_is_neox_style": {"rope_is_neox_style": False},
    "top-level taps": {TAPS: GONE, "target_layer_ids": [2, 9, 30, 40, 60]},
    "eagle ids too": {"eagle_aux_hidden_state_layer_ids": [3, 17, 32, 47, 62]},
    "nested depth": {"num_target_layers": GONE, "dflash_config.num_target_layers": 64},
    "yarn": {"rope_scaling": _YARN},
    "yarn and partial rotary": {"rope_scaling": _YARN, "partial_rotary_factor": 0.5},
    "no kv heads": {"num_key_value_heads": GONE},
    "no epsilon": {"rms_norm_eps": GONE, "max_position_embeddings": GONE},
    "no model type": {"model_type": GONE},
    "llama model type": {"model_type": "llama", "head_dim": GONE, "use_sliding_window": GONE},
    "block size as text": {"block_size": "16"},
    "taps as text": {TAPS: ["1", "16", "31", "46", "61"]},
    "theta as text": {"rope_theta": "1e7"},
    "count as a float": {"sliding_window": 2048.0},
}
_INNER = "transformer_layer_config"
SPECULATORS_SPELLINGS = {
    "true": {},
    "non-causal": {"sliding_window_non_causal": True},
    "no causality key": {"sliding_window_non_causal": GONE},
    "full layers": {f"{_INNER}.layer_types": [F] * 5},
    "all sliding": {f"{_INNER}.layer_types": [S] * 5},
    "window switched off": {f"{_INNER}.use_sliding_window": False},
    "no theta": {f"{_INNER}.rope_theta": GONE, f"{_INNER}.rope_parameters": GONE},
    "flat theta": {f"{_INNER}.rope_parameters": GONE},
    "no head_dim": {f"{_INNER}.head_dim": GONE},
    "no block size": {"block_size": GONE},
    "no mask": {"mask_token_id": GONE},
    "no taps": {"aux_hidden_state_layer_ids": GONE},
}
# Checked in code that runs only beside a served target, so these were read and not run.
NOT_RUN = {("sglang", "mask-out-of-range"), ("sglang", "tap-last-layer")}


@pytest.fixture(params=ORACLES)
def agree(request, tmp_path):
    def check(config, target=None):
        target = target or bundled_target(TARGET).facts
        subject = examine(config, "config.json", target=target)
        view = view_of(parse_engine(request.param), subject)
        if not view.stops and any(note.code == "engine-not-verified" for note in view.cautions):
            return False
        _write_folder(tmp_path, config, target)
        try:
            theirs = ORACLES[request.param](tmp_path, target)
        except Exception:
            if not view.stops:
                raise
            return True
        assert [stop for stop in view.stops if (view.name, stop.code) not in NOT_RUN] == []
        ours = _flat(view)
        assert {name: ours[name] for name in theirs} == theirs
        return True

    return check


def _write_folder(folder, config, target):
    from safetensors.numpy import save_file

    write_config(folder / "config.json", config)
    save_file({}, str(folder / "model.safetensors"))
    facts = {name: getattr(target, name) for name in ("hidden_size", "num_hidden_layers")}
    facts |= {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_attention_heads": 1,
    }
    write_config(folder / "target" / "config.json", facts)


def _flat(view):
    values = NEUTRAL | {name: row.value for name, row in view.effective.items()}
    scaling = values["rope_scaling"] or {"rope_type": "default"}
    return values | {"rope_type": scaling["rope_type"], "rope_factor": scaling.get("factor")}


def _or_skip(compared):
    if not compared:
        pytest.skip("validate reports this case as not verified")


@pytest.mark.parametrize("name", [name for name, fault in FAULTS.items() if fault.changes])
def test_faults(agree, name):
    if name == "EAGLE-3 config":
        pytest.skip("validate shows no effective config for it")
    _or_skip(agree(FAULTS[name].config))


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(agree, name):
    _or_skip(agree(changed(SPELLINGS[name])))


@pytest.mark.parametrize("name", SPECULATORS_SPELLINGS)
def test_speculators_layout(agree, name):
    spec = replace(read_spec(TRUE, "true"), extras={})
    _or_skip(agree(changed(SPECULATORS_SPELLINGS[name], write_speculators(spec, TARGET))))


def test_published_configs(agree, shared, subtests):
    for path, _ in published_configs(shared):
        config = json.loads(path.read_text())
        spec = read_spec(config, str(path))
        target = TargetFacts(
            "its target", "local", spec.hidden_size, spec.num_target_layers or 40, spec.vocab_size
        )
        with subtests.test(path.parent.name):
            _or_skip(agree(config, target))
