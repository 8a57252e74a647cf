"""The table of known faults: its bounds, and what validate makes of each kind of row."""

import json

import pytest

from dflash_forge import validate
from dflash_forge.engines.release import Release
from dflash_forge.engines.setup import Launch
from dflash_forge.rules.case import Case
from dflash_forge.rules.engine_view import setup_of
from tests.support.fixtures import DRAFTERS, TARGETS
from tests.support.validate import GONE, MASK, F, S, changed, severities, write_config

EARLY, SLIDING, OLD = "engine-taps-early", "engine-sliding-ignored", "engine-too-old"
IGNORED, BUDGET, CONTEXT = "engine-will-ignore", "engine-token-budget", "engine-context"
SMALL_BLOCK = {"block_size": 8, "dflash_config.block_size": 8}
NINE_DRAFTS = dict.fromkeys(SMALL_BLOCK, 10)
MROPE = {"rope_type": "default", "mrope_section": [12, 10, 10]}
FP8 = {"quant_method": "fp8"}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 8192}


@pytest.fixture
def files(tmp_path):
    def write(drafter, changes=None, target="dense", **target_changes):
        config = json.loads(DRAFTERS[drafter].read_text())
        if "dflash_config" in config:
            config = changed(SMALL_BLOCK, config)
        facts = json.loads(TARGETS[target].read_text())
        facts.get("text_config", facts).update(target_changes)
        return (
            write_config(tmp_path / "drafter.json", changed(changes or {}, config)),
            write_config(tmp_path / "target" / "config.json", facts),
        )

    return write


def found(engine, config, target):
    report = validate(config, target=target, engine=engine)
    own = {issue.code for issue in (*report.engines[0].stops, *report.engines[0].cautions)}
    return {code: severity for code, severity in severities(report).items() if code in own}


def launched(engine, config, target, drafts, flags):
    release = Release.parse(engine)
    setup = setup_of(release.engine, Case.open(config, target), launch=Launch(drafts, flags))
    return {fault.code: fault.is_fatal(setup) for fault in release.faults_for(setup)}


@pytest.mark.parametrize(
    ("engine", "last", "fixed", "drafter", "changes", "code"),
    [
        ("vllm", "0.19.1", "0.20.0", "flat", {}, OLD),
        ("vllm", "0.21.0", "v0.22", "flat", {}, EARLY),
        ("vllm", "0.27.1", "0.28.0", "flat", {MASK: GONE, "mask_token_id": 4990}, OLD),
        ("vllm", "0.24.0", "0.25.0", "nested", {"layer_types": [S] * 3}, SLIDING),
        ("vllm", "0.25.1", "0.26.0+cu129", "nested", {}, OLD),
        ("vllm", "0.25.1", "0.26.0", "nested", {"layer_types": [S] * 3}, IGNORED),
        ("vllm", "0.22.1", "0.23.0", "flat", {"dflash_config.causal": True}, IGNORED),
        ("vllm", "0.27.1", "0.28.0", "nested", {"is_causal": False}, IGNORED),
        ("vllm", "0.27.1", "0.28.0", "dflash2", {}, OLD),
        ("vllm", "0.24.0", "0.25.0", "laguna", {}, OLD),
        ("vllm", "0.27.1", "0.28.0", "flat", NINE_DRAFTS, BUDGET),
        ("vllm", "0.28.0", "0.29.0", "speculators_dflash2", {}, OLD),
        ("vllm", "0.28.0", "0.29.0", "flat", {"is_neox_style": False}, IGNORED),
        ("vllm", "0.30.0", "0.31.0", "use_swa", {}, IGNORED),
        ("vllm", "0.32.0", "0.33.0", "flat", {"max_position_embeddings": 4096}, CONTEXT),
        ("vllm", "0.34.0", "0.35.0", "flat", {"sample_from_anchor": True}, OLD),
        ("lmdeploy", "0.17.0", "0.18.0", "flat", {}, OLD),
        ("mlx-vlm", "0.4.4", "0.5.0", "flat", {}, OLD),
        ("speculators", "0.4.0.1", "0.5.0", "flat", {}, OLD),
        ("vllm", "0.28.0", "0.29.0", "flat", {"rope_scaling": MROPE}, "rope-mrope"),
        ("vllm", "0.30.0", "0.31.0", "flat", {"quantization_config": FP8}, "engine-quantization"),
        ("sglang", "0.4.0", "0.5.11", "flat", {}, OLD),
        ("sglang", "0.5.13.post1", "0.5.14", "nested", {}, SLIDING),
        ("sglang", "0.5.14", "0.5.15", "laguna", {}, OLD),
        ("sglang", "0.5.16", "0.5.17", "flat", {"is_causal": True}, IGNORED),
        ("sglang", "0.5.17", "0.5.18", "nested", {"is_causal": False}, IGNORED),
        ("sglang", "0.5.18", "0.5.19", "dflash2", {}, OLD),
        ("sglang", "0.5.19", "0.5.20", "use_swa", {}, IGNORED),
        ("sglang", "0.5.23", "1.0.1", "use_swa", {"layer_types": [S] * 3}, OLD),
    ],
)  # fmt: skip
def test_a_fault_ends_at_its_bound(files, engine, last, fixed, drafter, changes, code):
    paths = files(drafter, changes)
    assert code in found(f"{engine}@{last}", *paths)
    assert code not in found(f"{engine}@{fixed}", *paths)


