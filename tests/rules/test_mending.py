"""The command that smoke prints for a better value changes that value, and nothing else."""

import json
import re
import shlex
from pathlib import Path

import pytest

from dflash_forge import infer_config, validate
from dflash_forge.config.dialects import read_stated, write_speculators
from dflash_forge.config.model import comparable
from dflash_forge.drafters.registry import TABLE
from dflash_forge.rules.case import Case
from dflash_forge.rules.mending import mending
from tests.support.checkpoints import write_sparse
from tests.support.cli import forge, refusal
from tests.support.validate import (
    GONE,
    MASK,
    TAPS,
    TARGET,
    TRUE,
    F,
    S,
    changed,
    severities,
    weight_shapes,
    write_as_gguf,
    write_config,
    write_drafter,
)

LATE = (2, 17, 32, 47, 62)  # validate would call these a slip
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 65536}
BETTER = {
    "taps": {"target_layer_ids": LATE},
    "mask": {"mask_token_id": 248044},
    "theta": {"rope_theta": 1e6},
    "scaling": {"rope_scaling": YARN},
    "no window": {"layer_types": (F,) * 5, "sliding_window": None, "is_causal": None},
    "window": {"layer_types": (S, F, S, F, F), "sliding_window": 512},
    "not causal": {"is_causal": False},
    "causal": {"is_causal": True},
}
SPELLINGS = {
    "z-lab": TRUE | {"my_key": [1]},
    "twice": changed(
        {
            "eagle_aux_hidden_state_layer_ids": list(LATE),
            "mask_token_id": 248070,
            "rope_parameters": {"rope_type": "default", "rope_theta": 10000000},
        }
    ),
    "use_swa": changed({"layer_types": GONE, "dflash_config.use_swa": True}),
    "speculators": write_speculators(read_stated(TRUE, "true", TABLE), TARGET),
}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def paste(case, values):
    """The case under the config that the command writes, which is the one that the cure says."""
    fix, cure = mending(case, values)
    assert re.findall("`(.+?)`", fix)[0] == cure.command
    outcome = forge(*shlex.split(cure.command)[1:], "--json")
    assert outcome.status == 0, outcome.stdout
    after = Case.open(case.drafter.name, TARGET, config=outcome.json["output"])
    before = case.with_config(case.config_used)
    assert after.config.file.raw == before.cured(cure).config.file.raw
    assert comparable(after.resolved) == comparable(before.resolved.replace(**values))
    return after


@pytest.mark.parametrize("better", BETTER)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_only_the_better_values_change_and_validate_accepts_them(spelling, better):
    folder = write_drafter(Path("it's mine"), SPELLINGS[spelling])
    original, faults = (folder / "config.json").read_bytes(), validate(folder, target=TARGET)
    after = paste(Case.open(folder, TARGET), BETTER[better])
    assert after.config.path == folder / "config.json"
    assert (folder / "config.json.bak").read_bytes() == original
    assert severities(validate(folder, target=TARGET)).items() <= severities(faults).items()
    if (spelling, better) != ("speculators", "causal"):  # that layout has no word for it
        read = validate(folder, target=TARGET, engine="vllm").engines[0]
        assert not read.stops and not read.differing.keys() & BETTER[better].keys()
    assert after.config.layout == ("speculators" if spelling == "speculators" else "z-lab")


def test_the_file_keeps_its_spelling():
    after = paste(Case.open(write_drafter(Path("d"), SPELLINGS["z-lab"]), TARGET), BETTER["taps"])
    written = dict(after.config.file.raw)
    assert written.pop("dflash_forge")["assumed"] == ["target_layer_ids"]
    assert json.dumps(written) == json.dumps(changed({TAPS: LATE}, SPELLINGS["z-lab"]))


def test_other_values_keep_their_source():
    measured = {"rope_theta": 10000000, "mask_token_id": 248070}
    note = {"version": 1, "target": TARGET, "assumed": ["block_size"], "measured": measured}
    config = write_config(Path("elsewhere.json"), TRUE | {"dflash_forge": note})
    folder = write_drafter(Path("d"))
    after = paste(Case.open(folder, TARGET, config=config), BETTER["theta"])
    assert after.config.path == config and json.loads((folder / "config.json").read_text()) == TRUE
    assert severities(validate(config, weights=folder)) == {}
    fields = infer_config(folder, TARGET, config=config).fields
    names = "mask_token_id", "block_size", "rope_theta", "target_layer_ids", "head_dim"
    assert [fields[n].source for n in names] == ["measured", "assumed", "assumed", "user", "shape"]


def test_bare_weights_with_other_taps_are_not_the_published_ones():
    weights = write_sparse(Path("d/step 3.safetensors"), weight_shapes())
    case = Case.open(weights, TARGET)
    assert case.with_config(case.config_used).config.note.weights == "published"
    after = paste(case, BETTER["taps"])
    assert after.config.path == Path("d/config.json")
    assert after.config.note.home_trained and "mask_token_id" in after.config.note.assumed


def test_a_config_on_the_hub_is_mended_in_a_new_file(hub):
    hub.repos["org/drafter", "main"] = write_drafter(Path("remote").absolute())
    write_config(Path("config-mended.json"), {"mine": True})
    after = paste(Case.open("org/drafter", TARGET), BETTER["theta"])
    assert after.config.path == Path("config-mended-2.json")


def test_a_gguf_file_is_sent_on_to_export():
    case = Case.open(write_as_gguf(Path("d.gguf")), TARGET)
    export = re.findall("`(.+?)`", mending(case, BETTER["theta"])[0])[1]
    assert f"--config {paste(case, BETTER['theta']).config.path} --for llama.cpp" in export


@pytest.mark.parametrize("taps", [(1, 1, 31, 46, 61), (1, 16, 31, 46, 64)])
def test_a_change_that_leads_to_an_error_is_not_offered(taps):
    fix, cure = mending(Case.open(write_drafter(Path("d")), TARGET), {"target_layer_ids": taps})
    assert cure is None and "infer-config" not in fix and "dflash-forge recover" in fix


def test_a_value_of_the_user_s_own_is_checked_like_any_other():
    folder = write_drafter(Path("d"), changed({MASK: 999999, "head_dim": 160}))
    line = "infer-config", folder, "-t", TARGET, "--config", folder, "--force"
    line += "--set", "mask_token_id=248044"
    assert refusal(*line)["code"] == "shape-mismatch"
    assert refusal(*line, "--set", "sliding_window=null")["code"] == "override-invalid"
    assert refusal(*line, "--no-references")["code"] == "option-invalid"
    assert forge(*line, "--set", "head_dim=128").status == 0
    assert severities(validate(folder, target=TARGET))["mask-is-pad-or-eos"] == "warning"
