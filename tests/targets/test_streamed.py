import os
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from torch.utils.flop_counter import FlopCounterMode

from dflash_forge.core.findings import ForgeError
from dflash_forge.measure.generation import Batching
from dflash_forge.targets.facts import NORMED
from dflash_forge.targets.machine import PlacementOptions
from dflash_forge.targets.model import TargetModel
from dflash_forge.targets.streamed import StreamedTarget
from tests.support import targets
from tests.support.cli import refused
from tests.support.formats import target_at
from tests.support.models import DEPTH
from tests.support.targets import FAMILIES, plain_text, random_target, save_target
from tests.support.traces import asking, replies

TEXTS = [[(7 * n * size + n * n) % 90 for n in range(size)] for size in (9, 70, 14, 3)]
# Families whose layers hand more than their states to later ones, or whose logits are rescaled.
OTHERS = {
    "gemma4_text": {
        **targets.SLIDING,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 96,
        "hidden_size_per_layer_input": 8,
        "global_head_dim": 16,
        "final_logit_softcapping": 5.0,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0},
}


def other_family(name):
    config = hf.AutoConfig.for_model(name, **targets.SIZES | OTHERS[name])
    return hf.AutoModelForCausalLM.from_config(config)


def streamed(model, folder, dtype=torch.float32):
    return StreamedTarget(target_at(save_target(model, folder)).weights, torch.device("cpu"), dtype)


@pytest.mark.parametrize("family", [*FAMILIES, *OTHERS])
def test_one_pass_gives_the_ordinary_models_states_and_logits(family, tmp_path, monkeypatch):
    if family in OTHERS:
        monkeypatch.setitem(FAMILIES, family, partial(other_family, family))
    model, states = random_target(family), {}
    target = streamed(model, tmp_path)
    target.run(TEXTS, [*range(DEPTH - 1), NORMED], states.__setitem__)
    assert target.passes == 1
    for index, text in enumerate(TEXTS):
        expected = model(torch.tensor([text]), output_hidden_states=True)
        ours = [*(each[index] for each in states.values()), *target.logits(states[NORMED][index])]
        for one, other in zip(ours, [*expected.hidden_states[1:], expected.logits], strict=True):
            torch.testing.assert_close(one, other[0], atol=1e-4 * other.abs().max(), rtol=0)


@pytest.mark.parametrize("family", [*FAMILIES, *OTHERS])
def test_long_texts_go_in_pieces_and_what_they_share_runs_once(family, tmp_path, monkeypatch):
    if family in OTHERS:
        monkeypatch.setitem(FAMILIES, family, partial(other_family, family))
    for name in ("BATCH_POSITIONS", "EAGER_POSITIONS"):
        monkeypatch.setattr(f"dflash_forge.targets.streamed.{name}", 24)
    trunk = TEXTS[1]
    texts = [trunk, [*trunk[:30], 91, 5, 6], TEXTS[0], trunk[:31], trunk, [*trunk[:2], *[92] * 20]]
    model, states, widths = random_target(family), {}, []
    target = streamed(model, tmp_path)
    inner = next(each for each in target.layers[0].modules() if type(each) is torch.nn.Linear)
    inner.register_forward_pre_hook(lambda _, given: widths.append(given[0].shape[1]))
    target.run(texts, [NORMED], states.__setitem__)
    assert max(widths) == 24 and sum(widths) == 70 + 3 + 9 + 20
    for text, normed in zip(texts, states[NORMED], strict=True):
        expected = model(torch.tensor([text])).logits[0]
        ours = next(target.logits(normed))
        torch.testing.assert_close(ours, expected, atol=1e-4 * expected.abs().max(), rtol=0)


def test_only_one_layer_is_in_memory_and_deeper_ones_are_not_run(tmp_path):
    target, held, ran = streamed(random_target(), tmp_path), set(), set()

    def look(*_):
        weights = (layer.mlp.up_proj.weight for layer in target.layers)
        held.add(sum(isinstance(each, torch.Tensor) and not each.is_meta for each in weights))

    for index, layer in enumerate(target.layers):
        layer.mlp.register_forward_hook(lambda *_, index=index: ran.add(index))
    target.run(TEXTS, [0, 2], lambda *_: None, progress=look)
    assert (held, ran) == ({1}, {0, 1, 2})


