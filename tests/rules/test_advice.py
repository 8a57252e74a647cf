"""Each report claims what was checked, and hands over with a command that can be run."""

import json
import re
import shlex

import pytest

from dflash_forge import diff, infer_config, validate
from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.config.dialects import read_stated
from dflash_forge.config.provenance import Sourced
from dflash_forge.drafters.new_config import build_config
from dflash_forge.drafters.registry import TABLE
from dflash_forge.targets.load import load_target
from tests.support.checkpoints import QWEN36_27B, drafter_shapes, write_sparse, write_target
from tests.support.cli import forge, refusal
from tests.support.validate import (
    GONE,
    TAPS,
    TARGET,
    TRUE,
    changed,
    severities,
    weight_shapes,
    write_config,
    write_drafter,
)

OWN_TAPS = (3, 17, 30, 44, 58)


def commands(report, code):
    """The words of each command in a finding's advice, after the program's name."""
    fix = next(found.fix for found in report.findings if found.code == code)
    return [shlex.split(text) for text in re.findall(r"`dflash-forge ([^`]+)`", fix)]


def write_recovered(folder):
    spec = read_stated(changed({TAPS: OWN_TAPS}), "", TABLE)
    fields = {
        "target_layer_ids": Sourced(OWN_TAPS, "measured", ""),
        "rope_theta": Sourced(spec.rope_theta, "assumed", ""),
    }
    config = build_config(spec, fields, open_checkpoint(folder), load_target(TARGET), searched=True)
    return write_config(folder / "config.recovered.json", config)


@pytest.mark.parametrize(
    ("taps", "code"),
    [
        (OWN_TAPS, "differs-from-published"),
        ([2, 17, 32, 47, 62], "taps-shifted"),
        ([1, 9, 17, 25, 33], "taps-other-depth"),
        (GONE, "taps-missing"),
    ],
)
def test_doubt_about_the_taps_comes_first_with_the_command(tmp_path, taps, code):
    folder = write_drafter(tmp_path / "it's mine", changed({TAPS: taps, "rms_norm_eps": GONE}))
    report = validate(folder, target=TARGET)
    assert report.findings[0].code == code and "nothing fails" in report.findings[0].message
    assert commands(report, code)[0] == [
        *("recover", str(folder / "model.safetensors"), "--target", TARGET),
        *("--config", str(folder / "config.json"), "--only", "taps"),
    ]


def test_a_match_by_shape_is_not_presented_as_known(qwen36_weights):
    text = forge("infer-config", qwen36_weights, "-t", TARGET).text
    assert "only if these are the published weights" in text and "--only taps" in text
    assert "matched by shape alone" in forge("validate", qwen36_weights).text


def test_the_summary_counts_guesses_and_names_what_was_not_checked(qwen36_weights, tmp_path):
    report = infer_config(qwen36_weights, TARGET, use_references=False, output=tmp_path / "a.json")
    text = forge("validate", report.output).text
    assert f"Not checked: the weights. Assumed, not known: {len(report.assumed)} values." in text
    assert "0 warnings" not in text


def test_strict_fails_on_a_warning(tmp_path):
    assert forge("validate", write_drafter(tmp_path), "--strict").status == 0
    write_drafter(tmp_path, changed({TAPS: OWN_TAPS}))
    assert [forge("validate", tmp_path, *flag).status for flag in ([], ["--strict"])] == [0, 1]


def test_home_trained_weights_need_not_be_like_the_published_ones(tmp_path):
    report = validate(write_drafter(tmp_path, changed({TAPS: OWN_TAPS, "block_size": 8})))
    assert "z-lab/Qwen3.5-27B-DFlash@old and z-lab/Qwen3.6-27B-DFlash" in report.findings[0].message
    assert not diff(tmp_path).ok
    assert forge(*commands(report, "differs-from-published")[1]).status == 0
    assert severities(validate(tmp_path)) == {} and diff(tmp_path).ok


def test_an_unused_recovered_config_is_noticed_and_not_sent_back(tmp_path):
    recovered = write_recovered(write_drafter(tmp_path))
    assert "recovered-config-unused" in severities(diff(tmp_path))
    (command,) = commands(validate(tmp_path, target=TARGET), "recovered-config-unused")
    outcome = forge(*command, "--strict")
    assert outcome.status == 0 and "dflash-forge recover" not in outcome.text

    (tmp_path / "config.json").write_bytes(recovered.read_bytes())
    assert severities(validate(tmp_path)) == {}
    write_config(recovered, changed({TAPS: [3, 17, 30, 44, 59]}, json.loads(recovered.read_text())))
    assert severities(validate(recovered)) == {"differs-from-measured": "warning"}


