"""The one typed meaning of a drafter config, whatever dialect it was written in."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

SLIDING = "sliding_attention"
FULL = "full_attention"
DFLASH2_SHAPES = ("conv_kernel_size", "conv_group_size", "selector_rank")
DFLASH2_KEYS = (*DFLASH2_SHAPES, "selector_top_k")


@dataclass(frozen=True)
class DrafterSpec:
    """Flat fields. `None` means that the config does not say; no default is filled in."""

    variant: str | None = None

    # Fixed by tensor shapes.
    hidden_size: int | None = None
    num_hidden_layers: int | None = None
    num_attention_heads: int | None = None
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    intermediate_size: int | None = None
    attention_bias: bool | None = None
    attention_sink_bias: bool | None = None
    has_own_lm_head: bool | None = None
    draft_vocab_size: int | None = None
    conv_kernel_size: int | None = None
    conv_group_size: int | None = None
    selector_rank: int | None = None

    # Fixed by the target.
    vocab_size: int | None = None
    num_target_layers: int | None = None
    target_hidden_size: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None
    pad_token_id: int | None = None

    # In neither. A tap is the zero-based layer whose output is read, in every dialect.
    target_layer_ids: tuple[int, ...] | None = None
    mask_token_id: int | None = None
    block_size: int | None = None
    rope_theta: float | None = None
    rope_scaling: dict[str, Any] | None = None  # `rope_type` and its parameters; None is plain RoPE
    partial_rotary_factor: float | None = None
    rope_is_neox_style: bool | None = None
    max_position_embeddings: int | None = None
    rms_norm_eps: float | None = None
    hidden_act: str | None = None
    layer_types: tuple[str, ...] | None = None
    sliding_window: int | None = None
    is_causal: bool | None = None  # None: sliding layers are causal, full layers are not
    sample_from_anchor: bool | None = None
    selector_top_k: int | None = None
    input_embedding_scale: float | None = None
    output_multiplier: float | None = None
    final_logit_softcapping: float | None = None
    attention_value_scale: float | None = None

    dtype: str | None = None
    quantization_config: dict[str, Any] | None = None

    # Keys that no field above explains, nested as in the file, so that they survive a rewrite.
    extras: dict[str, Any] = field(default_factory=dict)

    def stated(self) -> dict[str, Any]:
        """The fields that have a value, by flat name."""
        values = {name: getattr(self, name) for name in FIELD_NAMES}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def slides(self) -> bool:
        return SLIDING in (self.layer_types or ())


FIELD_NAMES = tuple(entry.name for entry in fields(DrafterSpec) if entry.name != "extras")
