"""Each silent fault as a Reading."""

import json

import pytest
import torch

from dflash_forge.config.dialects import write_speculators
from dflash_forge.config.provenance import UNNAMED_TARGET
from dflash_forge.engines.engine import all_engines, engine_named
from dflash_forge.engines.release import Release
from dflash_forge.rules.case import Case
from dflash_forge.rules.release_readings import ReleaseReading, as_read_by, fault_readings
from tests.support.models import CHAINED, HIDDEN, VOCABULARY, random_drafter
from tests.support.targets import random_target, save_drafter, save_target
from tests.support.validate import GONE, F, S, changed, write_config

SILENT = [f for e in all_engines() for f in e.known_faults if f.effect in ("ruins", "weakens")]
TABLES = {f"{n}.weight": torch.ones(VOCABULARY, HIDDEN) for n in ("embed_tokens", "lm_head")}
REDUCED = {"lm_head.weight": torch.ones(40, HIDDEN), "d2t": torch.arange(40)}
DSPARK, MASK = CHAINED["vanilla"], "mask_embedding.pt"
SLIDING = {"layer_types": (S, S), "sliding_window": 12}
MIXED = SLIDING | {"layer_types": (S, F)}
FLAT_CAUSAL = {"is_causal": True, "keys": {"dflash_config.causal": GONE}}
NESTED_CAUSAL = {"keys": {"dflash_config.causal": True}}
NO_HEAD = {"sample_from_anchor": False, "skipped": ["markov_head"]}
SGLANG = "python -m sglang.launch_server --model-path t --speculative-draft-model-path d"

# By the row's name, or its id where engines differ: a drafter that it bears on, and the changes.
FAULTS = {
    "taps-early": ({"target_layer_ids": (1, 2)}, {"target_layer_ids": (0, 1)}),
    "text-only-taps-early": (
        {"target_layer_ids": (1, 2), "target_class": "Qwen3_5ForCausalLM"},
        {"target_layer_ids": (0, 1)},
    ),
    "head-skipped": (DSPARK, NO_HEAD),
    "sliding-ignored": (MIXED, {"layer_types": (F, F), "sliding_window": None}),
    "sliding-not-causal": (SLIDING, {"is_causal": False}),
    "sliding-always-causal": (
        SLIDING | {"is_causal": False, "keys": {"dflash_config.causal": GONE}},
        {"is_causal": True},
    ),
    "is-causal-ignored": (FLAT_CAUSAL, {"is_causal": False}),
    "nested-causal-ignored": (NESTED_CAUSAL, {"is_causal": False}),
    "full-never-causal": (MIXED | FLAT_CAUSAL, {"is_causal": None}),
    "full-layers-made-causal": (MIXED | {"layout": "speculators"}, {"is_causal": True}),
    "neox-style-ignored": ({"rope_is_neox_style": False}, {"rope_is_neox_style": True}),
    "targets-rope-style": ({"rope_is_neox_style": False}, {"rope_is_neox_style": True}),
    "laguna-theta-ignored": (
        SLIDING | {"rope_theta": 5e5, "keys": {"model_type": "laguna", "rope_parameters": GONE}},
        {"rope_theta": 10000},
    ),
    "partial-rotary-ignored": (
        {"keys": {"partial_rotary_factor": 0.5}},
        {"partial_rotary_factor": 1},
    ),
    "value-scale-ignored": ({"attention_value_scale": 0.5}, {"attention_value_scale": 1}),
    "no-anchor-drafts": ({"sample_from_anchor": True}, {"sample_from_anchor": False}),
    "headless-anchor-drafts": (CHAINED["no head"], {"sample_from_anchor": False}),
    "anchor-always-drafts": (DSPARK | {"sample_from_anchor": False}, {"sample_from_anchor": True}),
    "anchor-never-drafts": (DSPARK | {"layout": "speculators"}, {"sample_from_anchor": False}),
    "mask-file-ignored": ({"has_mask_file": True}, {"skipped": [MASK]}),
    "dspark-mask-file-ignored": (DSPARK | {"has_mask_file": True}, {"skipped": [MASK]}),
    "own-tables-ignored": ({"tensors": TABLES}, {"skipped": ["embed_tokens", "lm_head"]}),
    "own-head-ignored": (
        {"tensors": TABLES, "keys": {"has_own_lm_head": True}},
        {"skipped": ["lm_head"]},
    ),
    "no-draft-vocabulary": ({"tensors": REDUCED}, {"skipped": ["d2t", "lm_head"]}),
    "draft-vocabulary-ignored": ({"tensors": REDUCED}, {"skipped": ["d2t", "lm_head"]}),
    "domino-skipped": (
        CHAINED["domino"],
        {"sample_from_anchor": False, "skipped": ["embed_proj", "prefix_gru"]},
    ),
    "dspark-under-dflash-class": (
        DSPARK | {"keys": {"architectures": ["DFlashDraftModel"]}},
        NO_HEAD,
    ),
    "other-algorithm": (DSPARK | {"command": f"{SGLANG} --speculative-algorithm DFLASH"}, NO_HEAD),
}
NOT_RUN_HERE = {"sglang/sinks-ignored"}  # a drafter with sinks does not run, even as written


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_target(random_target(), tmp_path_factory.mktemp("target"))


