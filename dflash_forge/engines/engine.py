"""Everything that is known of one engine.

It comes from the engine's files in catalog/, which are read when it is first asked for.
catalog/common.toml describes them.
"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from itertools import groupby
from pathlib import Path
from types import ModuleType
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.config.model import ResolvedConfig
from dflash_forge.core.findings import Cure, Finding, ForgeError
from dflash_forge.engines import conditions as shared_conditions
from dflash_forge.engines.effective import Config, EffectiveConfig, VariantSupport
from dflash_forge.engines.faults import KnownFault, Requirement, conditions
from dflash_forge.engines.launch.syntax import LaunchSyntax
from dflash_forge.engines.model_classes import ABSENT, ModelClasses
from dflash_forge.engines.serving import Serving, cannot_express
from dflash_forge.engines.setup import Setup
from dflash_forge.engines.versions import version_numbers
from dflash_forge.targets.facts import TargetFacts

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# By the name that --engine takes, in the order of listings.
_MODULES = {
    "z-lab": "zlab",
    "vllm": "vllm",
    "sglang": "sglang",
    "llama.cpp": "llama_cpp",
    "speculators": "speculators",
    "mlx": "mlx",
    "mlx-vlm": "mlx_vlm",
    "lmdeploy": "lmdeploy",
}
ENGINE_NAMES = tuple(_MODULES)
_UNCHECKED = "no earlier release was checked"
_CATALOG = Path(__file__).with_name("catalog")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Engine:
    name: str  # as given to --engine
    title: str
    version: str  # the release that the rules were read from
    # Where releases are numbered builds: the build of each commit that is known.
    commits: Mapping[str, str] = field(default_factory=dict)
    casts: frozenset[str]  # fields that it converts when they are written as text
    strictly_typed: bool = True  # whether a refusal by the config class stops it
    reads_gguf: bool = False  # whether the rules hold for a GGUF file too
    variants: Mapping[str, VariantSupport]
    fields: Mapping[str, Mapping[str, Any]]
    code: ModuleType  # has `read`, and may have `objections`
    serving: Serving
    known_faults: Sequence[KnownFault]
    classes: ModelClasses | None = None  # where they were extracted from its source
    launch_syntax: LaunchSyntax | None = None  # where --command can read its launch line
    messages: str | None = None  # the stem of its file of other messages, where its logs are read

    @property
    def releases(self) -> tuple[str, ...]:
        """Those whose source was read, oldest first."""
        return tuple(self.classes.lists["releases"]) if self.classes else (self.version,)

    def releases_with(self, kind: str, name: str, mark: str | None = None) -> list[str]:
        """Those that have a class among their "targets" or "drafters"; with `mark`, so marked."""
        row = self.classes.lists[kind].get(name, "") if self.classes else ""
        marks = zip(self.releases, row, strict=False)
        return [release for release, own in marks if own != ABSENT and mark in (None, own)]

    @property
    def upgrade_to_newest(self) -> Cure:
        advice = f"Upgrade to {self.title} {self.version}."
        return Cure(release=f"{self.name}@{self.version}", advice=advice)

    def read(self, config: Config, target: TargetFacts | None) -> EffectiveConfig:
        """What the newest release makes of a config."""
        effective = EffectiveConfig(config, "", target, self.variants, self.fields)
        self.code.read(effective)
        return effective

    def objections(self, config: ResolvedConfig, anatomy: Anatomy) -> Iterator[Finding]:
        """What our writers cannot put into its layout. An error refuses the export."""
        is_exempt = self.serving.heads_draft_from_anchor and config.variant_keys.anchor_keys
        if self.serving.no_anchor_drafts and config.sample_from_anchor and not is_exempt:
            yield cannot_express(self.title, self.serving.no_anchor_drafts)
        if hasattr(self.code, "objections"):
            yield from self.code.objections(config, anatomy)

    def faults_for(self, setup: Setup) -> list[KnownFault]:
        """The faults that bear on a setup, of any release."""
        lacking = [*self.classes.drafter_faults(setup)] if self.classes else []
        if not setup.effective.values:  # it does not read this layout, or we have no rules for it
            return [*(f for f in self.known_faults if not (f.when or f.predicate)), *lacking]
        found = [fault for fault in self.known_faults if fault.holds(setup)]
        return [*found, *lacking, *(self.classes.target_faults(setup) if self.classes else ())]

    def requirement(self, faults: Sequence[KnownFault], since: str = "") -> Requirement:
        """The last run of releases, from `since` on, that has the fewest and lightest `faults`."""
        among = [each for each in self.releases if version_numbers(each) >= version_numbers(since)]
        runs = groupby(among, lambda release: [f for f in faults if f.is_in(release)])
        kept, best = min(reversed([(f, list(run)) for f, run in runs]), key=lambda r: _harm(r[0]))
        first, last = self.releases.index(best[0]), self.releases.index(best[-1])

        def objection(version: str) -> str:
            added = (f for f in faults if f.is_in(version) and f not in kept)
            return next((f"{version} {fault.does}" for fault in added), "")

        if first:
            before = objection(self.releases[first - 1])
        else:
            ending = (f.does for f in faults if f.fixed == best[0])
            before = next((f"every earlier release {does}" for does in ending), _UNCHECKED)
        if best[-1] == self.version:
            return Requirement(best[0], before)
        reasons = filter(None, [before, objection(self.releases[last + 1])])
        return Requirement(best[0], "; ".join(reasons), best[-1])

    def upgrade(self, fault: KnownFault, setup: Setup) -> Cure | None:
        """The move to a release that mends a fault, and leads into no other that can be avoided."""
        if not fault.fixed:
            return None
        certain = [
            each
            for each in self.faults_for(setup)
            if each.effect != "risks" and (not each.portable or each.is_fatal(setup))
        ]
        needed = self.requirement(certain, since=fault.fixed)
        is_plain = needed.last is None and needed.version == fault.fixed
        advice = f"Upgrade to {self.title} {needed}{'' if is_plain else f': {needed.reason}'}."
        return Cure(fault.does, release=f"{self.name}@{needed.version}", advice=advice)


def _harm(faults: Sequence[KnownFault]) -> tuple[int, int, int]:
    """To compare by: the fatal faults that nothing works around, all such, and all."""
    lasting = [fault for fault in faults if not fault.workaround]
    return sum(fault.effect in ("stops", "ruins") for fault in lasting), len(lasting), len(faults)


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
    stem = _MODULES[name]
    code, facts = import_module(f"{__package__}.catalog.{stem}"), dict(read_table(stem))
    if syntax := facts.pop("launch", None):
        offset = facts["serving"].get("count_offset", 0)
        facts["launch_syntax"] = LaunchSyntax(
            speculation=code.speculation, switch=code.switch, count_offset=offset, **syntax
        )
    if "classes" in facts:
        lists = json.loads((_CATALOG / f"{stem}_classes.json").read_bytes())
        facts["classes"] = ModelClasses(name, lists=lists, **facts["classes"])
    functions = vars(shared_conditions) | vars(code)
    return Engine(
        name=name,
        code=code,
        casts=frozenset(facts.pop("casts")),
        variants={key: VariantSupport(**entry) for key, entry in facts.pop("variants").items()},
        serving=Serving(**facts.pop("serving")),
        known_faults=[
            KnownFault(id=f"{name}/{key}", functions=functions, **_completed(**row))
            for key, row in facts.pop("faults").items()
        ],
        **facts,
    )


def _completed(like: str | None = None, **row: Any) -> dict[str, Any]:
    """A row's keys replace those of the common one that it is like, but conditions add up."""
    common = _completed(**read_table("common")["faults"][like]) if like else {}
    return common | row | {"when": (*common.get("when", ()), *conditions(row.get("when", {})))}


@cache
def read_table(stem: str) -> Mapping[str, Any]:
    return tomllib.loads((_CATALOG / f"{stem}.toml").read_text(encoding="utf-8"))
