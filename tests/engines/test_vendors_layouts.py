"""Drafters as their publishers write them. tests/oracles gives the same ones to the engines."""

import shlex

import pytest

from dflash_forge import validate
from tests.support.checkpoints import write_target
from tests.support.cli import forge
from tests.support.heads import write_with_head
from tests.support.validate import GONE, changed, severities, write_drafter
from tests.support.vendors import VENDORS

GEMMA = {"architectures": ["Gemma4DSparkModel"], "model_type": "gemma4_text"}


@pytest.fixture
def checked(tmp_path):
    target = write_target(tmp_path / "t", architectures=["Qwen3ForCausalLM"], dtype="bfloat16")
    return lambda folder, engine: validate(folder, target=target, engine=engine)


@pytest.mark.parametrize("engine", ["sglang", "llama.cpp", "mlx-vlm"])
@pytest.mark.parametrize("name", VENDORS)
def test_an_engine_that_loads_it_has_no_objection(tmp_path, checked, name, engine):
    report = checked(VENDORS[name](tmp_path / "drafter"), engine)
    (view,) = report.engines
    assert report.ok and "config-key-misplaced" not in severities(report)
    assert view.effective["mask_token_id"].value == 199
    is_late = (name, engine) == ("speculators", "mlx-vlm")  # it does not take one from each id
    assert list(view.differing) == (["target_layer_ids"] if is_late else [])


def test_a_value_from_the_layers_config_names_its_key(tmp_path, checked):
    (view,) = checked(VENDORS["speculators"](tmp_path / "drafter"), "sglang").engines
    assert view.effective["head_dim"].key == "transformer_layer_config.head_dim"


@pytest.mark.parametrize(
    ("name", "changes", "engine", "code", "severity"),
    [
        ("flat", GEMMA, "llama.cpp", "engine-not-verified", "warning"),
        ("flat", GEMMA, "mlx-vlm", "engine-not-verified", "warning"),
        ("flat", GEMMA, "sglang", "architectures-foreign", "error"),
        ("flat", {"dflash_config": {}}, "llama.cpp", "config-key-misplaced", "error"),
        ("speculators", {}, "sglang@0.5.23", "engine-layout", "error"),
        ("speculators", {"draft_vocab_size": 100}, "sglang", "engine-cannot-express", "error"),
        ("muse", {"dflash_config": {}}, "mlx-vlm", "config-key-misplaced", "error"),
    ],
)
def test_the_limits_of_each_layout(tmp_path, checked, name, changes, engine, code, severity):
    report = checked(VENDORS[name](tmp_path / "drafter", changes), engine)
    assert severities(report)[code] == severity
    assert report.ok == (severity == "warning")


def test_a_vendor_s_class_is_not_held_to_our_schema(tmp_path):
    rope = {"rope_theta": GONE, "rope_parameters": {"full_attention": {"rope_theta": 1e6}}}
    assert "schema-violation" not in severities(validate(VENDORS["flat"](tmp_path, GEMMA | rope)))


@pytest.mark.parametrize("engine", ["z-lab", "mlx", "speculators", "lmdeploy"])
@pytest.mark.parametrize("kind", ["vanilla", "domino"])
def test_an_engine_without_the_head_fails(tmp_path, checked, kind, engine):
    report = checked(write_with_head(tmp_path / "drafter", kind), engine)
    assert not report.ok and "engine-differs" not in severities(report)  # no export would help


@pytest.mark.parametrize(
    ("block", "engine", "is_named"), [(8, None, True), (8, "sglang", False), (16, None, False)]
)
def test_a_key_is_misplaced_only_where_an_engine_misses_it(tmp_path, block, engine, is_named):
    write_drafter(tmp_path, changed({"block_size": GONE, "dflash_config.block_size": block}))
    assert ("config-key-misplaced" in severities(validate(tmp_path, engine=engine))) == is_named


