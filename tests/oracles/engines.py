"""Running each engine's own config code. Every function returns flat fields, or raises.

What needs a GPU is replaced by a stand-in that records its arguments; no decision is.
"""

import ast
import json
import sys
from types import SimpleNamespace
from unittest import mock

from tests.oracles.install import source_of

S, F = "sliding_attention", "full_attention"
SIZES = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "intermediate_size", "rms_norm_eps", "max_position_embeddings"),
)


def _sizes(config):
    return {name: getattr(config, name) for name in SIZES}


def _attention(windows, causal):
    return {
        "layer_types": [S if window else F for window in windows],
        "sliding_window": next(filter(None, windows), None),
        "is_causal": list(causal),
    }


def _rope(parameters):
    kind = parameters.get("rope_type", "default")
    return {
        "rope_theta": parameters["rope_theta"],
        "rope_type": kind,
        "rope_factor": None if kind == "default" else parameters["factor"],
    }


def _captured(ids, depth, wanted):
    """What a target's forward pass collects for these ids: the input of each layer, or the end."""
    captured = [layer - 1 for layer in range(depth + 1) if layer in ids]
    if len(captured) != wanted:
        raise ValueError(f"fc takes {wanted} hidden states, not {len(captured)}")
    return captured


def zlab(folder, target):
    """Builds the model as the package's loader does, then decodes with a narrow copy of it."""
    import torch
    from dflash.model import DFlash2DraftModel, DFlashDraftModel
    from transformers import AutoConfig, Qwen3Config

    names = AutoConfig.from_pretrained(folder).architectures or []
    model_class = DFlash2DraftModel if "DFlash2DraftModel" in names else DFlashDraftModel
    with torch.device("meta"):
        model = model_class(model_class.config_class.from_pretrained(folder))
    narrow = Qwen3Config.from_pretrained(folder, hidden_size=16, intermediate_size=8)
    narrow.pad_token_id = None
    decoder = model_class(narrow).float()
    decoder.spec_generate(_narrow_target(target), torch.tensor([[1, 2]]), 3, None)
    layers = [layer.self_attn for layer in model.layers]
    return {
        **_sizes(model.config),
        **_attention([a.sliding_window for a in layers], [a.is_causal for a in layers]),
        **_rope(model.config.rope_parameters),
        "partial_rotary_factor": 2 * len(model.rotary_emb.inv_freq) / layers[0].head_dim,
        "target_layer_ids": model.target_layer_ids,
        "mask_token_id": model.mask_token_id,
        "block_size": model.block_size,
    }


_TARGETS = {}


def _narrow_target(target):
    from transformers import Qwen3Config, Qwen3ForCausalLM

    key = (target.num_hidden_layers, target.vocab_size)
    if key not in _TARGETS:
        config = Qwen3Config(
            num_hidden_layers=key[0], vocab_size=key[1], hidden_size=16, intermediate_size=8,
            num_attention_heads=1, num_key_value_heads=1, head_dim=8, tie_word_embeddings=True,
        )  # fmt: skip
        _TARGETS[key] = Qwen3ForCausalLM(config).eval()
    return _TARGETS[key]


