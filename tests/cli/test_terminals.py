"""Odd paths, narrow terminals, full disks and Ctrl-C."""

import io
import itertools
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

from dflash_forge import markdown_report
from dflash_forge.cli.terminal import print_blocks, shown_progress
from dflash_forge.cli.views import view
from dflash_forge.core.blocks import ShellCommand, Table
from tests.support.cli import forge, refusal

FORGE = [sys.executable, "-m", "dflash_forge"]
TARGET = "Qwen/Qwen3.6-27B"
STORED = Path(__file__).parents[1] / "release/v0.2.0/files"


def printed(blocks, encoding="utf-8", width=80):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    print_blocks(Console(file=stream, width=width), blocks)
    return stream.buffer.getvalue().decode(encoding)


@pytest.mark.parametrize("odd", ["\xa0", "\u3000", "\u200c", "\t", " ", "'", "\U0001fae9"])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_printed_command_names_the_folder_that_exists(tmp_path, odd, engine):
    output = tmp_path / f"a{odd}b"
    done = forge(
        "export", STORED / "drafter", "-t", STORED / "target", "--for", engine, "-o", output
    )
    words = shlex.split(done.stdout.rstrip("\n").rpartition("\n")[2])
    models = [json.loads(word)["model"] for word in words if word.startswith("{")]
    assert str(output) in [*words, *models]


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("odd", ["\n", "\x1b[2J", "\u202e", "\x85", "\udcff"])
def test_what_a_terminal_would_act_on_is_spelled_for_the_shell(odd):
    line = printed([ShellCommand(shlex.join(["printf", "%s", f"it's{odd}here"]))])[:-1]
    assert line.isascii()
    assert line.isprintable()
    done = subprocess.run(["bash", "-c", line], capture_output=True, check=True)
    assert done.stdout == os.fsencode(f"it's{odd}here")


@pytest.mark.parametrize("width", [20, 30, 40, 60, 80])
def test_numbers_and_names_stay_whole(tmp_path, monkeypatch, qwen36_weights, width):
    monkeypatch.setenv("COLUMNS", str(width))
    inferred = forge("infer-config", qwen36_weights, "-t", TARGET).stdout
    viewed = forge("validate", qwen36_weights.parent, "-e", "vllm").stdout
    for text in (inferred, viewed):
        assert {"248070", "17408", "262144", "target_layer_ids"} <= set(re.findall(r"\w+", text))


def test_a_long_path_folds_and_the_table_keeps_its_width():
    lines = printed([Table(("size", "file"), [("1,234,567", "/long" * 20)])], width=40).splitlines()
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


@pytest.mark.parametrize("module", ["typer", "dflash_forge.config", "rich.table"])
def test_ctrl_c_during_an_import_is_one_message(module):
    script = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
pending = [{module!r}]
def press(event, arguments):
    if event == "import" and arguments[0].startswith(tuple(pending)):
        pending.clear()
        signal.raise_signal(signal.SIGINT)
from dflash_forge.__main__ import start
sys.addaudithook(press)
start()
"""
    done = subprocess.run(
        [sys.executable, "-c", script, "validate", STORED / "drafter"],
        capture_output=True,
        text=True,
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


def test_two_keys_are_refused_without_being_shown():
    message = refusal("probe", "url", "--api-key", "hunter2", "--api-key", "hunter3")["message"]
    assert "--api-key" in message and "hunter" not in message


def test_an_option_may_repeat_its_value_or_be_a_list(qwen36_weights):
    repeats = ("-t", TARGET, "--target", TARGET, "--force", "--force", "--json")
    settings = ("--set", "block_size=8", "--set", "mask_token_id=248077")
    assert forge("infer-config", qwen36_weights, *repeats, *settings).status == 0


@pytest.mark.parametrize("command", ["smoke", "probe", "recover", "compare", "tune"])
def test_the_terminal_and_the_page_show_the_same_figures(command):
    report = json.loads((STORED / f"{command}.json").read_text())
    figures = set(re.findall(r"\d+\.\d\d\b", printed(view(command, report))))
    assert figures
    assert figures <= set(re.findall(r"\d+\.\d\d\b", markdown_report(command, report)))


@pytest.mark.parametrize(("encoding", "row"), [("utf-8", "▂▁▅█▄▂▁▃"), ("ascii", "._=#-._:")])
def test_the_chart_of_taps_peaks_at_the_tap(encoding, row):
    report = json.loads((STORED / "recover.json").read_text())
    assert f"tap at 3        {row}\n" in printed(view("recover", report), encoding)


def test_a_log_gets_each_stage_once_with_an_estimate_that_spans_stages(capsys, monkeypatch):
    seconds = itertools.count()
    monkeypatch.setattr("rich.console.monotonic", lambda: next(seconds))
    with shown_progress(log=True) as progress:
        for done in range(10):
            progress("First [bold]", done, 100)
        progress("Second", 10, 100)
        progress("Another job\x1b", 0, 5)
    first, second, third = capsys.readouterr().err.splitlines()
    assert first == "First [bold]..."
    assert second.startswith("Second... about ")
    assert third == r"Another job\x1b..."


def test_quick_work_says_nothing_outside_a_terminal(capsys):
    with shown_progress() as progress:
        progress("Scanning", 1, 2)
    assert capsys.readouterr().err == ""
