import copy
import shutil
import sys

import pytest
import torch

from dflash_forge import compare
from dflash_forge.measure.prompts import built_in_questions
from tests.support.cli import assert_fits_schema, forge, refusal
from tests.support.models import DFLASH2, random_drafter
from tests.support.stepwise import add_mtp_head, write_eagle3
from tests.support.targets import random_target, save_drafter, save_target

MORE = built_in_questions()[:8]


def ranked(outcome):
    assert_fits_schema(outcome.json, "compare")
    return {entry["name"]: entry for entry in outcome.json["ranking"]}


def test_the_ranking_has_smokes_figure_and_names_its_ties(run, tmp_path):
    twin = shutil.copytree(run.late, tmp_path / "twin")
    outcome = forge("compare", run.late, run.wrong, run.early, twin, *run.traced, "--json")
    entries = ranked(outcome)
    assert list(entries)[:2] == [str(run.late), str(twin)]
    assert entries[str(run.late)]["acceptance_length"] == run.smoke["acceptance_length"]
    assert [entry["tied_with_best"] for entry in entries.values()] == [True, True, False, False]
    assert entries[str(run.early)]["config_source"] == str(run.wrong)  # the nearest before it
    assert {"leaders-tied", "config-shared"} <= set(outcome.codes)
    assert (outcome.status, outcome.json["target_passes"]) == (0, 0)


def test_more_drafters_cost_no_more_target_passes(run):
    one, four = (
        forge("compare", *names, *run.live, "--json").json
        for names in ([run.late], [run.late, run.early] * 2)
    )
    assert one["target_passes"] == four["target_passes"] > 0


@pytest.mark.parametrize(
    ("order", "flags", "codes"),
    [
        ("late early", ["--fail-on-loss"], ["loses-to-first"]),
        ("late late", ["--fail-on-loss"], []),
        ("late early", ["--max-loss", "10"], ["loses-to-first"]),
        ("early late", ["--max-loss", "10"], []),
        ("late late", ["--max-loss", "10"], ["gate-undecided"]),  # three prompts rule out little
        ("late early", ["--min-acceptance", "2"], ["acceptance-too-low"]),
        ("late early", ["--min-acceptance", "1"], []),
    ],
)
def test_gates_for_ci(run, order, flags, codes):
    outcome = forge(
        "compare", *(getattr(run, name) for name in order.split()), *run.traced, *flags, "--json"
    )
    errors = [each["code"] for each in outcome.json["findings"] if each["severity"] == "error"]
    assert (errors, outcome.status) == (codes, len(codes))


def test_smoke_has_the_same_gate_and_shares_a_config_too(run):
    outcome = forge(
        "smoke", run.late, "--against", run.early, *run.traced, "--min-acceptance", 9, "--json"
    )
    assert outcome.status == 1
    assert {"acceptance-too-low", "config-shared"} <= set(outcome.codes)
    assert outcome.json["against"]["config"] == outcome.json["config"]


def test_a_larger_tree_accepts_more_and_only_dflash_1_has_one(run, tmp_path):
    second = save_drafter(random_drafter(**DFLASH2), tmp_path / "second")
    outcome = forge(
        "compare", run.late, run.early, second, *run.traced, "--tree", "32,1,8", "--json"
    )
    trees = {name: entry["trees"] for name, entry in ranked(outcome).items()}
    assert [tree["nodes"] for tree in trees[str(run.early)]] == [1, 8, 32]
    one, eight, many = (tree["acceptance_length"] for tree in trees[str(run.early)])
    assert 1 < one <= 2 and one < eight < many
    assert trees[str(second)] == []
    assert {"tree-not-served", "tree-unsupported", "longer-is-not-faster"} <= set(outcome.codes)


def with_head(run, folder, spread):
    changed = copy.deepcopy(run.model)
    changed.lm_head.weight.normal_(generator=torch.Generator().manual_seed(0)).mul_(spread)
    return save_target(changed, folder)


