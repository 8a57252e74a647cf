"""No command that writes can cost the user a file."""

import errno
import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import dflash_forge
from dflash_forge.core.writing import FileKind, Output
from tests.support.checkpoints import QWEN36_27B, drafter_shapes, write_shards, write_sparse
from tests.support.cli import forge, refusal, refused
from tests.support.validate import TARGET, changed, write_config, write_drafter

ENGINES = ("vllm", "sglang", "z-lab", "speculators", "llama.cpp")
RECORDED = changed({"dflash_forge": {"version": 1, "target": TARGET, "assumed": []}})
TARGET_CONFIG = {"model_type": "qwen3", "hidden_size": 5120, "num_hidden_layers": 64}
TARGET_SHAPES = {"model.embed_tokens.weight": (8, 4), "model.layers.0.mlp.up_proj.weight": (4, 4)}


def snapshot(folder):
    return {path: (path.lstat().st_ino, path.lstat().st_mtime_ns) for path in folder.iterdir()}


@pytest.fixture
def drafter(tmp_path):
    return write_drafter(tmp_path / "drafter", RECORDED)


@pytest.fixture(params=["sharded", "single"])
def model(request, tmp_path):
    """A user's copy of the target, which the drafter knows only by its hub id."""
    folder = tmp_path / "model"
    write_config(folder / "config.json", TARGET_CONFIG)
    if request.param == "sharded":
        write_shards(folder, TARGET_SHAPES, 2)
    else:
        write_sparse(folder / "model.safetensors", TARGET_SHAPES)
    (folder / "prompts.txt").write_text("Hello")
    return folder


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("force", [(), ("--force",)])
def test_export_spares_a_copy_of_the_target(drafter, model, engine, force):
    before = snapshot(model)
    finding = refusal("export", drafter, "--for", engine, "-o", model, *force)
    assert "is not shown to be a drafter's" in finding["message"]
    assert "--force" not in finding["fix"]
    assert snapshot(model) == before


def test_infer_config_spares_the_config_of_the_model_around_the_drafter(model):
    weights = write_sparse(model / "drafter.safetensors", drafter_shapes(**QWEN36_27B))
    before = snapshot(model)
    assert "config.json" in refusal("infer-config", weights, "-t", TARGET, "--force")["message"]
    assert snapshot(model) == before


@pytest.mark.parametrize(
    "command",
    [
        ("infer-config", "DRAFTER", "--target", TARGET, "-o"),
        ("recover", "DRAFTER", "-o"),
        ("recover", "DRAFTER", "--save-trace"),
        ("recover", "DRAFTER", "--report"),
        ("smoke", "DRAFTER", "--save-trace"),
        ("smoke", "DRAFTER", "--report"),
        ("probe", "http://127.0.0.1:9", "--report"),
    ],
    ids=" ".join,
)
def test_force_replaces_no_file_of_another_kind(drafter, model, command):
    before, words = snapshot(model), [drafter if word == "DRAFTER" else word for word in command]
    for path in before:
        assert refusal(*words, path, "--force")["code"] == "output-is-input"
    assert snapshot(model) == before


def test_a_report_never_replaces_the_runs_own_input(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(dflash_forge.markdown_report("probe", {}))
    arguments = ("probe", "http://127.0.0.1:9", "--prompts", page, "--report", page, "--force")
    assert refusal(*arguments)["code"] == "output-is-input"


def test_the_targets_gguf_is_spared_under_the_drafters_name(drafter, tmp_path):
    gguf = tmp_path / "out" / "drafter.gguf"
    arguments = ("--for", "llama.cpp", "-o", gguf.parent, "--target-gguf", gguf, "--force")
    assert refusal("export", drafter, *arguments)["code"] == "output-is-input"


@pytest.mark.parametrize("old", [json.dumps(TARGET_CONFIG), json.dumps(RECORDED), "{damaged"])
def test_a_replaced_config_is_named_and_kept(drafter, old):
    (drafter / "config.json").write_text(old)
    findings = forge("infer-config", drafter, "-t", TARGET, "--force", "--json").json["findings"]
    (message,) = [each["message"] for each in findings if each["code"] == "output-replaced"]
    assert str(drafter / "config.json.bak") in message
    assert (drafter / "config.json.bak").read_text() == old


def test_a_repair_keeps_the_owner_and_the_mode(tmp_path):
    config = write_drafter(tmp_path, changed({"head_dim": 160})) / "config.json"
    config.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(config, 1234, 4321)
    before = config.stat()
    backup = Path(dflash_forge.validate(config, fix=True).backup)
    for after in (config.stat(), backup.stat()):
        assert (after.st_uid, after.st_gid) == (before.st_uid, before.st_gid)
        assert stat.S_IMODE(after.st_mode) == 0o640


@pytest.fixture
def slow_export(tmp_path):
    """Prefixed tensors are written anew, which reports progress."""
    shapes = {f"model.{name}": shape for name, shape in drafter_shapes().items()}
    weights = write_sparse(tmp_path / "small" / "model.safetensors", shapes)
    config = {"hidden_size": 32, "num_hidden_layers": 12, "vocab_size": 200}
    return weights, write_config(tmp_path / "target" / "config.json", config)


@pytest.mark.parametrize("existing", [False, True])
def test_a_file_that_appears_during_an_export_stays(slow_export, tmp_path, existing):
    (weights, target), out = slow_export, tmp_path / "out"
    if existing:
        out.mkdir()

    def appear(*_):
        write_config(out / "config.json", RECORDED)

    with refused("output-exists"):
        dflash_forge.export(weights, out, engine="vllm", target=target, progress=appear)
    assert [json.loads(path.read_text()) for path in out.iterdir()] == [RECORDED]


@pytest.mark.slow
@pytest.mark.parametrize(("number", "leftovers"), [(signal.SIGTERM, 0), (signal.SIGKILL, 1)])
def test_a_killed_export_does_not_block_the_retry(slow_export, tmp_path, number, leftovers):
    (weights, target), out = slow_export, tmp_path / "out"
    out.mkdir()
    script = (
        "import dflash_forge, os, sys; dflash_forge.export(*sys.argv[1:3], engine='vllm', "
        f"target=sys.argv[3], progress=lambda *_: os.kill(os.getpid(), {int(number)}))"
    )
    assert subprocess.run([sys.executable, "-c", script, weights, out, target]).returncode
    assert len(list(out.iterdir())) == leftovers
    report = dflash_forge.export(weights, out, engine="vllm", target=target)
    assert [each.code for each in report.findings].count("partial-output") == leftovers


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, number):
    path = tmp_path / "config.json"
    path.write_text("old")

    def fail(self, *_, **__):
        self.write_bytes(b"half")
        raise OSError(number, "refused")

    monkeypatch.setattr(Path, "write_text", fail)
    with refused("output-unwritable"):
        Output(path, FileKind("text", lambda _: True), force=True).write_text("new")
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("config.json", "old")]
