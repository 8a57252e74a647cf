"""Everything that is known of one engine.

Each engine has a folder. Its facts are in engine.toml, whose format common.toml describes, and the
code for what is no table is in __init__.py and launch.py. A folder is read when first asked for.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from dflash_forge.core.findings import ForgeError
from dflash_forge.engines import predicates  # noqa: F401  the files name them
from dflash_forge.engines.classes import ModelClasses
from dflash_forge.engines.conditions import conditions
from dflash_forge.engines.effective import Config, EffectiveConfig, VariantSupport
from dflash_forge.engines.faults import KnownFault, Requirement, version_numbers
from dflash_forge.engines.launch_syntax import LaunchSyntax
from dflash_forge.engines.serving import Serving
from dflash_forge.engines.setup import Setup
from dflash_forge.targets.facts import TargetFacts

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# By the name that --engine takes, in the order of listings.
_FOLDERS = {
    "z-lab": "zlab",
    "vllm": "vllm",
    "sglang": "sglang",
    "llama.cpp": "llama_cpp",
    "speculators": "speculators",
    "mlx": "mlx",
    "mlx-vlm": "mlx_vlm",
    "lmdeploy": "lmdeploy",
}
ENGINE_NAMES = tuple(_FOLDERS)
_HOME = Path(__file__).parent


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Engine:
    name: str  # as given to --engine
    title: str
    version: str  # the release that the rules were read from
    casts: frozenset[str]  # fields that it converts when they are written as text
    strictly_typed: bool = True  # whether a refusal by the config class stops it
    reads_gguf: bool = False  # whether the rules hold for a GGUF file too
    variants: Mapping[str, VariantSupport]
    fields: Mapping[str, Mapping[str, Any]]
    config_rules: Callable[[EffectiveConfig], None]
    serving: Serving
    known_faults: Sequence[KnownFault]
    classes: ModelClasses | None = None  # where they were extracted from its source
    launch_syntax: LaunchSyntax | None = None  # where --command can read its launch line

    @property
    def releases(self) -> tuple[str, ...]:
        """Those whose source was read, oldest first."""
        return self.classes.releases if self.classes else (self.version,)

    def exports(self, variant: str) -> bool:
        return variant in self.variants

    def read(self, config: Config, target: TargetFacts | None) -> EffectiveConfig:
        """What the newest release makes of a config."""
        effective = EffectiveConfig(config, "", target, self.variants, self.fields)
        self.config_rules(effective)
        return effective

    def faults_for(self, setup: Setup) -> list[KnownFault]:
        """The faults that bear on a setup, of any release."""
        if not setup.effective.values:  # it does not read this layout, or we have no rules for it
            return [fault for fault in self.known_faults if fault.since == "0" and fault.fixed]
        found = [fault for fault in self.known_faults if fault.holds(setup)]
        return [*found, *(self.classes.faults_for(setup) if self.classes else ())]

    def oldest_release(self, faults: Sequence[KnownFault]) -> Requirement:
        """The release from which those of `faults` that were ever fixed are all gone."""
        fixes = {fault.fixed: fault for fault in reversed(faults) if fault.fixed}
        version = max(fixes, key=version_numbers, default="0")
        if not fixes or version_numbers(version) < version_numbers(self.releases[0]):
            return Requirement(self.releases[0], "no earlier release was checked")
        earlier = [each for each in self.releases if fixes[version].is_in(each)]
        subject = earlier[-1] if earlier else "every earlier release"
        return Requirement(version, f"{subject} {fixes[version].does}")


def engine_named(name: str) -> Engine:
    """Case and punctuation do not count."""
    for known in ENGINE_NAMES:
        if re.sub("[^a-z]", "", known) == re.sub("[^a-z]", "", name.lower()):
            return _load(known)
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


@cache
def _load(name: str) -> Engine:
    folder, package = _HOME / _FOLDERS[name], f"{__package__}.{_FOLDERS[name]}"
    code, facts = import_module(package), dict(_read_table(folder / "engine.toml"))
    objections = getattr(code, "objections", None)
    serving = Serving(title=facts["title"], own_objections=objections, **facts.pop("serving"))
    if syntax := facts.pop("launch", None):
        launch = import_module(f"{package}.launch")
        facts["launch_syntax"] = LaunchSyntax(
            speculation=launch.speculation,
            switch=launch.switch,
            count_offset=serving.count_offset,
            **syntax,
        )
    if "classes" in facts:
        facts["classes"] = ModelClasses(name, folder / "classes.json", **facts["classes"])
    rows = facts.pop("faults").items()
    return Engine(
        name=name,
        casts=frozenset(facts.pop("casts")),
        variants={key: VariantSupport(**entry) for key, entry in facts.pop("variants").items()},
        config_rules=code.read,
        serving=serving,
        known_faults=[KnownFault(id=f"{name}/{key}", **_completed(**row)) for key, row in rows],
        **facts,
    )


def _completed(like: str | None = None, **row: Any) -> dict[str, Any]:
    """A row's keys replace those of the common one that it is like, but conditions add up."""
    common = _completed(**_read_table(_HOME / "common.toml")["faults"][like]) if like else {}
    return common | row | {"when": (*common.get("when", ()), *conditions(row.get("when", {})))}


@cache
def _read_table(path: Path) -> Mapping[str, Any]:
    return tomllib.loads(path.read_text(encoding="utf-8"))
