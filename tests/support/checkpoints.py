"""Drafter checkpoints for tests, laid out independently of the code that reads them."""

import json
import math
import struct

import numpy as np

ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "I32": 4, "U32": 4, "I64": 8}  # all others: 1

QWEN36_27B = dict(hidden=5120, layers=5, heads=32, kv_heads=8, head_dim=128, mlp=17408, taps=5)  # noqa: C408


def drafter_shapes(
    hidden=32, layers=2, heads=4, kv_heads=2, head_dim=16, mlp=48, taps=3, *, bias=False,
    dflash2=False, vocab=200, kernel=2, group=8, rank=8,
):  # fmt: skip
    """Tensor name to shape. `vocab`, `kernel`, `group` and `rank` matter to DFlash 2 only."""
    shapes = {
        "fc.weight": (hidden, taps * hidden),
        "hidden_norm.weight": (hidden,),
        "norm.weight": (hidden,),
    }
    attention = {
        "q_proj": (heads * head_dim, hidden),
        "k_proj": (kv_heads * head_dim, hidden),
        "v_proj": (kv_heads * head_dim, hidden),
        "o_proj": (hidden, heads * head_dim),
    }
    layer = {f"self_attn.{name}.weight": shape for name, shape in attention.items()}
    if bias:
        layer |= {f"self_attn.{name}.bias": shape[:1] for name, shape in attention.items()}
    layer |= {
        "self_attn.q_norm.weight": (head_dim,),
        "self_attn.k_norm.weight": (head_dim,),
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (mlp, hidden),
        "mlp.up_proj.weight": (mlp, hidden),
        "mlp.down_proj.weight": (hidden, mlp),
    }
    if dflash2:
        for conv in ("attention_conv", "mlp_conv"):
            layer[f"{conv}.base_kernel"] = (2, kernel, hidden)
            layer[f"{conv}.kernel_projection.weight"] = (2 * kernel * hidden // group, hidden)
        shapes["candidate_selector.predecessor_codebook"] = (vocab, rank)
        shapes["candidate_selector.successor_codebook"] = (vocab, rank)
        shapes["candidate_selector.hidden_projection.weight"] = (rank, hidden)
    for index in range(layers):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def shapes_of_reference(reference):
    """The shapes of a recorded drafter whose geometry is known."""
    geometry, values = reference.geometry, reference.values
    return drafter_shapes(
        geometry.hidden_size, geometry.num_hidden_layers, geometry.num_attention_heads,
        geometry.num_key_value_heads, geometry.head_dim, geometry.intermediate_size,
        geometry.num_taps, bias=bool(values.get("attention_bias")),
        dflash2=reference.variant == "dflash2", vocab=values.get("vocab_size"),
        kernel=values.get("conv_kernel_size"), group=values.get("conv_group_size"),
        rank=values.get("selector_rank"),
    ) | (reduced_vocabulary(geometry.hidden_size, values["vocab_size"], values["draft_vocab_size"])
         if values.get("draft_vocab_size") else {}) | head_shapes(**values)  # fmt: skip


def head_shapes(
    hidden_size=32, vocab_size=200, *, markov_rank=0, markov_head_type="vanilla",
    enable_confidence_head=False, confidence_head_with_markov=False, gru_hidden_dim=0, emb_dim=0,
    draft_vocab_size=None, **_,
):  # fmt: skip
    """What DSpark or Domino adds, from their config keys."""
    hidden, rank, shapes = hidden_size, markov_rank, {}
    if rank:
        shapes["markov_head.markov_w1.weight"] = (vocab_size, rank)
        shapes["markov_head.markov_w2.weight"] = (draft_vocab_size or vocab_size, rank)
    if rank and markov_head_type != "vanilla":
        name, rows, inputs = {
            "gated": ("gate_proj", rank, hidden + rank),
            "rnn": ("joint_proj", 3 * rank, hidden + 2 * rank),
        }[markov_head_type]
        shapes[f"markov_head.{name}.weight"] = (rows, inputs)
        shapes[f"markov_head.{name}.bias"] = (rows,)
    if enable_confidence_head:
        shapes["confidence_head.proj.weight"] = (1, hidden + rank * confidence_head_with_markov)
        shapes["confidence_head.proj.bias"] = (1,)
    if gru_hidden_dim:
        shapes["prefix_gru.weight_ih_l0"] = (3 * gru_hidden_dim, hidden)
        shapes["prefix_gru.weight_hh_l0"] = (3 * gru_hidden_dim, gru_hidden_dim)
        shapes["embed_proj.0.weight"] = (emb_dim, hidden + gru_hidden_dim)
        shapes["embed_proj.2.weight"] = (vocab_size, emb_dim)
    return shapes


def reduced_vocabulary(hidden, vocab, draft_vocab):
    return {
        "lm_head.weight": (draft_vocab, hidden),
        "d2t": ("I64", (draft_vocab,)),
        "t2d": ("BOOL", (vocab,)),
    }


def header_of(shapes, dtype="BF16", metadata=None):
    """A header and its payload size. A shape may be given as (dtype, shape)."""
    header, end = ({} if metadata is None else {"__metadata__": metadata}), 0
    for name, shape in sorted(shapes.items()):
        kind, shape = shape if shape and isinstance(shape[0], str) else (dtype, shape)
        size = math.prod(shape) * ITEM_BYTES.get(kind, 1)
        header[name] = {"dtype": kind, "shape": list(shape), "data_offsets": [end, end + size]}
        end += size
    return header, end


def write_header(path, header, payload):
    """The header, then `payload` zero bytes that take no room on disk."""
    raw = json.dumps(header, separators=(",", ":")).encode()
    raw += b" " * (-len(raw) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as stream:
        stream.write(struct.pack("<Q", len(raw)) + raw)
        stream.truncate(8 + len(raw) + payload)
    return path


def write_sparse(path, shapes, dtype="BF16", metadata=None):
    return write_header(path, *header_of(shapes, dtype, metadata))


def write_shards(folder, shapes, count):
    """Sparse shards and their index, whose path is returned."""
    names, weight_map = sorted(shapes), {}
    for number in range(count):
        shard = f"model-{number + 1:05}-of-{count:05}.safetensors"
        write_sparse(folder / shard, {name: shapes[name] for name in names[number::count]})
        weight_map |= dict.fromkeys(names[number::count], shard)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return index


def write_random(path, shapes, seed=0, scale=0.1):
    """Float32 weights, written by the safetensors library. Norms lie around one."""
    from safetensors.numpy import save_file

    random = np.random.default_rng(seed)
    tensors = {
        name: (scale * random.standard_normal(shape) + ("norm" in name)).astype(np.float32)
        for name, shape in shapes.items()
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, str(path), metadata={"format": "pt"})
    return path


def write_target(folder, hidden=32, layers=12, vocab=200, **extra):
    """A target folder that holds only its config."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "model_type": "qwen3", "hidden_size": hidden, "num_hidden_layers": layers,
        "vocab_size": vocab, "rope_theta": 50000, "rms_norm_eps": 1e-5, "eos_token_id": 2,
        "max_position_embeddings": 4096, **extra,
    }  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config))
    return folder
