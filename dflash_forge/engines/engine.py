"""Everything that is known of one engine. Each folder beside this file has one, as `ENGINE`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from dflash_forge.engines.effective import Config, EffectiveConfig, VariantSupport
from dflash_forge.engines.serving import Serving
from dflash_forge.targets.facts import TargetFacts


@dataclass(frozen=True)
class KnownFault:
    """A fault of the releases from `since` up to, but not including, `fixed`."""

    since: str
    fixed: str
    apply: Callable[[EffectiveConfig], None]  # turns the current release's config into theirs


@dataclass(frozen=True)
class Engine:
    name: str  # as given to --engine
    title: str
    version: str  # the release that the rules were read from
    read: Callable[[Config, TargetFacts | None], EffectiveConfig]
    variants: Mapping[str, VariantSupport]
    serving: Serving
    order: int = 100  # in listings
    casts: frozenset[str] = frozenset()  # fields that it converts when they are written as text
    strictly_typed: bool = True  # whether a refusal by the config class stops it
    reads_gguf: bool = False  # whether the rules hold for a GGUF file too
    known_faults: tuple[KnownFault, ...] = ()

    def exports(self, variant: str) -> bool:
        return variant in self.variants and self.variants[variant].exported
