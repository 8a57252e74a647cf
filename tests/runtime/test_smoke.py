import json
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from dflash_forge.commands.smoke.job import smoke
from dflash_forge.config.speculators import write_speculators
from dflash_forge.core import extra
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS
from dflash_forge.targets import rewind
from tests.support.cli import assert_fits_schema, forge, refusal
from tests.support.models import DFLASH2, SPEC, random_drafter
from tests.support.targets import (
    FAMILIES,
    fitted_drafter,
    plain_text,
    random_target,
    save_config,
    save_drafter,
    save_target,
)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A target, and a drafter that knows its replies to the built-in code prompts."""
    root, model = tmp_path_factory.mktemp("a [b] é"), random_target()
    target = save_target(model, root / "target")
    tokenizer = AutoTokenizer.from_pretrained(target)
    chats = [[{"role": "user", "content": p.messages[0]["content"]}] for p in BUILT_IN_PROMPTS[::3]]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    texts = [plain_text(model, prompt, 38) for prompt in prompts]
    drafter = save_drafter(fitted_drafter(model, texts, 60), root / "drafter")
    (root / "prompts.json").write_text(json.dumps([{"messages": chat} for chat in chats]))
    text = ("--prompts", root / "prompts.json", "--max-new-tokens", 32)
    run = ("smoke", drafter, "--target", target, "--device", "cpu")
    first = forge(*run, *text, "--save-trace", root / "trace", "--json")
    replies = [
        tokenizer.decode(t[len(p) :][:32], skip_special_tokens=True)
        for t, p in zip(texts, prompts, strict=True)
    ]
    return SimpleNamespace(
        drafter=drafter,
        target=target,
        text=text,
        run=run,
        first=first,
        replies=replies,
        trace=("--trace", root / "trace"),
    )


def test_a_trained_drafter_is_healthy_and_lossless(pair):
    report = pair.first.json
    assert_fits_schema(report, "smoke")
    assert (pair.first.status, report["verdict"], report["lossless"]) == (0, "healthy", True)
    assert [prompt["text"] for prompt in report["prompts"]] == pair.replies
    assert report["acceptance_length"] == pytest.approx(3 * 31 / report["steps"])
    assert report["acceptance_length"] == pytest.approx(1 + sum(report["per_position"]))
    assert min(report["tokens_per_second"], report["baseline_tokens_per_second"]) > 0
    assert "Running on cpu" in pair.first.stderr


def test_a_saved_trace_gives_the_same_figures_without_the_target(pair, monkeypatch):
    monkeypatch.delattr("dflash_forge.measure.live.loaded_target")
    report = forge(*pair.run, *pair.trace, "--json").json
    assert_fits_schema(report, "smoke")
    assert report["prompts"] == pair.first.json["prompts"]
    assert (report["lossless"], report["tokens_per_second"]) == (None, None)


def test_a_replay_follows_the_hosts_load_between_drafter_passes(pair, monkeypatch):
    calls = []
    monkeypatch.setattr("dflash_forge.targets.threads.Threads.adjust", lambda _: calls.append(1))
    report = forge(*pair.run, *pair.trace, "--json").json
    assert len(calls) >= min(prompt["steps"] for prompt in report["prompts"]) > 2


def test_a_trace_refuses_another_target(pair, tmp_path):
    other = save_target(random_target(seed=1), tmp_path)
    assert refusal("smoke", pair.drafter, "-t", other, *pair.trace)["code"] == "trace-other-target"


@pytest.mark.parametrize("fill", ["random", 0.0, torch.nan])
def test_untrained_weights_are_broken_and_still_lossless(pair, tmp_path, fill):
    drafter = random_drafter()
    for parameter in drafter.parameters() if fill != "random" else ():
        parameter.fill_(fill)
    outcome = forge("smoke", save_drafter(drafter, tmp_path), *pair.run[2:], *pair.text, "--json")
    assert (outcome.status, outcome.json["verdict"], outcome.json["lossless"]) == (
        1,
        "broken",
        True,
    )
    command = outcome.json["findings"][-1]["fix"].partition(": ")[2]
    assert shlex.split(command)[1:] == ["recover", str(tmp_path), "--target", str(pair.target)]


def test_a_drafter_that_works_on_code_is_not_broken_on_other_text(pair, tmp_path):
    texts = ["Once upon a time", "Zebras; 1, 2, 3!", "QWERTYUIOP", "~~ so it goes ~~", "{[(<>)]}"]
    report = smoke(
        pair.drafter, pair.target, prompts=texts, max_new_tokens=36, save_trace=tmp_path / "t"
    )
    assert report.acceptance_length < 1.1
    assert report.verdict == "weak"
    assert "built-in code prompts" in report.findings[-1].message
    assert smoke(pair.drafter, pair.target, trace=tmp_path / "t").verdict == "inconclusive"


def test_a_faulty_rollback_is_caught(pair, monkeypatch, tmp_path):
    monkeypatch.setattr(rewind.Verifier, "keep", lambda self, count: self.cache.crop(0))
    rejected = save_drafter(random_drafter(), tmp_path)
    outcome = forge("smoke", rejected, *pair.run[2:], "--max-new-tokens", 6, "--json")
    assert (outcome.status, outcome.json["lossless"]) == (1, False)
    assert outcome.json["verdict"] == "inconclusive"


def test_against_another_config_captures_both_sets_of_taps(pair, tmp_path):
    wrong = save_config(SPEC, tmp_path / "wrong.json", target_layer_ids=(3, 1))
    report = forge(*pair.run, *pair.text, "--against", wrong, "--json").json
    assert_fits_schema(report, "smoke")
    other = report["against"]
    assert (other["outcome"], report["lossless"]) == ("better", True)
    assert other["difference"] == pytest.approx(
        report["acceptance_length"] - other["acceptance_length"]
    )
    swapped = forge(*pair.run, *pair.trace, "--config", wrong, "--against", pair.drafter, "--json")
    assert swapped.json["against"]["outcome"] == "worse"
    assert swapped.json["acceptance_length"] == other["acceptance_length"]
    assert "last-tap-read" in swapped.codes


def test_against_another_drafter_and_itself(pair, tmp_path):
    other = save_drafter(random_drafter(**DFLASH2, block_size=4), tmp_path)
    assert "this one is better" in forge(*pair.run, *pair.trace, "--against", other).text
    assert "cannot tell apart" in forge(*pair.run, *pair.trace, "--against", pair.drafter).text


def test_the_report_fits_80_columns_and_keeps_markup_as_text(pair, tmp_path):
    (tmp_path / "prompts.txt").write_text("[red]x[/red] \x1b[31m" + "long " * 30)
    options = ("--prompts", tmp_path / "prompts.txt", "--report", tmp_path / "report.md")
    outcome = forge(*pair.run, *options, "--max-new-tokens", 6)
    assert "[red]x[/red] \\x1b[31m" in outcome.stdout
    assert "Verdict: inconclusive" in outcome.stdout
    assert all(
        len(line) <= 80 or "/" in line or "fix:" in line for line in outcome.stdout.split("\n")
    )
    assert "inconclusive" in (tmp_path / "report.md").read_text()


def test_alone_it_uses_the_folder_and_its_recorded_target(pair, tmp_path, monkeypatch):
    shutil.copy(pair.drafter / "model.safetensors", tmp_path)
    monkeypatch.chdir(tmp_path)
    assert refusal("smoke")["code"] == "target-not-given"
    bare = forge("smoke", "--target", pair.target, *pair.trace, "--json")
    assert "config-inferred" in bare.codes
    assert not Path("config.json").exists()
    assert forge("infer-config", ".", "--target", pair.target).status == 0
    for arguments in ((), ("config.json",)):
        assert (
            forge("smoke", *arguments, *pair.trace, "--json").json["config"] == bare.json["config"]
        )


def test_the_speculators_layout_gives_the_same_steps(pair, tmp_path):
    config = write_speculators(SPEC.as_stated(), str(pair.target), ["Qwen3ForCausalLM"])
    (tmp_path / "c.json").write_text(json.dumps(config))
    outcome = forge("smoke", pair.drafter, "--config", tmp_path / "c.json", *pair.trace, "--json")
    assert outcome.json["prompts"] == pair.first.json["prompts"]


def test_values_left_out_are_named(pair, tmp_path):
    config = save_config(SPEC, tmp_path / "c.json", rope_theta=None, head_dim=None)
    text = forge(*pair.run, *pair.trace, "--config", config).text
    assert "defaults were used: rope_theta 10000.0" in text


def test_sampling_is_seeded_and_thinking_reaches_the_template(pair):
    def reply(**options):
        report = smoke(pair.drafter, pair.target, prompts=["Hi"], max_new_tokens=12, **options)
        assert report.lossless is (None if "temperature" in options else True)
        return report.prompts[0].text

    assert reply(temperature=2.0) == reply(temperature=2.0) != reply(temperature=2.0, seed=1)
    assert reply(thinking=True) != reply()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_loads_from_its_files(family, tmp_path):
    target = save_target(random_target(family), tmp_path / "target")
    drafter = save_drafter(random_drafter(), tmp_path / "drafter")
    assert smoke(drafter, target, prompts=["Hi", "Hello"], max_new_tokens=5).lossless


def test_sampling_stays_live_on_a_target_split_between_memory_and_disk(pair, monkeypatch):
    devices, verify = set(), rewind.Verifier.verify

    def spy(self, *arguments):
        devices.update(self.target.model.hf_device_map.values())
        return verify(self, *arguments)

    monkeypatch.setattr(rewind.Verifier, "verify", spy)
    split = ("--max-memory", "140KB", "--dtype", "float32")
    outcome = forge(*pair.run, *pair.text, *split, "--temperature", 1, "--top-k", 1, "--json")
    assert devices == {"cpu", "disk"}
    assert "target-offloaded" in outcome.codes
    assert outcome.json["prompts"] == pair.first.json["prompts"]


def test_bfloat16_is_lossless_up_to_near_ties(pair):
    report = forge(*pair.run, *pair.text, "--dtype", "bfloat16", "--json").json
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
def test_a_config_that_cannot_run_is_refused(pair, tmp_path, changes, named):
    config = save_config(SPEC, tmp_path / "bad.json", **changes)
    assert named in refusal(*pair.run, "--config", config)["message"]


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
def test_bad_options(pair, arguments, code):
    assert refusal(*pair.run[:4], *arguments)["code"] == code


def test_saving_a_trace_destroys_nothing(pair):
    assert refusal(*pair.run, "--save-trace", pair.trace[1])["code"] == "output-exists"
    for file in ("model.safetensors", "config.json"):
        finding = refusal(*pair.run, "--save-trace", pair.drafter / file, "--force")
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
def test_a_damaged_target_is_refused(pair, tmp_path, damage, code):
    damage(shutil.copytree(pair.target, tmp_path / "target"))
    assert refusal("smoke", pair.drafter, "--target", tmp_path / "target")["code"] == code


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
def test_gpus_give_the_cpus_figures(pair, gpus, options):
    if "1" in gpus and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    report = forge(*pair.run[:4], *pair.text, "--gpus", gpus, *options, "--json").json
    assert report["lossless"] or options  # a target that does not fit is replayed
    assert report["peak_memory"]["cuda:0"] > 0
    assert report["acceptance_length"] == pytest.approx(pair.first.json["acceptance_length"], 0.05)
