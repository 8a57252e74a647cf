import json
import random
from copy import deepcopy

import pytest

from dflash_forge import validate
from dflash_forge.config.dialects import read_stated, write_speculators
from dflash_forge.core.jsontext import dump_json
from dflash_forge.drafters.registry import TABLE
from dflash_forge.engines.release import Release
from dflash_forge.rules.case import Case
from dflash_forge.rules.check import RULES, check
from dflash_forge.rules.differences import Side, compare_fields
from dflash_forge.rules.engine_view import view_of
from dflash_forge.rules.typed_config import _PLACES
from dflash_forge.targets.facts import bundled_target
from tests.support.checkpoints import write_sparse, write_target
from tests.support.cli import assert_fits_schema, forge, refusal
from tests.support.fuzzing import CASES
from tests.support.validate import (
    FAULTS,
    GONE,
    MASK,
    TAPS,
    TARGET,
    TRUE,
    changed,
    severities,
    write_config,
    write_drafter,
)

SPECULATORS = write_speculators(read_stated(TRUE, "true", TABLE), TARGET)


def test_a_folder_brings_its_weights_and_its_recorded_target(qwen36_weights):
    assert forge("infer-config", qwen36_weights, "--target", TARGET).status == 0
    outcome = forge("validate", qwen36_weights.parent, "--json")
    assert outcome.status == 0
    assert outcome.json["weights"] == str(qwen36_weights)
    assert outcome.json["target"] == TARGET
    assert {finding["severity"] for finding in outcome.json["findings"]} == {"info"}
    assert_fits_schema(outcome.json, "validate")


def test_each_rule_is_checked_or_says_what_it_lacks(tmp_path):
    alone = forge("validate", write_config(tmp_path / "a.json", TRUE), "--json").json
    needs = {each["rule"]: each["needs"] for each in alone["unchecked_rules"]}
    assert sorted([*alone["checked"], *needs]) == sorted({rule.id for rule in RULES})
    assert alone["unchecked"] == ["weights", "target"]
    assert [needs[rule] for rule in ("sizes", "depth", "target-class", "draft-count")] == [
        *(["weights"], ["target"], ["target", "engine"], ["launch"])
    ]
    whole = validate(write_drafter(tmp_path), command=f"vllm serve {TARGET}")
    assert {need for each in whole.unchecked_rules for need in each.needs} <= {"server"}


def test_a_config_under_another_name_is_not_tied_to_the_weights_beside_it(tmp_path):
    other = write_config(write_drafter(tmp_path) / "other.json", changed({"head_dim": 64}))
    assert validate(other).weights is None
    assert not validate(other, weights=tmp_path).ok


def test_the_report_says_what_was_not_checked(tmp_path):
    text = forge("validate", write_config(tmp_path / "config.json", TRUE)).text
    assert "not checked; pass --weights" in text
    assert "not checked; pass --target" in text
    assert "llama.cpp b12651 changes is_causal" in text


def test_the_effective_config_marks_defaults_and_differences(tmp_path):
    write_drafter(tmp_path, changed({"rope_theta": GONE, TAPS: [1, 31, 16, 46, 61]}))
    outcome = forge("validate", tmp_path, "--engine", "vllm")
    assert outcome.status == 0
    assert "rope_theta 10000.0 silent default" in outcome.text
    assert "[1, 16, 31, 46, 61] differs" in outcome.text
    assert "Rules read from vLLM 0.36.0" in outcome.text
    assert (
        max(
            len(line)
            for line in outcome.stdout.splitlines()
            if "fix:" not in line and str(tmp_path) not in line
        )
        <= 80
    )
    assert_fits_schema(forge("validate", tmp_path, "-e", "vllm", "--json").json, "validate")