def vllm(folder, target):
    """Parses as the server does, then builds vLLM's decoder layers around stand-in kernels."""
    from vllm.config import SpeculativeConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.models import qwen3_dflash as model
    from vllm.model_executor.models.interfaces import EagleModelMixin
    from vllm.model_executor.models.registry import ModelRegistry
    from vllm.transformers_utils.config import get_config
    from vllm.v1.worker.gpu.spec_decode.eagle.config import wrap_eagle_hf_config
    from vllm.v1.worker.gpu.spec_decode.utils import get_parallel_drafting_token_id

    config = SpeculativeConfig.hf_config_override(get_config(str(folder), trust_remote_code=False))
    spec = SimpleNamespace(draft_model_config=SimpleNamespace(hf_config=config))
    spec.update_arch_ = lambda: None
    if "DSpark" not in config.architectures[0]:
        wrap_eagle_hf_config(spec, "dflash")
    config = spec.draft_model_config.hf_config
    if config.architectures[0] not in ModelRegistry.get_supported_archs():
        raise ValueError(f"{config.architectures} is not registered")
    if "Laguna" in config.architectures[0]:
        config.rope_parameters = _vllm_laguna_rope(config)

    depth = target.num_hidden_layers
    holder = mock.Mock()
    ids = model.get_eagle3_aux_layers_from_config(spec) or (2, depth // 2, depth - 3)
    EagleModelMixin._set_aux_hidden_state_layers(holder, ids)
    width = model._get_dflash_fc_input_size(SimpleNamespace(speculative_config=spec))

    kernels = ("Attention", "QKVParallelLinear", "RowParallelLinear", "Qwen3MLP", "RMSNorm")
    stand_ins = {name: mock.Mock() for name in (*kernels, "make_attention_sink")}
    stand_ins["get_tensor_model_parallel_world_size"] = lambda: 1
    config.max_position_embeddings, positions = 64, config.max_position_embeddings  # a small cache
    with (
        mock.patch.multiple(model, **stand_ins),
        set_current_vllm_config(_plain_vllm_config(VllmConfig)),
    ):
        layers = [
            model.DFlashQwen3DecoderLayer(None, config=config, layer_idx=index).self_attn
            for index in range(config.num_hidden_layers)
        ]
    rotary = layers[0].rotary_emb
    config.head_dim, config.max_position_embeddings = layers[0].head_dim, positions
    return {
        **_sizes(config),
        **_attention([a.sliding_window for a in layers], [a.causal for a in layers]),
        **_rope(config.rope_parameters | {"rope_theta": rotary.base}),
        "partial_rotary_factor": rotary.rotary_dim / rotary.head_size,
        "rope_is_neox_style": rotary.is_neox_style,
        "attention_sink_bias": layers[0].attention_sink_bias is not None,
        "attention_value_scale": layers[0].v_scale or 1,
        "target_layer_ids": _captured(
            holder.aux_hidden_state_layers, depth, width // config.hidden_size
        ),
        "mask_token_id": get_parallel_drafting_token_id(config),
    }


def _vllm_laguna_rope(config):
    """What Laguna's own attention asks for. Its layers all have one type."""
    from vllm.model_executor.models import laguna

    linears = ("QKVParallelLinear", "RowParallelLinear", "ColumnParallelLinear")
    stand_ins = {name: mock.Mock() for name in (*linears, "Attention", "RMSNorm", "get_rope")}
    with mock.patch.multiple(laguna, **stand_ins, get_tensor_model_parallel_world_size=lambda: 1):
        sizes = (config.hidden_size, config.num_attention_heads, config.num_key_value_heads)
        laguna.LagunaAttention(config, *sizes, layer_idx=0)
    return stand_ins["get_rope"].call_args.kwargs["rope_parameters"]


def _plain_vllm_config(config_class):
    from vllm.config import DeviceConfig

    return config_class(device_config=DeviceConfig("cpu"))


def _definitions(path, names, namespace):
    """Run some top-level definitions of a module that cannot be imported without a GPU stack."""
    tree = ast.parse(path.read_text())
    tree.body = [
        node
        for node in tree.body
        if names(node.targets[0].id if _is_constant(node) else getattr(node, "name", ""))
    ]
    tree.body.insert(0, ast.parse("from __future__ import annotations").body[0])
    exec(compile(tree, str(path), "exec"), namespace)


def _is_constant(node):
    return isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)


