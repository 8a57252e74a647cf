"""Which config goes with which weights. Every command must give the same answer."""

import json
import shutil

import pytest
import torch

from dflash_forge import ForgeError, diff, export, inspect, smoke, validate
from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.drafters.drafter import Drafter, mask_file, open_drafter, open_drafters
from dflash_forge.drafters.reading import Reading
from dflash_forge.targets.facts import NORMED
from tests.support.checkpoints import drafter_shapes, write_sparse
from tests.support.export import drafter_config
from tests.support.models import SPEC, random_drafter
from tests.support.targets import random_target, save_config, save_drafter, save_target


def codes(report):
    return {finding.code for finding in report.findings}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A target, a sound drafter for it, and that drafter as a GGUF file."""
    root = tmp_path_factory.mktemp("exported")
    target = save_target(random_target(), root / "target")
    drafter = save_drafter(random_drafter(), root / "drafter")
    export(drafter, root / "gguf", engine="llama.cpp", target=target)
    return target, drafter, root / "gguf/drafter.gguf"


@pytest.fixture
def beside(exported, tmp_path):
    """The GGUF file in a folder whose config.json has other taps, one of them impossible."""
    shutil.copy(exported[2], tmp_path)
    save_config(SPEC, tmp_path / "config.json", target_layer_ids=(1, 9), block_size=4)
    return tmp_path


@pytest.mark.parametrize("name", ["", "drafter.gguf"])
def test_gguf_weights_are_their_own_config_for_every_command(exported, beside, name):
    target, original, _ = exported
    checked = validate(beside / name, target=target, engine="llama.cpp")
    assert (checked.ok, checked.layout) == (True, "gguf")
    assert not {"target_layer_ids", "block_size"} & {
        each.field for each in diff(beside / name, original).differences
    }
    again = export(beside / name, beside / "out", engine="vllm", target=target)
    assert again.config["dflash_config"]["target_layer_ids"] == [0, 2]
    measured = smoke(beside / name, target, prompts=["ab"], max_new_tokens=4)
    assert measured.to_json()["config"]["dflash_config"]["target_layer_ids"] == [0, 2]


def test_a_sound_config_json_does_not_vouch_for_a_faulty_gguf_file(exported, beside):
    path = beside / "drafter.gguf"
    key = b"tokenizer.ggml.mask_token_id"
    at = path.read_bytes().index(key) + len(key) + 4
    with path.open("rb+") as stream:
        stream.seek(at)
        stream.write((999).to_bytes(4, "little"))
    save_config(SPEC, beside / "config.json")
    assert not validate(beside, target=exported[0]).ok
    assert "gguf-has-own-config" in codes(validate(beside / "config.json", target=exported[0]))


def test_the_file_that_was_passed_over_is_named(exported, beside):
    assert "config.json" in open_drafter(beside).notices[0].message
    shutil.copy(exported[1] / "model.safetensors", beside)
    assert open_drafter(beside).config.path == beside / "config.json"
    for report in (inspect(beside), validate(beside)):
        (passed_over,) = (each for each in report.findings if each.code == "file-not-read")
        assert "drafter.gguf" in passed_over.fix


def test_a_gguf_file_under_any_name_is_checked(exported, tmp_path):
    blob = shutil.copy(exported[2], tmp_path / "sha256-0123")
    assert validate(blob, target=exported[0]).layout == "gguf"


def test_a_mask_file_beside_gguf_weights_is_not_used(exported, beside):
    torch.save(torch.zeros(3), beside / "mask_embedding.pt")
    assert mask_file(open_checkpoint(beside)) is None
    assert smoke(beside, exported[0], prompts=["ab"], max_new_tokens=4).verdict


@pytest.fixture
def folder(tmp_path):
    write_sparse(tmp_path / "model.safetensors", drafter_shapes())
    for name in ("config.json", "other.json"):
        (tmp_path / name).write_text(json.dumps(drafter_config()))
    return tmp_path


@pytest.mark.parametrize(
    ("name", "has_weights"),
    [("", True), ("model.safetensors", True), ("config.json", True), ("other.json", False)],
)
def test_either_part_leads_to_the_other(folder, name, has_weights):
    drafter = open_drafter(folder / name)
    assert (drafter.config.raw, bool(drafter.anatomy)) == (drafter_config(), has_weights)


def test_damaged_weights_are_a_finding_where_found_and_a_refusal_where_named(folder):
    (weights := folder / "model.safetensors").write_bytes(weights.read_bytes()[:-1])
    assert [each.code for each in open_drafter(folder).unusable] == ["checkpoint-truncated"]
    with pytest.raises(ForgeError):
        open_drafter(folder, weights=weights)
    with pytest.raises(ForgeError):
        open_drafter(folder).downloaded()


def test_damaged_weights_without_a_suffix_are_not_called_a_config(tmp_path):
    (weights := tmp_path / "epoch_3").write_bytes(b"\x01" * 64)
    with pytest.raises(ForgeError) as refusal:
        open_drafters([weights])
    assert refusal.value.finding.code.startswith("checkpoint-")


def test_a_config_that_is_named_must_exist_even_for_the_targets_own_head(tmp_path):
    with pytest.raises(ForgeError):
        open_drafters(["mtp"], config=tmp_path / "absent.json")


def test_sharing_a_config_does_not_hide_the_file_that_was_passed_over(folder):
    bare = write_sparse(folder / "a/model.safetensors", drafter_shapes()).parent
    (bare / "drafter.gguf").touch()
    assert codes(open_drafters([folder, bare])[1]) == {"file-not-read", "config-shared"}


def test_a_damaged_config_stops_only_those_who_read_it(folder):
    (folder / "config.json").write_text("{")
    assert inspect(folder).variant == "dflash"
    assert open_drafter(folder, config=folder / "other.json").config
    with pytest.raises(ForgeError):
        open_drafter(folder)


def test_later_entries_take_what_they_lack_from_earlier_ones(folder):
    same = write_sparse(folder / "a/model.safetensors", drafter_shapes())
    deeper = write_sparse(folder / "b/model.safetensors", drafter_shapes(layers=3))
    first, config, shared, bare, head = open_drafters(
        [folder, folder / "other.json", same, deeper, "mtp"]
    )
    assert config.checkpoint is first.checkpoint
    assert (shared.config, codes(shared)) == (config.config, {"config-shared"})
    assert bare.config is None
    assert (head.is_own_head, first.is_own_head) == (True, False)


def test_a_hub_id_is_read_by_its_header_until_values_are_needed(hub, folder, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: folder)
    hub.repos["org/drafter", "main"] = folder
    drafter = open_drafter("org/drafter")
    assert drafter.config and not drafter.checkpoint.files
    assert drafter.downloaded().checkpoint.files


def test_a_table_of_tensors_needs_no_path(folder):
    assert Drafter.of(open_checkpoint(folder)).variant.name == "dflash"


def test_readings_are_values(folder):
    reading = Reading(open_checkpoint(folder), SPEC)
    last = reading.changed(target_layer_ids=(0, 3))
    assert (last.layers, last.changed(raw_last_tap=True).layers) == ((0, NORMED), (0, 3))
    assert len({reading, last, reading.changed(target_layer_ids=(0, 3))}) == 2
