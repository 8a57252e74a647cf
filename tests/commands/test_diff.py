import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from dflash_forge import diff, validate
from dflash_forge.config.dialects import read_stated, write_speculators, write_zlab
from dflash_forge.drafters.registry import TABLE
from tests.support.checkpoints import drafter_shapes, write_random, write_sparse, write_target
from tests.support.cli import assert_fits_schema, forge, refusal
from tests.support.validate import (
    FAULTS,
    GONE,
    MASK,
    TAPS,
    TARGET,
    TRUE,
    F,
    changed,
    published_configs,
    weight_shapes,
    write_config,
    write_drafter,
)

REFERENCE = "z-lab/Qwen3.6-27B-DFlash"
ALL_FULL = changed({"layer_types": [F] * 5, "use_sliding_window": False, "sliding_window": None})


def impacts(report):
    return {entry.field: entry.impact for entry in report.differences}


@pytest.fixture
def compare(tmp_path):
    return lambda a, b: diff(
        write_config(tmp_path / "a.json", a), write_config(tmp_path / "b.txt", b)
    )


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (TRUE, write_zlab(read_stated(TRUE, "true", TABLE))),
        (TRUE, write_speculators(read_stated(TRUE, "true", TABLE), TARGET)),
        (ALL_FULL, write_speculators(read_stated(ALL_FULL, "true", TABLE), TARGET)),
        (TRUE, changed({"block_size": GONE, "dflash_config.block_size": 16})),
        (TRUE, changed({"rope_theta": GONE, "rope_parameters.rope_theta": 1e7})),
        (TRUE, changed({"dtype": GONE, "torch_dtype": "bfloat16", "transformers_version": "5"})),
        (TRUE, changed({"head_dim": GONE, "attention_bias": GONE, "draft_vocab_size": 248320})),
        (TRUE, changed({"hidden_size": "5120", "eos_token_id": [248044]})),
        (ALL_FULL, changed({"layer_types": GONE, "is_causal": False}, ALL_FULL)),
        (ALL_FULL, changed({"sliding_window": 4096, "partial_rotary_factor": 1}, ALL_FULL)),
    ],
)
def test_two_spellings_of_one_config_give_no_difference(compare, a, b):
    report = compare(a, b)
    assert report.ok and report.differences == ()


@pytest.mark.parametrize(
    ("changes", "field", "impact"),
    [
        ({"head_dim": 160}, "head_dim", "breaks"),
        ({TAPS: [1, 16, 31, 46]}, "target_layer_ids", "breaks"),
        ({TAPS: [1, 16, 31, 46, 64]}, "target_layer_ids", "breaks"),
        ({TAPS: [2, 17, 32, 47, 62]}, "target_layer_ids", "acceptance"),
        ({MASK: 248044}, "mask_token_id", "acceptance"),
        ({MASK: 248320}, "mask_token_id", "breaks"),
        ({MASK: GONE}, "mask_token_id", "breaks"),
        ({"rope_theta": GONE}, "rope_theta", "acceptance"),
        ({"is_causal": False}, "is_causal", "acceptance"),
        ({"use_sliding_window": False}, "use_sliding_window", "breaks"),
        ({"sliding_window": None}, "sliding_window", "breaks"),
        ({"sliding_window": 4096}, "sliding_window", "acceptance"),
        ({"architectures": ["Qwen3ForCausalLM"]}, "architectures", "breaks"),
        ({TAPS: [1, 16, 16, 46, 61]}, "target_layer_ids", "breaks"),
        ({"hidden_act": "gelu"}, "hidden_act", "breaks"),
        ({"model_type": GONE}, "model_type", "breaks"),
        ({"model_type": "llama"}, "model_type", "acceptance"),
        ({"has_own_lm_head": True}, "has_own_lm_head", "acceptance"),
        ({"num_target_layers": 80}, "num_target_layers", "acceptance"),
        ({"num_target_layers": 36}, "num_target_layers", "breaks"),
        ({"vocab_size": 248077}, "vocab_size", "none"),
        ({"rope_parameters.mrope_section": [11, 11, 10]}, "mrope_section", "breaks"),
        ({"rope_parameters.mrope_section": [24, 20, 20]}, "mrope_section", "none"),
        ({"max_position_embeddings": 4096}, "max_position_embeddings", "none"),
        ({"pad_token_id": 0}, "pad_token_id", "none"),
        ({"dflash_config.my_own_key": 512}, "dflash_config.my_own_key", "none"),
    ],
)
def test_ratings(compare, changes, field, impact):
    report = compare(TRUE, changed(changes))
    assert impacts(report) == {field: impact}
    assert report.ok == (impact == "none")
    assert report.differences[0].reason


