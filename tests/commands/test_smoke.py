import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from dflash_forge import smoke
from dflash_forge.config.dialects import write_speculators, write_zlab
from dflash_forge.core import extra
from dflash_forge.measure.trace import Trace
from dflash_forge.targets import rewind
from tests.support.cli import assert_fits_schema, forge, refusal
from tests.support.models import DFLASH2, SPEC, random_drafter
from tests.support.targets import (
    FAMILIES,
    random_target,
    save_config,
    save_drafter,
    save_target,
)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def test_a_trained_drafter_is_healthy_and_lossless(run):
    report = run.first.json
    assert_fits_schema(report, "smoke")
    assert (run.first.status, report["verdict"], report["lossless"]) == (0, "healthy", True)
    assert [prompt["text"] for prompt in report["prompts"]] == run.replies
    assert report["acceptance_length"] == pytest.approx(3 * 31 / report["steps"])
    assert report["acceptance_length"] == pytest.approx(1 + sum(report["per_position"]))
    assert min(report["tokens_per_second"], report["baseline_tokens_per_second"]) > 0
    assert "Running on cpu" in run.first.stderr


def test_a_saved_trace_gives_the_same_figures_without_the_target(run, monkeypatch):
    monkeypatch.delattr("dflash_forge.targets.target.Target.load")
    report = forge(*run.smoke_it, *run.trace, "--json").json
    assert_fits_schema(report, "smoke")
    assert report["prompts"] == run.first.json["prompts"]
    assert (report["lossless"], report["tokens_per_second"]) == (None, None)


def test_a_replay_follows_the_hosts_load_between_drafter_passes(run, monkeypatch):
    calls = []
    monkeypatch.setattr("dflash_forge.targets.cpu.Threads.adjust", lambda _: calls.append(1))
    report = forge(*run.smoke_it, *run.trace, "--json").json
    assert len(calls) >= min(prompt["steps"] for prompt in report["prompts"]) > 2


def test_a_trace_refuses_another_target(run, tmp_path):
    other = save_target(random_target(seed=1), tmp_path)
    assert refusal("smoke", run.late, "-t", other, *run.trace)["code"] == "trace-other-target"


@pytest.mark.parametrize("fill", ["random", 0.0, torch.nan])
def test_untrained_weights_are_broken_and_still_lossless(run, tmp_path, fill):
    drafter = random_drafter()
    for parameter in drafter.parameters() if fill != "random" else ():
        parameter.fill_(fill)
    outcome = forge(
        "smoke", save_drafter(drafter, tmp_path), *run.smoke_it[2:], *run.text, "--json"
    )
    assert (outcome.status, outcome.json["verdict"], outcome.json["lossless"]) == (
        1,
        "broken",
        True,
    )
    command = outcome.json["findings"][-1]["fix"].partition(": ")[2]
    assert shlex.split(command)[1:5] == ["recover", str(tmp_path), "--target", str(run.target)]


def test_a_drafter_that_works_on_code_is_not_broken_on_other_text(run, tmp_path):
    texts = ["Once upon a time", "Zebras; 1, 2, 3!", "QWERTYUIOP", "~~ so it goes ~~", "{[(<>)]}"]
    report = smoke(
        run.late, run.target, prompts=texts, max_new_tokens=36, save_trace=tmp_path / "t"
    )
    assert report.acceptance_length < 1.1
    assert report.verdict == "weak"
    assert smoke(run.late, run.target, trace=tmp_path / "t").verdict == "inconclusive"


def test_a_faulty_rollback_is_caught(run, monkeypatch, tmp_path):
    monkeypatch.setattr(rewind.Verifier, "keep", lambda self, count: self.cache.crop(0))
    rejected = save_drafter(random_drafter(), tmp_path)
    outcome = forge("smoke", rejected, *run.smoke_it[2:], "--max-new-tokens", 6, "--json")
    assert (outcome.status, outcome.json["lossless"]) == (1, False)
    assert outcome.json["verdict"] == "inconclusive"


def test_against_another_config_captures_both_sets_of_taps(run, tmp_path):
    wrong = save_config(SPEC, tmp_path / "wrong.json", target_layer_ids=(3, 1))
    report = forge(*run.smoke_it, *run.text, "--against", wrong, "--json").json
    assert_fits_schema(report, "smoke")
    other = report["against"]
    assert (other["outcome"], report["lossless"]) == ("better", True)
    assert other["difference"] == pytest.approx(
        report["acceptance_length"] - other["acceptance_length"]
    )
    swapped = forge(*run.smoke_it, *run.trace, "--config", wrong, "--against", run.late, "--json")
    assert swapped.json["against"]["outcome"] == "worse"
    assert swapped.json["acceptance_length"] == other["acceptance_length"]
    assert "last-tap-read" in swapped.codes


