"""For engines that read the speculators layout by lifting its layers' keys to the top level."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from dflash_forge.config.dialects import LAYERS
from dflash_forge.engines.effective import EffectiveConfig


@contextmanager
def flattened(effective: EffectiveConfig) -> Iterator[None]:
    """Rules see one flat config. Afterwards each value names its key as the file has it."""
    written = effective.config
    effective.config = (written.get(LAYERS) or {}) | written
    yield
    effective.config = written
    for name, use in effective.values.items():
        if use.key and not effective.has(use.key):
            effective.values[name] = replace(use, key=f"{LAYERS}.{use.key}")
