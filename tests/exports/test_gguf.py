import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash_forge.checkpoint.values import encode
from tests.support.checkpoints import write_target
from tests.support.cli import forge
from tests.support.export import DFLASH2, MIXED, SLIDING, reduced_head, write_drafter, write_gguf


@pytest.fixture
def source(tmp_path):
    return tmp_path / "drafter"


@pytest.fixture
def read(export, source, out):
    """Metadata and tensors of the export, as the gguf library reads them."""

    def read(**changes):
        outcome = export(
            source if source.exists() else write_drafter(source, **changes), "llama.cpp"
        )
        assert outcome.status == 0, outcome.stdout
        reader = gguf.GGUFReader(out / "drafter.gguf")
        metadata = {key: field.contents() for key, field in reader.fields.items()}
        return metadata, {tensor.name: tensor for tensor in reader.tensors}

    return read


def floats(tensor):
    return torch.from_numpy(np.array(gguf.dequantize(tensor.data, tensor.tensor_type)))


def test_every_field_arrives(read):
    nested = {"output_multiplier": 0.5, "final_logit_softcapping": 30, "input_embedding_scale": 2}
    metadata, _ = read(
        **{**DFLASH2, "nested": {**DFLASH2["nested"], **nested}},
        **SLIDING,
        partial_rotary_factor=0.5,
        hidden_act="gelu",
        rope_scaling={"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024},
    )
    assert {k.removeprefix("dflash."): v for k, v in metadata.items() if "dflash." in k} == {
        "block_count": 2, "context_length": 4096, "embedding_length": 32, "block_size": 8,
        "feed_forward_length": 48, "attention.head_count": 4, "attention.head_count_kv": 2,
        "attention.key_length": 16, "attention.value_length": 16, "attention.causal": True,
        "attention.layer_norm_rms_epsilon": pytest.approx(1e-5), "attention.sliding_window": 6,
        "attention.sliding_window_pattern": [True, True], "target_layers": [2, 6, 10],
        "rope.freq_base": 50000, "rope.dimension_count": 8, "rope.scaling.type": "yarn",
        "rope.scaling.factor": 4, "rope.scaling.original_context_length": 1024,
        "hidden_activation": "gelu", "conv_kernel_size": 2, "conv_group_size": 8,
        "selector_rank": 8, "selector_top_k": 4, "logit_scale": 0.5,
        "final_logit_softcapping": 30, "embedding_scale": 2,
    }  # fmt: skip
    assert metadata["tokenizer.ggml.mask_token_id"] == 199
    assert len(set(metadata["tokenizer.ggml.tokens"])) == 200


@pytest.mark.parametrize(
    ("changes", "causal"),
    [
        ({}, False),
        (MIXED, False),
        ({**SLIDING, "is_causal": False}, False),
        ({"is_causal": True}, True),
    ],
)
def test_causality_is_always_spelled_out(read, changes, causal):
    assert read(**changes)[0]["dflash.attention.causal"] is causal


def test_what_llama_cpp_does_not_take_from_the_target_is_written(read, target):
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3]}
    write_target(target, architectures=["Gemma4ForCausalLM"], rope_parameters=rope)
    metadata, _ = read()
    assert metadata["dflash.embedding_scale"] == pytest.approx(32**0.5)
    assert metadata["dflash.rope.dimension_sections"] == [8, 0, 0, 0]


def test_the_file_records_its_target_by_hub_id(source, target, out, tmp_path):
    snapshot = tmp_path / "models--org--tiny/snapshots" / ("a" * 40)
    options = ("--target", shutil.copytree(target, snapshot), "--for", "llama.cpp", "-o", out)
    forge("export", write_drafter(source), *options)
    note = gguf.GGUFReader(out / "drafter.gguf").fields["dflash_forge.note"].contents()
    assert json.loads(note)["target"] == "org/tiny"