def test_fix_mends_a_config_from_another_size_or_gives_the_command(tmp_path):
    smaller = drafter_shapes(4096, 6, 32, 8, 128, 12288, 4)
    write_sparse(write_drafter(tmp_path) / "model.safetensors", smaller)
    assert validate(tmp_path).findings[0].code == "config-of-another-drafter"
    report = validate(tmp_path, target="Qwen/Qwen3-8B", fix=True)
    mended = {repair.key: repair.after for repair in report.repairs}
    assert [mended[key] for key in ("num_hidden_layers", "vocab_size", "num_target_layers")] == [
        6,
        151936,
        36,
    ]
    assert not report.ok and "target_layer_ids" in report.assumed
    assert forge(*commands(report, "repair-incomplete")[0]).status == 0
    assert severities(validate(tmp_path)) == {}


def test_without_a_target_the_config_s_own_depth_is_used(tmp_path):
    write_config(tmp_path / "config.json", changed({TAPS: [1, 16, 31, 46, 63]}))
    said = [found.message for found in validate(tmp_path, engine="sglang").findings]
    assert any("stops if the target is" in text and TARGET in text for text in said)
    write_config(tmp_path / "config.json", changed({TAPS: [1, 16, 31, 46, 64], "hidden_size": 64}))
    assert (
        "cannot read taps [64]" in validate(tmp_path, engine="vllm").engines[0].cautions[0].message
    )


@pytest.mark.parametrize(
    ("folder", "warned"), [("Qwen3.6-27B-AWQ-INT4", False), ("Qwen3.5-27B", True)]
)
def test_another_target_than_the_recorded_one(qwen36_weights, tmp_path, folder, warned):
    infer_config(qwen36_weights, TARGET, write=True)
    target = write_target(tmp_path / folder, 5120, 64, 248320)
    assert ("target-not-recorded" in severities(validate(qwen36_weights, target=target))) == warned


def test_a_written_config_holds_nothing_of_this_machine(tmp_path):
    snapshot = write_target(tmp_path / "models--me--model/snapshots/abc")
    weights = open_checkpoint(write_sparse(tmp_path / "d/model.safetensors", drafter_shapes()))
    local = {"auto_map": {"AutoModel": "dflash.DFlashDraftModel"}, "_name_or_path": str(tmp_path)}
    spec = read_stated(TRUE | local, "", TABLE)
    config = build_config(spec, {}, weights, load_target(snapshot))
    assert config["dflash_forge"]["target"] == "me/model" and not local.keys() & config.keys()
    (tmp_path / "d/dflash.py").touch()
    assert "auto_map" in build_config(spec, {}, weights, load_target(snapshot))


@pytest.mark.parametrize("note", [{"version": "1", "target": TARGET, "assumed": []}, "junk"])
def test_an_odd_note_does_not_stop_diff(tmp_path, note):
    assert diff(write_drafter(tmp_path, TRUE | {"dflash_forge": note})).ok


@pytest.mark.parametrize(
    "changes",
    [
        {"eagle_aux_hidden_state_layer_ids": [1, 16, 31, 46, 61]},
        {"target_layer_ids": [2, 17, 32, 47, 62]},
        {"logit_scale": 2},
    ],
)
def test_diff_sees_a_key_that_some_engine_prefers(tmp_path, changes):
    true = write_config(tmp_path / "a.json", TRUE)
    (row,) = diff(true, write_config(tmp_path / "b.json", changed(changes))).differences
    assert row.impact == "acceptance" and row.field.startswith(*changes)
    agreeing = changed({"eagle_aux_hidden_state_layer_ids": [2, 17, 32, 47, 62]})
    assert (
        "No differences." in forge("diff", true, write_config(tmp_path / "c.json", agreeing)).text
    )


def test_diff_says_when_the_taps_were_not_compared(qwen36_weights):
    assert "the taps were not compared" in forge("diff", qwen36_weights, qwen36_weights).text


def test_a_drafter_is_not_broken_by_the_record_of_another(tmp_path):
    write_drafter(tmp_path, changed({TAPS: [1, 21, 41, 61]}))
    assert not diff(tmp_path / "config.json").ok  # its own fc takes five
    write_sparse(tmp_path / "model.safetensors", drafter_shapes(**QWEN36_27B | {"taps": 4}))
    assert diff(tmp_path / "config.json").ok
    write_config(tmp_path / "config.json", changed({TAPS: [1, 21, 41, 64]}))
    assert not diff(tmp_path / "config.json").ok


def test_the_nearest_record_is_of_the_same_variant(tmp_path):
    weights = write_sparse(tmp_path / "model.safetensors", weight_shapes("dflash2"))
    assert diff(weights).b == "z-lab/Qwen3.8-27B-DFlash2"
    infer_config(weights, TARGET, write=True)
    assert refusal("diff", tmp_path)["code"] == "reference-not-found"  # this target has DFlash 1
    unrecorded = write_config(tmp_path / "a.json", changed({"architectures": ["DSpineDraftModel"]}))
    assert refusal("diff", unrecorded)["code"] == "reference-not-found"


def test_the_summary_names_engines_that_stop_on_a_sound_config(tmp_path):
    write_drafter(tmp_path).joinpath("model.safetensors").rename(tmp_path / "drafter.safetensors")
    outcome = forge("validate", tmp_path, "--target", TARGET)
    assert outcome.status == 0
    assert "these engines stop on it: z-lab" in outcome.text
    assert "No fault found" not in outcome.text
