"""Lines that do not do what they seem to, and lines that are not wholly read."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from dflash_forge import ForgeError, doctor, export, validate
from dflash_forge.core.findings import Finding
from dflash_forge.engines.launch.read import read_launch_line
from dflash_forge.rules.case import Case
from dflash_forge.rules.cure_steps import steps_of
from dflash_forge.rules.launch import launch_drafter
from dflash_forge.rules.launch_file import arguments_arrive
from tests.support import launch_lines
from tests.support.cli import forge
from tests.support.launch_lines import DRAFTER, TARGET, saved
from tests.support.validate import changed, severities, write_drafter

IMAGE = "vllm/vllm-openai:v0.36.0"
SERVE = f"vllm serve {TARGET}"


def spec(model="drafter"):
    return json.dumps({"method": "dflash", "model": model, "num_speculative_tokens": 15})


FLAG = f"--speculative-config '{spec()}'"


def compose(body):
    return launch_lines.compose(f"working_dir: /w\nvolumes: [.:/w]\n{body}", IMAGE)


def said(report, code):
    return " ".join(f"{f.message} {f.fix}" for f in report.findings if f.code == code)


@pytest.fixture(autouse=True)
def _drafter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_drafter(tmp_path / "drafter")


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        (f'{SERVE} "$@"', "$@"),
        (f"source /etc/absent.sh\n{SERVE} $SPEC", "$SPEC"),
        ("llama-server -m a.gguf --jinja $FORGE_TEST_ARGS", "$FORGE_TEST_ARGS"),
        ("source absent.sh\nllama-server -m a.gguf", "absent.sh"),
        (f'A=(--port 1)\n[ "$1" = x ] && A+=({FLAG})\n{SERVE} "${{A[@]}}"', "line 2"),
        (f'if [ "${{ON_:-0}}" = 1 ]; then\n{SERVE} {FLAG}\nelse\n{SERVE}\nfi', "line 2"),
        (f'M=mtp\n[ -z "$1" ] || M=dflash\n{SERVE} -sc.method $M', "line 2"),
        (f"{SERVE} ${{ON_:+{FLAG}}}", "line 1"),
    ],
)
def test_a_line_that_was_not_wholly_read_is_not_said_to_lack_a_drafter(text, hidden):
    report = doctor(text)
    assert report.cause is None and hidden in said(report, "launch-line-partly-read")
    with pytest.raises(ForgeError, match="not read") as failure:
        validate(None, command=text)
    assert hidden in failure.value.finding.message


def test_a_branch_that_has_nothing_to_do_with_drafting_hides_nothing():
    assert doctor(f'[ -z "$1" ] || exit\n# {FLAG}\n{SERVE}').cause.code == "launch-no-drafter"


def test_a_sourced_file_that_is_not_here_is_reported():
    report = validate(None, command=f"N=1\nsource /etc/absent.sh\n{SERVE} -tp $N {FLAG}")
    assert "/etc/absent.sh" in said(report, "launch-line-partly-read")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (compose(f"command: >\n  {TARGET} \\\n  {FLAG}"), "white space"),
        (compose(f"command:\n- {TARGET}\n- -sc.method=dflash\n- --spec-model drafter"), "one word"),
        (f"{SERVE} {FLAG.replace('config', 'confg')}", "no flag --speculative-confg"),
        (f"{SERVE} {FLAG.replace('model', 'draft_model')}", "refuses draft_model"),
        (f"sglang serve {TARGET} {FLAG}", "flag of vLLM"),
        (f"D=drafter\n{SERVE} -sc '{spec('$D')}'", "single quotes \\$D"),
    ],
)
def test_a_flag_that_does_not_arrive_is_named_in_place_of_a_missing_drafter(text, cause):
    report = doctor(text)
    assert report.cause.code == "launch-flag-refused"
    assert "launch-no-drafter" not in severities(report)
    with pytest.raises(ForgeError, match=cause):
        validate(None, command=text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{SERVE} {FLAG.replace('dflash', 'DFLASH')}", "method DFLASH"),
        (f"{SERVE} -sc '{spec('~/drafter')}'", "expands the ~"),
        (f'{SERVE} {FLAG} "x", "y": 7}}', "pieces"),
        (compose(f"command: >\n  {SERVE} {FLAG}"), "gets `vllm`"),
        (f"docker run -v .:/w -w /w {IMAGE} serve {TARGET} {FLAG}", "gets `serve`"),
        (f"docker run -v .:/w -w /w {IMAGE} bash -c {shlex.quote(f'{SERVE} {FLAG}')}", "`bash`"),
    ],
)
def test_a_line_that_cannot_start_is_the_cause(text, cause):
    assert cause in doctor(text, "drafter").cause.message


@pytest.mark.parametrize(
    "text",
    [
        f"""D=drafter\n{SERVE} -sc '{spec("'$D'")}' --chat-template '$D'""",
        f"D=~/drafter\n{SERVE} -sc {json.dumps(spec('$D'))} --lora-modules '{{}}' '{{}}'",
        compose(f"entrypoint: []\ncommand: {SERVE}"),
        f"docker run --entrypoint '' {IMAGE} {SERVE}",
        f"docker run my/vllm {SERVE}",
        f"docker exec vllm-openai {SERVE}",
        f"sglang serve {TARGET} --speculative-draft-model-revision main",
    ],
)
def test_a_sound_line_that_looks_like_a_broken_one_passes(text):
    assert not list(arguments_arrive.check(read_launch_line(text)))


@pytest.mark.parametrize(
    "flags", ["--draft-model drafter", "-md drafter --spec-dflash-cross-ctx 9", "--dflash"]
)
def test_a_fork_s_flag_is_all_that_is_said_of_its_line(flags):
    report = validate("drafter", command=f"llama-server -m a.gguf {flags}")
    assert {f.code for f in report.findings if "launch" in f.code} == {"launch-flag-refused"}


@pytest.mark.parametrize(
    "text",
    [
        compose(f"command: [{TARGET}, --port, 8000]"),
        compose(f"command: >\n  {TARGET} \\\n  --port 1"),
        compose(f"command: {SERVE}"),
        f"docker run {IMAGE} /absent",
    ],
)
def test_export_tells_of_what_validate_will_refuse_in_its_line(text):
    report = export("drafter", "out", command=text, target=TARGET)
    found = validate(None, command=report.command, target=TARGET).findings
    errors = {each.message for each in found if each.severity == "error"}
    assert errors and errors <= {each.message for each in report.findings}


@pytest.mark.parametrize(
    "wrap", [f"{SERVE} {{}}".format, lambda x: compose(f"command: >\n  a/b {x}")]
)
def test_export_refuses_json_without_quotes(wrap):
    with pytest.raises(ForgeError, match="without quotes"):
        export("drafter", "out", command=wrap(f"-sc {spec()}"), target=TARGET)


def test_only_a_typed_line_may_have_lost_its_quotes_on_the_way():
    line = f"{SERVE} -sc {spec()}"
    assert "in a file" in doctor(line).cause.fix
    assert "in a file" not in doctor(saved("serve.sh", line)).cause.fix


@pytest.mark.parametrize(
    "start",
    [
        "root  4430 12.0  3.1 123 456 ?   Sl+  07:40   0:12 /usr/bin/python3 /usr/bin/",
        "root 4430 1 99 Jan01 pts/0 1-02:00:12 /usr/bin/",
        "4430 /usr/bin/python3 /usr/bin/",
    ],
)
def test_a_process_s_line_has_no_quotes(start):
    report = doctor(f"{start}{SERVE} --speculative-config {spec()} --port 1")
    assert (report.cause, report.launch.drafter) == (None, "drafter")


def test_one_line_from_a_compose_file_is_a_command():
    line = f"command: {SERVE} {FLAG}"
    assert validate(None, command=line).ok
    assert export("drafter", "out", command=line).command.startswith(f"command: {SERVE}")


def test_a_config_that_is_mounted_over_the_drafter_s_is_the_one_checked():
    write_drafter(Path("bad"), changed({"head_dim": 7}))
    for folder, config in (("bad", "drafter"), ("drafter", "bad")):
        mounts = f"-v ./{config}/config.json:/d/config.json -v ./{folder}:/d"
        report = doctor(f"docker run {mounts} {IMAGE} {TARGET} -sc '{spec('/d')}'")
        assert report.ok == (config == "drafter")
        assert "config.json" in said(report, "launch-line-partly-read")


def test_a_script_or_another_file_that_compose_needs_is_not_passed_over():
    with pytest.raises(ForgeError, match=r"start\.sh, which was not read"):
        doctor(saved("one.yaml", compose("entrypoint: [bash, /w/start.sh]")))
    text = f"services:\n  llm:\n    command: >\n      {TARGET} {FLAG}"
    assert "adds to" in said(
        doctor(saved("compose.override.yaml", text)), "launch-line-partly-read"
    )


@pytest.mark.parametrize(
    ("given", "served", "expected"),
    [
        ("drafter", "/on/the/server", ["info"]),
        ("drafter", "org/other", ["info"]),
        (DRAFTER, "org/other", ["warning"]),
        (DRAFTER, DRAFTER.replace("z-lab", "mirror"), ["info"]),
        (DRAFTER, DRAFTER, []),
    ],
)
def test_a_drafter_that_cannot_be_compared_is_named(given, served, expected):
    case = Case.open("drafter", command=f"{SERVE} -sc '{spec(served)}'")
    case = replace(case, drafter=replace(case.drafter, name=given))
    found = list(launch_drafter.check(case, case.config, case.launch))
    assert [each.severity for each in found] == expected


@pytest.mark.parametrize(
    "text",
    [
        f"{SERVE} --api-key first-key 918273645 --port 1",
        compose(f"command:\n- {TARGET}\n- --api-key\n- first-key\n- 918273645"),
        f"model: {TARGET}\nport: 1\napi-key: [first-key, '918273645']".replace("\n", ", ").join(
            "{}"
        ),
    ],
)
def test_every_key_is_hidden(text):
    shown = forge("doctor", saved("launch", text), "--json").stdout
    assert "[redacted]" in shown and "918273645" not in shown and "first-key" not in shown


def test_a_drafter_as_the_model_is_cured_by_the_printed_command():
    command = doctor(saved("serve.sh", "vllm serve drafter"), target=TARGET).cure[-1]
    line = forge(*shlex.split(command)[1:], "--json").json["command"]
    assert validate(None, command=line).ok


def test_a_broken_command_in_a_fix_stays_a_comment():
    cause = Finding("verdict-broken", "error", "Broken.", "Run `dflash-forge inspect a \\`.")
    assert [step[0] for step in steps_of(Case.open("drafter"), cause, [])] == ["#"]


def test_a_path_that_is_not_here_is_said_once():
    report = validate("drafter", command=f"vllm serve /absent {FLAG}")
    assert said(report, "target-not-checked").count("/absent") == 1
