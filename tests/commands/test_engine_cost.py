"""What a release costs a drafter: `smoke --engine`, and `validate --engine --trace`."""

import shlex
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

import dflash_forge as forge
from tests.support import cli
from tests.support.models import CHAINED, HIDDEN, VOCABULARY
from tests.support.targets import fitted_drafter, save_config, save_drafter
from tests.support.validate import F, S

EARLY = "vllm@0.21.0"
TAPS = (1, 2)


@pytest.fixture(scope="module")
def drafter(run, tmp_path_factory):
    fitted = fitted_drafter(run.model, run.texts, 60, target_layer_ids=TAPS)
    return save_drafter(fitted, tmp_path_factory.mktemp("drafter"))


@pytest.fixture
def copy(drafter, tmp_path):
    return shutil.copytree(drafter, tmp_path / "copy")


@pytest.fixture(scope="module")
def validate(run):
    return partial(forge.validate, target=run.target, trace=run.trace[1])


@pytest.fixture(scope="module")
def length_of(run):
    """By another way than the one under test: that drafter or config, as it is written."""

    def length(drafter, config=None):
        report = forge.smoke(drafter, run.target, config=config, trace=run.trace[1], device="cpu")
        return report.acceptance_length

    return length


def said(report):
    return next(each for each in report.findings if each.code == "engine-cost")


