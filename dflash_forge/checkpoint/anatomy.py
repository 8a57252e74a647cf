"""What the tensor shapes say about a drafter."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from dflash_forge.core.findings import Finding


@dataclass(frozen=True)
class Geometry:
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    intermediate_size: int
    num_taps: int


@dataclass(frozen=True)
class Anatomy:
    """Everything a header can tell. `None` means that no tensor shows the value."""

    variant: str
    geometry: Geometry | None = None  # None outside the DFlash family
    attention_bias: bool = False
    attention_sink_bias: bool = False
    has_embedding: bool = False
    has_lm_head: bool = False
    vocab_size: int | None = None  # rows of a tensor that spans the target's vocabulary
    draft_vocab_size: int | None = None  # rows of a reduced output head
    variant_shapes: dict[str, Any] = field(default_factory=dict)  # by the variant's own fields
    dtype: str | None = None  # of the unquantized weights, as a config spells it
    quantization: str | None = None  # fp8, int4, nvfp4, ...
    quantization_config: dict[str, Any] | None = None  # where the scales imply one
    ignored: tuple[str, ...] = ()  # training-only tensors, by normalised name
    findings: tuple[Finding, ...] = ()
    source: str | None = field(default=None, compare=False)  # the checkpoint's name, for advice
    unexplained: tuple[str, ...] = ()  # tensors that its variant's known layout does not have
    renamed: dict[str, str] = field(default_factory=dict)  # a trainer's names, and the usual ones
    fork_layout: bool = False  # a GGUF file for a fork of llama.cpp
    settings: dict[str, Any] = field(default_factory=dict, compare=False)  # that a trainer saved
    is_copy: dict[str, bool] = field(default_factory=dict)  # of the target's, by compared table

    @property
    def own_tables(self) -> tuple[str, ...]:
        """Those that it holds, less any that were found to be copies of the target's."""
        held = {"embed_tokens": self.has_embedding, "lm_head": self.has_lm_head}
        return tuple(name for name in held if held[name] and not self.is_copy.get(name))

    @property
    def config_values(self) -> dict[str, Any]:
        """The config fields that the shapes settle. None is a feature that is shown to be off."""
        if self.geometry is None:
            return {}
        values = asdict(self.geometry) | self.variant_shapes
        del values["num_taps"]
        values["attention_bias"] = self.attention_bias
        values["attention_sink_bias"] = self.attention_sink_bias or None
        values["draft_vocab_size"] = self.draft_vocab_size
        seen = ("vocab_size", "dtype", "quantization_config")
        return values | {name: value for name in seen if (value := getattr(self, name))}