@pytest.fixture
def open_case(tmp_path, target):
    def opened(keys=None, tensors=None, has_mask_file=False, layout="", command=None, **values):
        own_target = target
        if name := values.pop("target_class", None):
            own_target = write_config(
                tmp_path / "target" / "config.json",
                json.loads((target / "config.json").read_text()) | {"architectures": [name]},
            )
        drafter = random_drafter(**values)
        path = save_drafter(drafter, tmp_path, **tensors or {}) / "config.json"
        config = json.loads(path.read_text())
        if layout:
            config = write_speculators(drafter.config.as_stated(), UNNAMED_TARGET)
        path.write_text(json.dumps(changed(keys or {}, config)))
        if has_mask_file:
            torch.save(torch.ones(HIDDEN), tmp_path / MASK)
        return Case.open(tmp_path, own_target, command=command)

    return opened


def test_every_silent_fault_is_modelled_or_says_why_not():
    assert [f.id for f in SILENT if bool(f.reads or f.skips) == bool(f.unmodelled)] == []


@pytest.mark.parametrize(
    "fault",
    [fault for fault in SILENT if not fault.unmodelled and fault.id not in NOT_RUN_HERE],
    ids=lambda fault: fault.id,
)
def test_a_modelled_fault_changes_what_its_row_says_and_keeps_the_draft_count(open_case, fault):
    engine, name = fault.id.split("/")
    drafter, changes = FAULTS[name]
    reading = (case := open_case(**drafter)).reading()
    read = {f.id: each for f, each in fault_readings(case, reading, engine_named(engine))}[fault.id]
    assert read.changes_from(reading) == changes
    assert read.config.drafts_per_step == reading.config.drafts_per_step


@pytest.mark.parametrize(
    ("release", "drafter", "changes"),
    [
        ("vllm@0.22.0", {}, {}),
        # Up to 0.22 no layer is causal. Then all are, if dflash_config.causal says so.
        ("vllm@0.22.0", SLIDING | NESTED_CAUSAL, {"layer_types": (F, F), "is_causal": False}),
        ("vllm@0.24.0", SLIDING | NESTED_CAUSAL, {"layer_types": (F, F)}),
        ("vllm@0.24.0", SLIDING | FLAT_CAUSAL, {"layer_types": (F, F), "is_causal": False}),
        ("vllm@0.25.0", FAULTS["sliding-always-causal"][0], {}),
        (
            "vllm@0.25.0",
            {"layout": "speculators", "keys": {"sliding_window_non_causal": False}},
            {},
        ),
        ("sglang@0.5.13", MIXED | FLAT_CAUSAL, {"layer_types": (F, F), "is_causal": False}),
        # What the newest code reads otherwise.
        ("llama.cpp", MIXED, {"is_causal": False}),
        ("sglang", NESTED_CAUSAL, {"is_causal": False}),
        ("vllm", {"input_embedding_scale": 4.0}, {"input_embedding_scale": 1.0}),
        ("sglang", FAULTS["own-head-ignored"][0], {"skipped": ["embed_tokens"]}),
    ],
)
def test_a_release_s_faults_combine_as_in_its_source(open_case, release, drafter, changes):
    reading = (case := open_case(**drafter)).reading()
    found = as_read_by(case, reading, Release.parse(release)).changes_from(reading)
    assert found == changes | ({"sliding_window": None} if "layer_types" in changes else {})


def test_a_tap_before_the_first_layer_is_not_taken_for_the_last(open_case):
    """In a trace, layer -1 is the last one after the final norm."""
    reading = (case := open_case(target_layer_ids=(0, 2))).reading()
    served = ReleaseReading(case, reading, Release.parse("vllm@0.21.0"))
    assert [(each.name, each.reading) for each in served.departures] == [("vllm/taps-early", None)]
    assert fault_readings(case, reading, served.release.engine) == []
