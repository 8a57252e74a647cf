"""The engines, and how `--engine NAME[@VERSION]` picks one."""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from dflash_forge.engines.effective import Config, EffectiveConfig
from dflash_forge.engines.engine import Engine
from dflash_forge.findings import ForgeError
from dflash_forge.targets.facts import TargetFacts

_FOLDERS = sorted(path.parent.name for path in Path(__file__).parent.glob("*/__init__.py"))
ENGINES: list[Engine] = [import_module(f"{__package__}.{name}").ENGINE for name in _FOLDERS]
ENGINES.sort(key=lambda engine: engine.order)
SERVING = {engine.name: engine.serving for engine in ENGINES}
SERVERS = {name: serving.server for name, serving in SERVING.items() if serving.server}


@dataclass(frozen=True)
class Release:
    """An engine at the version that the user runs."""

    engine: Engine
    version: str

    def __str__(self) -> str:
        return f"{self.engine.title} {self.version}"

    def read(self, config: Config, target: TargetFacts | None) -> EffectiveConfig:
        effective = self.engine.read(config, target)
        if self.version == self.engine.version:
            return effective
        for fault in self.engine.known_faults:
            if _numbers(fault.since) <= _numbers(self.version) < _numbers(fault.fixed):
                fault.apply(effective)
        return effective


def home_engine(layout: str) -> Engine:
    """The engine that defines a layout. GGUF metadata is read as a z-lab config."""
    return parse_engine("z-lab" if layout == "gguf" else layout).engine


def parse_engine(text: str) -> Release:
    name, _, version = text.strip().replace("==", "@").partition("@")
    engine = next((entry for entry in ENGINES if _letters(entry.name) == _letters(name)), None)
    if engine is None:
        raise ForgeError(
            "engine-unknown",
            f"{name!r} is not an engine that this release knows.",
            f"Use one of {', '.join(entry.name for entry in ENGINES)}.",
        )
    version = version.strip().removeprefix("v") or engine.version
    if engine.known_faults and len(_numbers(version)) < 2:
        raise ForgeError(
            "engine-unknown",
            f"{version!r} is not a {engine.title} version.",
            f"Write it as in {engine.name}@{engine.version}.",
        )
    return Release(engine, version)


def _letters(name: str) -> str:
    return re.sub(r"[^a-z]", "", name.lower())


def _numbers(version: str) -> tuple[int, ...]:
    """0.22.0rc1 and 0.22.0+cu129 count as 0.22.0. Empty if it is no version."""
    from packaging.version import Version

    try:
        release = Version(version).release
    except ValueError:
        return ()
    return (*release, 0)[: max(3, len(release))] if len(release) > 1 else release
