import importlib
import inspect
import os
import pkgutil
import re
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import dflash_forge
from dflash_forge.cli.arguments import COMMANDS, QUESTIONS
from dflash_forge.commands import recover, tune
from dflash_forge.engines.client import KEY_VARIABLE
from dflash_forge.engines.engine import ENGINE_NAMES
from dflash_forge.engines.server import SERVERS
from dflash_forge.measure.texts import NEW_TOKENS
from tests.support.checkpoints import drafter_shapes, write_sparse
from tests.support.cli import assert_fits_schema, forge, refusal

HEAVY = ("torch", "transformers", "numpy", "jsonschema", "gguf", "httpx", "httpx2")


def test_version():
    assert forge("--version").stdout == f"dflash-forge {dflash_forge.__version__}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_help_has_an_example(command):
    outcome = forge(command, "--help")
    assert outcome.status == 0
    assert f"Example: dflash-forge {command}" in outcome.text


def test_help_gives_each_summary_whole_on_one_line_under_its_question(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = forge("--help").stdout
    assert max(map(len, text.splitlines())) <= 80
    for question, group in QUESTIONS.items():
        lines = text.split(f"\n{question}\n")[1].split("\n\n")[0].splitlines()
        listed = [line.split(maxsplit=1) for line in lines]
        assert listed == [[name, command.summary] for name, command in group.items()]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_argument_reaches_the_public_function(command):
    accepted = inspect.signature(getattr(dflash_forge, command.replace("-", "_"))).parameters
    left_over = COMMANDS[command].arguments.keys() - accepted.keys()
    assert left_over <= {"report", "include_prompts", "force", "no_references"}
    for name, declared in COMMANDS[command].arguments.items():
        if name in accepted and (command, name) not in [
            ("validate", "config"),
            ("doctor", "things"),
        ]:
            assert declared.default == accepted[name].default, name


def test_help_names_the_engines_and_defaults_that_the_code_has():
    assert set(re.findall(r"[\w.-]+\w", forge("export", "--help").text)) >= set(ENGINE_NAMES)
    assert f"One of {', '.join(SERVERS)}." in forge("probe", "--help").text
    assert COMMANDS["probe"].arguments["api_key"].envvar == KEY_VARIABLE
    assert f"Default: {NEW_TOKENS}," in forge("smoke", "--help").text
    assert f"Default: {recover.NEW_TOKENS}," in forge("recover", "--help").text
    assert f"up to {tune.USUAL_CONTEXT}." in forge("tune", "--help").text


@pytest.mark.parametrize("arguments", [["inspect"], ["export", "x"], ["inspect", "--bogus"]])
def test_usage_errors_exit_2_also_as_json(arguments):
    assert forge(*arguments).status == 2
    assert refusal(*arguments)["code"] == "usage"


def test_failures_go_to_stderr():
    outcome = forge("inspect", "./missing.safetensors")
    assert (outcome.status, outcome.stdout) == (2, "")
    assert outcome.stderr.startswith("error[file-not-found]: ./missing.safetensors")


def test_shell_completion():
    asking = {"COMP_WORDS": "dflash-forge inf", "COMP_CWORD": "1"}
    environment = {**os.environ, **asking, "_DFLASH_FORGE_COMPLETE": "complete_bash"}
    reply = subprocess.check_output([sys.executable, "-m", "dflash_forge"], env=environment)
    assert reply.split() == [b"infer-config"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["inspect", ".", "--tensors"],
        ["infer-config", ".", "--target", "Qwen/Qwen3.6-27B", "--force"],
        ["validate", "."],
        ["diff"],
        ["--help"],
        ["smoke", "--help"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_header_commands_import_nothing_heavy(qwen36_weights, arguments):
    dflash_forge.infer_config(qwen36_weights, "Qwen/Qwen3.6-27B", write=True)
    command = [sys.executable, "-X", "importtime", "-m", "dflash_forge", *arguments]
    done = subprocess.run(command, cwd=qwen36_weights.parent, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "typer" in imported
    assert not imported.intersection(HEAVY)
    if "--help" in arguments:
        assert "dflash_forge.commands" not in imported
    if arguments[0] == "infer-config":
        assert not imported & {"dflash_forge.engines", "dflash_forge.rules", "fastjsonschema"}


def test_inspect_reports_and_folds(qwen36_weights):
    report = forge("inspect", qwen36_weights, "--tensors", "--json").json
    assert_fits_schema(report, "inspect")
    assert (report["parameters"], report["dtypes"]) == (1_730_213_120, {"BF16": 58})
    assert "Qwen/Qwen3.6-27B" in report["fitting_targets"]
    assert "mask_token_id" in report["cannot_tell"]
    outcome = forge("inspect", qwen36_weights, "--tensors")
    assert "layers.{0-4}.mlp.up_proj.weight 5 BF16 [17408, 5120]" in outcome.text
    assert max(map(len, outcome.stdout.splitlines()[1:-1])) <= 80


def test_markup_and_escapes_in_a_file_print_as_text(tmp_path):
    nasty = "[/bold]:smile:\x1b[2J\x9b\u202e"
    shapes = drafter_shapes() | {nasty: (1,)}
    path = write_sparse(tmp_path / "[red].safetensors", shapes, metadata={"note": nasty})
    text = forge("inspect", path, "--tensors").text
    assert text.count(r"[/bold]:smile:\x1b[2J\x9b\u202e") == 3
    assert "[red].safetensors" in text
    assert text.isprintable()


def test_diff_gives_no_advice_about_a_flag_that_it_lacks(qwen36_weights):
    dflash_forge.infer_config(qwen36_weights, "Qwen/Qwen3.6-27B", write=True)
    outcome = forge("diff", qwen36_weights.parent, "Qwen/Qwen3-8B")
    assert outcome.status == 1
    assert "--target" not in outcome.text


def test_a_scan_shows_what_stands_out(tmp_path):
    shapes = drafter_shapes(hidden=16, layers=1, heads=2, kv_heads=1, head_dim=8, mlp=16, taps=2)
    tensors = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    tensors["fc.weight"][:2, 0] = np.nan
    save_file(tensors | {"[red]\x1b[2J": np.zeros(2, np.float32)}, tmp_path / "model.safetensors")
    shown = forge("inspect", tmp_path, "--scan").text.partition("Scanned")[2]
    assert r"[red]\x1b[2J all zeros" in shown
    assert "fc.weight 2 NaN" in shown
    assert "fc: not finite, " in shown


def test_odd_tensor_names_fold(tmp_path):
    names = ["h.1.*.{0}", "h.3.*.{0}", "layers.0.experts.0.w", "layers.1.experts.2.w", "h.٣.w", "*"]
    names += ["*.h.1.w", "*.h.2.w"]
    path = write_sparse(tmp_path / "odd.safetensors", dict.fromkeys(names, (1,)))
    shown = forge("inspect", path, "--tensors").text
    assert "h.{1,3}.*.{0} 2" in shown
    assert "*.h.{1-2}.w 2" in shown
    assert "layers.{0-1}.experts.{0,2}.w 2" in shown


def test_a_token_in_a_tensors_name_is_not_listed(tmp_path):
    token = "hf_" + "a" * 30
    path = write_sparse(tmp_path / "odd.safetensors", {f"layers.0.{token}": (1,)})
    assert token not in forge("inspect", path, "--tensors").text


def test_every_public_name_resolves_and_no_module_hides_one():
    for module in pkgutil.iter_modules(dflash_forge.__path__):
        if module.name in dflash_forge.__all__:  # importing it sets that attribute of the package
            importlib.import_module(f"dflash_forge.{module.name}")
    for name in dflash_forge.__all__:
        assert getattr(dflash_forge, name).__name__ == name
