"""A release that has a known fault dies or loses acceptance as its row says, and the cure works."""

import json
import re
import shlex
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file

import dflash_forge as forge
from tests.real_vllm.scenarios import ENGINE, HARMLESS, SCENARIOS, V1, WEIGHTS, edit
from tests.real_vllm.server import serving
from tests.support.reciting import MASK, save_reciting_target, trained_drafter
from tests.support.targets import save_drafter

TEXT = {"prompts": ["Name a river.", "Count to ten.", "Write a poem."], "max_new_tokens": 110}
ROUNDING = 0.1  # of the acceptance length; on some 40 steps, one more step is 2.5%
RUINED = 1.3


def write_pair(scenario):
    """Gives the launch line, and the acceptance length that the drafter deserves."""
    target = save_reciting_target(Path("target"), stops=True)
    trained = trained_drafter(**scenario.trained)
    drafter = save_drafter(trained, Path("drafter"))
    if (row := trained.vocabulary.mask_row) is not None:
        torch.save({"embedding": row, "mask_token_id": MASK}, drafter / "mask_embedding.pt")
    deserved = forge.smoke(drafter, target=target, device="cpu", **TEXT).acceptance_length
    edit(drafter / "config.json", scenario.config)
    save_file(scenario.tensors(load_file(drafter / WEIGHTS)), drafter / WEIGHTS)
    scenario.files(drafter, target)
    settings = {
        "method": "dspark" if trained.config.variant == "dspark" else "dflash",
        "model": "drafter",
        "num_speculative_tokens": trained.drafts_per_step,
    }
    speculation = shlex.quote(json.dumps(settings | scenario.settings))
    line = f"{scenario.environment} vllm serve target {scenario.flags} -sc {speculation}"
    return line, deserved


def served(scenario, line, release):
    """The acceptance length, or None if the server died; and its log."""
    with serving(line, release) as server:
        length = None
        with suppress(forge.ForgeError, httpx.TransportError):
            if scenario.sends_long_request:
                body = {"prompt": [1] * 300, "max_tokens": 4}
                httpx.post(f"{server.url}/v1/completions", json=body, trust_env=False, timeout=60)
            length = forge.probe(server.url, **TEXT).acceptance_length
        assert server.is_up == (length is not None)
        return length, server.log


def cures(scenario, row, advice, line, release):
    """Each as a launch line and a release."""
    upgrade = re.search(r"Upgrade to vLLM (\S+)", advice)
    offered = {
        "upgrade": upgrade,
        "export": row.workaround or "forge export" in advice,
        "unset": f"emove {V1}" in advice,
    }
    for cure in scenario.cures or filter(offered.get, offered):
        if cure == "upgrade":
            yield line.removeprefix(scenario.environment), upgrade[1]
        elif cure == "unset":
            yield line.removeprefix(V1), release
        else:
            cured = forge.export("drafter", "cured", engine=f"vllm@{release}", command=line)
            yield cured.command, release


@pytest.mark.vllm
@pytest.mark.parametrize(
    "scenario",
    [pytest.param(s, id=s.name, marks=() if s.in_ci else pytest.mark.slow) for s in SCENARIOS],
)
def test_the_fault_shows_and_its_cure_works(scenario, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    row = scenario.row
    release = scenario.release or [each for each in ENGINE.releases if row.is_in(each)][-1]
    line, deserved = write_pair(scenario)
    assert deserved > 2
    weights = next(Path("drafter").glob("new.*"), None)
    foreseen = forge.validate(
        None, command=line, weights=weights, engine=f"vllm@{release}"
    ).findings
    advice = next((found.fix for found in foreseen if row.does in found.message), None)
    assert advice is not None, foreseen

    length, log = served(scenario, line, release)
    if scenario.dies_with:
        errors = "\n".join(
            re.findall(r"(?:\w+Error(?=:|$)|Value error,|Input should).*", log, re.M)
        )
        assert length is None and row.effect != "weakens"
        assert re.search(scenario.dies_with, errors)
    elif scenario.logs:
        assert length is not None and scenario.logs in log
    else:
        assert length is not None and row.effect != "stops"
        assert length < (RUINED if row.effect == "ruins" else (1 - ROUNDING) * deserved)
        if row.reads or row.skips:
            cost = forge.smoke("drafter", "target", engine=f"vllm@{release}", **TEXT).engine_cost
            assert length == pytest.approx(cost.whole.acceptance_length, rel=ROUNDING)

    for cured_line, cured_release in cures(scenario, row, advice, line, release):
        length, _ = served(scenario, cured_line, cured_release)
        assert length == pytest.approx(deserved, rel=ROUNDING)


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.parametrize("scenario", HARMLESS, ids=lambda scenario: scenario.name)
def test_what_validate_passes_is_served(scenario, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line, deserved = write_pair(scenario)
    assert forge.validate(None, command=line).ok
    assert served(scenario, line, ENGINE.version)[0] == pytest.approx(deserved, rel=ROUNDING)


def test_the_rows_marked_as_shown_are_those_with_a_scenario():
    assert {row.id for row in ENGINE.known_faults if row.shown} == {s.row.id for s in SCENARIOS}