def test_the_speculators_layout_names_its_target_and_counts_taps_from_one(tmp_path):
    assert severities(validate(write_drafter(tmp_path, SPECULATORS))) == {}
    write_drafter(
        tmp_path, changed({"aux_hidden_state_layer_ids": [1, 16, 31, 46, 61]}, SPECULATORS)
    )
    report = validate(tmp_path)
    assert (report.layout, report.target) == ("speculators", TARGET)
    assert severities(report) == {"taps-shifted": "warning"}
    assert "stored as [2, 17, 32, 47, 62]" in report.findings[0].fix


def test_unreadable_values_do_not_hide_the_other_faults(tmp_path):
    broken = {"hidden_size": "big", "num_attention_heads": 0, "rope_scaling": [], MASK: "248044"}
    report = validate(write_config(tmp_path / "config.json", changed(broken)), target=TARGET)
    codes = [found.code for found in report.findings if found.severity != "info"]
    assert codes == ["config-value-invalid"] * 3 + ["mask-is-pad-or-eos", "config-value-type"]


def test_a_target_s_config_is_not_mistaken_for_a_drafter_s(tmp_path):
    assert severities(validate(write_target(tmp_path))) == {"config-not-dflash": "error"}


def test_weights_of_another_kind(tmp_path):
    write_config(tmp_path / "config.json", TRUE)
    write_sparse(tmp_path / "model.safetensors", {"model.embed_tokens.weight": (8, 8)})
    assert severities(validate(tmp_path)) == {"weights-not-dflash": "error"}


def test_damaged_weights_are_a_finding_if_found_and_a_refusal_if_named(tmp_path):
    weights = write_drafter(tmp_path) / "model.safetensors"
    weights.write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    assert severities(validate(tmp_path)) == {"file-lfs-pointer": "error"}
    assert refusal("validate", tmp_path, "--weights", weights)["code"] == "file-lfs-pointer"


def test_a_recorded_target_that_is_gone_costs_only_its_checks(tmp_path):
    note = {"version": 1, "target": str(tmp_path / "gone"), "assumed": ["block_size"]}
    report = validate(write_drafter(tmp_path, {**TRUE, "dflash_forge": note}))
    assert [found.code for found in report.findings] == ["target-not-checked", "values-assumed"]


def test_refusals(tmp_path):
    assert refusal("validate", tmp_path)["code"] == "config-not-found"
    write_drafter(tmp_path, {**TRUE, "dflash_forge": {"version": 2}})
    assert refusal("validate", tmp_path)["code"] == "format-too-new"
    assert refusal("validate", tmp_path, "--target", TARGET)["code"] == "format-too-new"
    assert refusal("validate", tmp_path, "--engine", "tgi")["code"] == "engine-unknown"
    assert refusal("validate", tmp_path, "--engine", "vllm@new")["code"] == "engine-unknown"


def test_markup_and_escapes_in_a_config_stay_text(tmp_path):
    write_drafter(tmp_path, changed({"model_type": "[bold]x\x1b[2J", "hidden_act": "[/red]"}))
    outcome = forge("validate", tmp_path, "--engine", "z-lab")
    assert "[bold]x\\x1b[2J" in outcome.stdout
    assert "[/red]" in outcome.stdout


JUNK = [
    GONE, None, True, 0, -1, 1, 7, 10**30, 0.5, "", "x", "8", [], [0], [3, 3], ["x"], [[]], {},
    {"a": {}}, {"rope_type": "yarn", "a": "b"}, {"full_attention": {"mrope_section": 3}},
    ["DFlash2DraftModel"], ["sliding_attention"], "dflash2", "llama",
]  # fmt: skip