@pytest.mark.parametrize("name", [name for name in FAULTS if FAULTS[name].changes])
def test_only_what_stops_a_loader_breaks_loading(compare, name):
    """The oracle tests hold `stops` to the engines' own code."""
    fault = FAULTS[name]
    if "breaks" in impacts(compare(TRUE, fault.config)).values():
        assert fault.severity == "error" or {"z-lab", "vllm", "sglang"} & {*fault.stops.split()}


def test_a_quantized_copy_or_an_own_head_only_changes_acceptance(tmp_path):
    plain = write_drafter(tmp_path / "plain")
    fp8 = TRUE | {"quantization_config": {"quant_method": "fp8"}}
    quantized = impacts(diff(plain, write_drafter(tmp_path / "fp8", fp8, "fp8")))
    assert "quantization_config" in quantized and set(quantized.values()) == {"acceptance"}
    with_head = write_drafter(tmp_path / "head")
    write_sparse(
        with_head / "model.safetensors", weight_shapes() | {"lm_head.weight": (248320, 5120)}
    )
    assert set(impacts(diff(plain, with_head)).values()) == {"acceptance"}


def test_a_silent_default_is_shown_as_one(compare):
    (entry,) = compare(TRUE, changed({"rope_theta": GONE})).differences
    assert (entry.a, entry.b) == (1e7, 10000)
    assert "B's value is a silent default" in entry.reason


@pytest.mark.parametrize("name", [name for name in FAULTS if name != "EAGLE-3 config"])
def test_a_faulty_config_still_finds_its_reference(tmp_path, name):
    assert diff(write_config(tmp_path / "config.json", FAULTS[name].config)).b == REFERENCE


def test_alone_it_takes_the_config_here_and_says_why_that_reference(tmp_path, monkeypatch):
    monkeypatch.chdir(write_drafter(tmp_path, changed({MASK: 248044})))
    outcome = forge("diff")
    assert outcome.status == 1
    assert "nearest reference: it has the same variant, hidden_size" in outcome.text
    assert "Changes acceptance" in outcome.text
    assert_fits_schema(forge("diff", "--json").json, "diff")


def test_the_recorded_target_decides_between_references_of_one_shape(tmp_path):
    assert diff(write_config(tmp_path / "a.json", ALL_FULL)).b == "z-lab/Qwen3.5-27B-DFlash@old"
    noted = {**ALL_FULL, "dflash_forge": {"version": 1, "target": TARGET, "assumed": []}}
    report = diff(write_config(tmp_path / "a.json", noted))
    assert (report.b, impacts(report)["layer_types"]) == (REFERENCE, "acceptance")


def test_what_one_side_does_not_know_is_listed_and_not_rated(qwen36_weights):
    report = diff(qwen36_weights, "Qwen3.6-27B-DFlash")
    assert report.differences == ()
    assert {"target_layer_ids", "mask_token_id", "rope_theta"} <= set(report.not_compared)
    assert impacts(diff(qwen36_weights, "z-lab/Qwen3.5-4B-DFlash"))["num_taps"] == "breaks"


def test_against_its_target_heads_are_free(tmp_path):
    outcome = forge("diff", write_drafter(tmp_path), TARGET, "--json")
    assert_fits_schema(outcome.json, "diff")
    assert outcome.status == 0
    rows = {row["field"]: (row["a"], row["b"]) for row in outcome.json["differences"]}
    assert rows["num_attention_heads"] == (32, 24)
    assert {"hidden_size", "vocab_size"} <= {row["field"] for row in outcome.json["must_match"]}
    assert "Must match, and does" in forge("diff", tmp_path, TARGET).text


def test_against_another_target_in_either_order(tmp_path, qwen36_weights):
    target = write_target(tmp_path / "target", hidden=4096)
    for sides, sizes in (
        ((qwen36_weights, target), (5120, 4096)),
        ((target, qwen36_weights), (4096, 5120)),
    ):
        first = diff(*sides).differences[0]
        assert (first.field, first.impact, (first.a, first.b)) == ("hidden_size", "breaks", sizes)


@pytest.mark.parametrize(
    "changes",
    [
        {TAPS: [-1, 16, 31, 46, 61]},
        {TAPS: [1, 16, 31, 46, 64]},
        {MASK: -1},
        {"vocab_size": 151936},
        {"num_target_layers": 5},
    ],
)
def test_what_validate_finds_out_of_bounds_breaks_in_diff(tmp_path, compare, changes):
    config, field = (
        write_config(tmp_path / "c.json", changed(changes)),
        next(iter(changes)).split(".")[-1],
    )
    assert not validate(config, target=TARGET).ok
    assert impacts(diff(config, TARGET))[field] == "breaks"
    assert impacts(compare(TRUE, changed(changes)))[field] == "breaks"


