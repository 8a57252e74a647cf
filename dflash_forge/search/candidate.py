"""One way to run a drafter's weights."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from dflash_forge.config.model import SLIDING, ResolvedConfig
from dflash_forge.drafters.registry import TABLE
from dflash_forge.targets.model import NORMED, layers_for

TAPS, ANCHOR = "target_layer_ids", "sample_from_anchor"
ROPE_FIELDS = ("rope_theta", "rope_scaling", "partial_rotary_factor", "rope_is_neox_style")
# How much is drafted; acceptance has the last word on these.
DRAFT_FIELDS = ("block_size", "selector_top_k")
# A variant names the rivals of these, as the alternatives in its `conventions`.
NAMED_FIELDS = (
    ANCHOR,
    *(
        name
        for name in TABLE.fixed_by("training")
        if name in TABLE.variant_fields and name not in DRAFT_FIELDS
    ),
)
# What the smooth score decides. The fields of one group make sense only together.
GROUPS = (
    (TAPS,),
    ("mask_token_id",),
    ("input_embedding_scale",),
    *((name,) for name in (*NAMED_FIELDS, *ROPE_FIELDS)),
    ("layer_types", "sliding_window", "is_causal"),
    ("rms_norm_eps",),
)
SEARCHED = (*(name for group in GROUPS for name in group), *DRAFT_FIELDS)


@dataclass(frozen=True)
class Candidate:
    spec: ResolvedConfig
    raw_last: bool = False  # the target's last layer, if tapped, is read before the final norm
    scrambled: bool = False  # a control: the target's features arrive at the wrong positions

    def but(self, **changes: Any) -> Candidate:
        return replace(self, spec=self.spec.replace(**changes))

    def taking(self, names: tuple[str, ...], other: Candidate) -> Candidate:
        """This candidate with another's values for some fields."""
        raw_last = other.raw_last if "target_layer_ids" in names else self.raw_last
        changed = self.but(**{name: other.stated(name) for name in names})
        return replace(changed, raw_last=raw_last)

    @property
    def taps(self) -> tuple[int, ...]:
        return self.spec.target_layer_ids

    @property
    def depth(self) -> int:
        return self.spec.num_target_layers

    @property
    def block(self) -> int:
        return self.spec.block_size

    @property
    def layers(self) -> tuple[int, ...]:
        """The taps as a trace names them."""
        return layers_for(self.taps, self.depth, raw_last=self.raw_last)

    def with_tap(self, slot: int, layer: int) -> Candidate:
        """With one slot moved to a trace's layer."""
        tap = self.depth - 1 if layer == NORMED else layer
        taps = (*self.taps[:slot], tap, *self.taps[slot + 1 :])
        raw_last = layer != NORMED if tap == self.depth - 1 else self.raw_last
        return replace(self.but(target_layer_ids=taps), raw_last=raw_last)

    def stated(self, name: str) -> Any:
        """A field's value as a config would state it: None for a feature that is off."""
        return None if self.spec.origins[name] == "off" else self.spec[name]

    def meaning(self, name: str) -> Any:
        """A field's value, such that two spellings of the same thing are equal."""
        match name:
            case "target_layer_ids":
                return self.layers
            case "rope_theta":
                return float(self.spec.rope_theta)
            case "is_causal":
                return self.spec.causal
        return self.spec.get(name)

    def differences(self, other: Candidate) -> list[str]:
        return [name for name in SEARCHED if self.meaning(name) != other.meaning(name)]

    def behaviour(self, length: int) -> str:
        """Equal for candidates that give the same logits on texts of up to `length` tokens."""
        spec = self.spec
        bites = (spec.sliding_window or length) < length
        windows = [bites and kind == SLIDING and spec.sliding_window for kind in spec.layer_types]
        names = ("target_layer_ids", "mask_token_id", "block_size", "rms_norm_eps", "is_causal")
        values = map(self.meaning, (*names, "input_embedding_scale", *NAMED_FIELDS, *ROPE_FIELDS))
        return repr([self.scrambled, windows, *values])
