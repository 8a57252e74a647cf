import json
import os
import shlex
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from dflash_forge import infer_config, recover, validate
from dflash_forge.config.dialects import read_stated
from dflash_forge.config.model import resolve
from dflash_forge.drafters.registry import TABLE
from dflash_forge.measure.trace import Trace, every_layer
from dflash_forge.search.budget import USUAL_PROMPTS, Budget
from dflash_forge.search.fingerprint import Fingerprint
from dflash_forge.targets.machine import GIB
from tests.support.cli import assert_fits_schema, forge, refusal
from tests.support.engine_servers import Vllm
from tests.support.models import CHAINED, DFLASH2, random_drafter
from tests.support.recover import (
    DEPTH,
    ITS_TWIN,
    MASK,
    TRUTH,
    clear_peak,
    made_up_trace,
    tiny_target,
    trained,
)
from tests.support.simulated_gpus import WrongDevice, simulated_gpus
from tests.support.targets import save_config, save_drafter


@pytest.fixture(scope="module")
def from_wrong_config(planted, tmp_path_factory):
    """Taps, mask and theta are all wrong at once."""
    folder = tmp_path_factory.mktemp("wrong")
    wrong = {"target_layer_ids": (0, 1), "mask_token_id": 3, "rope_theta": 1e7}
    config = save_config(TRUTH, folder / "config.json", **wrong)
    options = "--config", config, "-o", folder / "found.json", "--report", folder / "page.md"
    return forge(*planted.arguments, *options, "--json"), folder


def test_finds_the_truth_from_a_dead_start(from_wrong_config):
    outcome, folder = from_wrong_config
    report = outcome.json
    assert outcome.status == 0
    assert_fits_schema(report, "recover")
    assert report["start"]["acceptance_length"] < 1.1 < 2 < report["acceptance_length"]
    assert json.loads((folder / "found.json").read_text()) == report["config"]
    found = read_stated(report["config"], "found", TABLE)
    assert (found.target_layer_ids, found.rope_theta) == (TRUTH.target_layer_ids, TRUTH.rope_theta)
    assert found.mask_token_id in (MASK, ITS_TWIN)
    assert report["last_tap"] == "raw"
    assert "target_layer_ids" in (folder / "page.md").read_text()
    assert report["answer"].startswith("It is the config: correcting target_layer_ids, mask_")


def test_only_what_is_right_is_called_measured(from_wrong_config):
    report = from_wrong_config[0].json
    measured = {
        name: f["value"] for name, f in report["fields"].items() if f["source"] == "measured"
    }
    assert "target_layer_ids" in measured
    for name, value in measured.items():
        assert value == json.loads(json.dumps(getattr(TRUTH, name)))
        assert report["runners_up"][name]["margin"] >= 3 * report["runners_up"][name]["error"] > 0
    assert report["config"]["dflash_forge"]["assumed"] == report["assumed"]
    assert not set(measured) & set(report["assumed"])


def test_ties_are_reported_as_ties(from_wrong_config):
    fields = from_wrong_config[0].json["fields"]
    mask, window = fields["mask_token_id"], fields["sliding_window"]
    assert mask["source"] == window["source"] == "assumed"
    assert {mask["value"], *mask["alternatives"]} >= {MASK, ITS_TWIN}
    assert 2048 in window["alternatives"]
    assert "longer than 56 tokens" in window["reason"]


def test_values_that_always_tie_are_assumed_with_their_alternatives(from_wrong_config):
    report = from_wrong_config[0].json
    epsilon, scaling = (report["fields"][name] for name in ("rms_norm_eps", "rope_scaling"))
    assert epsilon["source"] == scaling["source"] == "assumed"
    assert {epsilon["value"], *epsilon["alternatives"]} == {1e-5, 1e-6}
    assert scaling["alternatives"][0]["rope_type"] == "llama3"
    assert abs(report["runners_up"]["rms_norm_eps"]["margin"]) < 0.001


@pytest.mark.slow
def test_a_scaling_and_an_epsilon_that_do_show_are_corrected(planted, tmp_path):
    wrong = {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "rms_norm_eps": 0.09}
    config = save_config(TRUTH, tmp_path / "config.json", **wrong)
    report = recover(planted.drafter, planted.target, config=config, trace=planted.trace)
    assert {name for change in report.changes if change.wrong for name in change.given} == {*wrong}


def test_says_which_given_values_were_wrong_and_their_cost(from_wrong_config):
    changes = [change for change in from_wrong_config[0].json["changes"] if change["wrong"]]
    costs = {name: change["cost"]["interval"][0] for change in changes for name in change["given"]}
    assert set(costs) == {"target_layer_ids", "mask_token_id", "rope_theta"}
    assert min(costs.values()) > 0


