import pytest
import torch
from transformers import DynamicCache
from transformers.models.glm import modeling_glm
from transformers.models.gpt_neox import modeling_gpt_neox

from dflash_forge.core.findings import ForgeError
from dflash_forge.drafters.model import RotaryEmbedding
from tests.support.models import DFLASH2, HIDDEN, SPEC, VOCABULARY, random_drafter, zlab_twin

MIXED = {"layer_types": ("sliding_attention", "full_attention"), "sliding_window": 4}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
KINDS = {
    "full": {},
    "causal": {"is_causal": True},
    "sliding": MIXED,
    "sliding both ways": {**MIXED, "is_causal": False},
    "yarn": {"rope_scaling": YARN},
    "biases": {"attention_bias": True, "hidden_act": "gelu"},
    "scaled logits": {"output_multiplier": 0.5, "final_logit_softcapping": 2.0},
    "dflash2": DFLASH2,
    "dflash2 sliding": {**DFLASH2, **MIXED},
}
ANCHORS = torch.tensor([[1, 2, 9, 19], [20, 3, 3, 11]])


def inputs():
    torch.manual_seed(2)
    return torch.randn(2, 20, 2 * HIDDEN), torch.randint(VOCABULARY, ANCHORS.shape)


def draft_logits(drafter):
    features, tokens = inputs()
    context = drafter.context(drafter.fc(features))
    return drafter.logits(drafter(context, drafter.blocks(tokens), ANCHORS))


@pytest.mark.parametrize("kind", KINDS)
def test_logits_match_zlab(kind):
    pytest.importorskip("dflash")
    drafter = random_drafter(**KINDS[kind])
    features, tokens = inputs()
    ours, twin = draft_logits(drafter), zlab_twin(drafter)
    for row, column in torch.ones_like(ANCHORS).nonzero():
        anchor = ANCHORS[row, column]
        block = torch.tensor([[tokens[row, column]] + [5] * 5])
        hidden = twin(
            position_ids=torch.arange(anchor + 6)[None],
            noise_embedding=drafter.embedding[block],
            target_hidden=features[None, row, :anchor],
        )
        theirs = twin.compute_logits(hidden[0, 1:], lambda x: x @ drafter.head.T)
        torch.testing.assert_close(ours[row, column], theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["sliding", "yarn", "dflash2"])
def test_a_cache_gives_the_same_blocks(kind):
    drafter = random_drafter(**KINDS[kind])
    features, tokens = inputs()
    expected, cache, seen = draft_logits(drafter), DynamicCache(), 0
    for column, anchor in enumerate(ANCHORS[0]):
        context = drafter.context(drafter.fc(features[:1, seen:anchor]), cache)
        hidden = drafter(context, drafter.blocks(tokens[:1, column, None]), anchor.view(1, 1))
        torch.testing.assert_close(
            drafter.logits(hidden)[0, 0], expected[0, column], atol=1e-4, rtol=1e-4
        )
        seen = anchor


def test_anchors_beyond_one_pass_give_the_same_blocks():
    drafter = random_drafter(**MIXED)
    features, tokens = inputs()
    context = drafter.context(drafter.fc(features))
    hidden = drafter(context, drafter.blocks(tokens.repeat(1, 30)), ANCHORS.repeat(1, 30))
    expected = draft_logits(drafter).repeat(1, 30, 1, 1)
    torch.testing.assert_close(drafter.logits(hidden), expected, atol=1e-4, rtol=1e-4)


def test_another_config_on_shared_weights_equals_building_anew():
    changes = {**MIXED, "rope_theta": 1e6, "block_size": 3, "mask_token_id": 9, "rms_norm_eps": 0.1}
    first = random_drafter()
    drafter = first.with_config(first.config.replace(**changes))
    assert drafter.fc.weight.data_ptr() == first.fc.weight.data_ptr()
    assert torch.equal(draft_logits(first), draft_logits(random_drafter()))
    assert torch.equal(draft_logits(drafter), draft_logits(random_drafter(**changes)))


@pytest.mark.parametrize("interleaved", [False, True])
def test_partial_and_interleaved_rope_give_transformers_scores(interleaved):
    spec = SPEC.replace(partial_rotary_factor=0.5, rope_is_neox_style=not interleaved)
    queries, keys = torch.randn(2, 1, 1, 9, 16)
    rotate = RotaryEmbedding(spec).at(torch.arange(9)[None], queries)
    angles = (torch.arange(9)[:, None] / 500 ** (torch.arange(4) / 4)).repeat(1, 1, 2)
    family = modeling_glm if interleaved else modeling_gpt_neox
    q, k = family.apply_rotary_pos_emb(queries, keys, angles.cos(), angles.sin())
    torch.testing.assert_close(rotate(queries) @ rotate(keys).mT, q @ k.mT)


def test_scales_equal_scaled_weights():
    scaled, plain = (
        random_drafter(attention_value_scale=0.5, input_embedding_scale=4.0),
        random_drafter(),
    )
    plain.embedding *= 4
    for layer in plain.layers:
        layer.self_attn.v_proj.weight *= 0.5
    torch.testing.assert_close(draft_logits(scaled), draft_logits(plain))


def test_gradients_reach_the_mask_and_only_the_past():
    drafter = random_drafter()
    features, tokens = inputs()
    mask, features = torch.randn(HIDDEN, requires_grad=True), features.requires_grad_()
    hidden = drafter(drafter.context(drafter.fc(features)), drafter.blocks(tokens, mask), ANCHORS)
    hidden[0, 2].sum().backward()
    assert mask.grad.abs().sum() > 0
    assert features.grad[0].any(-1).tolist() == [True] * 9 + [False] * 11


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_theta": None},
        {"hidden_act": "nope"},
        {"rope_scaling": {"rope_type": "nope"}},
        {"layer_types": ("sliding_attention",) * 2},
    ],
)
def test_a_config_that_cannot_run_is_refused(changes):
    with pytest.raises(ForgeError):
        random_drafter(**changes)