@pytest.mark.parametrize("gate", [("--fail-on-loss",), ("--max-loss", 10)])
def test_a_loss_to_the_other_drafter_fails_a_gate(run, gate):
    early = "smoke", run.early, "--config", run.late / "config.json", *run.traced
    outcome = forge(*early, "--against", run.late, *gate, "--json")
    assert outcome.status == 1
    assert outcome.json["findings"][-1]["code"] in ("loses-to-first", "gate-undecided")
    assert forge(*run.smoke_it, *run.trace, "--against", run.wrong, *gate).status == 0
    assert refusal(*early, *gate)["code"] == "option-invalid"


@pytest.mark.parametrize(("margin", "status"), [(-0.1, 0), (0.1, 1)])
def test_a_length_below_the_minimum_fails(run, margin, status):
    least = run.smoke["acceptance_length"] + margin
    assert forge(*run.smoke_it, *run.trace, "--min-acceptance", least).status == status


def test_against_another_drafter_and_itself(run, tmp_path):
    other = save_drafter(random_drafter(**DFLASH2, block_size=4), tmp_path)
    for against, outcome in ((other, "better"), (run.late, "cannot tell apart")):
        report = smoke(run.late, run.target, trace=run.trace[1], against=against)
        assert report.against.outcome == outcome


def test_the_report_fits_80_columns_and_keeps_markup_as_text(run, tmp_path):
    (tmp_path / "prompts.txt").write_text("[red]x[/red] \x1b[31m" + "long " * 30)
    options = ("--prompts", tmp_path / "prompts.txt", "--report", tmp_path / "report.md")
    outcome = forge(*run.smoke_it, *options, "--max-new-tokens", 6)
    assert "[red]x[/red] \\x1b[31m" in outcome.stdout
    assert "Verdict: inconclusive" in outcome.stdout
    assert all(
        len(line) <= 80 or "/" in line or "fix:" in line for line in outcome.stdout.split("\n")
    )
    assert "inconclusive" in (tmp_path / "report.md").read_text()


def test_alone_it_uses_the_folder_and_its_recorded_target(run, tmp_path, monkeypatch):
    shutil.copy(run.late / "model.safetensors", tmp_path)
    monkeypatch.chdir(tmp_path)
    assert refusal("smoke")["code"] == "target-not-given"
    bare = forge("smoke", "--target", run.target, *run.trace, "--json")
    assert "config-inferred" in bare.codes
    assert not Path("config.json").exists()
    assert forge("infer-config", ".", "--target", run.target).status == 0
    for arguments in ((), ("config.json",)):
        assert (
            forge("smoke", *arguments, *run.trace, "--json").json["config"] == bare.json["config"]
        )


def test_the_speculators_layout_gives_the_same_steps(run, tmp_path):
    config = write_speculators(SPEC.as_stated(), str(run.target), ["Qwen3ForCausalLM"])
    (tmp_path / "c.json").write_text(json.dumps(config))
    outcome = forge("smoke", run.late, "--config", tmp_path / "c.json", *run.trace, "--json")
    assert outcome.json["prompts"] == run.first.json["prompts"]


def test_values_left_out_are_named(run, tmp_path):
    config = save_config(SPEC, tmp_path / "c.json", rope_theta=None, head_dim=None)
    text = forge(*run.smoke_it, *run.trace, "--config", config).text
    assert "defaults were used: rope_theta 10000.0" in text


def test_sampling_is_seeded_and_thinking_reaches_the_template(run):
    def reply(**options):
        report = smoke(run.late, run.target, prompts=["Hi"], max_new_tokens=12, **options)
        assert report.lossless is (None if "temperature" in options else True)
        return report.prompts[0].text

    assert reply(temperature=2.0) == reply(temperature=2.0) != reply(temperature=2.0, seed=1)
    assert reply(thinking=True) != reply()