def test_a_true_config_is_kept_and_nothing_is_overwritten(planted):
    config = planted.drafter / "config.json"
    before = config.read_text()
    outcome = forge(*planted.arguments, "--config", config)
    assert outcome.status == 0
    assert "remaining gap lies in the training" in outcome.text
    assert "it is the training" in outcome.text.partition("Next, decode")[2]
    assert "dflash-forge export" in outcome.text.partition("Next, decode")[0]
    assert config.read_text() == before
    beside = planted.drafter / "config.recovered.json"
    found = read_stated(json.loads(beside.read_text()), "found", TABLE)
    for name in ("target_layer_ids", "mask_token_id", "rope_theta", "block_size", "layer_types"):
        assert found.get(name) == getattr(TRUTH, name)
    assert refusal(*planted.arguments)["code"] == "output-exists"
    beside.unlink()


@pytest.mark.parametrize("only", ["taps", pytest.param(None, marks=pytest.mark.slow)])
def test_what_was_assumed_does_not_become_the_user_s(planted, tmp_path, only):
    pair, own = (planted.drafter, planted.target), {"mask_token_id": MASK, "block_size": 5}
    first = infer_config(*pair, overrides=own, output=tmp_path / "config.json")
    options = {"config": first.output, "trace": planted.trace, "output": tmp_path / "found.json"}
    report = recover(*pair, only=only, **options)
    users = {name for name, field in report.fields.items() if field.source == "user"}
    assert users == own.keys() if only else not users
    assert {"hidden_act", "max_position_embeddings"} <= set(report.assumed)
    checked = validate(report.output, weights=planted.drafter)
    (fix,) = (each.fix for each in checked.findings if each.code == "values-assumed")
    assert ("dflash-forge recover" in fix) is bool(only) and "--only" not in fix


@pytest.mark.slow
def test_an_assumed_block_gives_way_to_the_trained_one(planted, tmp_path):
    pair = planted.drafter, planted.target
    inferred = infer_config(*pair, output=tmp_path / "config.json")
    report = recover(*pair, config=inferred.output, trace=planted.trace)
    (low, high), block = report.block_range, report.fields["block_size"]
    assert low <= TRUTH.block_size <= high < inferred.config["block_size"]
    assert low <= block.value <= high and block.source == "assumed"


@pytest.mark.slow
def test_finds_a_drafting_anchor_and_scaled_embeddings(planted, tmp_path):
    scale = TRUTH.hidden_size**0.5
    drafter = trained(planted.target, sample_from_anchor=True, input_embedding_scale=scale)
    report = recover(save_drafter(drafter, tmp_path), planted.target, trace=planted.trace)
    found = {name: (field.value, field.source) for name, field in report.fields.items()}
    assert found["sample_from_anchor"] == (True, "measured")
    assert found["input_embedding_scale"] == (pytest.approx(scale), "measured")
    assert "embedding-scale-found" in {finding.code for finding in report.findings}
    assert read_stated(report.config, "found", TABLE).sample_from_anchor


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rnn after the anchor", "domino unshifted"])
def test_finds_that_the_anchor_does_not_draft_though_it_usually_does(planted, tmp_path, kind):
    save_drafter(trained(planted.target, **CHAINED[kind]), tmp_path)
    report = recover(tmp_path, planted.target, trace=planted.trace)
    anchor = report.fields["sample_from_anchor"]
    assert (anchor.value, anchor.source) == (False, "measured")
    assert resolve(read_stated(report.config, "found", TABLE)).sample_from_anchor is False
    assert report.acceptance_length > 2


@pytest.mark.parametrize(("first", "conflicts"), [(3, False), (2, True)])
def test_clear_peaks_are_held_against_drafter_passes(planted, monkeypatch, first, conflicts):
    read = Fingerprint((clear_peak(first), clear_peak(7, last="raw")), 1024, 56, "float32")
    monkeypatch.setattr("dflash_forge.search.fingerprint.read_taps", lambda *_: read)
    report = recover(planted.drafter, planted.target, trace=planted.trace)
    taps = report.fields["target_layer_ids"]
    assert taps.value == TRUTH.target_layer_ids
    assert ("taps-conflict" in {finding.code for finding in report.findings}) is conflicts
    assert [taps.source == "measured", *(s.measured for s in report.taps)] == [not conflicts] * 3
    assert {rival.value for rival in report.taps[0].rivals} == {2, 4}


