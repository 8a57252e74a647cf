import json
import subprocess
from dataclasses import replace

import pytest

from dflash_forge import infer_config
from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.config.model import FULL, SLIDING
from dflash_forge.drafters.inference import infer_fields
from dflash_forge.drafters.reference import find_reference
from dflash_forge.drafters.registry import dissect
from dflash_forge.targets.load import load_target
from tests.support.checkpoints import (
    QWEN36_27B,
    drafter_shapes,
    shapes_of_reference,
    write_sparse,
    write_target,
)
from tests.support.cli import assert_fits_schema, forge, refusal, refused

QWEN = "Qwen/Qwen3.6-27B"


def codes(report):
    return [finding.code for finding in report.findings]


@pytest.fixture
def small(tmp_path):
    """A small drafter and the arguments that name its target."""
    path = write_sparse(tmp_path / "drafter/model.safetensors", drafter_shapes())
    return path, "--target", write_target(tmp_path / "target")


def test_the_qwen36_drafter_gets_its_published_config(qwen36_weights):
    outcome = forge("infer-config", qwen36_weights, "--target", QWEN, "--json")
    assert outcome.status == 0
    assert_fits_schema(outcome.json, "infer-config")
    config = json.loads(qwen36_weights.with_name("config.json").read_text())
    assert config == outcome.json["config"]
    assert config == {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "hidden_size": 5120,
        "num_hidden_layers": 5,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size": 17408,
        "hidden_act": "silu",
        "attention_bias": False,
        "vocab_size": 248320,
        "num_target_layers": 64,
        "block_size": 16,
        "layer_types": [SLIDING] * 4 + [FULL],
        "sliding_window": 2048,
        "use_sliding_window": True,
        "rope_theta": 1e7,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7},
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-6,
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "dflash_config": {
            "target_layer_ids": [1, 16, 31, 46, 61],
            "mask_token_id": 248070,
            "block_size": 16,
        },
        "dflash_forge": {"version": 1, "target": QWEN, "assumed": [], "weights": "published"},
    }
    sources = {name: field["source"] for name, field in outcome.json["fields"].items()}
    assert (sources["head_dim"], sources["vocab_size"]) == ("shape", "target")
    assert sources["target_layer_ids"] == sources["rope_theta"] == "reference"
    assert {f["severity"] for f in outcome.json["findings"]} == {"info"}


def test_the_report_shows_sources_and_ends_with_what_is_assumed(qwen36_weights):
    outcome = forge("infer-config", qwen36_weights, "--target", QWEN, "--no-references")
    assert "target_layer_ids [1, 16, 31, 46, 61] assumed" in outcome.text
    assert "mask_token_id 248077 assumed" in outcome.text
    assert "bundled facts" in outcome.text
    ending = outcome.text.partition("Assumed, not known:")[2]
    assert "block_size" in ending and "dflash-forge smoke" in ending and "recover" in ending


def test_the_same_shape_gets_each_targets_own_layers(qwen36_weights):
    older = infer_config(qwen36_weights, "Qwen/Qwen3.5-27B")
    assert older.references == ("z-lab/Qwen3.5-27B-DFlash@old",)
    assert older.fields["layer_types"].value == (FULL,) * 5
    assert older.fields["rope_theta"].source == "assumed"  # the record does not know it
    assert any("home-trained" in found.message for found in older.findings)


def test_another_targets_drafter_lends_only_assumptions(qwen36_weights):
    report = infer_config(qwen36_weights, "Qwen/Qwen3.8-27B")
    assert report.references == ()
    assert "reference" not in {field.source for field in report.fields.values()}
    assert report.fields["layer_types"].value == (SLIDING,) * 4 + (FULL,)
    assert (FULL,) * 5 in report.fields["layer_types"].alternatives


def test_references_that_disagree_become_alternatives(qwen36_weights):
    first = find_reference("z-lab/Qwen3.6-27B-DFlash")
    second = replace(first, name="org/other", values=first.values | {"block_size": 12})
    anatomy = dissect(open_checkpoint(qwen36_weights))
    fields = infer_fields(anatomy, load_target(QWEN), references=[first, second]).fields
    assert (fields["block_size"].source, fields["mask_token_id"].source) == ("assumed", "reference")
    assert 12 in fields["block_size"].alternatives


@pytest.mark.parametrize(
    "change", [{"taps": 4}, {"mlp": 17409}, {"kv_heads": 4}, {"bias": True}, {"layers": 6}]
)
def test_one_other_size_is_another_drafter_whatever_its_name(tmp_path, change):
    path = tmp_path / "z-lab--Qwen3.6-27B-DFlash/Qwen3.6-27B-DFlash.safetensors"
    report = infer_config(write_sparse(path, drafter_shapes(**QWEN36_27B | change)), QWEN)
    assert report.references == ()
    assert report.fields["target_layer_ids"].source == "assumed"


def test_an_unknown_size_in_a_record_matches_nothing(tmp_path):
    shapes = drafter_shapes(**QWEN36_27B | {"layers": 6, "taps": 8})
    path = write_sparse(tmp_path / "model.safetensors", shapes)
    assert infer_config(path, "Qwen/Qwen3.5-27B").references == ()


def test_a_local_copy_of_the_target_is_recognised(shared, qwen36_weights):
    report = infer_config(qwen36_weights, shared / "published/targets/Qwen--Qwen3.6-27B")
    assert report.references == ("z-lab/Qwen3.6-27B-DFlash",)


