"""The engines, and how `--engine NAME[@VERSION]` picks one."""

from __future__ import annotations

import re
from dataclasses import dataclass

from dflash_forge.engines import llama_cpp, sglang, speculators, vllm, zlab
from dflash_forge.engines.reading import Config, Engine, Reading
from dflash_forge.findings import ForgeError
from dflash_forge.target.facts import TargetFacts

ENGINES = tuple(module.ENGINE for module in (zlab, vllm, sglang, llama_cpp, speculators))


@dataclass(frozen=True)
class Release:
    """An engine at the version that the user runs."""

    engine: Engine
    version: str

    def __str__(self) -> str:
        return f"{self.engine.title} {self.version}"

    def read(self, config: Config, target: TargetFacts | None) -> Reading:
        reading = self.engine.read(config, target)
        if self.version == self.engine.version:
            return reading
        for fault in self.engine.known_faults:
            if _numbers(fault.since) <= _numbers(self.version) < _numbers(fault.fixed):
                fault.apply(reading)
        return reading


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