@pytest.mark.slow
def test_fuzz_no_config_breaks_a_rule():
    rng, places = random.Random(0), sorted(_PLACES)
    targets = [None, bundled_target(TARGET).facts]
    for place in places:  # null is the value that slips past every type check
        for base in (TRUE, SPECULATORS):
            assert_every_rule_copes(changed({place: None}, base), None)
    for _ in range(CASES // 5):  # each case is read by six engines
        chosen = rng.sample(places, rng.randint(1, 12))
        changes = {place: deepcopy(rng.choice(JUNK)) for place in chosen}
        assert_every_rule_copes(
            changed(changes, rng.choice([TRUE, SPECULATORS])), rng.choice(targets)
        )


def assert_every_rule_copes(config, target):
    case = Case(target=target).with_config(config)
    diagnosis = check(case)
    assert all(found.message for found in diagnosis.findings)
    for view in (*diagnosis.engines, view_of(Release.parse("vllm@0.20.1"), case)):
        assert json.loads(dump_json(view.to_json()))["name"]
    ours, true = Side("a", case), Side("b", Case().with_config(TRUE))
    assert list(compare_fields(ours, ours)) == []
    assert len(list(compare_fields(ours, true))) == len(list(compare_fields(true, ours)))


CERTAIN = [
    *("no head_dim", "head_dim 160", "the target's heads", "window switched off"),
    *("depth is the tap count", "no depth", "another vocabulary", "the target's architectures"),
    *("the target's model type", "quantized config", "size as text", "mask as text"),
]
REWRITTEN = [
    "block size nested only",
    "mask at the top only",
    "mrope",
    "theta under rope_scaling's shadow",
]


@pytest.mark.parametrize("name", FAULTS)
def test_fix_makes_the_certain_repairs_and_no_others(tmp_path, name):
    fault = FAULTS[name]
    path = write_drafter(tmp_path, fault.config, fault.weights) / "config.json"
    before = path.read_bytes()
    report = validate(tmp_path, target=TARGET, fix=True)
    if name not in CERTAIN + REWRITTEN:
        assert (report.backup, path.read_bytes()) == (None, before)
        return
    assert severities(report) == {}
    assert (tmp_path / "config.json.bak").read_bytes() == before
    assert name in REWRITTEN or json.loads(path.read_text()) == TRUE


def test_fix_shows_its_repairs_and_never_replaces_a_backup(tmp_path):
    for value in (160, 64):
        write_drafter(tmp_path, changed({"head_dim": value, "my_key": [1]}))
        assert "--fix would make 1" in forge("validate", tmp_path).text
        assert f"head_dim: {value} -> 128" in forge("validate", tmp_path, "--fix").text
    backups = sorted(tmp_path.glob("config.json.bak*"))
    assert [json.loads(path.read_text())["head_dim"] for path in backups] == [160, 64]
    assert json.loads((tmp_path / "config.json").read_text()) == {**TRUE, "my_key": [1]}
    assert "nothing was changed" in forge("validate", tmp_path, "--fix").text


def test_fix_turns_the_file_into_plain_json(tmp_path):
    path = tmp_path / "config.json"
    path.write_text("// mine\n" + json.dumps(TRUE)[:-1] + ",}", encoding="utf-16")
    assert set(severities(validate(path)).values()) == {"error"}
    outcome = forge("validate", path, "--fix", "--json")
    assert_fits_schema(outcome.json, "validate")
    assert (outcome.status, len(outcome.json["repairs"])) == (0, 3)
    assert json.loads(path.read_bytes().decode()) == TRUE


@pytest.mark.parametrize("target", ["Qwen/Qwen3-8B", {"layers": 80, "vocab": 151936}])
def test_fix_does_not_bend_a_config_to_the_wrong_target(tmp_path, target):
    if isinstance(target, dict):
        target = write_target(tmp_path / "target", hidden=5120, **target)
    report = validate(write_drafter(tmp_path), target=target, fix=True)
    assert (report.ok, report.backup) == (False, None)


def test_fix_leaves_the_file_behind_a_link_alone(tmp_path):
    blob = write_config(tmp_path / "blob", FAULTS["window switched off"].config)
    before = blob.read_bytes()
    (tmp_path / "config.json").symlink_to(blob)
    assert validate(tmp_path, fix=True).backup
    assert blob.read_bytes() == before


def test_a_named_engine_is_checked_without_loading_the_others(tmp_path, monkeypatch):
    monkeypatch.delattr("dflash_forge.rules.engine_view.all_engines")
    assert validate(write_drafter(tmp_path), target=TARGET, engine="vllm").ok