def test_matrices_keep_their_type_and_norms_widen(read, source):
    _, tensors = read()
    weights = load_file(source / "model.safetensors")
    for theirs, ours, kind in (("fc", "fc", "BF16"), ("enc.output_norm", "hidden_norm", "F32")):
        assert tensors[f"{theirs}.weight"].tensor_type.name == kind
        assert floats(tensors[f"{theirs}.weight"]).equal(weights[f"{ours}.weight"].float())


def test_interleaved_rope_moves_only_the_rotated_dimensions(read, source):
    _, tensors = read(rope_is_neox_style=False, partial_rotary_factor=0.5)
    key = load_file(source / "model.safetensors")["layers.1.self_attn.k_proj.weight"].float()
    order = [0, 2, 4, 6, 1, 3, 5, 7, *range(8, 16)]
    assert floats(tensors["blk.1.attn_k.weight"]).equal(key[order + [16 + row for row in order]])


def test_the_vocabulary_map_holds_ids_there_and_offsets_back(read, export, out):
    _, tensors = read(extra=reduced_head())
    assert tensors["d2t"].data.tolist() == list(range(0, 150, 3))
    assert export(out, "vllm", to=out.with_name("back")).status == 0
    assert load_file(out.with_name("back") / "model.safetensors")["d2t"].equal(
        reduced_head()["d2t"]
    )


def test_a_mask_embedding_becomes_a_row_of_the_table(read, export, source, target):
    write_drafter(source)
    row = torch.linspace(-1, 1, 32)
    torch.save({"mask_token_id": 199, "embedding": row}, source / "mask_embedding.pt")
    assert export(source, "llama.cpp").codes == ["target-weights-missing"]
    table = torch.rand(200, 32).bfloat16()
    save_file({"model.embed_tokens.weight": table}, target / "model.safetensors")
    table[199] = row
    assert floats(read()[1]["token_embd.weight"]).equal(table.float())


def test_the_targets_tokenizer_is_embedded(read, target):
    tokenizer = {
        "model": {"type": "BPE", "vocab": {"a": 0, "é": 1, "[PAD5]": 2}, "merges": [["a", "é"]]},
        "added_tokens": [{"id": 3, "content": "<s>", "special": True}],
        "decoder": {"type": "ByteLevel"},
    }
    (target / "tokenizer.json").write_text(json.dumps(tokenizer))
    metadata = {key.removeprefix("tokenizer.ggml."): value for key, value in read()[0].items()}
    assert metadata["tokens"][:6] == ["a", "é", "[PAD5]", "<s>", "[PAD4]", "[PAD5]_"]
    assert (metadata["token_type"][:5], metadata["merges"]) == ([1, 1, 1, 3, 5], ["a é"])


def test_rounding_to_bf16_is_torchs():
    values = torch.cat([torch.linspace(-3, 3, 5000), 1 + torch.arange(8) / 256])
    assert encode(values.numpy(), "BF16").tolist() == values.bfloat16().view(torch.uint8).tolist()


def test_quantized_tensors_keep_their_bits(export, read, tmp_path):
    """The forks' drafters are published quantized, and only their names have to change."""
    metadata, before = read()
    kind, tensors = gguf.GGMLQuantizationType.Q8_0, {}
    for name, tensor in before.items():
        values = floats(tensor).numpy()
        fits_blocks = values.ndim == 2 and values.shape[1] % 32 == 0
        tensors[name] = (values, kind) if fits_blocks else values
    keys = {k: v for k, v in metadata.items() if k.startswith("dflash.") or "mask_token" in k}
    quantized = write_gguf(tmp_path / "quantized.gguf", tensors, keys)

    assert export(quantized, "llama.cpp", to=tmp_path / "again").status == 0
    given, written = (
        {
            each.name: (each.tensor_type, each.data.tobytes())
            for each in gguf.GGUFReader(path).tensors
        }
        for path in (quantized, tmp_path / "again" / "drafter.gguf")
    )
    assert written == given and written["fc.weight"][0] == kind
    refused = export(quantized, "vllm", to=tmp_path / "folder")
    assert [each["code"] for each in refused.json["findings"]] == ["dtype-unsupported"]