def _sglang_code():
    import collections.abc
    import dataclasses
    import numbers

    import torch

    root = source_of("sglang") / "sglang" / "srt"
    kernels = ("QKVParallelLinear", "RowParallelLinear", "RMSNorm", "RadixAttention", "get_rope")
    code = {name: mock.Mock() for name in (*kernels, "set_weight_attrs", "sharded_weight_loader")}
    code |= {
        "__name__": __name__, "torch": torch, "nn": torch.nn, "dataclass": dataclasses.dataclass,
        "Integral": numbers.Integral, "Sequence": collections.abc.Sequence, "_is_npu": False,
        "get_parallel": lambda: SimpleNamespace(tp_size=1),
        "AttentionType": SimpleNamespace(DECODER=True, ENCODER_ONLY=False),
    }  # fmt: skip
    code["get_rope"].side_effect = lambda *_, base, **__: base ** torch.zeros(1)
    parser = (
        "_cfg_get",
        "_get_",
        "_parse_",
        "_DFLASH_ATTENTION_MODES",
        "DEFAULT_DFLASH_MASK_TOKEN",
    )
    parser += ("DFlashDraftConfig", "parse_dflash", "get_dflash_", "is_nemotron", "build_target_")
    _definitions(root / "speculative/dflash_utils.py", lambda name: name.startswith(parser), code)
    _definitions(root / "hf_transformers/common.py", lambda name: name == "get_rope_config", code)
    layer = ("_get_dflash_", "_ROPE_DIM", "DFlashAttention")
    _definitions(root / "models/dflash.py", lambda name: name.startswith(layer), code)
    code["architectures"] = set()
    for file in ("models/dflash.py", "models/dspark.py"):
        body = ast.parse((root / file).read_text()).body
        entry = next(n for n in body if _is_constant(n) and n.targets[0].id == "EntryClass")
        code["architectures"] |= {name.id for name in entry.value.elts}
    return code


_SGLANG = {}


def sglang(folder, target):
    """Its parser and its attention layer's constructor, cut out of their modules."""
    from transformers import AutoConfig

    code = _SGLANG
    if not code:
        code.update(_sglang_code())
    config = AutoConfig.from_pretrained(folder)
    # SGLang pins transformers 5.19.0, which leaves this key in place; later releases move it.
    written = json.loads((folder / "config.json").read_text())
    config.update({key: written[key] for key in {"partial_rotary_factor"} & written.keys()})
    if not code["architectures"] & set(config.architectures):
        raise ValueError(f"{config.architectures} is not registered")
    parsed = code["parse_dflash_draft_config"](draft_hf_config=config)
    if parsed.num_target_layers:  # as the model does, to size fc
        parsed.resolve_target_layer_ids(target_num_layers=parsed.num_target_layers)
    depth = target.num_hidden_layers
    taps = parsed.resolve_target_layer_ids(target_num_layers=depth)
    layers = [code["DFlashAttention"](config, index) for index in range(parsed.num_hidden_layers)]
    rope = code["get_rope"].call_args.kwargs
    return {
        **_sizes(config),
        **_attention([a.sliding_window_size + 1 for a in layers], [a.attn_type for a in layers]),
        **_rope(rope["rope_scaling"] | {"rope_theta": rope["base"]}),
        "partial_rotary_factor": rope["partial_rotary_factor"],
        "rope_is_neox_style": rope["is_neox_style"],
        "attention_sink_bias": parsed.attention_sink_bias,
        "attention_value_scale": parsed.attention_value_scale or 1,
        "target_layer_ids": _captured([tap + 1 for tap in taps], depth, len(taps)),
        "mask_token_id": parsed.mask_token_id,
        "block_size": parsed.resolve_block_size(default=16),
    }


def speculators(folder, target):
    """Its config classes and, for the z-lab layout, its converter; then the model itself."""
    import torch
    from speculators import SpeculatorModel, SpeculatorModelConfig
    from speculators.convert.dflash.converter import DFlashConverter
    from speculators.models.dflash.model_definitions import apply_rotary_pos_emb

    written = json.loads((folder / "config.json").read_text())
    if "speculators_model_type" in written:
        config = SpeculatorModelConfig.from_pretrained(folder)
    else:
        config = DFlashConverter()._build_config(written, str(folder / "target"), None)
    config.speculators_config.verifier.name_or_path = str(folder / "target")
    with torch.device("meta"):
        model = SpeculatorModel.registered_model_class_from_config(config)(config)
    inner, rotated = config.transformer_layer_config, 2 * len(model.rotary_emb.inv_freq)
    windows = [layer.self_attn.sliding_window for layer in model.layers]
    causal = [bool(window) and not model.sliding_window_non_causal for window in windows]
    head, angles = torch.zeros(1, 1, 1, inner.head_dim), torch.zeros(1, 1, rotated)
    apply_rotary_pos_emb(head, head, angles, angles)
    ids = model.target_layer_ids
    if max(ids) > target.num_hidden_layers:
        raise IndexError("the target has no such hidden state")
    return {
        **_sizes(inner),
        **_attention(windows, causal),
        **_rope(inner.rope_parameters),
        "partial_rotary_factor": rotated / inner.head_dim,
        "target_layer_ids": [layer - 1 for layer in ids],
        "mask_token_id": config.mask_token_id,
        "block_size": model.block_size,
    }


