"""The drafters that a measurement is given: weights, configs for them, or the target's MTP head."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.commands.inputs import (
    ConfigFile,
    defaults_used,
    embedded_config,
    find_config,
    require_config,
)
from dflash_forge.commands.runnable import Runnable, is_config, runnable
from dflash_forge.commands.running import open_local
from dflash_forge.core import files
from dflash_forge.core.findings import Finding, ForgeError, info
from dflash_forge.core.progress import Progress
from dflash_forge.drafters.prepared import prepare
from dflash_forge.drafters.registry import dissect, variant_named
from dflash_forge.targets.facts import TargetFacts

OWN_HEAD = "mtp"  # as an argument; a file of that name is ./mtp
# Of the findings on a config, those that matter even for an entry that is only compared with.
CHANGE_THE_MEANING = ("config-inferred", "config-fallback", "config-shared")


@dataclass(frozen=True)
class Entry:
    name: str  # as given
    checkpoint: Checkpoint | None  # None for the target's own head
    config: ConfigFile | None
    findings: tuple[Finding, ...] = ()

    def for_target(self, target: TargetFacts, progress: Progress) -> Runnable:
        checkpoint, config = self.checkpoint, self.config
        variant = OWN_HEAD if checkpoint is None else dissect(checkpoint).variant
        if checkpoint and not variant_named(variant).runs_as_given:
            ready = runnable(checkpoint, config, target)
            return replace(ready, findings=(*ready.findings, *self.findings))
        if variant == OWN_HEAD:
            checkpoint = checkpoint or open_local(target.name, progress)
            config = find_config(target.name)
        if checkpoint is None or config is None:
            raise ForgeError(
                "config-not-found",
                f"{self.name} is {variant_named(variant).title}, and no config.json lies with it.",
                "Use the folder that it was published or saved in.",
            )
        own = prepare(variant, checkpoint, config.raw, config.origin, target)
        findings = (*own.findings, *defaults_used(own.spec, config.origin), *self.findings)
        return Runnable(own.checkpoint, own.spec, config.raw, config.origin, findings)


def open_entries(
    sources: Sequence[files.PathLike],
    progress: Progress,
    config: files.PathLike | None = None,
    *,
    headers_only: bool = False,
) -> list[Entry]:
    """`config` is for the first. Later ones may take their weights or config from earlier ones."""
    entries: list[Entry] = []
    open_weights = open_checkpoint if headers_only else partial(open_local, progress=progress)
    for source in sources:
        given = None if config is None or entries else require_config(config)
        entries.append(_entry(source, given, entries[::-1], open_weights))
    return entries


def _entry(
    source: files.PathLike,
    config: ConfigFile | None,
    earlier: list[Entry],
    open_weights: Callable[[files.PathLike], Checkpoint],
) -> Entry:
    name = os.fspath(source)
    if source == OWN_HEAD:
        return Entry(name, None, None)
    if config is None and is_config(source):
        config = require_config(source)
        if weights := next((each.checkpoint for each in earlier if each.checkpoint), None):
            return Entry(name, weights, config)
        source = config.path.parent if config.path else source
    checkpoint = open_weights(source)
    if config := config or embedded_config(checkpoint) or find_config(source):
        return Entry(name, checkpoint, config)
    for other in earlier:
        if other.checkpoint and other.config and _same_shape(other.checkpoint, checkpoint):
            message = f"{name} has no config, so it ran under {other.config.origin}."
            return Entry(name, checkpoint, other.config, (info("config-shared", message),))
    return Entry(name, checkpoint, None)


def _same_shape(first: Checkpoint, second: Checkpoint) -> bool:
    a, b = dissect(first), dissect(second)
    if a.geometry:
        return (a.variant, a.geometry, a.variant_shapes) == (
            b.variant,
            b.geometry,
            b.variant_shapes,
        )
    shapes = [{name: t.shape for name, t in each.tensors.items()} for each in (first, second)]
    return shapes[0] == shapes[1]
