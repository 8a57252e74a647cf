"""Everything that is known of one engine. Each folder beside this file has one, as `ENGINE`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module

from dflash_forge.core.findings import ForgeError
from dflash_forge.engines.class_faults import class_faults
from dflash_forge.engines.classes import ModelClasses
from dflash_forge.engines.effective import Config, EffectiveConfig, VariantSupport
from dflash_forge.engines.faults import KnownFault, Requirement, version_numbers
from dflash_forge.engines.launch_syntax import LaunchSyntax
from dflash_forge.engines.serving import Serving
from dflash_forge.engines.setup import Setup
from dflash_forge.targets.facts import TargetFacts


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
    classes: ModelClasses | None = None  # where they were extracted from its source
    launch_syntax: LaunchSyntax | None = None  # where --command can read its launch line

    @property
    def releases(self) -> tuple[str, ...]:
        """Those whose source was read, oldest first."""
        return self.classes.releases if self.classes else (self.version,)

    def exports(self, variant: str) -> bool:
        return variant in self.variants and self.variants[variant].exported

    def faults_for(self, setup: Setup) -> list[KnownFault]:
        """The faults that bear on a setup, of any release."""
        if not setup.effective.values:  # it does not read this layout, or we have no rules for it
            return [fault for fault in self.known_faults if fault.since == "0" and fault.fixed]
        found = [fault for fault in self.known_faults if fault.holds(setup)]
        return [*found, *(class_faults(self.classes, setup) if self.classes else ())]

    def oldest_release(self, faults: Sequence[KnownFault]) -> Requirement:
        """The release from which those of `faults` that were ever fixed are all gone."""
        fixes = {fault.fixed: fault for fault in reversed(faults) if fault.fixed}
        version = max(fixes, key=version_numbers, default="0")
        if not fixes or version_numbers(version) < version_numbers(self.releases[0]):
            return Requirement(self.releases[0], "no earlier release was checked")
        earlier = [each for each in self.releases if fixes[version].is_in(each)]
        subject = earlier[-1] if earlier else "every earlier release"
        return Requirement(version, f"{subject} {fixes[version].does}")


# By the name that --engine takes, in the order of listings.
_FOLDERS = {
    "z-lab": "zlab", "vllm": "vllm", "sglang": "sglang", "llama.cpp": "llama_cpp",
    "speculators": "speculators", "mlx": "mlx", "mlx-vlm": "mlx_vlm", "lmdeploy": "lmdeploy",
}  # fmt: skip
ENGINE_NAMES = tuple(_FOLDERS)


def engine_named(name: str) -> Engine:
    """Case and punctuation do not count."""
    for known, folder in _FOLDERS.items():
        if re.sub("[^a-z]", "", known) == re.sub("[^a-z]", "", name.lower()):
            engine: Engine = import_module(f"{__package__}.{folder}").ENGINE
            return engine
    raise ForgeError(
        "engine-unknown",
        f"{name!r} is not an engine that this release knows.",
        f"Use one of {', '.join(ENGINE_NAMES)}.",
    )


def all_engines() -> list[Engine]:
    return [engine_named(name) for name in ENGINE_NAMES]


def home_engine(layout: str) -> Engine:
    """The engine that defines a layout. GGUF metadata is read as a z-lab config."""
    return engine_named("z-lab" if layout == "gguf" else layout)