def test_a_sampled_run_saves_the_text_that_it_measured(run, tmp_path):
    options = {"prompts": ["Hi"], "max_new_tokens": 12, "temperature": 2.0}
    live = smoke(run.late, run.target, save_trace=tmp_path / "trace", **options)
    replayed = smoke(run.late, run.target, trace=tmp_path / "trace")
    assert replayed.prompts[0].text == live.prompts[0].text
    assert replayed.settings.temperature == 2.0
    trace = Trace.open(tmp_path / "trace")
    states = run.model(torch.tensor([trace.texts[0].tokens[:-1]]), output_hidden_states=True)
    torch.testing.assert_close(trace.hidden(0, 1), states.hidden_states[2][0], atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_loads_from_its_files(family, tmp_path):
    target = save_target(random_target(family), tmp_path / "target")
    drafter = save_drafter(random_drafter(), tmp_path / "drafter")
    assert smoke(drafter, target, prompts=["Hi", "Hello"], max_new_tokens=5).lossless


def test_sampling_stays_live_on_a_target_split_between_memory_and_disk(run, monkeypatch):
    devices, verify = set(), rewind.Verifier.verify

    def spy(self, *arguments):
        devices.update(self.target.model.hf_device_map.values())
        return verify(self, *arguments)

    monkeypatch.setattr(rewind.Verifier, "verify", spy)
    split = ("--max-memory", "140KB", "--dtype", "float32")
    outcome = forge(*run.smoke_it, *run.text, *split, "--temperature", 1, "--top-k", 1, "--json")
    assert devices == {"cpu", "disk"}
    assert "target-offloaded" in outcome.codes
    assert outcome.json["prompts"] == run.first.json["prompts"]


def test_bfloat16_is_lossless_up_to_near_ties(run):
    report = forge(*run.smoke_it, *run.text, "--dtype", "bfloat16", "--json").json
    assert (report["lossless"], report["settings"]["dtype"]) == (True, "bfloat16")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"target_layer_ids": (0, 4)}, "target_layer_ids"),
        ({"target_layer_ids": (0,)}, "target_layer_ids"),
        ({"mask_token_id": None}, "mask_token_id"),
        ({"mask_token_id": 96}, "mask_token_id"),
        ({"block_size": 1}, "block_size"),
        ({"rope_theta": -1.0}, "rope_theta"),
        ({"layer_types": ("full_attention",)}, "layer_types"),
        ({"layer_types": ("sliding_attention",) * 2}, "sliding_window"),
        ({"num_attention_heads": 8}, "num_attention_heads"),
        ({"rope_scaling": {"rope_type": "linear"}}, "RoPE"),
    ],
)
def test_a_config_that_cannot_run_is_refused(run, tmp_path, changes, named):
    config = save_config(SPEC, tmp_path / "bad.json", **changes)
    assert named in refusal(*run.smoke_it, "--config", config)["message"]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (("--max-new-tokens", 0), "option-invalid"),
        (("--max-new-tokens", 600), "prompt-too-long"),
        (("--temperature", "nan"), "option-invalid"),
        (("--top-p", 0), "option-invalid"),
        (("--trace", "t", "--max-new-tokens", 4), "option-invalid"),
        (("--trace", "missing"), "file-not-found"),
        (("--against", "missing.json"), "file-not-found"),
        (("--gpus", "0, 99"), "gpu-not-found"),
    ],
)
def test_bad_options(run, arguments, code):
    assert refusal(*run.smoke_it[:4], *arguments)["code"] == code


def test_saving_a_trace_destroys_nothing(run):
    assert refusal(*run.smoke_it, "--save-trace", run.trace[1])["code"] == "output-exists"
    for file in ("model.safetensors", "config.json"):
        finding = refusal(*run.smoke_it, "--save-trace", run.late / file, "--force")
        assert finding["code"] == "output-is-input"


def rewrite_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def rename_model_type(folder):
    (folder / "config.json").write_text(
        (folder / "config.json").read_text().replace("qwen3", "new")
    )


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda folder: (folder / "model.safetensors").unlink(), "target-weights-missing"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer-invalid"),
        (lambda f: rewrite_weights(f, lambda w: w.pop("model.norm.weight")), "tensor-missing"),
        (
            lambda f: rewrite_weights(f, lambda w: w["model.norm.weight"].fill_(torch.nan)),
            "target-not-finite",
        ),
        (rename_model_type, "target-unsupported"),
    ],
)
def test_a_damaged_target_is_refused(run, tmp_path, damage, code):
    damage(shutil.copytree(run.target, tmp_path / "target"))
    assert refusal("smoke", run.late, "--target", tmp_path / "target")["code"] == code


def test_without_the_extra_it_prints_the_command_that_installs_it(monkeypatch):
    monkeypatch.setattr(extra, "find_spec", lambda name: name == "pip")
    _, *words = shlex.split(refusal("smoke")["fix"])
    assert words[:3] == ["-m", "pip", "install"]
    declared = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert f"run = {json.dumps(words[3:])}" in declared


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("options", [(), ("--max-memory", "100KB")])
@pytest.mark.parametrize("gpus", ["0", "0,1"])
def test_gpus_give_the_cpus_figures(run, gpus, options):
    if "1" in gpus and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    report = forge(*run.smoke_it[:4], *run.text, "--gpus", gpus, *options, "--json").json
    assert report["lossless"] or options  # a target that does not fit is replayed
    assert report["peak_memory"]["cuda:0"] > 0
    assert report["acceptance_length"] == pytest.approx(run.first.json["acceptance_length"], 0.05)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_smoke_measures_a_pickle_and_a_distributed_step_as_their_safetensors(tmp_path):
    drafter, target = random_drafter(), save_target(random_target(), tmp_path / "target")
    state = {"model": drafter.state_dict(), "config": write_zlab(drafter.config.as_stated())}
    torch.save(state, tmp_path / "checkpoint.pt")
    dcp.save(state, checkpoint_id=tmp_path / "step" / "model", no_dist=True)
    options = {"prompts": ["one prompt", "another"], "max_new_tokens": 12}
    plain = smoke(save_drafter(drafter, tmp_path / "plain"), target, **options)
    report = smoke(tmp_path / "checkpoint.pt", target, against=tmp_path / "step", **options)
    assert report.acceptance == report.against.acceptance == plain.acceptance
    for config in (report.config, report.against.config):
        assert config["dflash_config"].items() >= plain.config["dflash_config"].items()
