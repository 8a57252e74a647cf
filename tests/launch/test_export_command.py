"""`export --command`: the user's line, switched to the drafter. bash judges what it then says."""

import json
import shutil
import subprocess
from collections import Counter

import pytest

from dflash_forge import export
from dflash_forge.commands.launch_line.reading import read_launch_line
from tests.launch.lines import LINES, TARGET
from tests.support import validate as large
from tests.support.checkpoints import write_target
from tests.support.cli import assert_fits_schema, forge, refusal
from tests.support.export import write_drafter

PROGRAMS = ("vllm", "sglang", "python", "python3", "uv", "docker", "podman", "sudo", "nohup")
MTP = """-sc '{"method": "mtp", "num_speculative_tokens": 2}'"""


@pytest.fixture
def drafter(tmp_path):
    large.write_drafter(tmp_path / "drafter")
    return tmp_path / "drafter"


def words_from_bash(text, tmp_path):
    """The arguments and variables that the server would get: stand-ins print them."""
    stand_ins = tmp_path / "build" / "bin"
    stand_ins.mkdir(parents=True, exist_ok=True)
    for name in (*PROGRAMS, "llama-server"):
        script = f'#!/bin/sh\nprintf "%s\\0" "$@" "$CUDA_VISIBLE_DEVICES" > {tmp_path}/words\n'
        (stand_ins / name).write_text(script)
        (stand_ins / name).chmod(0o755)
    variables = {"PATH": f"{stand_ins}:/usr/bin:/bin", "VLLM_KEY": "key", "HF_TOKEN": "token"}
    subprocess.run(["bash", "-c", f"{text}\nwait"], cwd=tmp_path, env=variables, check=True)
    return (tmp_path / "words").read_text().split("\0")[:-1]


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("name", LINES)
def test_no_flag_is_lost(name, drafter, tmp_path):
    case, target = LINES[name], TARGET
    text = case.text.replace("/models", str(tmp_path))
    if case.engine == "llama.cpp":  # its weights are really written
        target = write_target(tmp_path / "target")
        drafter = write_drafter(tmp_path / "small", block_size=16)
    report = export(drafter, tmp_path / "new drafter's", command=text, target=target)
    assert_fits_schema(report.to_json(), "export")

    before, after = read_launch_line(text), read_launch_line(report.command)
    assert after.speculation.is_dflash
    assert not after.speculation.faults
    assert after.on_this_machine(after.speculation.drafter).startswith(report.output)
    is_chosen = before.speculation.is_dflash and before.speculation.drafts
    assert after.drafts == (case.drafts if is_chosen else 15)
    assert after.target == before.target

    old = words_from_bash((before.outer or before).script.text, tmp_path)
    new = words_from_bash(report.command, tmp_path)
    lost = set(Counter(old) - Counter(new)) - {before.speculation.drafter, *case.replaced}
    lost -= {"--spec-type"} if "ngram" in text else set()  # two of them became one
    assert all("num_speculative_tokens" in word for word in lost), lost
    if before.outer:
        assert "pip install -U transformers && vllm serve" in new[-2]
    else:
        assert set(report.arguments[-3:]) <= set(new)


def switch(drafter, line, *options):
    outcome = forge("export", drafter, "-o", drafter.parent / "out", "--command", line, *options)
    assert outcome.status == 0, outcome.text
    return outcome


def test_the_layout_and_the_variables_stay_as_typed(drafter):
    line = f'export A=1\nvllm serve {TARGET} \\\n  {MTP} \\\n  --api-key "$KEY" > log'
    settings = {"method": "dflash", "model": f"{drafter.parent}/out", "num_speculative_tokens": 15}
    assert switch(drafter, line, "--for", "vllm@0.35.0").stdout.endswith(
        line.replace(MTP, f"-sc '{json.dumps(settings)}'") + "\n"
    )


def test_each_conflict_is_explained(drafter):
    settings = '{"method": "eagle3", "model": "a/b", "revision": "v1", "enforce_eager": true}'
    line = f"vllm serve {TARGET} -sc '{settings}' --max-num-batched-tokens 4096"
    outcome = switch(drafter, line, "--for", "vllm@0.26.0", "--json")
    said = " ".join(finding["message"] for finding in outcome.json["findings"])
    assert all(part in said for part in ("eagle3", "revision", "token budget"))
    arguments = outcome.json["arguments"]
    assert int(arguments[-1]) > 14 * 1024
    assert json.loads(arguments[4]).keys() >= {"enforce_eager"}
    assert "revision" not in arguments[4]


def test_export_s_own_options_win(drafter):
    line = f"sglang serve --model-path {TARGET} --tp 2 --enable-dp-attention --dp 2"
    command = switch(drafter, line, "--tp", "4", "--drafts", "7", "--json").json["command"]
    assert "--tp 4 " in command
    assert command.endswith("--speculative-num-draft-tokens 8 --enable-dp-lm-head")


def test_a_container_gets_the_drafter_through_a_mount(drafter, tmp_path):
    line = f"docker run -v {tmp_path}:/data vllm/vllm-openai {TARGET}"
    report = switch(drafter, line, "--json").json
    assert report["command"].startswith(line)
    assert '"model": "/data/out"' in report["command"]


@pytest.mark.parametrize(
    ("line", "options", "code"),
    [
        (f"sglang serve {TARGET} --pp-size 2", (), "launch-flag-refused"),
        (f"vllm serve {TARGET} -tp 3", (), "tensor-parallel-invalid"),
        (f"vllm serve {TARGET}", ("--for", "sglang"), "launch-engine-differs"),
        ("vllm serve Qwen/Qwen3-8B", ("--target", TARGET), "launch-target-differs"),
        (f"docker run vllm/vllm-openai:v0.19.1 {TARGET}", (), "engine-too-old"),
    ],
)
def test_a_line_that_cannot_work_is_refused(drafter, tmp_path, line, options, code):
    finding = refusal("export", drafter, "-o", tmp_path / "out", "--command", line, *options)
    assert finding["code"] == code
    assert not (tmp_path / "out").exists()


def test_an_engine_must_be_named_somehow(drafter, tmp_path):
    assert "--for" in refusal("export", drafter, "-o", tmp_path / "out")["fix"]