@pytest.mark.parametrize(("drafter", "severity"), [("flat", "info"), ("dspark", "warning")])
def test_a_logit_scale_that_is_not_read_matters_only_beside_a_head(files, drafter, severity):
    config, target = files(drafter, {"dflash_config.output_multiplier": 0.5})
    findings = validate(config, target=target, engine="sglang").findings
    assert [each.severity for each in findings if "For output_mult" in each.message] == [severity]


@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_a_plain_drafter_draws_nothing_in_any_release(files, name):
    paths = files("flat", {"eagle_aux_hidden_state_layer_ids": [2, 8, 15, 22]})
    for release in Release.parse(name).engine.releases:
        assert found(f"{name}@{release}", *paths) == {}, release


@pytest.mark.parametrize("engine", ["vllm@0.99.0", "vllm@1.0", "sglang@1.0.2", "z-lab@0.2.0"])
def test_a_newer_release_is_said_to_be_so(files, engine):
    config, target = files("flat")
    findings = validate(config, target=target, engine=engine).findings
    (note,) = [each for each in findings if each.code == "engine-not-verified"]
    assert (note.severity, "is newer than" in note.message) == ("warning", True)


@pytest.mark.parametrize(
    ("engine", "architecture", "expected"),
    [
        ("vllm@0.23.0", "Qwen3NextForCausalLM", {"engine-target-unsupported": "error"}),
        ("vllm@0.24.0", "Qwen3NextForCausalLM", {}),
        ("vllm", "Exaone4_5_ForConditionalGeneration", {"engine-target-unsupported": "error"}),
        ("vllm", "Glm4MoeForCausalLM", {"engine-target-unsupported": "error"}),
        ("vllm@0.26.0", "Qwen3_5ForCausalLM", {"engine-target-unknown": "warning"}),
        ("vllm", "HomeMadeForCausalLM", {"engine-target-unknown": "warning"}),
        ("sglang@0.5.13", "Gemma4ForCausalLM", {"engine-target-unsupported": "error"}),
        ("sglang@0.5.14", "Gemma4ForCausalLM", {}),
        ("sglang", "Qwen2ForCausalLM", {"engine-target-unsupported": "error"}),
    ],
)
def test_whether_the_target_can_be_tapped(files, engine, architecture, expected):
    assert found(engine, *files("flat", architectures=[architecture])) == expected


