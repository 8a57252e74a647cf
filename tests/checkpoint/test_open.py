import json
import os
import pickle
import struct

import pytest

from dflash_forge import inspect
from dflash_forge.core import limits
from tests.support.checkpoints import (
    drafter_shapes,
    header_of,
    write_header,
    write_shards,
    write_sparse,
)
from tests.support.cli import forge, refusal


def test_the_rebuilt_header_has_the_published_size(qwen36_weights):
    report = inspect(qwen36_weights)
    assert (report.tensor_count, report.size_bytes) == (58, 3_460_432_504)


def test_every_way_to_name_shards_gives_one_answer(tmp_path):
    index = write_shards(tmp_path, drafter_shapes(), 3)
    one_shard = tmp_path / "model-00002-of-00003.safetensors"
    whole = inspect(write_sparse(tmp_path / "other/model.safetensors", drafter_shapes())).geometry
    assert [inspect(source).geometry for source in (index, tmp_path, one_shard)] == [whole] * 3
    index.unlink()
    assert [inspect(source).geometry for source in (tmp_path, one_shard)] == [whole] * 2


@pytest.mark.parametrize(
    "prefix", ["model.", "module.", "module.model.", "_orig_mod.", "draft_model.", "my.net."]
)
def test_prefixes_are_normalised(tmp_path, prefix):
    shapes = {prefix + name: shape for name, shape in drafter_shapes().items()}
    report = inspect(write_sparse(tmp_path / "d.safetensors", shapes), tensors=True)
    assert report.tensors.keys() == drafter_shapes().keys()


def test_a_header_whose_length_looks_like_a_pickle(tmp_path):
    header, payload = header_of({"a": (2,)})
    raw = json.dumps(header).encode().ljust(0x0280)
    (tmp_path / "d.safetensors").write_bytes(struct.pack("<Q", len(raw)) + raw + bytes(payload))
    assert inspect(tmp_path / "d.safetensors").tensor_count == 1


def test_a_truncated_download_counts_the_missing_bytes(qwen36_weights):
    os.truncate(qwen36_weights, 3_000_000_000)
    finding = refusal("inspect", qwen36_weights)
    assert finding["code"] == "checkpoint-truncated"
    assert "460,432,504 of its 3,460,432,504 bytes" in finding["message"]


def framed(raw):
    return struct.pack("<Q", len(raw)) + raw


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (b"", "file-empty"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n",
            "file-lfs-pointer",
        ),
        (b"\n<!DOCTYPE html><html>401</html>", "file-html"),
        (pickle.dumps({"fc.weight": 1}), "checkpoint-pickle"),
        (b"Invalid username or password.", "checkpoint-unrecognised"),
        (b"\x10\0\0", "checkpoint-truncated"),
        (struct.pack("<Q", 5000) + b'{"fc', "checkpoint-truncated"),
        (struct.pack("<Q", 100_000_001) + b'{"a":', "limit-exceeded"),
        (framed(b'{"a":'), "checkpoint-malformed"),
        (framed(b'{"a":' + b"[" * 100_000), "checkpoint-malformed"),
        (framed(b'{"\xff":1}'), "checkpoint-malformed"),
        (framed(b'{"__metadata__":{"a":1}}'), "checkpoint-malformed"),
        (framed(b"{}") + b"stray", "checkpoint-malformed"),
        (framed(b'{"a":[' + b"[]," * limits.JSON_VALUES + b"0]}"), "limit-exceeded"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_not_checkpoints(tmp_path, content, code):
    path = tmp_path / "model.safetensors"
    path.write_bytes(content)
    finding = refusal("inspect", path)
    assert finding["code"] == code
    assert str(path) in finding["message"]
    assert finding["fix"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data_offsets": [4, 12]}, "a and b overlap"),
        ({"data_offsets": [12, 20]}, "gap before tensor b"),
        ({"shape": [5]}, "does not fit its shape"),
        ({"shape": [-4]}, "no usable dtype"),
        ({"shape": [4.0]}, "no usable dtype"),
        ({"dtype": "Q4"}, "unknown dtype Q4"),
    ],
)
def test_malformed_entries(tmp_path, change, cause):
    header, payload = header_of({"a": (4,), "b": (4,)})
    header["b"].update(change)
    path = write_header(tmp_path / "d.safetensors", header, payload)
    assert cause in refusal("inspect", path)["message"]