@pytest.mark.parametrize(
    ("target_class", "version", "taps"),
    [
        ("Qwen3_5ForCausalLM", "0.5.21", [0, 4, 8]),
        ("Qwen3_5ForCausalLM", "0.5.22", [1, 5, 9]),
        ("Qwen3_5ForConditionalGeneration", "0.5.21", [1, 5, 9]),
        ("MuseGlimmerForConditionalGeneration", "1.0.1", [0, 4, 8]),
    ],
)
def test_some_of_sglang_s_targets_capture_early(tmp_path, target_class, version, taps):
    target = write_target(tmp_path / "target", architectures=[target_class])
    report = validate(VENDORS["flat"](tmp_path / "d"), target=target, engine=f"sglang@{version}")
    assert report.engines[0].effective["target_layer_ids"].value == taps
    assert ("engine-taps-early" in severities(report)) == (taps[0] == 0)


@pytest.mark.parametrize("has_own_embedding", [True, False])
def test_sglang_finds_the_nested_window_of_nemotron_s_dspark(tmp_path, checked, has_own_embedding):
    changes = {
        "dflash_config": {"swa_window_size": 6, "sample_from_anchor": False},
        "layer_types": ["sliding_attention"] * 2,
        "eagle_aux_hidden_state_layer_ids": [2, 6, 10],
        "quantization_config": {"quant_algo": "W4A16_NVFP4"},
        "has_embed_tokens": has_own_embedding,
    }
    (view,) = checked(VENDORS["flat"](tmp_path / "drafter", changes), "sglang").engines
    assert view.effective["sliding_window"].value == (6 if has_own_embedding else None)


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llama.cpp", "mlx-vlm"])
def test_an_engine_that_reads_the_nested_theta_asks_for_no_other(tmp_path, checked, engine):
    report = checked(VENDORS["muse"](tmp_path / "drafter"), engine)
    assert report.engines[0].effective["rope_theta"].value == 50000
    assert not [each for each in report.findings if "rope_theta" in each.fix]


@pytest.mark.parametrize(
    ("name", "engine"), [("Ernie5_5_MoeForCausalLMDSpark", "sglang"), ("K3DSparkModel", "vllm")]
)
def test_a_vendor_s_class_may_prefix_its_keys(tmp_path, name, engine):
    values = {"target_layer_ids": [1, 5, 9], "noise_token_id": 199, "block_size": 8}
    changes = dict.fromkeys(("target_layer_ids", "mask_token_id", "block_size"), GONE)
    changes |= {f"dspark_{key}": value for key, value in values.items()}
    report = validate(VENDORS["flat"](tmp_path, changes | {"architectures": [name]}), engine=engine)
    assert report.ok and not [code for code in severities(report) if code.endswith("-missing")]


@pytest.mark.parametrize(
    ("key", "version", "loads"),
    [
        ("dspark_noise_token_id", "0.36.0", True),
        ("dspark_noise_token_id", "0.24.0", False),
        ("pard_token", "0.24.0", True),
        ("unheard_of", "0.36.0", False),
    ],
)
def test_vllm_has_other_names_for_the_mask(tmp_path, key, version, loads):
    full = {"layer_types": ["full_attention"] * 5}
    write_drafter(tmp_path, changed({"dflash_config.mask_token_id": GONE, key: 248070} | full))
    assert validate(tmp_path, engine=f"vllm@{version}").ok == loads


@pytest.mark.parametrize("keys", [{"dspark_block_size": 5}, {"dspark_config": {"block_size": 5}}])
def test_a_target_that_bundles_its_drafter_is_said_to(tmp_path, keys):
    target = write_target(tmp_path, architectures=["Ernie5_5_MoeForCausalLM"], **keys)
    (refusal,) = [each for each in validate(target).findings if each.severity == "error"]
    assert "bundles" in refusal.message and "infer-config" not in refusal.fix


def test_a_release_without_the_class_is_not_also_said_to_have_it(tmp_path, checked):
    report = checked(VENDORS["flat"](tmp_path / "drafter", GEMMA), "vllm@0.25.1")
    said = " ".join(each.message for each in report.findings)
    assert "has no drafter class" in said and "has a class" not in said


def test_the_export_that_a_difference_advises_runs_and_mends_it(tmp_path, checked, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = checked(VENDORS["speculators"](tmp_path / "drafter"), "mlx-vlm")
    (differs,) = [each for each in report.findings if each.code == "engine-differs"]
    _, *arguments = shlex.split(differs.fix.split("`")[1])
    assert forge(*arguments).status == 0
    assert "engine-differs" not in severities(checked(arguments[-1], "mlx-vlm"))
