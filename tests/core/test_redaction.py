"""Secrets and private places are planted in every input, and looked for in all that comes out."""

import json
import os
import re
import string
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from dflash_forge import ForgeError, markdown_report, probe
from dflash_forge.core.redaction import for_a_page, without_secrets
from tests.support.cli import forge
from tests.support.engine_servers import Vllm
from tests.support.models import SPEC, random_drafter
from tests.support.targets import random_target, save_config, save_drafter, save_target

WORDS = st.text(string.ascii_letters + string.digits, min_size=4, max_size=20)
SECRETS = st.builds("{}S3CRET{}".format, WORDS, st.text("aZ09+-_.=", max_size=8))
FOLDERS = st.builds("{}PRIVATE{}".format, st.sampled_from(["", "my ", "é-", "v1."]), WORDS)
UNSHRUNK = (Phase.explicit, Phase.generate)  # shrinking would take many minutes
OWN_TEXT = "Account OVERDRAWN-4711"


def planted(examples):
    checks = [HealthCheck.function_scoped_fixture]
    return settings(max_examples=examples, suppress_health_check=checks, phases=UNSHRUNK)


def leaks(text, marks="S3C"):
    """Each with the text around it."""
    return re.findall(f".{{0,80}}(?:{marks}).{{0,40}}", text)


def printed(*words):
    outcomes = forge(*words), forge(*words, "--json")
    return "".join(each.stdout + each.stderr for each in outcomes)


def files_in(folder):
    return "".join(path.read_text("latin-1") for path in Path(folder).iterdir())


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Gives a drafter and a target in a private folder, with secrets in the drafter's files."""

    def plant(secret, folder):
        monkeypatch.chdir(tempfile.mkdtemp(dir=tmp_path))
        home = Path(folder).absolute()
        target = save_target(random_target(), home / "target")
        drafter = save_drafter(random_drafter(), home / "drafter")
        weights = drafter / "model.safetensors"
        save_file(load_file(weights), weights, {"data": f"{home}/rows.jsonl", "hf_token": secret})
        extras = {
            "wandb_api_key": secret,
            "train": {
                "files": [f"./{folder}/sets/a.jsonl", "PRIVATE/sets/b.jsonl"],
                "log": f"https://me:{secret}@PRIVATE.example/x",
            },
            "dflash_forge": {"version": 1, "target": str(target), "assumed": []},
        }
        save_config(SPEC, drafter / "config.json", extras=extras)
        return drafter, target

    return plant


@pytest.mark.slow
@planted(3)
@given(SECRETS, FOLDERS)
def test_no_header_command_prints_a_secret_and_no_export_holds_a_place(plant, secret, folder):
    drafter, target = plant(secret, folder)
    other = save_config(SPEC, Path("other.json"), extras={"wandb_api_key": "another"})
    said = printed("inspect", drafter) + printed("validate", drafter)
    said += printed("diff", drafter, other)
    said += printed("infer-config", drafter, "--target", target, "-o", "-")
    for engine in ("vllm", "sglang", "z-lab", "speculators", "llama.cpp"):
        said += printed("export", drafter, "--for", engine, "-o", engine, "--card", "--force")
        assert "README.md" in os.listdir(engine), said  # noqa: PTH208
        assert not leaks(files_in(engine), "S3C|PRIVATE")
    assert not leaks(said)


@pytest.mark.slow
@planted(4)
@given(SECRETS, FOLDERS, st.sampled_from(["HF_TOKEN", "VLLM_API_KEY", "K", "MINE"]))
def test_a_launch_line_gives_no_secret_away(plant, secret, folder, name):
    drafter, target = plant(secret, folder)
    serve = f"vllm serve '{target}'"
    by_variable = [
        f"{serve} --api-key ${name}",
        f'{serve} --api-key="${{{name}:-none}}" --middleware x.${name}',
        f"COPY=${name}; PASSED=$COPY {serve}",
        f"docker run -e HF_TOKEN=${name} vllm/vllm-openai --model '{target}'",
        f'bash -c "{serve} --api-key "${name}',
        f"bash -c 'vllm serve x --api-key '\"${name}\"",
    ]
    with mock.patch.dict(os.environ, {name: secret}):
        for line in by_variable:
            said = printed("export", drafter, "-o", "out", "--command", line, "--force")
            assert f"{name}" in said and "Wrote" in said, said
            assert not leaks(said + printed("validate", drafter, "--command", line))

    typed = [
        f"HF_TOKEN={secret} {serve} --api-key {secret} second{secret}",
        f'{serve} --api-key "{secret}',
        f"{serve} --api-key \u201c{secret}\u201d",
        f"{serve} \u2013api-key={secret}",
        f"vllm serve https://me:{secret}@models.example/big?signature={secret}",
    ]
    save_config(SPEC, drafter / "config.recovered.json", block_size=4)
    for line in typed:
        assert not leaks(printed("validate", drafter, "--command", line))
        report = forge("export", drafter, "-o", "out", "--command", line, "--force", "--json").json
        if "command" in report:  # the line is handed back, and must start
            assert secret in report.pop("command") == report.pop("switched_line")
            del report["arguments"]
        assert not leaks(json.dumps(report) + files_in("out"))


