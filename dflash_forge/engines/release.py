"""An engine at the version that the user runs."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from dflash_forge.core.findings import ForgeError
from dflash_forge.engines.engine import Engine, engine_named
from dflash_forge.engines.faults import KnownFault, version_numbers
from dflash_forge.engines.setup import Setup


@dataclass(frozen=True)
class Release:
    engine: Engine
    version: str
    is_named: bool = False  # otherwise the version is unknown, and the newest stands in for it

    @classmethod
    def parse(cls, text: str) -> Release:
        """From NAME or NAME@VERSION, as `--engine` takes it."""
        name, _, version = text.strip().replace("==", "@").partition("@")
        engine, version = engine_named(name), version.strip().removeprefix("v")
        if version and len(version_numbers(version)) < 2 <= len(engine.releases):
            raise ForgeError(
                "engine-unknown",
                f"{version!r} is not a {engine.title} version.",
                f"Write it as in {engine.name}@{engine.version}.",
            )
        return cls(engine, version or engine.version, is_named=bool(version))

    @classmethod
    def of_server(cls, name: str, version: str | None) -> Release:
        """From a server's own word, which may be missing or name no release."""
        if version and not version.startswith("0.0.0"):  # a build from source
            with suppress(ForgeError):
                return cls.parse(f"{name}@{version}")
        return cls.parse(name)

    def __str__(self) -> str:
        return f"{self.engine.title} {self.version}"

    @property
    def option(self) -> str:
        """What `parse` turns back into this release."""
        return f"{self.engine.name}@{self.version}" if self.is_named else self.engine.name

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