def test_dflash2_is_never_causal(tmp_path):
    shapes = shapes_of_reference(find_reference("z-lab/Qwen3.8-27B-DFlash2"))
    path = write_sparse(tmp_path / "model.safetensors", shapes)
    published = infer_config(path, "Qwen/Qwen3.8-27B").config
    assert published["dflash_config"]["target_layer_ids"] == [5, 19, 33, 47, 61]
    guessed = infer_config(path, "Qwen/Qwen3.8-27B", use_references=False)
    assert guessed.fields["selector_top_k"].source == "assumed"
    for config in (published, guessed.config):
        assert (config["architectures"], config["is_causal"]) == (["DFlash2DraftModel"], False)


def test_without_a_tokenizer_the_mask_comes_from_the_family_or_the_last_row(tmp_path, small):
    path = write_sparse(tmp_path / "oss.safetensors", drafter_shapes(hidden=2880))
    family, last = infer_config(path, "openai/gpt-oss-20b"), infer_config(small[0], small[2])
    for report, mask in ((family, 200000), (last, 199)):
        field = report.fields["mask_token_id"]
        assert (field.value, field.source) == (mask, "assumed")
        assert "mask-unchecked" in codes(report)
    assert family.config["rope_scaling"]["factor"] == 32


def test_a_wrong_target_is_refused_with_both_sizes(qwen36_weights):
    finding = refusal("infer-config", qwen36_weights, "--target", "Qwen/Qwen3-8B")
    assert "5120" in finding["message"] and "4096" in finding["message"]
    assert QWEN in finding["fix"]


def test_set_overrides_and_is_labelled(small):
    settings = ["target_layer_ids=0,4,11", "layer_types=sliding,full", "rope_theta=1e7"]
    settings += ["dflash_config.mask_token_id=2", 'rope_scaling={"type":"yarn","factor":2}']
    outcome = forge("infer-config", *small, *(f"--set={s}" for s in settings), "--json")
    config, fields = outcome.json["config"], outcome.json["fields"]
    assert config["dflash_config"]["target_layer_ids"] == [0, 4, 11]
    assert config["rope_parameters"] == {"rope_type": "yarn", "factor": 2, "rope_theta": 1e7}
    assert (config["sliding_window"], config["use_sliding_window"]) == (2048, True)
    assert (fields["layer_types"]["source"], fields["sliding_window"]["source"]) == (
        "user",
        "assumed",
    )
    assert "override-unusual" in outcome.codes  # 2 is the target's eos


@pytest.mark.parametrize(
    "setting",
    [
        *("head_dim=8", "num_key_value_heads=4", "attention_bias=true", "selector_rank=8"),
        *("target_layer_ids=1,5", "target_layer_ids=1,5,12", "target_layer_ids=1,1,5"),
        *("layer_types=full", "layer_types=full,linear_attention", "sliding_window=64"),
        *("mask_token_id=200", "mask_token_id=null", "block_size=1", "block_size=many"),
        *(
            "rope_theta=-1",
            "rope_thetas=1",
            "block_size",
            "layer_types=null",
            'rope_scaling={"type":"yarn"}',
        ),
    ],
)
def test_set_is_checked(small, setting):
    finding = refusal("infer-config", *small, "--set", setting)
    assert setting.partition("=")[0] in finding["message"]
    assert not small[0].with_name("config.json").exists()


def test_an_existing_config_is_kept_without_force(small):
    config = small[0].with_name("config.json")
    config.write_text("mine")
    assert refusal("infer-config", *small)["code"] == "output-exists"
    assert config.read_text() == "mine"
    assert forge("infer-config", *small, "--force").status == 0
    assert json.loads(config.read_text())["hidden_size"] == 32


def test_an_override_whose_key_is_no_text_is_refused(small):
    with refused("override-invalid"):
        infer_config(small[0], small[2], overrides={3: 3})


def test_overrides_may_be_given_as_set_spells_them(small):
    report = infer_config(small[0], small[2], overrides=["block_size=4"])
    assert report.fields["block_size"].value == 4


def test_force_never_replaces_an_input(small):
    for output in (small[0], small[2]):
        assert refusal("infer-config", *small, "-o", output, "--force")["code"] == "output-is-input"


def test_stdout_holds_the_config_alone(small):
    outcome = forge("infer-config", *small, "-o", "-")
    assert outcome.json == infer_config(small[0], small[2]).config
    assert "assumed" in outcome.stderr
    assert not small[0].with_name("config.json").exists()


def test_auto_map_needs_its_module(small):
    assert "auto_map" not in infer_config(small[0], small[2]).config
    small[0].with_name("dflash.py").touch()
    auto_map = infer_config(small[0], small[2]).config["auto_map"]
    assert auto_map == {"AutoModel": "dflash.DFlashDraftModel"}


@pytest.mark.parametrize("name", ["dflash-q36.safetensors", "-a [b] $(c) é's.safetensors"])
def test_the_printed_link_command_works(tmp_path, small, name):
    path = write_sparse(tmp_path / "my [red] földer" / name, drafter_shapes())
    fix = infer_config(path, small[2], write=True).findings[-1].fix
    subprocess.run(fix.partition(": ")[2], shell=True, check=True)
    assert path.with_name("model.safetensors").resolve() == path
    assert "weights-not-discoverable" not in codes(infer_config(path, small[2]))


@pytest.mark.parametrize(("scale", "inferred"), [((), True), ((64, 1), False)])
def test_a_quantization_config_is_written_only_where_the_scales_imply_it(small, scale, inferred):
    query = "layers.0.self_attn.q_proj"
    fp8 = {f"{query}.weight": ("F8_E4M3", (64, 32)), f"{query}.weight_scale": scale}
    report = infer_config(write_sparse(small[0], drafter_shapes() | fp8), small[2])
    assert ("quantization_config" in report.assumed) == inferred
    assert ("quantization-config-needed" in codes(report)) != inferred
