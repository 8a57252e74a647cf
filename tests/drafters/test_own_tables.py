import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash_forge import export, infer_config, validate
from dflash_forge.checkpoint import values
from dflash_forge.checkpoint.open import open_checkpoint
from tests.support.checkpoints import drafter_shapes, write_target

EMBEDDING, HEAD = torch.randn((2, 200, 32), generator=torch.Generator().manual_seed(0)).unbind()
BACKBONE = {name: torch.ones(shape).bfloat16() for name, shape in drafter_shapes().items()}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(values, "PIECE_ELEMENTS", 32 * 48)


def pair(folder, embedding=EMBEDDING, head=HEAD, target_head=HEAD, **target_config):
    """The target is float32, so the drafter's copies are rounded."""
    target = write_target(folder / "target", **target_config)
    tables = {"model.embed_tokens.weight": EMBEDDING.clone()}
    tables |= {} if target_head is None else {"lm_head.weight": target_head.clone()}
    save_file(tables, target / "model.safetensors")
    own = {"embed_tokens.weight": embedding.bfloat16(), "lm_head.weight": head.bfloat16()}
    (drafter := folder / "drafter").mkdir()
    save_file(BACKBONE | own, drafter / "model.safetensors")
    infer_config(drafter, target, overrides={"mask_token_id": 5}, write=True)
    return drafter


def messages(report, code):
    return " ".join(found.message for found in report.findings if found.code == code)


@pytest.mark.parametrize("engine", ["vllm", "sglang", "z-lab", "speculators"])
def test_copies_are_named_and_left_out(tmp_path, engine):
    drafter = pair(tmp_path)
    checked = validate(drafter, engine=engine)
    assert messages(checked, "table-copied").count("is a copy") == 2
    assert not messages(checked, "engine-will-ignore") + messages(checked, "own-embedding")
    report = export(drafter, tmp_path / "out", engine=engine)
    assert "25,600 bytes" in messages(report, "table-copied")
    assert load_file(tmp_path / "out" / "model.safetensors").keys() == BACKBONE.keys()
    assert not report.config.get("has_own_lm_head")
    assert validate(tmp_path / "out", engine=engine).ok


def test_one_trained_row_keeps_the_table_and_is_flagged_where_it_is_ignored(tmp_path):
    trained = EMBEDDING.clone()
    trained[199, 31] += 1
    drafter = pair(tmp_path, embedding=trained)
    report = export(drafter, tmp_path / "sglang", engine="sglang")
    assert "row 199 alone" in messages(report, "table-trained")
    assert "embed_tokens, which differs" in messages(report, "engine-will-ignore")
    exported = load_file(tmp_path / "sglang" / "model.safetensors")
    assert exported.keys() == {*BACKBONE, "embed_tokens.weight"}
    assert torch.equal(exported["embed_tokens.weight"], trained.bfloat16())
    assert not messages(export(drafter, tmp_path / "vllm", engine="vllm"), "engine-will-ignore")


def test_a_tied_targets_head_is_its_embedding(tmp_path):
    drafter = pair(tmp_path, head=EMBEDDING, target_head=None, tie_word_embeddings=True)
    export(drafter, tmp_path / "out", engine="vllm")
    assert open_checkpoint(tmp_path / "out").tensors.keys() == BACKBONE.keys()


@pytest.mark.parametrize("head", [None, HEAD.to(torch.float8_e4m3fn)])
def test_a_head_that_cannot_be_compared_is_kept_and_called_neither(tmp_path, head):
    drafter = pair(tmp_path, head=EMBEDDING, target_head=head, tie_word_embeddings=False)
    report = export(drafter, tmp_path / "out", engine="z-lab")
    assert "lm_head" in messages(report, "table-not-compared")
    assert "lm_head, which may differ" in messages(report, "engine-will-ignore")
    assert open_checkpoint(tmp_path / "out").tensors.keys() == {*BACKBONE, "lm_head.weight"}


def test_a_key_that_announces_a_table_goes_with_it(tmp_path):
    config = pair(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"has_embed_tokens": True}))
    assert "has_embed_tokens" not in export(config.parent, tmp_path / "out", engine="sglang").config