def repeat_the_request(stand_in):
    def override(handler):
        if handler.path == "/v1/chat/completions" and len(stand_in.bodies) == 1:
            stand_in.bodies.append(None)
            return handler.send(500, {"message": f"{handler.headers['Authorization']} {OWN_TEXT}"})
        return False

    stand_in.override = override


@pytest.mark.slow
@planted(2)
@example("qzcdS3CRET_0.9=a=9", "my PRIVATE folder")
@given(SECRETS, FOLDERS)
def test_a_measurement_prints_no_secret_and_its_page_can_be_published(plant, secret, folder):
    drafter, target = plant(secret, folder)
    prompts = target.with_name("prompts.txt")
    prompts.write_text(f"{OWN_TEXT}: {'x' * 22}{secret}\n{OWN_TEXT}?\n{OWN_TEXT}!\n")
    text, page = ("--prompts", prompts, "--max-new-tokens", 8), ("--report", "page.md", "--force")
    with mock.patch.dict(os.environ, {"DFLASH_FORGE_API_KEY": secret}), Vllm() as server:
        repeat_the_request(server)
        runs = [
            ("probe", server.url, "--config", drafter),
            ("smoke", drafter, "--device", "cpu"),
            ("compare", drafter, drafter / "model.safetensors", "--device", "cpu"),
            ("tune", drafter, "--device", "cpu"),
        ]
        for run in runs:
            outcome = forge(*run, *text, *page)
            assert outcome.status < 2, outcome.stderr
            assert not leaks(outcome.text + forge(*run, *text, "--json").stdout)
            assert not leaks(Path("page.md").read_text(), "S3C|PRIVATE|OVERDRAWN")
        forge(*runs[0], *text, *page, "--include-prompts")
    assert "OVERDRAWN" in Path("page.md").read_text()


@planted(3)
@given(SECRETS)
def test_no_error_repeats_the_secret_in_an_address(secret):
    for url in (f"http://me:{secret}@127.0.0.1:9", f"http://127.0.0.1:9/v1?key={secret}"):
        said = printed("probe", url) + printed("inspect", url) + printed("probe", "a", url)
        with pytest.raises(ForgeError) as raised:
            probe("127.0.0.1:9", config=url)
        assert not leaks(said + repr(raised.value))


@pytest.mark.parametrize(
    "text",
    [
        {"mask_token": "<mask>", "eos_token": "</s>", "key": "dflash_config.block_size"},
        "Put the server's key in DFLASH_FORGE_API_KEY, or pass --api-key.",
        "vllm serve org/name@v2 --api-key $KEY --max-num-batched-tokens 16384",
        "org/name answers /metrics and /v1/chat/completions; see model_executor/models/a.py.",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert without_secrets(text) == text == for_a_page({"text": text})["text"]


def test_paths_that_end_alike_stay_apart_on_a_page():
    names = ["/runs/b/final", "/runs/a/final", "/runs/a/first"]
    assert for_a_page({"names": names})["names"] == ["final (2)", "final (1)", "first"]


def test_a_page_names_no_host_and_no_prompt_of_an_earlier_releases_report():
    message = f'Prompt 2 ("{OWN_TEXT}") failed. http://gpu-7.corp:8000/team answered /v1/models'
    finding = {"code": "prompt-failed", "severity": "warning", "message": message, "fix": ""}
    page = markdown_report("probe", {"url": "http://gpu-7.corp:8000/team", "findings": [finding]})
    assert "Prompt 2 failed" in page
    assert [word for word in ("gpu-7", "team", "OVERDRAWN") if word in page] == []