@pytest.mark.parametrize(
    ("engine", "drafter", "changes", "target", "expected"),
    [
        ("vllm@0.35.0", "dflash2", {}, {"torch_dtype": "float16"}, "engine-dtype"),
        ("vllm", "dflash2", {}, {"torch_dtype": "float16"}, None),
        ("vllm", "dflash2", {"dtype": "float32"}, {"torch_dtype": "float16"}, "engine-dtype"),
        ("vllm", "flat", {}, {"torch_dtype": "float16"}, None),
        ("vllm", "yarn", {}, {"max_position_embeddings": 16384}, CONTEXT),
        ("vllm", "flat", {"rope_scaling": YARN}, {"max_position_embeddings": 16384}, None),
        ("vllm@0.28.0", "flat", {}, {"model_type": "deepseek_v3"}, IGNORED),
        ("sglang", "flat", {}, {"torch_dtype": "float16"}, "engine-dtype"),
        ("sglang", "flat", {"torch_dtype": "float32"}, {}, "engine-dtype"),
        ("sglang", "flat", {"torch_dtype": GONE}, {"torch_dtype": "float16"}, None),
        ("sglang", "flat", {}, {"max_position_embeddings": 8193}, CONTEXT),
        ("sglang", "flat", {}, {"rope_scaling": {"rope_type": "linear", "factor": 2}}, CONTEXT),
        ("sglang", "flat", {}, {"rope_scaling": YARN}, None),
        ("sglang@0.5.13", "flat", {}, {"target": "hybrid"}, "engine-radix-cache"),
        ("sglang@0.5.14", "flat", {}, {"target": "hybrid"}, None),
        ("z-lab", "flat", {}, {"target": "hybrid"}, "engine-target-unsupported"),
        ("z-lab", "flat", {"layer_types": [F] * 3}, {"target": "rope_by_layer_type"}, None),
    ],
)
def test_faults_of_a_pair(files, engine, drafter, changes, target, expected):
    paths = files(drafter, changes, **target)
    assert found(engine, *paths) == ({expected: "warning"} if expected else {})


@pytest.mark.parametrize(
    ("engine", "drafts", "flags", "target", "expected"),
    [
        ("vllm@0.26.0", 8, {}, {}, {}),
        ("vllm@0.26.0", 9, {}, {}, {BUDGET: True}),
        ("vllm@0.26.0", 15, {"--max-num-batched-tokens": "14336"}, {}, {BUDGET: True}),
        ("vllm@0.26.0", 15, {"--max-num-batched-tokens": "16k"}, {}, {}),
        ("vllm@0.26.0", 15, {"--max-num-seqs": "64"}, {}, {}),
        ("vllm@0.30.0", 7, {"--max-model-len": "32K"}, {}, {CONTEXT: False}),
        ("sglang", 7, {"--context-length": "9000"}, {}, {CONTEXT: True}),
        ("sglang", 7, {"--dtype": "bfloat16"}, {"torch_dtype": "float16"}, {}),
        (
            "sglang",
            7,
            {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"},
            {"max_position_embeddings": 9000},
            {},
        ),
    ],
)
def test_a_known_launch_line_decides(files, engine, drafts, flags, target, expected):
    assert launched(engine, *files("flat", **target), drafts, flags) == expected


@pytest.mark.parametrize(
    ("fault", "release", "drafter", "target", "drafts", "flags"),
    [
        ("taps-early", "vllm@0.21.0", "flat", {}, 7, {}),
        ("token-budget", "vllm@0.26.0", "flat", {}, 15, {}),
        ("float16-overflow", "vllm@0.35.0", "dflash2", {"torch_dtype": "float16"}, 7, {}),
        ("long-request-crash", "vllm@0.30.0", "flat", {}, 7, {"--max-model-len": "32K"}),
        ("other-method", "vllm", "flat", {}, 7, {"--speculative-config": '{"method": "dspark"}'}),
        ("mixed-layers-refused", "vllm@0.25.1", "nested", {}, 7, {}),
        ("radix-cache", "sglang@0.5.13", "flat", {"target": "hybrid"}, 7, {}),
        ("short-draft-window", "sglang", "flat", {}, 7, {"--speculative-draft-window-size": "4"}),
        ("quantization-inherited", "sglang", "flat", {}, 7, {"--quantization": "fp8"}),
        ("dtypes-differ", "lmdeploy", "flat", {"torch_dtype": "float16"}, 7, {}),
    ],
)
def test_a_cure_ends_its_fault(files, fault, release, drafter, target, drafts, flags):
    def faults(release, case, flags):
        release = Release.parse(release)
        setup = setup_of(release.engine, case, launch=Launch(drafts, flags))
        held, upgrade = release.faults_for(setup), release.engine.upgrade
        return {each.id: each.cure(setup, upgrade(each, setup)) for each in held}

    case, fault = Case.open(*files(drafter, **target)), f"{release.partition('@')[0]}/{fault}"
    cure = faults(release, case, flags)[fault]
    cured = case.with_config(cure.applied_to(case.drafter.config.raw))
    assert fault not in faults(cure.release or release, cured, flags | cure.flags)
