"""The values that a drafter's weights run under."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.table import MASK_FILE, Checkpoint
from dflash_forge.config.model import ResolvedConfig, same
from dflash_forge.core.findings import Finding, ForgeError
from dflash_forge.core.progress import Progress, silent
from dflash_forge.drafters import eagle3, mtp
from dflash_forge.drafters.drafter import (
    OWN_HEAD,
    Drafter,
    defaults_used,
    find_config,
    mask_file,
    open_drafter,
)
from dflash_forge.drafters.registry import TABLE, dissect, require_supported, variant_named
from dflash_forge.drafters.variant import Variant
from dflash_forge.targets.facts import TargetFacts, layers_for

_PREPARE = {"eagle3": eagle3.prepare, OWN_HEAD: mtp.prepare}


@dataclass(frozen=True)
class Reading:
    """A config as written, as one release reads it, or a rival. Equal readings draft alike."""

    checkpoint: Checkpoint
    config: ResolvedConfig  # complete, and known to fit the weights and the target
    raw_last_tap: bool = False  # the last layer is read before the final norm
    skips_mask_file: bool = False  # the mask gets its token's row, whatever lies beside the weights

    def __hash__(self) -> int:
        weights = self.checkpoint.source, self.checkpoint.opening
        return hash((weights, self.layers, self.config.get("mask_token_id")))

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

    @property
    def mask_file(self) -> Path | None:
        return None if self.skips_mask_file else mask_file(self.checkpoint)

    def changed(self, **values: Any) -> Reading:
        """By flat name, or `raw_last_tap`. None turns a feature off."""
        raw_last_tap = values.pop("raw_last_tap", self.raw_last_tap)
        return replace(self, config=self.config.replace(**values), raw_last_tap=raw_last_tap)

    def skipping(self, pattern: str) -> Reading:
        """Without the tensors, or the mask's file, of such names. Raises if no drafter is left."""
        reading, held = self, self.checkpoint.tensors
        if self.mask_file and re.search(pattern, MASK_FILE):
            reading = replace(self, skips_mask_file=True)
        kept = {name: tensor for name, tensor in held.items() if not re.search(pattern, name)}
        if len(kept) == len(held):
            return reading
        checkpoint = replace(self.checkpoint, tensors=kept)
        require_supported(left := dissect(checkpoint), checkpoint.source)
        reading = replace(reading, checkpoint=checkpoint)
        return reading.changed(variant=left.variant, draft_vocab_size=left.draft_vocab_size)

    def changes_from(self, other: Reading) -> dict[str, Any]:
        """What makes it draft otherwise, by flat name. None is a feature that is off.

        `skipped` lists the modules and files that only `other` loads.
        """
        ours, theirs = self.config, other.config
        # These follow from other values: the layers' types, and whether the anchor's slot drafts.
        is_moot = {
            "is_causal": ours.causal == theirs.causal,
            "sliding_window": not (ours.slides or theirs.slides),
            "block_size": ours.drafts_per_step == theirs.drafts_per_step,
        }
        changes = {
            name: None if ours.origins[name] == "off" else ours[name]
            for name in TABLE.fixed_by("training")
            if not (same(ours.get(name), theirs.get(name)) or is_moot.get(name))
        }
        if self.raw_last_tap != other.raw_last_tap:
            changes["raw_last_tap"] = self.raw_last_tap
        skipped = other.checkpoint.tensors.keys() - self.checkpoint.tensors.keys()
        modules = sorted({name.partition(".")[0] for name in skipped})
        modules += [MASK_FILE] if other.mask_file and not self.mask_file else []
        return changes | ({"skipped": modules} if modules else {})


def reading_as_given(
    drafter: Drafter, target: TargetFacts, progress: Progress = silent
) -> tuple[Reading, tuple[Finding, ...]]:
    """For a variant that `runs_as_given`: one that is never configured or checked here."""
    variant, file = drafter.variant, drafter.config
    if drafter.is_own_head:
        drafter = open_drafter(target.name, read_config=False).downloaded(progress)
    checkpoint = drafter.require_weights()[0]
    if variant.name == OWN_HEAD:
        if checkpoint.format == "gguf" or target.is_gguf:
            raise mtp.no_head(checkpoint)
        file = find_config(target.name)
    if file is None:
        raise ForgeError(
            "config-not-found",
            f"{drafter.name} is {variant.title}, and no config.json lies with it.",
            "Use the folder that it was published or saved in.",
        )
    checkpoint, config, findings = _PREPARE[variant.name](checkpoint, file, target)
    for name, tensor in checkpoint.tensors.items():
        if tensor.dtype in ("U8", "I8", "I32", "U32") and "weight" in name:
            raise ForgeError(
                "dtype-unsupported",
                f"{tensor.stored_name} in {checkpoint.source} is packed, which cannot run here.",
                "Measure an unquantized or FP8 copy.",
            )
    return Reading(checkpoint, config), (*findings, *defaults_used(config, file.origin))
