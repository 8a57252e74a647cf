"""Finding the config, the weights and the target from whichever of them the user named."""

from __future__ import annotations

import json
import os
import posixpath
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.folders import model_folder
from dflash_forge.checkpoint.open import is_weights_file, open_checkpoint
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.checkpoint.trainer_files import MODELOPT_STATE
from dflash_forge.config.dialects import dialect_of, read_spec, recorded_target
from dflash_forge.config.field import NESTED
from dflash_forge.config.model import ResolvedConfig, StatedConfig
from dflash_forge.config.provenance import NOTE_KEY
from dflash_forge.config.zlab import write_zlab
from dflash_forge.core import files, hub, jsontext, limits
from dflash_forge.core.advice import RECOVERED_NAME, NextSteps
from dflash_forge.core.findings import Finding, ForgeError, warning
from dflash_forge.drafters.registry import TABLE
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.load import load_target

if TYPE_CHECKING:
    from dflash_forge.rules.inputs import CheckInputs

CONFIG_NAME = "config.json"
_BESIDE_A_TARGETS = "drafter_config.json"
# A config under one of these names belongs to the weights beside it.
CONFIG_NAMES = (CONFIG_NAME, RECOVERED_NAME, _BESIDE_A_TARGETS)


@dataclass(frozen=True)
class ConfigFile:
    """A config as its file has it. GGUF metadata is put into the z-lab layout."""

    origin: str  # for messages
    raw: dict[str, Any]
    path: Path | None = None  # the JSON file, if it is one on this machine
    findings: tuple[Finding, ...] = ()  # about its syntax
    from_gguf: bool = False
    notices: tuple[Finding, ...] = ()  # about where it was read from

    @property
    def spec(self) -> StatedConfig:
        return read_spec(self.raw, self.origin, TABLE)

    def examined(
        self, anatomy: Anatomy | None = None, target: TargetFacts | None = None
    ) -> CheckInputs:
        from dflash_forge.rules.inputs import examine  # infer-config needs no rule and no engine

        inputs = examine(
            self.raw, self.origin, anatomy=anatomy, target=target, from_gguf=self.from_gguf
        )
        return replace(inputs, path=self.path)

    def usable(
        self, anatomy: Anatomy | None = None, target: TargetFacts | None = None
    ) -> CheckInputs:
        """As `examined`, but a value that cannot be read is refused, not left to a default."""
        inputs = self.examined(anatomy, target)
        for finding in inputs.typed.findings:
            if finding.severity == "error":
                raise ForgeError(finding.code, finding.message, finding.fix)
        return inputs

    @property
    def recorded_target(self) -> str | None:
        return recorded_target(self.raw, self.origin)


def find_config(source: files.PathLike) -> ConfigFile | None:
    """The config in a JSON or GGUF file, in a folder or a hub repo, or beside a weights file."""
    place = hub.locate(source)
    if isinstance(place, hub.Repo):
        return _hub_config(place)
    if place.suffix.lower() == ".gguf":
        from dflash_forge.config.gguf import read_gguf_spec

        spec = read_gguf_spec(open_checkpoint(place).metadata, str(place), TABLE)
        return ConfigFile(str(place), write_zlab(spec), from_gguf=True)
    if place.is_dir() and not files.occupied(place / CONFIG_NAME):
        place = model_folder(place)
    if place.is_dir() or is_weights_file(place):
        place = config_in(place if place.is_dir() else place.parent)
        if not files.occupied(place):
            return None
    document = jsontext.read_json_object(place)
    return ConfigFile(str(place), document.value, place, document.findings)


def config_in(folder: Path) -> Path:
    """Where the drafter's config belongs. ModelOpt gives config.json to the target."""
    usual = folder / CONFIG_NAME
    if files.occupied(folder / MODELOPT_STATE):
        with suppress(ForgeError):
            is_drafters = has_drafter_keys(jsontext.read_json_object(usual).value)
            if not is_drafters and open_checkpoint(folder).is_inside_target:
                return folder / _BESIDE_A_TARGETS
    return usual


def has_drafter_keys(config: dict[str, Any]) -> bool:
    marks = {NESTED, NOTE_KEY, "target_layer_ids"}
    return dialect_of(config) == "speculators" or bool(config.keys() & marks)


def embedded_config(checkpoint: Checkpoint) -> ConfigFile | None:
    """A GGUF file is its own config, also when only its folder was named."""
    return find_config(checkpoint.files[0]) if checkpoint.format == "gguf" else None


def require_config(source: files.PathLike) -> ConfigFile:
    if config := find_config(source):
        return config
    raise ForgeError(
        "config-not-found",
        f"No {CONFIG_NAME} was found for {os.fspath(source)}.",
        f"Write one: `{NextSteps(os.fspath(source), None).infer_config()}`",
    )


def require_target(given: files.PathLike | None, config: ConfigFile | None) -> TargetFacts:
    """The target that the user named, or else the one that the config records."""
    source = config.recorded_target if given is None and config else given
    if source is None:
        where = f", and {config.origin} records none" if config else ""
        raise ForgeError(
            "target-not-given",
            f"No target was given{where}.",
            "Pass --target with the hub id or folder of the model that the drafter serves.",
        )
    return load_target(source)


def defaults_used(config: ResolvedConfig, origin: str) -> list[Finding]:
    used = ", ".join(f"{name} {json.dumps(value)}" for name, value in config.defaulted.items())
    message = f"{origin} leaves values out, so its loader's defaults were used: {used}."
    fix = "State them in the config, if the drafter was trained with others."
    return [warning("config-fallback", message, fix)] if used else []


def require_local(checkpoint: Checkpoint) -> None:
    """Refuse a hub id where tensor values are needed; only its header was read."""
    if not checkpoint.files:
        raise ForgeError(
            "needs-local-file",
            f"{checkpoint.source} is on the hub, and this needs the weights themselves.",
            "Fetch them with `hf download`, then give the folder.",
        )


def _hub_config(repo: hub.Repo) -> ConfigFile | None:
    name = posixpath.join(repo.folder, CONFIG_NAME)
    notices = []
    try:
        data = hub.read_file(repo, name, limits.CONFIG_BYTES)
    except ForgeError as failure:
        cached = hub.cached_file(repo, name)
        if not cached or failure.finding.code not in hub.ACCESS_FAILURES:
            raise
        notices.append(hub.cache_notice(repo, cached, failure))
        data = files.read_bytes(cached, limits.CONFIG_BYTES)
    if data is None:
        return None
    document = jsontext.decode_json_object(data, f"{repo}/{name}")
    return ConfigFile(
        f"{repo}/{name}", document.value, findings=document.findings, notices=tuple(notices)
    )