def test_too_many_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "TENSORS", 20)
    single = write_sparse(tmp_path / "d.safetensors", drafter_shapes())
    for source in (single, write_shards(tmp_path / "s", drafter_shapes(), 3)):
        assert refusal("inspect", source)["code"] == "limit-exceeded"


def test_shards_may_be_counted_from_zero(tmp_path):
    write_shards(tmp_path, drafter_shapes(), 3).unlink()
    (tmp_path / "model-00001-of-00003.safetensors").rename(tmp_path / "first")
    assert refusal("inspect", tmp_path)["code"] == "shard-missing"
    write_sparse(tmp_path / "model-00001-of-00003.safetensors", {})
    (tmp_path / "first").rename(tmp_path / "model-00000-of-00003.safetensors")
    assert inspect(tmp_path).tensor_count == len(drafter_shapes())


def test_an_index_is_checked_against_its_shards(tmp_path):
    write_shards(tmp_path, drafter_shapes(), 3)
    write_sparse(tmp_path / "model-00002-of-00003.safetensors", {"other": (2,)})
    assert refusal("inspect", tmp_path)["code"] == "index-invalid"


def test_a_missing_shard_is_named(tmp_path):
    write_shards(tmp_path, drafter_shapes(), 3)
    (tmp_path / "model-00003-of-00003.safetensors").unlink()
    finding = refusal("inspect", tmp_path)
    assert finding["code"] == "shard-missing"
    assert "model-00003-of-00003.safetensors" in finding["message"]


@pytest.mark.parametrize("shard", ["../d.safetensors", "/d.safetensors", "..\\d", "C:d", "", "a\0"])
def test_an_index_cannot_leave_its_folder(tmp_path, shard):
    write_sparse(tmp_path / "d.safetensors", drafter_shapes())
    index = tmp_path / "in/model.safetensors.index.json"
    index.parent.mkdir()
    index.write_text(json.dumps({"weight_map": dict.fromkeys(drafter_shapes(), shard)}))
    assert refusal("inspect", index)["code"] == "index-invalid"


def test_folders_and_paths_that_hold_no_single_checkpoint(tmp_path):
    assert refusal("inspect", tmp_path)["code"] == "checkpoint-not-found"
    assert refusal("inspect", tmp_path / "typo.safetensors")["code"] == "file-not-found"
    assert refusal("inspect", "runs/typo.safetensors")["code"] == "file-not-found"
    os.mkfifo(tmp_path / "pipe")
    assert refusal("inspect", tmp_path / "pipe")["code"] == "file-unreadable"
    for name in ("a", "b"):
        write_sparse(tmp_path / f"{name}.safetensors", drafter_shapes())
    assert refusal("inspect", tmp_path)["code"] == "checkpoint-ambiguous"
    (tmp_path / "model.safetensors").symlink_to("../blobs/gone")
    assert "../blobs/gone" in refusal("inspect", tmp_path)["message"]


def test_a_cache_snapshot_gets_its_config_without_touching_a_blob(tmp_path, qwen36_weights):
    blob = tmp_path / "blob"
    blob.write_text("shared")
    snapshot = tmp_path / "snapshots/abc"
    snapshot.mkdir(parents=True)
    (snapshot / "model.safetensors").symlink_to(qwen36_weights)
    (snapshot / "config.json").symlink_to(blob)
    assert forge("infer-config", snapshot, "--target", "Qwen/Qwen3.6-27B", "--force").status == 0
    assert json.loads((snapshot / "config.json").read_text())["head_dim"] == 128
    assert blob.read_text() == "shared"
