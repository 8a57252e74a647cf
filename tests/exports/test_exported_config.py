"""What an exported config keeps, drops and points out."""

import json
import shlex

import pytest

from dflash_forge import export
from tests.support.checkpoints import write_target
from tests.support.cli import forge
from tests.support.export import drafter_config, write_drafter


@pytest.mark.parametrize("engine", ["vllm", "speculators"])
def test_no_local_path_is_recorded_where_the_hub_id_is_known(tmp_path, engine):
    snapshot = tmp_path / "models--org--target" / "snapshots" / "0a1b"
    snapshot.mkdir(parents=True)
    target = write_target(snapshot, architectures=["Qwen3ForCausalLM"])
    source = write_drafter(tmp_path / "drafter", _name_or_path=str(tmp_path / "run"))
    report = export(source, tmp_path / "out", engine=engine, target=target)
    written = (tmp_path / "out" / "config.json").read_text()
    assert str(tmp_path) not in written
    assert json.loads(written)["dflash_forge"]["target"] == "org/target"
    assert "auto_map" not in report.config


@pytest.mark.parametrize("present", [True, False])
def test_auto_map_stays_only_with_its_module(tmp_path, target, present):
    source = write_drafter(tmp_path / "drafter", auto_map={"AutoModel": "own.Drafter"})
    if present:
        (source / "own.py").write_text("class Drafter: ...")
    report = export(source, tmp_path / "out", engine="vllm", target=target)
    assert ("auto_map" in report.config, "own.py" in report.files) == (present, present)


def test_the_advice_on_an_unused_recovered_config_exports_it(tmp_path, target):
    source, out = write_drafter(tmp_path / "my drafter"), tmp_path / "out"
    mended = drafter_config(nested={"target_layer_ids": [2, 6, 10]})
    (source / "config.recovered.json").write_text(json.dumps(mended))
    report = export(source, out, engine="sglang", target=target, tensor_parallel=2, drafts=3)
    (advice,) = [each.fix for each in report.findings if each.code == "recovered-config-unused"]
    again = forge(*shlex.split(advice.split("`")[1])[1:], "--json")
    assert again.json["config"]["dflash_config"]["target_layer_ids"] == [2, 6, 10]
    assert again.json["command"] == report.command
    assert "recovered-config-unused" not in again.codes


def test_what_recover_measured_stays_in_the_note(tmp_path, target):
    note = {"version": 1, "target": None, "assumed": [], "measured": {"mask_token_id": 199}}
    source = write_drafter(tmp_path / "drafter", dflash_forge=note)
    report = export(source, tmp_path / "out", engine="vllm", target=target)
    assert report.config["dflash_forge"] == note
