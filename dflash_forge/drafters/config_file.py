"""A drafter's config as its file has it, and which file that is."""

from __future__ import annotations

import json
import os
import posixpath
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.folders import (
    MODELOPT_STATE,
    PICKLE_SUFFIXES,
    STANDARD_NAMES,
    WEIGHT_SUFFIXES,
    model_folder,
    weights_in,
)
from dflash_forge.checkpoint.open import is_weights_file, open_checkpoint
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.config.dialects import dialect_of, read_spec, recorded_target, write_zlab
from dflash_forge.config.fields import NESTED
from dflash_forge.config.gguf import read_gguf_spec
from dflash_forge.config.model import ResolvedConfig, StatedConfig
from dflash_forge.config.provenance import NOTE_KEY
from dflash_forge.core import files, hub, jsontext, limits
from dflash_forge.core.advice import RECOVERED_NAME, NextSteps
from dflash_forge.core.findings import Finding, ForgeError, warning
from dflash_forge.core.writing import FileKind
from dflash_forge.drafters.registry import TABLE, dissect
from dflash_forge.targets.folder import is_gguf

CONFIG_NAME = "config.json"
_BESIDE_A_TARGETS = "drafter_config.json"
# A config under one of these names belongs to the weights beside it.
CONFIG_NAMES = (CONFIG_NAME, RECOVERED_NAME, _BESIDE_A_TARGETS)


@dataclass(frozen=True)
class ConfigFile:
    """GGUF metadata is put into the z-lab layout."""

    origin: str  # for messages
    raw: dict[str, Any]
    path: Path | None = None  # the JSON file, if it is one on this machine
    findings: tuple[Finding, ...] = ()  # about its syntax
    from_gguf: bool = False
    notices: tuple[Finding, ...] = ()  # about where it was read from

    @property
    def spec(self) -> StatedConfig:
        return read_spec(self.raw, self.origin, TABLE)

    @property
    def recorded_target(self) -> str | None:
        return recorded_target(self.raw, self.origin)


def find_config(source: files.PathLike, checkpoint: Checkpoint | None = None) -> ConfigFile | None:
    """A JSON file itself, or the config that an engine would read with the weights at `source`.

    GGUF weights are their own config, whatever lies beside them: llama.cpp reads no config.json.
    `checkpoint` is those weights, if they are already open.
    """
    place = hub.locate(source)
    if isinstance(place, hub.Repo):
        return _hub_config(place)
    if place.is_dir() or is_weights_file(place):
        if checkpoint is None and _holds_gguf(place):
            checkpoint = open_checkpoint(place)
        if checkpoint and checkpoint.format == "gguf":
            origin = str(checkpoint.files[0])
            spec = read_gguf_spec(checkpoint.metadata, origin, TABLE)
            return ConfigFile(origin, write_zlab(spec), from_gguf=True)
        folder = place if place.is_dir() else place.parent
        if place.is_dir() and not files.occupied(place / CONFIG_NAME):
            folder = model_folder(place)
        if not files.occupied(place := config_in(folder)):
            return None
    document = jsontext.read_json_object(place)
    return ConfigFile(str(place), document.value, place, document.findings)


def require_config(source: files.PathLike) -> ConfigFile:
    if config := find_config(source):
        return config
    raise no_config(os.fspath(source))


def no_config(name: str) -> ForgeError:
    fix = f"Write one: `{NextSteps(name, None).infer_config()}`"
    return ForgeError("config-not-found", f"No {CONFIG_NAME} was found for {name}.", fix)


def config_in(folder: Path) -> Path:
    """Where the drafter's config belongs. ModelOpt gives config.json to the target."""
    usual = folder / CONFIG_NAME
    if files.occupied(folder / MODELOPT_STATE):
        with suppress(ForgeError):
            is_drafters = _has_drafter_keys(jsontext.read_json_object(usual).value)
            if not is_drafters and open_checkpoint(folder).is_inside_target:
                return folder / _BESIDE_A_TARGETS
    return usual


def defaults_used(config: ResolvedConfig, origin: str) -> list[Finding]:
    used = ", ".join(f"{name} {json.dumps(value)}" for name, value in config.defaulted.items())
    message = f"{origin} leaves values out, so its loader's defaults were used: {used}."
    fix = "State them in the config, if the drafter was trained with others."
    return [warning("config-fallback", message, fix)] if used else []


def _holds_gguf(place: Path) -> bool:
    try:
        return is_gguf(weights_in(place) if place.is_dir() else place)
    except ForgeError:
        return False


def _hub_config(repo: hub.Repo) -> ConfigFile | None:
    name = posixpath.join(repo.folder, CONFIG_NAME)
    notices: tuple[Finding, ...] = ()
    try:
        data = hub.read_file(repo, name, limits.CONFIG_BYTES)
    except ForgeError as failure:
        cached = hub.cached_file(repo, name)
        if not cached or failure.finding.code not in hub.ACCESS_FAILURES:
            raise
        notices = (hub.cache_notice(repo, cached, failure),)
        data = files.read_bytes(cached, limits.CONFIG_BYTES)
    if data is None:
        return None
    document = jsontext.decode_json_object(data, f"{repo}/{name}")
    return ConfigFile(f"{repo}/{name}", document.value, None, document.findings, notices=notices)


def _has_drafter_keys(config: dict[str, Any]) -> bool:
    marks = {NESTED, NOTE_KEY, "target_layer_ids"}
    return dialect_of(config) == "speculators" or bool(config.keys() & marks)


def _is_drafter(path: Path) -> bool:
    try:
        return dissect(open_checkpoint(path)).geometry is not None
    except ForgeError:
        return False


def _is_drafter_config(path: Path) -> bool:
    """By its keys, or else by the weights that an engine would load with it."""
    try:
        config = jsontext.read_json_object(path).value
    except ForgeError:
        config = {}
    if _has_drafter_keys(config):
        return True
    if path.name != CONFIG_NAME or config_in(path.parent) != path:
        return False
    weights = [each for each in path.parent.iterdir() if each.name.endswith(WEIGHT_SUFFIXES)]
    # Beside other weights, a pickle is training state.
    weights = [each for each in weights if each.suffix not in PICKLE_SUFFIXES] or weights
    standard = [each for each in weights if each.name in STANDARD_NAMES]
    # Another model's config is the drafter's own only where it was copied in to serve as that.
    owners = standard if config else standard or weights
    return bool(owners) and all(map(_is_drafter, owners))


# What --force may replace with a config.
CONFIG = FileKind("a drafter's config", _is_drafter_config, backed_up=True)
