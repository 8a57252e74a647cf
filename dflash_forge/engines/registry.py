"""The engines, and how `--engine NAME[@VERSION]` picks one."""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from dflash_forge.core.findings import ForgeError
from dflash_forge.engines.engine import Engine
from dflash_forge.engines.faults import KnownFault, version_numbers
from dflash_forge.engines.setup import Setup

_FOLDERS = sorted(path.parent.name for path in Path(__file__).parent.glob("*/serving.py"))
ENGINES: list[Engine] = [import_module(f"{__package__}.{name}").ENGINE for name in _FOLDERS]
ENGINES.sort(key=lambda engine: engine.order)
SERVING = {engine.name: engine.serving for engine in ENGINES}
SERVERS = {name: serving.server for name, serving in SERVING.items() if serving.server}


@dataclass(frozen=True)
class Release:
    """An engine at the version that the user runs."""

    engine: Engine
    version: str
    is_named: bool = False  # by the user; otherwise it is the newest that was read

    def __str__(self) -> str:
        return f"{self.engine.title} {self.version}"

    @property
    def is_newer(self) -> bool:
        """Whether it came after every release that was read."""
        newest = version_numbers(self.engine.version)
        return bool(newest) and version_numbers(self.version) > newest

    @property
    def is_unread(self) -> bool:
        """Whether it came before every release that was read, or cannot be placed among them."""
        oldest = self.engine.releases[0]
        if not version_numbers(oldest) or not version_numbers(self.version):
            return not (oldest.startswith(self.version) or self.version.startswith(oldest))
        return version_numbers(self.version) < version_numbers(oldest)

    @property
    def silent_faults(self) -> list[KnownFault]:
        """What can lower the acceptance of a server of this release, whatever it serves."""
        faults = (fault for fault in self.engine.known_faults if fault.is_in(self.version))
        return [fault for fault in faults if fault.effect in ("ruins", "weakens")]

    def faults_for(self, setup: Setup) -> list[KnownFault]:
        return [fault for fault in self.engine.faults_for(setup) if fault.is_in(self.version)]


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
    version = version.strip().removeprefix("v")
    if version and len(version_numbers(version)) < 2 <= len(engine.releases):
        raise ForgeError(
            "engine-unknown",
            f"{version!r} is not a {engine.title} version.",
            f"Write it as in {engine.name}@{engine.version}.",
        )
    return Release(engine, version or engine.version, is_named=bool(version))


def _letters(name: str) -> str:
    return re.sub(r"[^a-z]", "", name.lower())
