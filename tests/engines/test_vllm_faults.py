"""The bounds of vLLM's faults that need several GPUs, a vendor's target or a vendor's drafter."""

import json

import pytest

from dflash_forge.engines.release import Release
from dflash_forge.engines.setup import Launch
from dflash_forge.rules.case import Case
from dflash_forge.rules.engine_view import setup_of
from tests.support.fixtures import DRAFTERS, TARGETS
from tests.support.validate import GONE, changed, write_config

TP, PP, DP = (f"--{kind}-parallel-size" for kind in ("tensor", "pipeline", "data"))
DCP, PCP = (f"--{phase}-context-parallel-size" for phase in ("decode", "prefill"))
TRANSFER = "--kv-transfer-config"
NIXL, MORIIO = (json.dumps({"kv_connector": f"{name}Connector"}) for name in ("Nixl", "MoRIIO"))
ADAPTIVE = {"--speculative-config": '{"enable_adaptive_verification": true}'}
SCHEDULE = {"--speculative-config.num_speculative_tokens_per_batch_size": "[[1, 8, 7], [9, 9, 0]]"}
IN_STEP = SCHEDULE | {"--no-async-scheduling": None}
READING = {f"{TRANSFER}.kv_connector": "MoRIIOConnector", f"{TRANSFER}.extra.read_mode": "true"}
GLM, MINIMAX = {"model_type": "glm_moe_dsa"}, {"model_type": "minimax_m3_text"}
HYBRID = {"model_type": "qwen3_next"}
LAST_TAP = {"dflash_config.target_layer_ids": [1, 7, 14, 23]}


@pytest.fixture
def setup(tmp_path):
    def build(flags=None, target=None, drafter="flat", changes=None):
        config = changed(changes or {}, json.loads(DRAFTERS[drafter].read_text()))
        facts = json.loads(TARGETS["dense"].read_text()) | (target or {})
        case = Case.open(
            write_config(tmp_path / "drafter.json", config),
            write_config(tmp_path / "target" / "config.json", facts),
        )
        return setup_of(Release.parse("vllm").engine, case, launch=Launch(7, flags or {}))

    return build


def has(fault, version, setup):
    return f"vllm/{fault}" in {
        each.id for each in Release.parse(f"vllm@{version}").faults_for(setup)
    }


@pytest.mark.parametrize(
    ("fault", "faulty", "free", "flags", "target"),
    [
        ("data-parallel-assertion", "0.29.0", "0.30.0", {DP: "2"}, {"model_type": "qwen3_moe"}),
        ("decode-context-unaware", "0.28.0", "0.29.0", {TP: "2", DCP: "2"}, {}),
        ("decode-context-wrong-heads", "0.30.0", "0.31.0", {TP: "2", DCP: "2"}, {}),
        ("prefill-context-refused", "0.35.0", "0.36.0", {PCP: "2"}, {}),
        ("both-contexts-refused", "0.36.0", "0.35.0", {PCP: "2", DCP: "2"}, {}),
        ("pipeline-not-opted-in", "0.36.0", "0.29.0", {PP: "2"}, {"model_type": "qwen3_5_text"}),
        ("pipeline-opted-in-later", "0.34.0", "0.35.0", {PP: "2"}, {"model_type": "gpt_oss"}),
        ("pipeline-needs-opt-in", "0.30.0", "0.29.0", {PP: "2"}, {"model_type": "granite"}),
        ("nixl-pages-differ", "0.28.0", "0.29.0", {TRANSFER: NIXL}, {"num_key_value_heads": 1}),
        ("nixl-draft-block-sent", "0.24.0", "0.25.0", {TRANSFER: NIXL}, {}),
        ("moriio-write-refused", "0.32.0", "0.31.0", {TRANSFER: MORIIO}, HYBRID),
        ("adaptive-verification-refused", "0.29.0", "0.30.0", ADAPTIVE, {}),
        ("schedule-unknown", "0.23.0", "0.24.0", SCHEDULE, {}),
        ("schedule-needs-async", "0.31.0", "0.32.0", IN_STEP, {}),
        ("schedule-drafts-anyway", "0.32.0", "0.33.0", SCHEDULE, {}),
        ("v1-schedule-without-graphs", "0.28.0", "0.29.0", SCHEDULE, HYBRID),
        ("sparse-taps-not-reduced", "0.29.0", "0.28.0", {TP: "2"}, GLM),
        ("minimax-taps-not-reduced", "0.33.0", "0.34.0", {TP: "2"}, MINIMAX),
    ],
)  # fmt: skip
def test_a_flag_is_a_fault_up_to_its_bound(setup, fault, faulty, free, flags, target):
    assert has(fault, faulty, setup(flags, target))
    assert not has(fault, free, setup(flags, target))
    assert not has(fault, faulty, setup({}, target))


@pytest.mark.parametrize(
    ("version", "flags", "target"),
    [
        ("0.29.0", {DP: "2"}, {}),
        ("0.30.0", {TP: "16", DCP: "2"}, {}),
        ("0.30.0", {PP: "2"}, {}),
        ("0.36.0", {PCP: "1", DCP: "2", TRANSFER: NIXL}, {}),
        ("0.36.0", READING, HYBRID),
    ],
)
def test_the_same_flags_are_sound_elsewhere(setup, version, flags, target):
    assert Release.parse(f"vllm@{version}").faults_for(setup(flags, target)) == []


@pytest.mark.parametrize(
    ("fault", "faulty", "free"),
    [
        ("last-layer-untapped", "0.24.0", "0.25.0"),
        ("last-sparse-layer-untapped", "0.29.0", "0.28.0"),
    ],
)
def test_a_tap_on_the_last_layer(setup, fault, faulty, free):
    assert has(fault, faulty, setup(target=GLM, changes=LAST_TAP))
    assert not has(fault, free, setup(target=GLM, changes=LAST_TAP))
    assert not has(fault, faulty, setup(target=GLM))
    assert not has(fault, faulty, setup(changes=LAST_TAP))


def test_deepseek_s_class_name_on_a_drafter_of_qwen3_layers(setup):
    shared, own = (
        setup(drafter="dspark", changes={"architectures": [name]})
        for name in ("DSparkDraftModel", "Qwen3DSparkModel")
    )
    assert has("dspark-taken-for-deepseek", "0.28.0", shared)
    assert not has("dspark-taken-for-deepseek", "0.29.0", shared)
    assert not has("dspark-taken-for-deepseek", "0.28.0", own)


def test_a_muse_glimmer_assistant_attends_both_ways(setup):
    muse = {"model_type": "muse_glimmer_assistant", "architectures": ["MuseGlimmerAssistantModel"]}
    effective = setup(drafter="nested", changes=muse | {"use_sliding_window": GONE}).effective
    assert (effective.value("is_causal"), effective.cautions) == ([False] * 3, [])
    assert effective.value("sliding_window")


def test_only_drafts_from_the_anchor_cannot_be_scheduled_away(setup):
    anchored = setup(SCHEDULE, drafter="dspark", changes={"sample_from_anchor": True})
    assert has("schedule-divides-by-zero", "0.31.0", anchored)
    assert not has("schedule-divides-by-zero", "0.32.0", anchored)
    assert not has("schedule-divides-by-zero", "0.31.0", setup(SCHEDULE))
