"""The values that a drafter's weights run under."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.config.model import ResolvedConfig
from dflash_forge.core.findings import Finding, ForgeError
from dflash_forge.core.progress import Progress, silent
from dflash_forge.drafters.config_file import defaults_used, find_config
from dflash_forge.drafters.drafter import OWN_HEAD, Drafter, local_weights
from dflash_forge.drafters.mtp import no_head
from dflash_forge.drafters.registry import TABLE, variant_named
from dflash_forge.drafters.variant import Variant
from dflash_forge.targets.facts import TargetFacts, layers_for


@dataclass(frozen=True)
class Reading:
    """A config as written, as one release reads it, or a rival. Equal readings draft alike."""

    checkpoint: Checkpoint
    config: ResolvedConfig  # complete, and known to fit the weights and the target
    raw_last_tap: bool = False  # the last layer is read before the final norm

    def __hash__(self) -> int:
        return hash((self.checkpoint.source, self.layers, self.config.get("mask_token_id")))

    @property
    def variant(self) -> Variant:
        return variant_named(self.config.variant)

    @property
    def is_dflash(self) -> bool:
        return self.variant.is_dflash

    @property
    def layers(self) -> tuple[int, ...]:
        """The target's layers to read."""
        config, is_raw = self.config, self.raw_last_tap and self.is_dflash
        return layers_for(config.target_layer_ids, config.num_target_layers, raw_last=is_raw)

    def changed(self, **values: Any) -> Reading:
        """By flat name, or `raw_last_tap`. None turns a feature off."""
        raw_last_tap = values.pop("raw_last_tap", self.raw_last_tap)
        return replace(self, config=self.config.replace(**values), raw_last_tap=raw_last_tap)


def reading_as_given(
    drafter: Drafter, target: TargetFacts, progress: Progress = silent
) -> tuple[Reading, tuple[Finding, ...]]:
    """For a variant that `runs_as_given`: one that is never configured or checked here."""
    variant, checkpoint, config = drafter.variant, drafter.checkpoint, drafter.config
    assert variant.prepare
    if checkpoint is None:
        checkpoint = local_weights(open_checkpoint(target.name), target.name, progress)
    if variant.name == OWN_HEAD:
        if checkpoint.format == "gguf" or target.is_gguf:
            raise no_head(checkpoint)
        config = find_config(target.name)
    if config is None:
        raise ForgeError(
            "config-not-found",
            f"{drafter.name} is {variant.title}, and no config.json lies with it.",
            "Use the folder that it was published or saved in.",
        )
    checkpoint, spec, findings = variant.prepare(
        checkpoint, config.raw, config.origin, target, TABLE
    )
    for name, tensor in checkpoint.tensors.items():
        if tensor.dtype in ("U8", "I8", "I32", "U32") and "weight" in name:
            raise ForgeError(
                "dtype-unsupported",
                f"{tensor.stored_name} in {checkpoint.source} is packed, which cannot run here.",
                "Measure an unquantized or FP8 copy.",
            )
    return Reading(checkpoint, spec), (*findings, *defaults_used(spec, config.origin))