def test_padding_is_not_multiplied(tmp_path):
    target, operations = streamed(random_target(), tmp_path), []
    for runs in ([TEXTS], [[text] for text in TEXTS]):
        with FlopCounterMode(display=False) as counter:
            for texts in runs:
                target.run(texts, [0], lambda *_: None)
        operations.append(counter.get_flop_counts()["Global"][torch.ops.aten.mm])
    assert operations[0] == operations[1]


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="the system takes no such advice")
@pytest.mark.parametrize(
    ("memory", "texts", "is_uncached"),
    [(1, TEXTS[:1], True), (1 << 40, TEXTS[:1], False), (1, TEXTS, False)],
    ids=["too large", "fits", "read by two batches"],
)
def test_matrices_that_will_not_be_found_in_the_cache_leave_it(
    memory, texts, is_uncached, tmp_path, monkeypatch
):
    target, spans = streamed(random_target(), tmp_path), set()
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=memory))
    monkeypatch.setattr(os, "posix_fadvise", lambda _, start, size, __: spans.add((start, size)))
    target.run(texts, [0], lambda *_: None)
    first = [each.parts[0] for name, each in target.weights.by_name.items() if ".0." in name]
    assert spans == {(x.offset, x.nbytes) for x in first if len(x.shape) == 2 and is_uncached}


def test_a_target_stored_in_bfloat16_runs_in_float32(tmp_path):
    model, states = random_target().bfloat16(), {}
    target = streamed(model, tmp_path)
    target.run(TEXTS[::2], [NORMED], states.__setitem__)
    wide = hf.AutoModelForCausalLM.from_pretrained(target.weights.name, dtype=torch.float32)
    expected = wide(torch.tensor(TEXTS[:1])).logits[0]
    ours = next(target.logits(states[NORMED][0]))
    torch.testing.assert_close(ours, expected, atol=1e-4 * expected.abs().max().item(), rtol=0)


def test_a_target_that_is_loaded_to_stream_holds_no_matrix(tmp_path):
    model = random_target()
    target = target_at(save_target(model, tmp_path))
    placement = target.planner(PlacementOptions(device="cpu", max_memory=1000)).alone(100)
    with target.load(placement) as loaded:
        logits = loaded.prefill(torch.tensor(TEXTS[:1]), loaded.new_cache())
        matrix = loaded.layers[0].mlp.up_proj.weight
        assert placement.streams and not any(map(torch.is_tensor, (matrix, *vars(matrix).values())))
    torch.testing.assert_close(logits, model(torch.tensor(TEXTS[:1])).logits[:, -1])


def test_a_target_with_several_streams_is_refused_by_both_ways_of_tapping(tmp_path):
    sizes = {"head_dim": 64, "num_key_value_heads": 1, "q_lora_rank": 16, "o_lora_rank": 16}
    sizes |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = hf.AutoConfig.for_model("deepseek_v4", **targets.SIZES | sizes, o_groups=2)
    model = hf.AutoModelForCausalLM.from_config(config)
    target = streamed(model, tmp_path)
    assert not target.has_final_norm
    with refused("target-unsupported"):
        target.run(TEXTS, [0], lambda *_: None)
    with TargetModel(model).capture([0], print), refused("target-unsupported"):
        model(torch.tensor(TEXTS[:1]))


def test_states_that_overflow_name_their_layer(tmp_path):
    model = random_target()
    model.model.layers[1].mlp.down_proj.weight.mul_(3e4)
    with pytest.raises(ForgeError, match="layer 1 are not finite in float16"):
        streamed(model, tmp_path, torch.float16).run(TEXTS, [2], lambda *_: None)


@pytest.mark.parametrize("family", FAMILIES)
def test_padded_prompts_are_answered_together_as_each_is_alone(family, tmp_path):
    model = random_target(family)
    target = streamed(model, tmp_path)
    with target.weights_in_files():
        answered = replies(target, TEXTS, 6, padded=True)
    assert answered == [plain_text(model, text, 6) for text in TEXTS]
    assert target.passes == Batching(10**6, padded=True).passes(asking(TEXTS, 6)) == 6


def test_a_batch_s_last_positions_meet_the_head_in_one_product():
    target = TargetModel(random_target("llama").requires_grad_(False))
    head = target.model.get_output_embeddings().weight
    with torch.profiler.profile(record_shapes=True) as profile:
        target.prefill(torch.ones(3, 5, dtype=torch.long), target.new_cache())
    products = [each for each in profile.events() if each.name in ("aten::mm", "aten::bmm")]
    assert [[3, head.shape[1]], list(head.T.shape)] in [x.input_shapes for x in products]
