"""Exports, loaded by the engines' own code."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch

from dflash_forge import export
from dflash_forge.checkpoint.open import local_copy, open_checkpoint
from dflash_forge.config.gguf import read_gguf_config
from dflash_forge.drafters.drafter import require_config
from dflash_forge.drafters.loader import load_draft_model
from dflash_forge.drafters.registry import TABLE
from dflash_forge.rules.case import Case
from tests.support.export import DFLASH2, MIXED, SLIDING, YARN, reduced_head, write_drafter

pytestmark = pytest.mark.oracle

# Longer than any context here: speculators counts a window from the anchor, z-lab from each query.
WIDE = {"sliding_window": 64}
DRAFTERS = {
    "plain": {},
    "sliding": {**SLIDING, **WIDE},
    "bidirectional sliding": {**SLIDING, **WIDE, "is_causal": False},
    "mixed": {**MIXED, **WIDE},
    "yarn": YARN,
    "dflash2": DFLASH2,
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    from transformers import Qwen3Config, Qwen3ForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 12, "vocab_size": 200}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    model = Qwen3ForCausalLM(Qwen3Config(**sizes, **heads, initializer_range=0.5))
    model.save_pretrained(folder := tmp_path_factory.mktemp("target"))
    return SimpleNamespace(folder=folder, model=model)


def in_speculators(source, output, target):
    from speculators import SpeculatorModel, SpeculatorModelConfig

    export(source, output, engine="speculators", target=target.folder)
    config = SpeculatorModelConfig.from_pretrained(output)
    config.speculators_config.verifier.name_or_path = str(target.folder)
    return SpeculatorModel.from_pretrained(output, config=config).float().eval()


def our_logits(source, target, features, tokens, anchors):
    drafter = load_draft_model(
        Case.open(source, target.folder).reading(),
        lambda: (target.model.model.embed_tokens.weight, target.model.lm_head.weight),
    )
    context = drafter.context(drafter.fc(features))
    return drafter.logits(drafter(context, drafter.blocks(tokens[:, anchors]), anchors[None]))[0]


@pytest.mark.parametrize(
    "changes",
    [*DRAFTERS.values(), {"bias": True}, {"extra": reduced_head(), "draft_vocab_size": 50}],
    ids=[*DRAFTERS, "bias", "reduced"],
)
@torch.no_grad()
def test_speculators_drafts_the_same_logits(tmp_path, target, changes):
    from speculators.models.attention import create_float_mask

    source = write_drafter(tmp_path / "drafter", dtype="float32", **changes)
    theirs = in_speculators(source, tmp_path / "out", target)
    # Its default, flex attention, needs a compiler or a GPU.
    theirs.config.transformer_layer_config._attn_implementation = "eager"
    theirs._create_mask_fn = create_float_mask

    torch.manual_seed(0)
    tokens, features, everywhere = (
        torch.randint(199, (1, 40)),
        torch.randn(1, 40, 96),
        torch.ones(1, 40),
    )
    _, logits, _, _, places = theirs._backbone_forward(
        features, tokens, everywhere, torch.randn(1, 40, 32), everywhere.long(), max_anchors=4
    )
    ours = our_logits(source, target, features, tokens, places[::8])
    torch.testing.assert_close(logits.view(4, 8, -1)[:, 1:], ours, atol=1e-4, rtol=1e-4)


def test_the_printed_speculators_command_runs(tmp_path, target, oracle_environment):
    source = write_drafter(tmp_path / "drafter")
    report = export(source, tmp_path / "out", engine="speculators", target=target.folder)
    shown = subprocess.check_output([sys.executable, *report.arguments[1:]], env=oracle_environment)
    assert b"DFlashDraftModel" in shown


@pytest.mark.parametrize("changes", DRAFTERS.values(), ids=DRAFTERS)
def test_zlab_loads_every_tensor(tmp_path, target, changes):
    from dflash import model

    source = write_drafter(tmp_path / "drafter", prefix="model.", **changes)
    config = export(source, tmp_path / "out", engine="z-lab", target=target.folder).config
    kind = getattr(model, config["architectures"][0])
    loaded, notes = kind.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(notes.values())
    assert (loaded.target_layer_ids, loaded.mask_token_id, loaded.block_size) == ([1, 5, 9], 199, 8)


@pytest.mark.parametrize("changes", DRAFTERS.values(), ids=DRAFTERS)
@pytest.mark.parametrize("through_speculators", [False, True])
def test_vllm_parses_the_same_spec(tmp_path, target, changes, through_speculators):
    from vllm.model_executor.models.qwen3_dflash import _resolve_layer_attention
    from vllm.transformers_utils.config import get_config
    from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config

    source = write_drafter(tmp_path / "drafter", **changes)
    spec = require_config(source).stated
    if through_speculators:
        source = export(source, tmp_path / "via", engine="speculators", target=target.folder).output
    report = export(source, tmp_path / "out", engine="vllm", target=target.folder)
    config = get_config(json.loads(report.arguments[-1])["model"], trust_remote_code=False)

    for name in (
        *("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
        *("head_dim", "intermediate_size", "vocab_size", "rms_norm_eps", "max_position_embeddings"),
    ):
        assert getattr(config, name) == spec.get(name)
    rope = {"rope_type": "default", "rope_theta": 50000, **changes.get("rope_scaling", {})}
    assert config.rope_parameters == rope
    assert (
        config.dflash_config.items() >= {"mask_token_id": 199, **changes.get("nested", {})}.items()
    )
    holder = SimpleNamespace(draft_model_config=SimpleNamespace(hf_config=config))
    assert tuple(get_eagle3_aux_layers_from_config(holder)) == (2, 6, 10)
    for layer, kind in enumerate(spec.layer_types):
        slides = kind == "sliding_attention"
        causal = slides if spec.is_causal is None else spec.is_causal
        assert _resolve_layer_attention(config, layer) == (64 if slides else None, causal)


@pytest.fixture(scope="module")
def tokenized_target(tmp_path_factory):
    """SmolLM2's tokenizer, which the converter knows, with the test drafters' width."""
    real, folder = local_copy("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path_factory.mktemp("lm")
    for file in real.glob("*"):
        if file.suffix in (".json", ".txt") and file.name != "config.json":
            (folder / file.name).symlink_to(file.resolve())
    config = json.loads((real / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(
            {**config, "hidden_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
        )
    )
    return folder


def contents(path: Path):
    reader = gguf.GGUFReader(path)
    fields = {key: (field.types, field.contents()) for key, field in reader.fields.items()}
    return fields, {tensor.name: tensor for tensor in reader.tensors}


@pytest.mark.parametrize(
    "changes",
    [
        {**MIXED, **YARN, "rope_is_neox_style": False, "nested": {"input_embedding_scale": 2.0}},
        {**SLIDING, **DFLASH2, "is_causal": False, "partial_rotary_factor": 0.5},
    ],
    ids=["dflash", "dflash2"],
)
def test_the_gguf_matches_llama_cpps_converter(
    tmp_path, oracles, oracle_environment, tokenized_target, changes
):
    source = write_drafter(tmp_path / "drafter", vocab_size=49152, num_target_layers=30, **changes)
    report = export(source, tmp_path / "out", engine="llama.cpp", target=tokenized_target)
    converter = [sys.executable, oracles / "llama.cpp" / "convert_hf_to_gguf.py", source]
    options = ["--target-model-dir", tokenized_target, "--outtype", "bf16", "--outfile"]
    subprocess.run(
        [*converter, *options, tmp_path / "ref.gguf"], env=oracle_environment, check=True
    )
    ours, our_tensors = contents(Path(report.output, "drafter.gguf"))
    theirs, their_tensors = contents(tmp_path / "ref.gguf")

    tokenizer = ("model", "tokens", "token_type", "merges", "mask_token_id", "eos_token_id")
    compared = [key for key in theirs if key.startswith("dflash.")]
    compared += ["general.architecture", "general.file_type"]
    for key in (*compared, *(f"tokenizer.ggml.{name}" for name in tokenizer)):
        assert ours[key] == theirs[key], key
    added = {key for key in ours.keys() - theirs.keys() if key.startswith("dflash.")}
    assert added <= {"dflash.hidden_activation", "dflash.attention.causal"}
    assert our_tensors.keys() == their_tensors.keys()
    for name, tensor in their_tensors.items():
        assert our_tensors[name].tensor_type == tensor.tensor_type, name
        np.testing.assert_array_equal(our_tensors[name].data, tensor.data, name, strict=True)

    read = read_gguf_config(
        open_checkpoint(tmp_path / "ref.gguf").metadata, "ref.gguf", TABLE
    ).values
    stated = require_config(source).stated.values
    for name in ("target_layer_ids", "mask_token_id", "layer_types", "rms_norm_eps", "vocab_size"):
        assert read[name] == stated[name]
    assert read.get("rope_scaling") == stated.get("rope_scaling")
