"""Our MTP and EAGLE-3 drafts against those of speculators' own layers."""

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from tests.support.models import HIDDEN, VOCABULARY
from tests.support.stepwise import NEW, add_mtp_head, fit, load_entry, texts_and_features
from tests.support.targets import random_target, save_target

pytestmark = pytest.mark.oracle
ANCHORS = range(6, NEW, 2)


def our_drafts(drafter, text, features):
    def greedy(logits):
        return logits.argmax(-1), None

    return [
        drafter.live().propose(features[:at], text[: at + 1].tolist(), 99, greedy)[0].tolist()
        for at in ANCHORS
    ]


def accepts_some(drafts, text):
    pairs = zip(ANCHORS, drafts, strict=True)
    hits = {draft == text[at + 1 + i].item() for at, each in pairs for i, draft in enumerate(each)}
    return hits == {True, False}


def moe_target():
    dense = random_target("qwen3.5").config.to_dict()
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    kept = {
        key: value for key, value in dense.items() if key not in ("model_type", "intermediate_size")
    }
    torch.manual_seed(0)
    config = hf.Qwen3_5MoeTextConfig(**kept, **sizes, shared_expert_intermediate_size=24)
    return hf.Qwen3_5MoeForCausalLM(config).eval().requires_grad_(False)


@pytest.mark.parametrize("kind", ["dense", "stacked experts", "single experts"])
def test_mtp_drafts_are_speculators(kind, tmp_path):
    from speculators.convert.mtp.converter import MTP_EXACT_REMAP, MTP_PREFIX_REMAP
    from speculators.models.mtp.model_definitions import mtp_model_classes

    model = random_target("qwen3.5") if kind == "dense" else moe_target()
    stacked = add_mtp_head(model, save_target(model, tmp_path / "a"))
    folder = add_mtp_head(
        model, save_target(model, tmp_path / "b"), stacked=kind != "single experts"
    )
    drafter = load_entry("mtp", folder, model)
    texts, features = texts_and_features(model, drafter)
    weights = {
        n: t for n, t in load_file(stacked / "model.safetensors").items() if n.startswith("mtp.")
    }
    if kind == "dense":
        weights = {f"mtp.{n}": t for n, t in fit(drafter, texts, features, 3).state_dict().items()}

    def renamed(name):
        prefixed = (
            new + name.removeprefix(old) for old, new in MTP_PREFIX_REMAP if name.startswith(old)
        )
        return (MTP_EXACT_REMAP.get(name) or next(prefixed)).removeprefix("mtp_layers.0.")

    layer = mtp_model_classes[model.config.model_type].first_layer_class(model.config).eval()
    layer.load_state_dict({renamed(name): value for name, value in weights.items()})
    theirs = []
    for at in ANCHORS:
        hidden, tokens = features[:1, :at], texts[:1, 1 : at + 1]
        for _ in range(3):  # with no cache: every step runs over the whole text
            rotation = model.model.rotary_emb(hidden, torch.arange(hidden.shape[1])[None, None])
            last = layer(hidden, model.model.embed_tokens(tokens), position_embeddings=rotation)[
                :, -1:
            ]
            hidden, tokens = (
                torch.cat([hidden, last], 1),
                torch.cat([tokens, model.lm_head(last).argmax(-1)], 1),
            )
        theirs.append(tokens[0, at:].tolist())
    assert our_drafts(drafter, texts[0], features[0]) == theirs
    assert kind != "dense" or accepts_some(theirs, texts[0])


@pytest.mark.parametrize(
    ("layers", "switches"),
    [
        (hf.LlamaConfig, {"norm_before_residual": False}),
        (hf.Qwen3Config, {"norm_before_residual": True, "norm_before_fc": True}),
        (hf.LlamaConfig, {"norm_before_residual": True, "fc_norm": True, "norm_output": True}),
    ],
)
def test_eagle3_drafts_are_speculators(layers, switches, tmp_path):
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

    model = random_target()
    sizes = {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "intermediate_size": 48,
    }
    inner = layers(
        hidden_size=HIDDEN,
        vocab_size=VOCABULARY,
        num_hidden_layers=1,
        **sizes,
        attn_implementation="eager",
    )
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=inner,
        draft_vocab_size=VOCABULARY,
        eagle_aux_hidden_state_layer_ids=[1, 2, 3],
        **switches,
    )
    twin = Eagle3DraftModel(config).eval().requires_grad_(False)
    for name, parameter in twin.named_parameters():
        parameter.copy_(0.2 * torch.randn_like(parameter) + ("norm" in name))
    twin.save_pretrained(tmp_path / "drafter")
    drafter = load_entry(tmp_path / "drafter", save_target(model, tmp_path / "target"), model)
    texts, features = texts_and_features(model, drafter)
    assert not twin.load_state_dict(
        fit(drafter, texts, features, 3).state_dict(), strict=False
    ).unexpected_keys
    ours = our_drafts(drafter, texts[0], features[0])
    assert accepts_some(ours, texts[0])
    for at, drafts in zip(ANCHORS, ours, strict=True):
        # Its forward pass is teacher-forced, so it is given a text that continues with our drafts.
        tokens = torch.tensor([texts[0, 1 : at + 1].tolist() + drafts])
        with torch.compiler.set_stance("force_eager"):
            steps = twin(features[:1, : at + 3], tokens, torch.zeros_like(tokens), ttt_steps=3)
        assert [int(step[0, at - 1]) for step in steps] == drafts
