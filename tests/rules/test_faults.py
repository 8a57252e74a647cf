"""The true Qwen3.6-27B config with one thing changed."""

import pytest

from dflash_forge.commands.validate import validate
from tests.support.checkpoints import QWEN36_27B, drafter_shapes, write_sparse
from tests.support.validate import (
    ALL,
    FAULTS,
    GONE,
    MASK,
    TAPS,
    TARGET,
    TRUE,
    changed,
    published_configs,
    severities,
    write_config,
    write_drafter,
)

# Only the weights can show these.
NEEDS_WEIGHTS = {
    "tap-count-mismatch",
    "head-dim-mismatch",
    "head-count-mismatch",
    "config-is-eagle3",
    "dflash2-under-dflash1-config",
    "quantization-config-missing",
    "quantization-config-unneeded",
}
REFUSED_BY_TRANSFORMERS = ("four layer types", "size as text")


def alone(tmp_path, config, **options):
    return validate(write_config(tmp_path / "config.json", config), **options)


@pytest.mark.parametrize("engine", [None, "z-lab", "vllm", "sglang", "speculators"])
def test_the_true_config_draws_nothing(tmp_path, engine):
    found = severities(validate(write_drafter(tmp_path), target=TARGET, engine=engine))
    # z-lab's own loop cannot roll this hybrid target back.
    assert found == ({"engine-target-unsupported": "warning"} if engine == "z-lab" else {})


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_has_its_code_severity_and_fix(tmp_path, name):
    fault = FAULTS[name]
    report = validate(write_drafter(tmp_path, fault.config, fault.weights), target=TARGET)
    assert severities(report)[fault.code] == fault.severity
    assert report.ok == (fault.severity == "warning")
    assert all(found.fix for found in report.findings if found.severity != "info")
    assert set(severities(report)) <= {fault.code, "differs-from-published", "mask-out-of-range"}


@pytest.mark.parametrize("name", [n for n, f in FAULTS.items() if f.severity == "warning"])
def test_a_warning_becomes_an_error_only_for_the_engines_it_stops(tmp_path, name):
    fault = FAULTS[name]
    write_config(tmp_path / "config.json", fault.config)
    for engine in ALL.split():
        report = validate(tmp_path, target=TARGET, engine=engine)
        stopped = engine in fault.stops.split()
        is_read = name == "mask at the top only" and engine != "speculators"
        spared = None if fault.is_only_where_it_stops or is_read else "warning"
        assert severities(report).get(fault.code) == ("error" if stopped else spared), engine
        assert report.ok != stopped, engine


@pytest.mark.parametrize("name", [n for n, f in FAULTS.items() if f.code not in NEEDS_WEIGHTS])
def test_without_weights_or_target_nothing_can_be_contradicted(tmp_path, name):
    report = alone(tmp_path, FAULTS[name].config)
    assert report.ok == (name not in REFUSED_BY_TRANSFORMERS)
    assert severities(report)


def test_an_engine_s_own_choice_of_taps_has_to_fit_fc(tmp_path):
    write_drafter(tmp_path, FAULTS["last layer tapped"].config)
    report = validate(tmp_path, target=TARGET, engine="speculators")
    assert severities(report)["tap-count-mismatch"] == "error"
    write_config(tmp_path / "config.json", FAULTS["no taps"].config)
    write_sparse(tmp_path / "model.safetensors", drafter_shapes(**QWEN36_27B | {"taps": 8}))
    assert severities(validate(tmp_path, target=TARGET, engine="z-lab"))["taps-missing"] == "error"


def test_head_counts_are_judged_against_the_weights_alone(tmp_path):
    assert severities(alone(tmp_path, FAULTS["the target's heads"].config, target=TARGET)) == {}


def test_a_derived_head_dim_is_suspected_without_weights(tmp_path):
    report = alone(tmp_path, changed({"head_dim": 160}), target=TARGET)
    assert severities(report) == {"head-dim-derived": "warning"}


def test_a_missing_size_is_an_error_where_the_default_is_wrong(tmp_path):
    report = validate(write_drafter(tmp_path, changed({"num_key_value_heads": GONE})))
    assert severities(report) == {"config-key-missing": "error"}
    assert "silently use 32, but the weights have 8" in report.findings[0].message


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"intermediate_size": 9728}, "shape-mismatch"),
        ({"attention_bias": True}, "shape-mismatch"),
        ({"draft_vocab_size": 32000}, "shape-mismatch"),
        ({"num_target_layers": 36}, "num-target-layers-mismatch"),
        ({TAPS: [-1, 16, 31, 46, 61]}, "tap-out-of-range"),
        ({MASK: -1}, "mask-out-of-range"),
        ({"architectures": ["DFlash2DraftModel"]}, "variant-mismatch"),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, "config-is-eagle3"),
    ],
)
def test_other_contradictions(tmp_path, changes, code):
    report = validate(write_drafter(tmp_path, changed(changes)), target=TARGET)
    assert severities(report)[code] == "error"


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"mask_token_id": 248077}, "config-conflict"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 16, 31, 46, 61]}, "config-conflict"),
        ({"hidden_act": "gelu_pytorch_tanh"}, "hidden-act-unusual"),
        ({"rms_norm_eps": GONE}, "config-key-missing"),
        ({MASK: 248077}, "differs-from-published"),
        ({TAPS: [1, 10, 31, 46, 61]}, "differs-from-published"),
        ({"is_causal": True}, "differs-from-published"),
        ({"block_size": 1}, "differs-from-published"),
        ({"intermediate_size": 64, "block_size": 1}, "schema-violation"),
    ],
)
def test_other_warnings(tmp_path, changes, code):
    assert severities(alone(tmp_path, changed(changes), target=TARGET)) == {code: "warning"}


def test_a_home_trained_drafter_may_choose_its_own_values(tmp_path):
    own = {"intermediate_size": 8192, TAPS: [3, 20, 40, 58], MASK: 248077, "block_size": 8}
    assert severities(alone(tmp_path, changed(own), target=TARGET)) == {}


def test_the_wrong_target_is_named_with_ones_that_fit(tmp_path):
    report = alone(tmp_path, TRUE, target="Qwen/Qwen3-8B")
    mismatch = next(found for found in report.findings if found.code == "target-mismatch")
    assert TARGET in mismatch.fix


def test_no_published_config_draws_an_error(shared):
    reports = {path: validate(path, target=target) for path, target in published_configs(shared)}
    assert len(reports) > 20
    assert [path for path, report in reports.items() if not report.ok] == []


def test_the_published_trailing_comma_is_located(shared):
    (path,) = shared.glob("published/drafters/*MiMo-V2.6*/config.published.txt")
    before_brace = path.read_text().rstrip().removesuffix("}").rstrip()
    assert before_brace.endswith(",")
    found = validate(path).findings[0]
    assert found.code == "json-trailing-comma"
    assert f"line {len(before_brace.splitlines())}," in found.message