@pytest.mark.slow
def test_a_given_tap_is_raced_however_far_from_the_peak(planted, monkeypatch, tmp_path):
    read = Fingerprint((clear_peak(3), clear_peak(7, last="raw")), 1024, 56, "float32")
    monkeypatch.setattr("dflash_forge.search.fingerprint.read_taps", lambda *_: read)
    config = save_config(TRUTH, tmp_path / "config.json", target_layer_ids=(0, 7))
    report = recover(planted.drafter, planted.target, config=config, trace=planted.trace)
    assert {rival.value for rival in report.taps[0].rivals} == {0, 2, 4}


@pytest.mark.parametrize(
    "variant", [{}, pytest.param(DFLASH2, marks=pytest.mark.slow)], ids=["dflash", "dflash2"]
)
def test_a_random_drafter_is_refused_after_a_real_trace(planted, tmp_path, monkeypatch, variant):
    monkeypatch.setattr("dflash_forge.search.budget.USUAL_PROMPTS", 10)
    folder = save_drafter(random_drafter(num_target_layers=DEPTH, **variant), tmp_path / "random")
    (folder / "config.json").unlink()
    saved = tmp_path / "trace.safetensors"
    options = "--save-trace", saved, "--json"
    outcome = forge("recover", folder, "--target", planted.target, *options)
    assert outcome.status == 1
    assert_fits_schema(outcome.json, "recover")
    assert "weights-not-for-target" in outcome.codes
    assert outcome.json["config"] is None
    assert [path.name for path in folder.iterdir()] == ["model.safetensors"]
    assert Trace.open(saved).layers == every_layer(DEPTH)


def interrupt_at(stage, least=0):
    """A progress callback that presses Ctrl-C once."""
    pressed = []

    def progress(name, done, total):
        if name.startswith(stage) and done >= least and not pressed:
            pressed.append(name)
            os.kill(os.getpid(), signal.SIGINT)

    return progress


