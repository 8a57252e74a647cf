"""PowerShell, cmd and systemd units, judged by pwsh and systemd-analyze where those are."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from dflash_forge import ForgeError
from dflash_forge.engines.launch.read import read_launch_line
from dflash_forge.engines.launch.switch import switched
from dflash_forge.rules.launch import unread_parts
from tests.support.launch_lines import SPEC

ESCAPED = SPEC.replace('"', '\\"')
EXPECTED = ["a/b", "-tp", "2", "-sc", SPEC]

POWERSHELL = {
    "backticks": f"vllm serve a/b `\n  -tp 2 `\n  -sc '{SPEC}'",
    "variables": "<# it's ours #>\n$env:M = 'a/b'\n$Tp = 2; $d = \"a\" + '/d' # don't\n"
    '$exe = "vllm"\n& $exe serve $env:M -tp $tp -sc "'
    + SPEC.replace('"', '`"').replace("a/d", "$($d)")
    + '" 2>&1 | Out-Null',
    "splat": "$a = @(\n  'serve', \"a/b\"  # it's big\n  '-tp', 2\n)\n"
    f"$a += '-sc', '{SPEC}'\n& vllm @a",
    "parameters": "param(\n  [string]$Model = 'a/b',\n  [switch]$Quiet,\n  [int]$Tp = 2\n)\n"
    f"$s = @'\n{SPEC}\n'@\nif ($Quiet) {{ Write-Host vllm serve x }}\n"
    "try {\n  vllm serve $Model -tp $Tp -sc $s\n} finally { }",
    "function": "function Go {\n  $a = @('serve', ('a' + '/b'))\n  $a += @('-tp', '2')\n"
    f"  vllm @a -sc '{SPEC}'\n}}\nGo",
    "Join-Path": f"$m = Join-Path 'a' 'b'\nvllm serve $m -tp 2 -sc '{SPEC}'",
}  # fmt: skip
UNITS = {
    "continued": "[Unit]\nDescription=The lab's vLLM\n[Service]\n"
    "ExecStartPre=-/bin/true vllm serve c/d\nExecStart=-/opt/vllm serve a/b \\\n"
    f"# it's big\n  -tp 2 \\\n  -sc '{SPEC}'\nRestart=always\n",
    "variables": f'[Service]\nEnvironment=M=a/b "F=-tp 2"\nEnvironment=\'S={SPEC}\'\n'
    "ExecStart=/opt/vllm serve c/d\nExecStart=\nExecStart=/opt/vllm serve ${M} $F -sc ${S}\n",
    "words passed on": "[Service]\nExecStart=/bin/sh -c 'exec vllm serve \"$$@\"' sh a/b -tp 2 "
    f"-sc '{SPEC}'\n",
    "shell": f"[Service]\nExecStart=/bin/bash -c \"exec vllm serve a/b -tp 2 -sc '{ESCAPED}'\"\n",
}  # fmt: skip
OTHERS = {
    "PowerShell 5": f"PS C:\\llm> .\\vllm.exe serve a/b ` \n  -tp 2 -sc '{ESCAPED}'",
    "unit in a here-document": "tee llm.service <<'EOF'\n[Service]\nExecStart=/opt/vllm serve \\ \n"
    f"  a/b -tp 2 -sc '{SPEC}'\nEOF",
    "cmd": '@echo off\nrem it\'s ours\nset "M=a/b"\nset tp=2\ntaskkill /f /im llama-server.exe\n'
    f'"C:\\Program Files\\vllm.exe" serve %M% ^\n  -tp %TP% ^\n  -sc "{ESCAPED}" 2>&1\npause',
}
ALL = POWERSHELL | {f"unit, {name}": text for name, text in UNITS.items()} | OTHERS
NEW = Path("/new/it's $HOME")


def arguments(text):
    return [word.value for word in read_launch_line(text).arguments]


def edited(text, drafter=NEW):
    return switched(read_launch_line(text), drafter, 7, "")[0].text


def assert_serves_the_new_one(words):
    assert words[:-1] == EXPECTED[:-1]
    assert json.loads(words[-1]) == json.loads(SPEC) | {"model": str(NEW)}


@pytest.mark.parametrize("name", ALL)
def test_it_is_read_and_edited(name):
    assert arguments(ALL[name]) == EXPECTED
    assert_serves_the_new_one(arguments(edited(ALL[name])))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pwsh"), reason="needs PowerShell 7.3 or later")
@pytest.mark.parametrize("name", POWERSHELL)
def test_powershell_agrees(name, tmp_path):
    (stand_in := tmp_path / "vllm").write_text('#!/bin/sh\nshift; printf "%s\\0" "$@" >> log\n')
    stand_in.chmod(0o755)
    (tmp_path / "old.ps1").write_text(POWERSHELL[name])
    (tmp_path / "new.ps1").write_text(edited(POWERSHELL[name]))
    quiet = {"POWERSHELL_TELEMETRY_OPTOUT": "1", "POWERSHELL_UPDATECHECK": "Off"}
    environment = {**os.environ, **quiet, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = ["pwsh", "-NoProfile", "-Command", "./old.ps1; ./new.ps1"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    words = (tmp_path / "log").read_text().split("\0")[:-1]
    assert words[:5] == EXPECTED
    assert_serves_the_new_one(words[5:])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_agrees(tmp_path):
    (unit := tmp_path / "llm.service").write_text(edited(UNITS["continued"]))
    command, environment = ["systemd-analyze", "verify", unit], {"SYSTEMD_LOG_LEVEL": "debug"}
    dump = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    line = re.search(r"Command Line: /opt/vllm serve (.*)", dump.stdout + dump.stderr)[1]
    printed = subprocess.run(["sh", "-c", f"printf '%s\\0' {line}"], capture_output=True, text=True)
    assert_serves_the_new_one(printed.stdout.replace("$$", "$").split("\0")[:-1])


def test_a_unit_s_folder_and_file_of_variables_are_followed(tmp_path):
    (tmp_path / "env").write_text("# ours\nM='./m'\nPASS=opensesame\nT=2\n")
    unit = (
        f"[Service]\nWorkingDirectory={tmp_path}\nEnvironmentFile={tmp_path}/env\n"
        "Environment=T=1\nExecStart=/opt/vllm serve ${M} -tp $T --x ${PASS}"
    )
    line = read_launch_line(unit)
    assert (line.on_this_machine(line.target), line.tensor_parallel) == (str(tmp_path / "m"), 2)
    assert "opensesame" not in str(line.words)
    (tmp_path / "env").unlink()
    assert read_launch_line(unit).tensor_parallel is None


@pytest.mark.parametrize(
    "text",
    [
        "$t = 1\nif ($big) { $t = 2 }\nvllm serve a/b -tp $t",
        "$t = 1\n. .\\vars.ps1\nvllm serve a/b -tp $t",
        "if ($big) { $t = 2 }\nvllm serve a/b -tp $t",
        "$t = @{a=1} | ConvertTo-Json\nvllm serve a/b -tp $t",
        "$t = (Get-Gpu).Count\nvllm serve a/b -tp $t",
        "set TP=1\nif exist big set TP=2\nvllm serve a/b -tp %TP%",
        "set TP=1\nif exist big (\n  set TP=2\n)\nvllm serve a/b -tp %TP%",
        "[Service]\nExecStart=/opt/vllm serve a/b -tp %i",
    ],
)
def test_what_depends_on_the_run_is_reported(text):
    line = read_launch_line(text)
    assert line.tensor_parallel is None
    assert [finding.code for finding in unread_parts(line)] == ["launch-line-partly-read"]


def test_a_flag_leaves_a_powershell_list_with_its_comma():
    text = "$a = @('serve', 'a/b', '--spec-method', 'mtp', '-tp', 2, '--spec-tokens', 1)\nvllm @a"
    assert edited(text).startswith("$a = @('serve', 'a/b', '-tp', 2)\nvllm @a --speculative-config")


@pytest.mark.parametrize(
    ("text", "drafter"),
    [
        ("Start-Process -FilePath vllm.exe -ArgumentList 'serve a/b', '-tp 2' -Wait", "/new"),
        ("vllm serve a/b ^\n -tp 2", "/new&old"),
        ("[Service]\nEnvironment=T=2\nExecStart=/bin/sh -c 'vllm serve a/b -tp ${T}'", "/new"),
    ],
)
def test_what_cannot_be_written_safely_is_read_but_not_edited(text, drafter):
    assert arguments(text) == EXPECTED[:3]
    with pytest.raises(ForgeError, match=r"edited safely|would act on"):
        edited(text, Path(drafter))


def test_groups_without_end_are_refused():
    with pytest.raises(ForgeError, match="nested too deeply"):
        read_launch_line(f"$a = {'(' * 5000}\nvllm serve a/b")
