"""Where the z-lab layout keeps each field. Its reader, its writer and the schema share this."""

from __future__ import annotations

from dataclasses import dataclass

from dflash_forge.config.values import (
    COUNT,
    FLAG,
    ID,
    IDS,
    NUMBER,
    OBJECT,
    TEXT,
    TEXTS,
    TOKEN_IDS,
    Kind,
)

NESTED = "dflash_config"


@dataclass(frozen=True)
class Key:
    kind: Kind
    read: tuple[str, ...]  # dotted places, the winner first
    write: tuple[str, ...]


def _top(name: str, kind: Kind, *also_read: str) -> tuple[str, Key]:
    return name, Key(kind, (name, *also_read), (name,))


def _nested(name: str, kind: Kind, *also_read: str, both: bool = False) -> tuple[str, Key]:
    places = (f"{NESTED}.{name}", name)
    return name, Key(kind, (*places, *also_read), places if both else places[:1])


KEYS: dict[str, Key] = dict(
    (
        _top("hidden_size", COUNT),
        _top("num_hidden_layers", COUNT),
        _top("num_attention_heads", COUNT),
        _top("num_key_value_heads", COUNT),
        _top("head_dim", COUNT),
        _top("intermediate_size", COUNT),
        _top("hidden_act", TEXT),
        _top("attention_bias", FLAG),
        _top("has_own_lm_head", FLAG),
        _top("vocab_size", COUNT),
        _top("draft_vocab_size", COUNT),
        _top("num_target_layers", COUNT, f"{NESTED}.num_target_layers"),
        _top("target_hidden_size", COUNT),
        _nested("target_layer_ids", IDS),
        _nested("mask_token_id", ID),
        _nested("block_size", COUNT, both=True),
        _nested("conv_kernel_size", COUNT),
        _nested("conv_group_size", COUNT),
        _nested("selector_rank", COUNT),
        _nested("selector_top_k", COUNT),
        _nested("sample_from_anchor", FLAG),
        _nested("input_embedding_scale", NUMBER),
        _nested("output_multiplier", NUMBER),
        _nested("final_logit_softcapping", NUMBER),
        _nested("attention_sink_bias", FLAG, "add_swa_attention_sink_bias"),
        _nested("attention_value_scale", NUMBER),
        _top("layer_types", TEXTS),
        _top("sliding_window", COUNT, f"{NESTED}.swa_window_size"),
        _top("is_causal", FLAG, f"{NESTED}.causal"),
        ("rope_theta", Key(NUMBER, ("rope_parameters.rope_theta", "rope_theta"), ("rope_theta",))),
        _top("rope_scaling", OBJECT),
        _top("partial_rotary_factor", NUMBER),
        # vLLM reads only the second spelling, llama.cpp only the first.
        ("rope_is_neox_style", Key(FLAG, *[("rope_is_neox_style", "is_neox_style")] * 2)),
        _top("max_position_embeddings", COUNT),
        _top("rms_norm_eps", NUMBER),
        _top("bos_token_id", ID),
        _top("eos_token_id", TOKEN_IDS),
        _top("pad_token_id", ID),
        _top("dtype", TEXT, "torch_dtype"),
        _top("quantization_config", OBJECT),
    )
)

# The first part that an `architectures` name contains gives the variant.
ARCHITECTURE_PARTS = {
    "Eagle3": "eagle3",
    "DSpark": "dspark",
    "Domino": "domino",
    "DFlash2": "dflash2",
    "DFlashLaguna": "laguna",
    "MuseGlimmerAssistant": "muse_glimmer",
    "DFlash": "dflash",
}
ARCHITECTURES = {"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel"}
