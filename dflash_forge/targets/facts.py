"""The few facts about a target model that a drafter depends on."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from dflash_forge.core.findings import Finding
from dflash_forge.targets.adapter import Adapter
from dflash_forge.targets.cache import CacheShape
from dflash_forge.targets.head import HeadForm

NORMED = -1  # as a layer: the last layer's output after the final norm


@dataclass(frozen=True)
class TokenFacts:
    """What the tokenizer files say. Every id below `length` that is not added is ordinary."""

    length: int  # one past the highest id in any tokenizer file
    added: dict[int, str] = field(default_factory=dict)
    plain: frozenset[int] = frozenset()  # added tokens that are flagged as not special
    roles: dict[str, int] = field(default_factory=dict)  # bos, eos, pad, unk, mask
    in_template: frozenset[int] = frozenset()  # added tokens that the chat template writes


@dataclass(frozen=True)
class TargetFacts:
    """`None` means that the target's config does not say."""

    name: str  # hub id or absolute path: what `load_target` takes to find it again
    origin: str  # "local", "hub", "hub cache" or "bundled"
    hidden_size: int
    num_hidden_layers: int
    vocab_size: int
    model_type: str | None = None  # of the text model
    architectures: tuple[str, ...] = ()
    num_attention_heads: int | None = None
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    intermediate_size: int | None = None
    rope_theta: float | None = None  # of the full-attention layers, where types differ
    rope_scaling: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    mrope_section: tuple[int, ...] | None = None
    rms_norm_eps: float | None = None
    max_position_embeddings: int | None = None
    final_logit_softcapping: float | None = None
    output_multiplier: float | None = None
    layer_types: tuple[str, ...] = ()  # the distinct types
    bos_token_id: int | None = None
    eos_token_ids: tuple[int, ...] = ()
    pad_token_id: int | None = None
    tokens: TokenFacts | None = None
    hub_id: str | None = None  # which published model this is, if that is certain
    findings: tuple[Finding, ...] = ()
    dtype: str | None = None  # "bfloat16", "float16" or "float32"
    quant_method: str | None = None  # as in quantization_config; "gguf" for GGUF's block types
    quantization: str | None = None  # the same for people: "AWQ 4-bit"
    quantized_head: HeadForm | None = None
    remote_config: bool = False  # its config class is the repo's own code
    remote_tokenizer: bool = False
    cache: CacheShape | None = None
    mtp_layers: int | None = None  # of a multi-token prediction head
    is_gguf: bool = False
    adapter: Adapter | None = None  # `name` is then the adapter, and the other facts its base's
    base_model: str | None = None  # what an adapter or a GGUF file says it was made from


def layers_for(taps: Iterable[int], depth: int, *, raw_last: bool = False) -> tuple[int, ...]:
    """What to read for a config's taps. transformers gives trainers the last layer normed."""
    return tuple(NORMED if tap == depth - 1 and not raw_last else tap for tap in taps)
