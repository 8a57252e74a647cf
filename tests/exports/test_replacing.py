"""An export shares no bytes with its source, and `--force` removes only what an export wrote."""

import json
import os
import shutil
import sys

import pytest

from dflash_forge import export as export_drafter
from dflash_forge.exports.folder import RECORD_NAME
from tests.support.checkpoints import drafter_shapes, write_shards
from tests.support.cli import refused
from tests.support.export import drafter_config, write_drafter

WEIGHTS, MASK = "model.safetensors", "mask_embedding.pt"


@pytest.fixture
def source(tmp_path):
    return write_drafter(tmp_path / "drafter")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def train_in_place(path):
    """Its size and its times stay as they were."""
    before = path.stat()
    with path.open("r+b") as stream:
        stream.seek(-2, os.SEEK_END)
        stream.write(b"\1\2")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_trainer_that_saves_in_place_does_not_change_the_export(export, source, out):
    export(source, "vllm")
    served = contents(out)
    train_in_place(source / WEIGHTS)
    assert contents(out) == served != contents(source)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked to clone")
def test_the_file_system_is_asked_for_a_clone(export, source, out, monkeypatch):
    def clone(destination, request, source_number):
        assert request == 0x40049409  # FICLONE in linux/fs.h
        destination.write(os.pread(source_number, 1 << 20, 0))

    monkeypatch.setattr("fcntl.ioctl", clone)
    assert export(source, "vllm").json["files"][WEIGHTS] == "clone"
    assert contents(out)[WEIGHTS] == contents(source)[WEIGHTS]


@pytest.mark.parametrize("engine", ["vllm", "llama.cpp"])
def test_a_trainers_folder_is_never_overwritten(export, source, tmp_path, engine):
    run = shutil.copytree(source, tmp_path / "run")
    train_in_place(run / WEIGHTS)
    before = contents(run)
    assert export(source, engine, "--force", to=run).codes == ["output-is-input"]
    assert contents(run) == before


@pytest.mark.parametrize("name", [WEIGHTS, "config.json", "README.md"])
def test_a_file_that_changed_since_its_export_stays(export, source, out, name):
    export(source, "vllm", "--card")
    train_in_place(out / name)
    before = contents(out)
    (finding,) = export(source, "llama.cpp", "--force", "--card").json["findings"]
    assert f"{out / name} has changed" in finding["message"]
    assert contents(out) == before


def test_an_edited_card_that_is_not_in_the_way_stays_with_a_warning(export, source, out):
    export(source, "vllm", "--card")
    (out / "README.md").write_text("With my licence.")
    assert "output-kept" in export(source, "vllm", "--force").codes
    assert (out / "README.md").read_text() == "With my licence."


def test_a_file_that_changes_during_the_export_stays(export, source, target, out):
    export(source, "vllm")

    def train(*_):
        train_in_place(out / WEIGHTS)

    with refused("output-is-input"):
        export_drafter(source, out, engine="llama.cpp", target=target, force=True, progress=train)
    assert contents(out)[WEIGHTS].endswith(b"\1\2")


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_mask_embedding_that_is_an_input_stays(export, source, out, is_recorded):
    (source / MASK).write_bytes(b"a trained row")
    export(source, "vllm") if is_recorded else out.mkdir()
    (source / MASK).replace(out / MASK)
    (source / MASK).symlink_to(out / MASK)
    assert export(source, "vllm", "--force").codes == ["output-is-input"]
    assert (source / MASK).read_bytes() == b"a trained row"


def test_nothing_of_the_former_drafter_is_left_and_other_files_stay(export, source, tmp_path, out):
    former = write_shards(tmp_path / "former", drafter_shapes(), 3).parent
    config = drafter_config(block_size=4, auto_map={"AutoModel": "dflash.DFlashDraftModel"})
    (former / "config.json").write_text(json.dumps(config))
    (former / "dflash.py").write_text("raise SystemExit")
    (former / MASK).write_bytes(b"a trained row")
    export(former, "vllm", "--card", to=tmp_path / "first")
    shutil.copytree(tmp_path / "first", out, copy_function=shutil.copy)  # as to another machine
    (out / "notes.txt").write_text("mine")
    assert export(source, "vllm").codes == ["output-exists"]
    assert "output-replaced" in export(source, "vllm", "--force").codes
    assert contents(out).keys() == {"notes.txt", "config.json", WEIGHTS, RECORD_NAME}


@pytest.mark.parametrize(
    ("record", "code"),
    [("[]", "output-is-input"), ('{"version": 2}', "format-too-new")],
)
def test_a_record_that_cannot_be_read_allows_nothing(export, source, out, record, code):
    export(source, "vllm")
    (out / RECORD_NAME).write_text(record)
    before = contents(out)
    assert (export(source, "vllm", "--force").codes, contents(out)) == ([code], before)