def test_tensor_sets_and_shapes(tmp_path):
    a = write_sparse(tmp_path / "a.safetensors", drafter_shapes())
    extra = {
        "lm_head.weight": (200, 32),
        "verifier_norm.weight": (32,),
        "norm.weight": ("F32", (32,)),
    }
    b = write_sparse(tmp_path / "b.safetensors", drafter_shapes(taps=4, mlp=64) | extra)
    found = impacts(diff(a, b))
    assert {found[name] for name in ("num_taps", "fc.weight", "layers.*.mlp.up_proj.weight")} == {
        "breaks"
    }
    assert found["lm_head.weight"] == "acceptance"
    assert found["verifier_norm.weight"] == found["norm.weight"] == "none"


def test_a_prefix_on_tensor_names_is_no_difference(tmp_path):
    a = write_sparse(tmp_path / "a.safetensors", drafter_shapes())
    prefixed = {f"model.{name}": shape for name, shape in drafter_shapes().items()}
    assert diff(a, write_sparse(tmp_path / "b.safetensors", prefixed)).differences == ()


def test_values_say_which_tensors_changed_and_how_much(tmp_path):
    a = write_random(
        tmp_path / "a.safetensors", drafter_shapes(hidden=512)
    )  # fc takes several pieces
    before, after = load_file(a), load_file(a)
    after["fc.weight"][-1, -3:] += 0.5
    after["norm.weight"][0] = np.nan
    after["hidden_norm.weight"] = after["hidden_norm.weight"].astype(np.float16)
    save_file(after, b := tmp_path / "b.safetensors")
    assert diff(a, b).ok
    outcome = forge("diff", a, b, "--values", "--json")
    assert_fits_schema(outcome.json, "diff")
    changes = {change["name"]: change for change in outcome.json["values"]["changes"]}
    assert set(changes) == {"fc.weight", "norm.weight", "hidden_norm.weight"}
    norms = [np.linalg.norm(side["fc.weight"].astype(np.float64)) for side in (before, after)]
    assert changes["fc.weight"]["changed"] == 3
    assert changes["fc.weight"]["largest"] == pytest.approx(0.5, rel=1e-5)
    assert changes["fc.weight"]["relative"] == pytest.approx(0.75**0.5 / max(norms), rel=1e-5)
    assert changes["norm.weight"]["non_finite"] == 1
    matter = {row["field"] for row in outcome.json["differences"] if row["impact"] != "none"}
    assert (outcome.status, matter) == (1, {"fc.weight", "norm.weight"})
    assert "Values differ in 0 of 25 tensors" in forge("diff", b, b, "--values").text


def test_values_under_other_scales_are_not_compared(tmp_path):
    name = "layers.0.mlp.up_proj.weight"
    shapes = drafter_shapes()
    fp8 = shapes | {name: ("F8_E4M3", shapes[name]), f"{name}_scale": ("F32", ())}
    sides = (write_sparse(tmp_path / f"{n}.safetensors", s) for n, s in enumerate((shapes, fp8)))
    assert diff(*sides, values=True).values.skipped == (name,)


def test_refusals(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert refusal("diff")["code"] == "config-not-found"
    assert refusal("diff", TARGET)["code"] == "config-not-dflash"
    assert refusal("diff", TARGET, "Qwen/Qwen3-8B")["code"] == "config-not-dflash"
    assert refusal("diff", REFERENCE, REFERENCE, "--values")["code"] == "needs-local-file"
    broken = write_config(tmp_path / "a.json", changed({"head_dim": "wide"}))
    assert refusal("diff", broken, REFERENCE)["code"] == "config-value-invalid"


def test_each_published_config_equals_its_record_and_its_rewrite(shared, tmp_path):
    for path, _ in published_configs(shared):
        assert diff(path, path.parent.name).differences == (), path
        rewritten = write_zlab(read_stated(json.loads(path.read_text()), str(path), TABLE))
        assert diff(path, write_config(tmp_path / "config.json", rewritten)).ok, path


def test_a_target_on_the_hub_is_known_by_its_config_and_no_shard_is_opened(hub, tmp_path):
    hub.repos["me/target", "main"] = target = write_target(tmp_path / "target")
    write_sparse(target / "model.safetensors", {"lm_head.weight": (8, 8)})
    assert diff(write_config(tmp_path / "a.json", TRUE), "me/target").b_kind == "target"
    assert [each for each in hub.requests if "model.safetensors" in str(each)] == []
