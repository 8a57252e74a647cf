"""validate and diff on a hub id and on a GGUF file."""

import pytest
from safetensors.numpy import load_file

from dflash_forge.checkpoint.gguf import gguf_name
from dflash_forge.commands.diff import diff
from dflash_forge.commands.validate import validate
from dflash_forge.config.dialects import read_stated
from dflash_forge.config.gguf import write_gguf_config
from dflash_forge.drafters.registry import TABLE
from tests.support import export
from tests.support.checkpoints import drafter_shapes, write_random, write_target
from tests.support.cli import refusal
from tests.support.validate import (
    FAULTS,
    TAPS,
    TARGET,
    changed,
    severities,
    write_as_gguf,
    write_config,
    write_drafter,
)

REFERENCE = "z-lab/Qwen3.6-27B-DFlash"


def test_a_hub_id_brings_its_config_and_its_header(hub, tmp_path):
    hub.repos["me/drafter", "main"] = write_drafter(tmp_path / "repo", FAULTS["four taps"].config)
    assert severities(validate("me/drafter", target=TARGET)) == {"tap-count-mismatch": "error"}
    assert refusal("validate", "me/drafter", "--fix")["code"] == "needs-local-file"
    report = diff("me/drafter", write_drafter(tmp_path / "local"))
    assert report.a_kind == "config and checkpoint"
    assert [entry.field for entry in report.differences] == ["target_layer_ids"]
    assert hub.bytes_sent < 5_000_000


def test_a_revision_reads_the_hub_instead_of_the_record(hub, tmp_path):
    hub.repos[REFERENCE, "main"] = write_drafter(tmp_path / "repo", FAULTS["another theta"].config)
    assert diff(REFERENCE, REFERENCE).differences == ()
    assert hub.requests == []
    (entry,) = diff(REFERENCE, f"{REFERENCE}@main").differences
    assert (entry.field, entry.a, entry.b) == ("rope_theta", 1e7, 1e6)


def test_a_gguf_file_is_its_own_config(tmp_path):
    config = export.drafter_config(**export.SLIDING, is_causal=False)
    source = write_config(tmp_path / "source" / "config.json", config).parent
    tensors = load_file(write_random(source / "model.safetensors", drafter_shapes()))
    (folder := tmp_path / "gguf").mkdir()
    path = export.write_gguf(
        folder / "drafter.gguf",
        {gguf_name(name): tensor for name, tensor in tensors.items()},
        write_gguf_config(read_stated(config, "config", TABLE)) | {"dflash.vocab_size": 200},
    )
    report = validate(folder, target=write_target(tmp_path / "target"), engine="llama.cpp")
    assert (report.layout, report.weights, severities(report)) == ("gguf", str(path), {})
    shallow = write_target(tmp_path / "shallow", layers=8)
    assert severities(validate(path, target=shallow)) == {"tap-out-of-range": "error"}
    assert severities(validate(path, engine="sglang")) == {"engine-not-verified": "warning"}
    assert diff(source, path, values=True).differences == ()
    assert diff(folder, source).a_kind == "config and checkpoint"


# The others are spellings of JSON, which a GGUF file cannot get wrong.
IN_GGUF_TOO = [
    *(name for name in FAULTS if "tap" in name and name != "depth is the tap count"),
    *("no mask", "mask past the vocabulary", "mask is pad and eos", "mask is a word"),
    *("no head_dim", "head_dim 160", "the target's heads", "no theta", "another theta"),
    *("partial rotary", "null window", "four layer types", "no block size", "DFlash 2 weights"),
]


def in_both_forms(tmp_path, config, weights="plain", **options):
    # The published drafter has causal layers, which no GGUF file can say.
    config = config | {"is_causal": False}
    forms = (
        write_drafter(tmp_path / "d", config, weights),
        write_as_gguf(tmp_path / "d.gguf", config, weights),
    )
    return [severities(validate(form, **options)) for form in forms]


@pytest.mark.parametrize("name", IN_GGUF_TOO)
def test_a_fault_is_found_in_a_gguf_file_as_in_safetensors(tmp_path, name):
    fault = FAULTS[name]
    for target in (TARGET, None):
        usual, gguf = in_both_forms(tmp_path, fault.config, fault.weights, target=target)
        assert usual.get(fault.code) == gguf.get(fault.code), target
        assert usual.keys() - gguf.keys() <= {"differs-from-published"}, target


@pytest.mark.parametrize(
    ("changes", "code"),
    [({"block_size": 1}, "schema-violation"), ({TAPS: [-1, 16, 31, 46, 61]}, "tap-out-of-range")],
)
def test_a_home_trained_gguf_file_is_no_less_suspect(tmp_path, changes, code):
    assert (
        in_both_forms(tmp_path, changed(changes), use_references=False) == [{code: "warning"}] * 2
    )