def test_ctrl_c_keeps_the_best_config_and_claims_nothing(planted, tmp_path):
    report = recover(
        planted.drafter,
        planted.target,
        trace=planted.trace,
        output=tmp_path / "best.json",
        progress=interrupt_at("Close calls"),
    )
    assert report.ok and not report.complete
    assert report.fields["target_layer_ids"].value == TRUTH.target_layer_ids
    assert "measured" not in {field.source for field in report.fields.values()}
    assert json.loads((tmp_path / "best.json").read_text()) == report.config
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_while_tracing_keeps_a_usable_trace(planted, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    report = recover(planted.drafter, planted.target, progress=interrupt_at("Decoding", 1000))
    (stopped,) = [finding for finding in report.findings if finding.code == "search-stopped"]
    assert report.settings.trace in stopped.fix
    replies = [len(text.reply) for text in Trace.open(Path(report.settings.trace)).texts]
    assert 10 < max(replies) < 96
    assert "weights-not-for-target" not in {finding.code for finding in report.findings}


@pytest.mark.slow
def test_the_count_of_work_never_starts_again_during_the_search(planted):
    steps = []
    options = {"trace": planted.trace, "progress": lambda *step: steps.append(step)}
    recover(planted.drafter, planted.target, **options)
    stages, done, _ = zip(*steps, strict=True)
    searching = done[stages.index("Broad search, round 1") :]
    assert list(searching) == sorted(searching)


def test_a_spent_budget_returns_the_given_config_unharmed(planted):
    config = planted.drafter / "config.json"
    report = recover(
        planted.drafter, config=config, target=planted.target, trace=planted.trace, budget=1e-3
    )
    assert not report.complete
    assert report.fields["target_layer_ids"].value == TRUTH.target_layer_ids
    assert report.gain.value == 0


def test_a_stopped_search_goes_on_with_the_options_that_it_gives(planted, tmp_path):
    line = "recover", planted.drafter, "-t", planted.target, "-o", tmp_path / "found.json"
    line += "--budget", 1e-3, "--json"
    first = forge(*line, "--trace", planted.trace, "--config", planted.drafter / "config.json")
    (fix,) = [each["fix"] for each in first.json["findings"] if each["code"] == "search-stopped"]
    assert forge(*line, *shlex.split(fix.partition("with: ")[2])).status == 0


def test_a_config_that_cannot_run_is_set_aside(planted, tmp_path):
    config = save_config(TRUTH, tmp_path / "config.json", target_layer_ids=(1, 2, 99))
    report = recover(
        planted.drafter, planted.target, config=config, trace=planted.trace, budget=1e-3
    )
    assert report.start == "inferred"
    assert "given-config-unrunnable" in {finding.code for finding in report.findings}
    assert report.fields["mask_token_id"].value == TRUTH.mask_token_id  # what can run is kept
    assert report.fields["block_size"].value == TRUTH.block_size


def test_a_mask_file_settles_the_mask(planted, tmp_path):
    (tmp_path / "model.safetensors").symlink_to(planted.drafter / "model.safetensors")
    row = load_file(planted.target / "model.safetensors")["model.embed_tokens.weight"][MASK]
    torch.save({"mask_token_id": 9, "embedding": row}, tmp_path / "mask_embedding.pt")
    report = recover(
        tmp_path, planted.target, trace=planted.trace, progress=interrupt_at("Close calls")
    )
    assert report.fields["mask_token_id"].value == 9
    assert report.acceptance_length > 2


def test_bad_input_is_refused_before_any_search(planted, tmp_path):
    def code(*options):
        given = {"--target": planted.target, "--trace": planted.trace, "-o": "-"}
        rest = [word for pair in given.items() if pair[0] not in options for word in pair]
        return refusal("recover", planted.drafter, *rest, *options)["code"]

    assert code("--budget", 0) == code("--budget", "nan") == code("--thinking") == "option-invalid"
    assert code("--only", "mask") == code("--only", "taps", "--budget", 9) == "option-invalid"
    assert code("--target", tiny_target(tmp_path / "other", seed=1)) == "trace-other-target"
    few = made_up_trace(tmp_path / "few.safetensors", planted.target, 2, seed=3)
    assert code("--trace", few) == "trace-too-small"
    assert code("-o", planted.drafter / "model.safetensors", "--force") == "output-is-input"
    assert code("-o", few / "config.json") == "output-unwritable"


@pytest.mark.parametrize("only", [(), ("--only", "taps")], ids=["full", "taps"])
def test_the_server_is_asked_before_anything_is_downloaded(planted, hub, tmp_path, only):
    hub.repos["org/target", "main"] = planted.target
    with Vllm(key="not-given") as server:
        options = "--target", "org/target", "--server", server.url, "-o", "-", *only
        finding = refusal("recover", planted.drafter, *options)
    assert server.url in finding["message"]
    assert not list(tmp_path.rglob("*.safetensors"))
    assert not [path for path, _ in hub.requests if path.endswith(".safetensors")]


@pytest.mark.parametrize(("own", "traced"), [(6, USUAL_PROMPTS), (41, 41), (60, USUAL_PROMPTS)])
def test_only_a_short_list_of_prompts_is_topped_up(planted, tmp_path, own, traced):
    prompts, saved = [f"question {n}" for n in range(own)], tmp_path / "trace.safetensors"
    options = {"save_trace": saved, "max_new_tokens": 4, "progress": interrupt_at("Broad")}
    report = recover(planted.drafter, planted.target, prompts=prompts + prompts, **options)
    asked = [text.prompt.messages[0]["content"] for text in Trace.open(saved).texts]
    assert len(asked) == traced and asked[:own] == prompts[:traced]
    assert "prompts-adjusted" in {finding.code for finding in report.findings}


def on_two_gpus(planted, **simulation):
    with simulated_gpus([8 * GIB] * 2, **simulation) as gpus:
        options = {"trace": planted.trace, "gpus": [0, 1], "dtype": "bfloat16"}
        return recover(planted.drafter, planted.target, **options), gpus


@pytest.mark.slow
def test_the_whole_search_runs_on_a_gpu_in_bfloat16(planted):
    report, gpus = on_two_gpus(planted)
    taps = report.to_json()["fields"]["target_layer_ids"]
    assert (tuple(taps["value"]), taps["source"]) == (TRUTH.target_layer_ids, "measured")
    assert gpus.products["cuda:1"] > 0


def test_on_two_gpus_it_fails_without_the_transfers_of_the_embedding(planted):
    with pytest.raises(WrongDevice):
        on_two_gpus(planted, without_transfers_in="embed")


def test_no_more_time_is_shown_than_the_budget_holds():
    timer, left = Budget(60), []
    show = timer.counting_down(lambda stage, done, total: left.append(total - done))
    for done in range(4):
        show("slow", done, 1000)
        timer.started -= 25
    assert left == [59, 34, 9, 0]


def test_a_second_ctrl_c_is_not_caught():
    timer = Budget()
    with timer.catching_interrupt():
        signal.raise_signal(signal.SIGINT)
        assert timer.spent(1.0)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
