import pytest
import torch
from safetensors.torch import save_file

from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.core.findings import ForgeError
from dflash_forge.drafters.loader import load_draft_model, mask_file_token
from dflash_forge.drafters.reading import Reading
from dflash_forge.targets.load import load_target
from dflash_forge.targets.target import Target
from tests.support.models import DFLASH2, HIDDEN, SPEC, VOCABULARY, random_drafter
from tests.support.targets import FAMILIES, random_target, save_drafter, save_target


def load(folder, spec=SPEC):
    return load_draft_model(
        Reading(open_checkpoint(folder), spec), lambda: torch.zeros(2, VOCABULARY, HIDDEN)
    )


def refused(folder, spec=SPEC):
    with pytest.raises(ForgeError) as refusal:
        load(folder, spec)
    return refusal.value.finding.code


@pytest.mark.parametrize("changes", [{}, DFLASH2, {"attention_bias": True}])
def test_every_weight_arrives(changes, tmp_path):
    drafter = random_drafter(**changes)
    weights = {f"model.{name}": value.bfloat16() for name, value in drafter.state_dict().items()}
    save_file(weights, tmp_path / "model.safetensors")
    loaded = load(tmp_path, drafter.config).state_dict()
    torch.testing.assert_close(loaded, drafter.bfloat16().float().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"num_hidden_layers": 3, "layer_types": ("full_attention",) * 3}, "tensor-missing"),
        ({"attention_bias": True}, "tensor-missing"),
        ({"num_hidden_layers": 1, "layer_types": ("full_attention",)}, "tensor-unknown"),
        ({"target_layer_ids": (0, 1, 2)}, "tensor-contradiction"),
    ],
)
def test_nothing_is_made_up_or_left_out(changes, code, tmp_path):
    assert refused(save_drafter(random_drafter(), tmp_path), SPEC.replace(**changes)) == code


def test_own_tables_win_and_d2t_holds_offsets(tmp_path):
    embedding, head = torch.randn(VOCABULARY, HIDDEN), torch.eye(3, HIDDEN)
    own = {"embed_tokens.weight": embedding, "lm_head.weight": head, "d2t": torch.tensor([4, 9, 9])}
    drafter = load(save_drafter(random_drafter(), tmp_path, **own))
    assert torch.equal(drafter.blocks(torch.tensor([[7]]))[0, 0, :2], embedding[[7, 5]])
    assert drafter.target_ids(drafter.logits(head).argmax(-1)).tolist() == [4, 10, 11]
    own["d2t"] = torch.tensor([0, 0, VOCABULARY])
    assert refused(save_drafter(random_drafter(), tmp_path, **own)) == "tensor-contradiction"


def test_a_separate_mask_embedding_replaces_the_row(tmp_path):
    row, path = torch.randn(HIDDEN), save_drafter(random_drafter(), tmp_path) / "mask_embedding.pt"
    for saved in ({"mask_token_id": 5, "embedding": row[None]}, row):
        torch.save(saved, path)
        drafter = load(tmp_path)
        assert torch.equal(drafter.blocks(torch.tensor([[7]]))[0, 0, 1:], row.expand(5, -1))
    for saved in ({"mask_token_id": 6, "embedding": row}, row[:3], {"embedding": tmp_path}):
        torch.save(saved, path)
        assert refused(tmp_path) == "mask-embedding-invalid"
    torch.save({"mask_token_id": torch.tensor(6), "embedding": row}, path)
    assert mask_file_token(open_checkpoint(tmp_path)) == 6


@pytest.mark.parametrize(
    ("name", "scale"),
    [
        ("weight_scale", torch.tensor(0.5)),
        ("weight_scale", torch.rand(160, 1)),
        ("weight_scale_inv", torch.tensor([[0.5], [4.0]])),
    ],
)
def test_fp8_scales_are_applied(name, scale, tmp_path):
    drafter, layer = random_drafter(intermediate_size=160), "layers.0.mlp.up_proj"
    stored = torch.randn(160, HIDDEN).to(torch.float8_e4m3fn)
    save_drafter(drafter, tmp_path, **{f"{layer}.weight": stored, f"{layer}.{name}": scale})
    by_row = torch.tensor([[0.5]] * 128 + [[4.0]] * 32) if name.endswith("inv") else scale
    loaded = load(tmp_path, drafter.config).get_submodule(layer).weight
    assert torch.equal(loaded, stored.float() * by_row)


@pytest.mark.parametrize(
    ("rows", "block", "is_stated"),
    [(96, 64, False), (160, 64, False), (160, 32, False), (320, 256, False), (192, 96, True)],
)
def test_fp8_blocks_of_any_size_may_end_in_a_partial_one(rows, block, is_stated, tmp_path):
    drafter, layer = random_drafter(intermediate_size=rows), "layers.0.mlp.up_proj"
    stored = torch.randn(rows, HIDDEN).to(torch.float8_e4m3fn)
    scale = torch.rand(-(-rows // block), 1)
    tensors = {f"{layer}.weight": stored, f"{layer}.weight_scale_inv": scale}
    stated = {"quant_method": "fp8", "weight_block_size": [block, block]} if is_stated else None
    config = drafter.config.replace(quantization_config=stated)
    loaded = load(save_drafter(drafter, tmp_path, **tensors), config).get_submodule(layer).weight
    assert torch.equal(loaded, stored.float() * scale.repeat_interleave(block, 0)[:rows])


def test_fp8_scales_that_fit_no_block_are_refused(tmp_path):
    drafter, layer = random_drafter(intermediate_size=160), "layers.0.mlp.up_proj"
    stored = torch.randn(160, HIDDEN).to(torch.float8_e4m3fn)
    tensors = {f"{layer}.weight": stored, f"{layer}.weight_scale_inv": torch.ones(6, 1)}
    folder = save_drafter(drafter, tmp_path, **tensors)
    assert refused(folder, drafter.config) == "dtype-unsupported"


def files_of(model, folder, **options):
    return Target(load_target(save_target(model, folder, **options)))


@pytest.mark.parametrize("family", FAMILIES)
def test_embedding_and_head_are_read_without_the_model(family, tmp_path):
    model = random_target(family)
    embedding, head = files_of(model, tmp_path, max_shard_size="50KB").tables()
    assert torch.equal(embedding, model.get_input_embeddings().weight)
    assert torch.equal(head, model.get_output_embeddings().weight)


def test_the_fingerprint_survives_copying_but_not_fine_tuning(tmp_path):
    model = random_target().bfloat16()
    original = files_of(model, tmp_path / "a").fingerprint
    assert files_of(model.float(), tmp_path / "b", max_shard_size="50KB").fingerprint == original
    model.model.layers[2].self_attn.v_proj.weight.mul_(1.01)
    assert files_of(model, tmp_path / "c").fingerprint != original
