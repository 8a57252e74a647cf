"""Leaving out a drafter's copies of the target's tables, which every engine can share."""

from __future__ import annotations

from dataclasses import replace

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.commands.own_tables import with_tables_compared
from dflash_forge.config.field import NESTED
from dflash_forge.config.model import ResolvedConfig
from dflash_forge.core.findings import Finding, info
from dflash_forge.core.progress import Progress
from dflash_forge.targets.facts import TargetFacts

# SGLang expects a table whose key is set.
_KEYS = {"embed_tokens": "has_embed_tokens", "lm_head": "has_lm_head"}


def without_copies(
    checkpoint: Checkpoint,
    anatomy: Anatomy,
    spec: ResolvedConfig,
    target: TargetFacts,
    progress: Progress,
) -> tuple[Checkpoint, ResolvedConfig, list[Finding]]:
    """The weights and the config as they are to be written."""
    anatomy, findings = with_tables_compared(checkpoint, anatomy, target, progress)
    copies = [name for name, is_copy in anatomy.is_copy.items() if is_copy]
    findings = [found for found in findings if found.code != "table-copied"]
    tensors = dict(checkpoint.tensors)
    if saved := sum(tensors.pop(f"{name}.weight").nbytes for name in copies):
        message = f"Left out as copies of the target's: {' and '.join(copies)} ({saved:,} bytes)."
        findings.append(info("table-copied", message))
    if "lm_head" in copies:
        spec = spec.replace(has_own_lm_head=None)
    if stale := {_KEYS[name] for name in copies}:
        extras = {key: value for key, value in spec.extras.items() if key not in stale}
        if NESTED in extras:
            extras[NESTED] = {k: v for k, v in extras[NESTED].items() if k not in stale}
        spec = spec.replace(extras=extras)
    return replace(checkpoint, tensors=tensors, is_copy=anatomy.is_copy), spec, findings
