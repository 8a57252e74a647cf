"""The engines, and how `--engine NAME[@VERSION]` picks one."""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib import import_module

from dflash_forge.engines.effective import Config, EffectiveConfig, Engine
from dflash_forge.engines.serving import Serving
from dflash_forge.findings import ForgeError
from dflash_forge.targets.facts import TargetFacts

_FOLDERS = ("zlab", "vllm", "sglang", "llama_cpp", "speculators")
ENGINES = tuple(import_module(f"{__package__}.{name}.config").ENGINE for name in _FOLDERS)
_SERVING = (import_module(f"{__package__}.{name}.serving").SERVING for name in _FOLDERS)
SERVING: dict[str, Serving] = {each.name: each for each in _SERVING}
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
    if engine.known_faults and not re.match(r"\d{1,9}\.\d{1,9}(?!\d)", version):
        raise ForgeError(
            "engine-unknown",
            f"{version!r} is not a {engine.title} version.",
            f"Write it as in {engine.name}@{engine.version}.",
        )
    return Release(engine, version)


def _letters(name: str) -> str:
    return re.sub(r"[^a-z]", "", name.lower())


def _numbers(version: str) -> tuple[int, ...]:
    """0.22, 0.22.0rc1 and 0.22.0+cu129 all count as 0.22.0."""
    match = re.match(r"\d{1,9}(\.\d{1,9}){0,2}", version)
    return (*map(int, match[0].split(".")), 0, 0)[:3] if match else ()
