"""The one table of config fields. The dialects, the schema, diff, validate and --set read it."""

from __future__ import annotations

from typing import Any

from dflash_forge.config.field import NESTED, Field
from dflash_forge.config.values import (
    ACTIVATION,
    COUNT,
    DEPTH,
    DTYPE,
    EPSILON,
    FLAG,
    FRACTION,
    ID,
    IDS,
    NUMBER,
    OBJECT,
    TEXTS,
    THETA,
    TOKEN_IDS,
    Kind,
)

FIXES_SHAPES = "it fixes the shapes of tensors"
_ROPE = "queries and keys are rotated differently than in training"
_LOGITS = "draft probabilities are scaled differently"


def _size(seen_in: str, gguf: str, kind: Kind = COUNT) -> Field[int]:
    return Field(kind, "shape", FIXES_SHAPES, in_layer_config=True, gguf=gguf, seen_in=seen_in)


def _token_id(kind: Kind = ID) -> Field[Any]:
    why = "the target starts and stops the text, not the drafter"
    return Field(kind, "saving", why, impact="none", optional=True, in_layer_config=True)


# fmt: off
class CommonFields:
    """The fields of every variant. A variant's own are in its folder."""

    hidden_size = _size("length of hidden_norm", "embedding_length")
    num_hidden_layers = _size("count of layers", "block_count", DEPTH)
    num_attention_heads = _size("q_proj rows / head_dim", "attention.head_count")
    num_key_value_heads = _size("k_proj rows / head_dim", "attention.head_count_kv")
    head_dim = _size("length of q_norm", "attention.key_length")
    intermediate_size = _size("gate_proj rows", "feed_forward_length")
    attention_bias = Field[bool](
        FLAG, "shape", "it decides whether the projections have bias tensors",
        off=False, in_layer_config=True, seen_in="whether projections have biases")
    attention_sink_bias = Field[bool](
        FLAG, "shape", "it decides whether attention has sink tensors",
        off=False, nested=True, also_read=("add_swa_attention_sink_bias",))
    has_own_lm_head = Field[bool](
        FLAG, "shape", "it decides whether the checkpoint must hold an output head",
        off=False, seen_in="lm_head is in the file")
    draft_vocab_size = Field[int | None](
        COUNT, "shape", FIXES_SHAPES, switch=True, seen_in="length of d2t")

    vocab_size = Field[int](
        COUNT, "target", "it must be the target's vocabulary",
        in_layer_config=True, seen_in="rows of its own token tables")
    num_target_layers = Field[int](
        COUNT, "target", "it must be the target's depth",
        also_read=(f"{NESTED}.num_target_layers",))
    target_hidden_size = Field[int | None](COUNT, "target", FIXES_SHAPES, switch=True)

    # A tap is the zero-based layer whose output is read, in every dialect.
    target_layer_ids = Field[tuple[int, ...]](
        IDS, "training", "fc is fed other layers of the target", nested=True)
    mask_token_id = Field[int](
        ID, "training", "masked positions get another embedding", nested=True)
    block_size = Field[int](
        COUNT, "training", "another number of tokens is drafted at once",
        nested=True, also_written=("block_size",), gguf="block_size")
    rope_theta = Field[float](
        THETA, "training", _ROPE,
        also_read=("rope_parameters.rope_theta",), in_layer_config=True, gguf="rope.freq_base")
    # `rope_type` and its parameters; None is plain RoPE.
    rope_scaling = Field[dict[str, Any] | None](
        OBJECT, "training", _ROPE, switch=True, in_layer_config=True)
    partial_rotary_factor = Field[float](FRACTION, "training", _ROPE, off=1.0, in_layer_config=True)
    # vLLM reads only the second spelling, llama.cpp only the first.
    rope_is_neox_style = Field[bool](
        FLAG, "training", _ROPE, off=True, also_written=("is_neox_style",))
    max_position_embeddings = Field[int](
        COUNT, "training", "it bounds the context length and changes no draft",
        impact="none", in_layer_config=True, gguf="context_length")
    rms_norm_eps = Field[float](
        EPSILON, "training", "every norm gives a slightly different output",
        in_layer_config=True, gguf="attention.layer_norm_rms_epsilon")
    hidden_act = Field[str](
        ACTIVATION, "training", "the MLP computes another function",
        off="silu", in_layer_config=True, gguf="hidden_activation")
    layer_types = Field[tuple[str, ...]](
        TEXTS, "training", "a sliding layer sees less context and is causal by default",
        in_layer_config=True)
    sliding_window = Field[int | None](
        COUNT, "training", "sliding layers see another length of context",
        optional=True, also_read=(f"{NESTED}.swa_window_size",), in_layer_config=True,
        gguf="attention.sliding_window")
    # None: sliding layers are causal, and full layers are not.
    is_causal = Field[bool | None](
        FLAG, "training", "it decides whether a position sees later ones in its block",
        optional=True, also_read=(f"{NESTED}.causal",), gguf="attention.causal")
    sample_from_anchor = Field[bool](
        FLAG, "training", "every draft is shifted by one position",
        off=False, nested=True, gguf="sample_from_anchor")
    input_embedding_scale = Field[float](
        NUMBER, "training", "the drafter's input has another scale",
        off=1.0, nested=True, gguf="embedding_scale")
    output_multiplier = Field[float](
        NUMBER, "training", _LOGITS, off=1.0, nested=True, gguf="logit_scale")
    final_logit_softcapping = Field[float | None](
        NUMBER, "training", _LOGITS, switch=True, nested=True, gguf="final_logit_softcapping")
    attention_value_scale = Field[float](
        NUMBER, "training", "attention outputs have another scale",
        off=1.0, nested=True, gguf="attention.value_scale")

    bos_token_id = _token_id()
    eos_token_id = _token_id(TOKEN_IDS)
    pad_token_id = _token_id()
    dtype = Field[str | None](
        DTYPE, "saving", "weights are cast on loading",
        impact="none", optional=True, also_read=("torch_dtype",),
        seen_in="type of the stored weights")
    quantization_config = Field[dict[str, Any] | None](
        OBJECT, "saving", "it decides how the weights are stored", optional=True)
# fmt: on
