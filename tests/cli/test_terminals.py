"""Odd paths, narrow terminals, full disks and Ctrl-C."""

import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console

from dflash_forge.cli.output import print_command, styled, table
from tests.support.cli import forge, refusal
from tests.support.validate import TARGET, write_drafter

FORGE = [sys.executable, "-m", "dflash_forge"]


@pytest.mark.parametrize("odd", ["\xa0", "\u3000", "\u200c", "\t", " ", "'", "\U0001fae9"])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_printed_command_names_the_folder_that_exists(tmp_path, odd, engine):
    write_drafter(tmp_path / "drafter")
    output = tmp_path / f"a{odd}b"
    done = forge("export", tmp_path / "drafter", "-t", TARGET, "--for", engine, "-o", output)
    words = shlex.split(done.stdout.rstrip("\n").rpartition("\n")[2])
    models = [json.loads(word)["model"] for word in words if word.startswith("{")]
    assert str(output) in [*words, *models]


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("odd", ["\n", "\x1b[2J", "\u202e", "\x85", "\udcff"])
def test_what_a_terminal_would_act_on_is_spelled_for_the_shell(odd):
    out = Console(file=io.StringIO())
    print_command(out, shlex.join(["printf", "%s", f"it's{odd}here"]))
    printed = out.file.getvalue().removesuffix("\n")
    assert printed.isascii()
    assert printed.isprintable()
    done = subprocess.run(["bash", "-c", printed], capture_output=True, check=True)
    assert done.stdout == os.fsencode(f"it's{odd}here")


@pytest.mark.parametrize("width", [20, 30, 40, 60, 80])
def test_numbers_and_names_stay_whole(tmp_path, monkeypatch, qwen36_weights, width):
    monkeypatch.setenv("COLUMNS", str(width))
    inferred = forge("infer-config", qwen36_weights, "-t", TARGET).stdout
    viewed = forge("validate", qwen36_weights.parent, "-e", "vllm").stdout
    for printed in (inferred, viewed):
        assert {"248070", "17408", "262144"} <= set(re.findall(r"\w+", printed))
        assert "target_layer_ids" in printed


def test_a_long_path_folds_and_the_table_keeps_its_width():
    out, rows = Console(file=io.StringIO(), width=40), table("size", "file")
    rows.add_row(styled("1,234,567"), styled("/long" * 20))
    out.print(rows)
    lines = out.file.getvalue().splitlines()
    assert max(map(len, lines)) == 40
    assert lines[1].startswith("1,234,567  /long")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(
    "arguments",
    ["--help", "inspect {}", "inspect {} --json", "infer-config {} -t Qwen/Qwen3.6-27B -o -"],
)
def test_a_full_disk_under_stdout_is_one_message(qwen36_weights, arguments):
    with Path("/dev/full").open("w") as full:
        words = arguments.format(qwen36_weights).split()
        done = subprocess.run([*FORGE, *words], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    assert "output-unwritable" in done.stderr
    assert not re.search("Traceback|Exception ignored", done.stderr)


@pytest.mark.parametrize("module", ["typer", "dflash_forge.commands.validate.job", "rich.table"])
def test_ctrl_c_during_an_import_is_one_message(tmp_path, module):
    write_drafter(tmp_path)
    script = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
pending = [{module!r}]
def press(event, arguments):
    if event == "import" and arguments[0] in pending:
        pending.clear()
        signal.raise_signal(signal.SIGINT)
from dflash_forge.__main__ import start
sys.addaudithook(press)
start()
"""
    done = subprocess.run(
        [sys.executable, "-c", script, "validate", tmp_path], capture_output=True, text=True
    )
    assert done.returncode == 130
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("inside", ["", "/out"])
@pytest.mark.parametrize("force", [[], ["--force"]])
@pytest.mark.parametrize("command", [["infer-config"], ["export", "--for", "vllm"]])
def test_an_output_on_a_loop_of_links_is_named(tmp_path, qwen36_weights, command, force, inside):
    (tmp_path / "loop").symlink_to("loop")
    output = f"{tmp_path}/loop{inside}"
    done = forge(*command, qwen36_weights, "-t", TARGET, "-o", output, *force, "--json")
    assert done.status == 2 or (force and not inside)  # --force may replace a link to nowhere
    assert any("loop" in finding["message"] for finding in done.json["findings"])


@pytest.mark.parametrize(
    "arguments",
    [
        "smoke d --against a --against b",
        "probe url --against=a --against b",
        "validate d -t a --target b",
        "export d --for vllm -oa -o b",
    ],
)
def test_two_values_for_one_option_are_refused(arguments):
    finding = refusal(*arguments.split())
    assert finding["code"] == "usage"
    assert "'a' and 'b'" in finding["message"]


def test_an_option_may_repeat_its_value_or_be_a_list(qwen36_weights):
    repeats = ("-t", TARGET, "--target", TARGET, "--force", "--force", "--json")
    settings = ("--set", "block_size=8", "--set", "mask_token_id=248077")
    assert forge("infer-config", qwen36_weights, *repeats, *settings).status == 0