def test_another_copy_of_the_target_shows_its_cost(run, tmp_path):
    copies = [shutil.copytree(run.target, tmp_path / "same"), with_head(run, tmp_path / "tuned", 1)]
    outcome = forge("compare", run.late, *run.live, "-t", copies[0], "-t", copies[1], "--json")
    same, other = (cost["difference"] for cost in outcome.json["other_targets"])
    assert same["value"] == 0
    assert other["interval"][1] < 0
    shown = forge("compare", run.late, *run.live, "-t", copies[1]).stdout
    assert f"Other target: {copies[1]}\n" in shown


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        (["--min-acceptance", "2"], "acceptance-too-low"),
        (["--fail-on-loss"], "loses-to-first"),
        (["--max-loss", "10"], "loses-to-first"),
    ],
)
def test_gates_cover_every_target(run, tmp_path, flags, code):
    tuned = with_head(run, tmp_path / "tuned", 1)
    outcome = forge("compare", run.late, *run.live, "-t", tuned, *flags, "--json")
    (found,) = (each for each in outcome.json["findings"] if each["severity"] == "error")
    assert (outcome.status, found["code"]) == (1, code)
    assert found["message"].startswith(f"{run.late} on {tuned} ")


def test_a_target_that_repeats_one_token_passes_no_gate(run, tmp_path):
    stuck = ("-t", with_head(run, tmp_path / "stuck", 0), "--device", "cpu", "--max-new-tokens", 12)
    outcome = forge("compare", run.late, run.early, *stuck, "--min-acceptance", 1, "--json")
    assert outcome.status == 1
    assert {"replies-degenerate", "gate-undecided"} <= set(outcome.codes)
    assert all(entry["tied_with_best"] for entry in ranked(outcome).values())


def test_more_built_in_prompts_are_taken_while_a_gate_is_undecided(run):
    def compared(**options):
        report = compare([run.late] * 2, run.target, max_new_tokens=4, device="cpu", **options)
        return report.settings.prompts, report.ok

    assert compared(budget=1e6) == (8, True)
    assert compared(budget=0, max_loss=5) == (8, False)
    assert compared(budget=1e6, max_loss=5) == (32, True)


def test_more_built_in_prompts_are_taken_until_the_leaders_part(run, monkeypatch):
    monkeypatch.setattr(sys.modules[compare.__module__], "built_in_questions", lambda: MORE)
    options = {"max_new_tokens": 8, "device": "cpu"}
    assert compare([run.late, run.early], run.target, budget=1e6, **options).settings.prompts == 16
    assert compare([run.late, run.early], run.target, budget=0, **options).settings.prompts == 8


def test_mtp_and_eagle3_are_entries_and_can_be_smoked(tmp_path):
    model = random_target("qwen3.5")
    target = add_mtp_head(model, save_target(model, tmp_path / "target"))
    others = ["mtp", str(write_eagle3(tmp_path / "eagle"))]
    drafter = save_drafter(random_drafter(), tmp_path / "dflash")
    text = ("-t", target, "--max-new-tokens", 6, "--device", "cpu")
    outcome = forge("compare", drafter, *others, *text, "--budget", 0, "--json")
    kinds = {entry["variant"]: entry["drafts_per_step"] for entry in outcome.json["ranking"]}
    assert kinds == {"dflash": 5, "mtp": 3, "eagle3": 3}
    for name in others:
        report = forge("smoke", name, *text, "--json").json
        assert (report["lossless"], report["steps"]) == (True, ranked(outcome)[name]["steps"])


def test_the_table_and_the_page_show_names_as_text(run, tmp_path):
    named = shutil.copytree(run.late, tmp_path / "a [b] é")
    outcome = forge("compare", named, run.early, *run.traced, "--report", tmp_path / "page.md")
    assert "best" in outcome.text
    assert "a \\[b\\] é" in (tmp_path / "page.md").read_text().partition("## Ranking")[2]


@pytest.mark.parametrize(
    "flags",
    [
        ("--tree", "0"),
        ("--tree", "many"),
        ("--budget", "-1"),
        ("--min-acceptance", "0.5"),
        ("--max-loss", "100"),
        ("--max-loss", "10"),  # with nothing to compare with
        ("--fail-on-loss",),
        ("-t", "other"),
    ],
)
def test_unusable_options_are_refused(run, flags):
    assert refusal("compare", run.late, *run.traced, *flags)["code"] == "option-invalid"