def add_tensors(folder, tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")


@pytest.mark.slow
def test_smoke_replays_the_release_s_taps_without_another_pass(run, drafter, tmp_path, length_of):
    text = {"prompts": run.text[1], "max_new_tokens": run.text[3], "device": "cpu"}
    plain = forge.smoke(drafter, run.target, **text)
    report = forge.smoke(drafter, run.target, engine=EARLY, **text)
    cost = report.to_json()["engine_cost"]
    early = save_config(run.spec, tmp_path / "early.json", target_layer_ids=(0, 1))
    assert cost["acceptance_length"] == length_of(drafter, early) < plain.acceptance_length
    assert cost["loss"] == pytest.approx(1 - cost["acceptance_length"] / plain.acceptance_length)
    assert cost["loss_interval"][0] < cost["loss"] < cost["loss_interval"][1]
    assert [(x["name"], x["changes"]) for x in cost["faults"]] == [
        ("vllm/taps-early", {"target_layer_ids": [0, 1]})
    ]
    assert (report.target_passes, plain.engine_cost) == (plain.target_passes, None)


@pytest.mark.slow
def test_the_printed_export_takes_the_cost_away(drafter, validate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    finding = said(validate(drafter, engine=EARLY))
    assert (finding.severity, "Upgrade to vLLM" in finding.fix) == ("warning", True)
    command = shlex.split(finding.fix.split("`")[-2])
    assert cli.forge(*command[1:]).status == 0
    cured = validate(command[-1], engine=EARLY)
    assert (cured.engine_cost.whole.outcome, said(cured).severity) == ("as written", "info")


@pytest.mark.slow
def test_a_minimum_holds_for_the_release_too(run, drafter, validate):
    cost = validate(drafter, engine=EARLY).engine_cost
    between = (cost.written_length + cost.whole.acceptance_length) / 2
    for engine, errors in {
        "vllm@0.22.0": [],
        EARLY: ["acceptance-too-low"],
        "vllm@0.19.1": ["gate-undecided"],
    }.items():
        options = {"trace": run.trace[1], "min_acceptance": between, "engine": engine}
        findings = forge.smoke(drafter, run.target, **options).findings
        failed = {each.code for each in findings if each.severity == "error"}
        assert failed & {"acceptance-too-low", "gate-undecided"} == set(errors)


@pytest.mark.slow
def test_skipped_tables_and_files_draft_as_a_folder_without_them(
    drafter, copy, validate, length_of
):
    torch.manual_seed(0)
    add_tensors(copy, {"lm_head.weight": torch.randn(VOCABULARY, HIDDEN)})
    without_mask = length_of(copy)
    torch.save(torch.randn(HIDDEN), copy / "mask_embedding.pt")
    cost = validate(copy, engine="z-lab").engine_cost
    lengths = {each.name: each.alone.acceptance_length for each in cost.faults}
    assert cost.whole.acceptance_length == length_of(drafter) > cost.written_length
    assert lengths["z-lab/mask-file-ignored"] == without_mask
    assert cost.written_length < lengths["z-lab/own-tables-ignored"] < length_of(drafter)


@pytest.mark.slow
def test_weights_are_not_shared_across_a_skipped_mask_file(drafter, copy, validate, length_of):
    torch.save(torch.linspace(-1, 1, HIDDEN), copy / "mask_embedding.pt")
    cost = validate(copy, engine="vllm@0.24.0").engine_cost
    assert cost.whole.acceptance_length == length_of(drafter) > cost.written_length


@pytest.mark.slow
def test_a_skipped_head_leaves_the_layers_to_draft_as_dflash(run, tmp_path, validate, length_of):
    fitted = fitted_drafter(run.model, run.texts, 40, **CHAINED["domino"])
    domino, plain = save_drafter(fitted, tmp_path / "domino"), tmp_path / "plain"
    del fitted.prefix_gru, fitted.embed_proj
    save_config(run.spec, save_drafter(fitted, plain) / "config.json")
    cost = validate(domino, engine="sglang@0.5.19").engine_cost
    assert cost.whole.acceptance_length == length_of(plain) < cost.written_length


@pytest.mark.parametrize(("window", "is_tested"), [(4, True), (200, False)])
def test_a_window_that_no_text_reaches_is_not_tested(run, copy, validate, window, is_tested):
    layout = {"layer_types": (S, F), "sliding_window": window, "is_causal": False}
    save_config(run.spec, copy / "config.json", target_layer_ids=TAPS, **layout)
    report = validate(copy, engine="vllm@0.24.0")
    assert (report.engine_cost.whole.outcome != "not tested") == is_tested
    assert is_tested or said(report).severity == "warning"


def test_a_change_that_greedy_drafts_do_not_show_is_not_tested(run, copy, validate):
    save_config(run.spec, copy / "config.json", target_layer_ids=TAPS, output_multiplier=0.5)
    whole = validate(copy, engine="sglang").engine_cost.whole
    assert (whole.outcome, whole.changes) == ("not tested", {"output_multiplier": 1})


def test_a_fault_that_cannot_be_replayed_leaves_no_figure(copy, validate):
    tensors = load_file(copy / "model.safetensors")
    save_file({f"module.{name}": x for name, x in tensors.items()}, copy / "model.safetensors")
    report = validate(copy, engine="sglang")
    cost = report.to_json()["engine_cost"]
    assert (cost["outcome"], cost["acceptance_length"], cost["loss"]) == ("unmeasured", None, None)
    assert [each["name"] for each in cost["faults"]] == ["sglang/tensor-names"]
    assert said(report).severity == "warning"


def test_a_trace_without_the_release_s_taps_says_so(run, drafter, validate, tmp_path):
    options = {"prompts": ["Hi"], "max_new_tokens": 4, "layers": TAPS, "device": "cpu"}
    forge.trace(run.target, output=tmp_path / "taps", **options)
    whole = validate(drafter, engine=EARLY, trace=tmp_path / "taps").engine_cost.whole
    assert (whole.outcome, whole.loss) == ("unmeasured", None)


def test_an_unknown_release_is_said_to_be_unknown(drafter, validate):
    for engine in ("vllm", "vllm@9.0.0"):
        report = validate(drafter, engine=engine)
        assert not report.engine_cost.is_exact and "unknown" in said(report).message
    nightly = validate(drafter, engine="vllm@0.21.1rc1.dev7+gabcdef0").engine_cost
    assert (nightly.whole.outcome, nightly.whole.loss) == ("unmeasured", None)
    assert nightly.faults[0].alone.loss > 0


def test_without_a_trace_validate_prints_the_smoke_that_measures(drafter, validate):
    report = validate(drafter, engine=EARLY, trace=None)
    assert report.engine_cost is None
    assert shlex.split(report.next_command)[-2:] == ["--engine", EARLY]
    with cli.refused("option-invalid"):
        validate(drafter)