def llama_cpp(folder, target):
    """The converter's metadata, packed as it would be written. Tensors and tokens are left out."""
    home = source_of("llama.cpp")
    with mock.patch.dict(sys.modules), mock.patch.object(sys, "path", list(sys.path)):
        if not _LLAMA_CPP:
            # The converter needs the gguf package of its own tree, not the installed one.
            for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
                del sys.modules[name]
        sys.modules.update(_LLAMA_CPP)
        sys.path[:0] = [str(home), str(home / "gguf-py")]
        try:
            written = _convert(folder)
        finally:
            own = ("gguf", "conversion")
            _LLAMA_CPP.update({n: m for n, m in sys.modules.items() if n.partition(".")[0] in own})
            others = {n: m for n, m in sys.modules.items() if n not in _LLAMA_CPP}
    sys.modules.update(others)
    return _as_loaded(written, target)


_LLAMA_CPP = {}


def _convert(folder):
    import conversion
    import gguf
    from conversion.base import ModelBase, ModelType, get_model_architecture

    hparams = ModelBase.load_hparams(folder, False)
    model_class = conversion.get_model_class(get_model_architecture(hparams, ModelType.TEXT))
    converter = model_class(
        folder,
        gguf.LlamaFileType.MOSTLY_BF16,
        folder / "out.gguf",
        target_model_dir=folder / "target",
    )
    converter.set_gguf_parameters()
    with mock.patch.object(conversion.get_model_class("LlamaForCausalLM"), "set_vocab"):
        converter.set_vocab()
    writer = converter.gguf_writer
    for entry in writer.kv_data[0].values():
        writer._pack_val(entry.value, entry.type, add_vtype=True, sub_type=entry.sub_type)
    return {key.removeprefix("dflash."): entry.value for key, entry in writer.kv_data[0].items()}


def _as_loaded(written, target):
    """The keys by the names of our fields; the defaults are those of the C++ loader.

    The server needs the taps and the mask id, so a missing one raises here too.
    """
    layers, head_dim = written["block_count"], written["attention.key_length"]
    pattern = [*written.get("attention.sliding_window_pattern", ()), *[False] * layers][:layers]
    if max(written["target_layers"]) > target.num_hidden_layers:
        raise IndexError("the target has no such layer")
    scaling = written.get("rope.scaling.type", "default")
    return {
        "hidden_size": written["embedding_length"],
        "num_hidden_layers": layers,
        "num_attention_heads": written["attention.head_count"],
        "num_key_value_heads": written["attention.head_count_kv"],
        "head_dim": head_dim,
        "intermediate_size": written["feed_forward_length"],
        "rms_norm_eps": written["attention.layer_norm_rms_epsilon"],
        "max_position_embeddings": written["context_length"],
        **_attention(
            [slides and written["attention.sliding_window"] for slides in pattern],
            [written.get("attention.causal", False)] * layers,
        ),
        "rope_theta": written.get("rope.freq_base", 10000),
        "rope_type": scaling,
        "rope_factor": written.get("rope.scaling.factor"),
        "partial_rotary_factor": written.get("rope.dimension_count", head_dim) / head_dim,
        "attention_value_scale": written.get("attention.value_scale", 1),
        "output_multiplier": written.get("logit_scale", 1),
        "final_logit_softcapping": written.get("final_logit_softcapping"),
        "target_layer_ids": [layer - 1 for layer in written["target_layers"]],
        "mask_token_id": written["tokenizer.ggml.mask_token_id"],
        "block_size": written["block_size"],
    }


ORACLES = {
    "z-lab": zlab,
    "vllm": vllm,
    "sglang": sglang,
    "llama.cpp": llama_cpp,
    "speculators": speculators,
}
