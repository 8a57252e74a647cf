"""A drafter's weights and the config that they came with: the one way to open either."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.folders import (
    MODELOPT_STATE,
    WEIGHT_SUFFIXES,
    holds_weights,
    model_folder,
    weights_in,
)
from dflash_forge.checkpoint.memory import CONFIG, MODULE, Source, name_of
from dflash_forge.checkpoint.naming import DRAFTER_FOLDER, gguf_url, spelled_out
from dflash_forge.checkpoint.open import is_weights_file, local_checkpoint, open_checkpoint
from dflash_forge.checkpoint.table import MASK_FILE, Checkpoint
from dflash_forge.config.dialects import dialect_of, read_stated, recorded_target, write_zlab
from dflash_forge.config.fields import NESTED
from dflash_forge.config.gguf import read_gguf_config
from dflash_forge.config.model import ResolvedConfig, StatedConfig
from dflash_forge.config.provenance import NOTE_KEY
from dflash_forge.core import files, hub, jsontext, limits
from dflash_forge.core.advice import RECOVERED_NAME, NextSteps, forge_command, shell_path
from dflash_forge.core.findings import Finding, ForgeError, info, spelled, warning
from dflash_forge.core.progress import Progress, silent
from dflash_forge.drafters.registry import TABLE, dissect, require_supported, variant_named
from dflash_forge.drafters.variant import Variant
from dflash_forge.targets.folder import is_gguf

CONFIG_NAME = "config.json"
_BESIDE_A_TARGETS = "drafter_config.json"
# A config under one of these names belongs to the weights beside it.
_CONFIG_NAMES = (CONFIG_NAME, RECOVERED_NAME, _BESIDE_A_TARGETS)
OWN_HEAD = "mtp"  # as an argument, the target's own head; a file of that name is ./mtp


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
    def stated(self) -> StatedConfig:
        return read_stated(self.raw, self.origin, TABLE)

    @property
    def recorded_target(self) -> str | None:
        return recorded_target(self.raw, self.origin)


@dataclass(frozen=True)
class Drafter:
    """Either part may be absent. A caller that needs one asks with `require_...`."""

    name: str  # as given
    checkpoint: Checkpoint | None = None
    anatomy: Anatomy | None = None  # None also where the checkpoint's tensors are amiss
    config: ConfigFile | None = None
    weights_error: ForgeError | None = None  # why there is no anatomy, if weights were looked for
    notices: tuple[Finding, ...] = ()  # about how the two parts were paired
    weights_name: str = ""  # the path or hub id that the weights were opened by

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Drafter:
        """From a table of tensors, wherever those lie."""
        try:
            return cls(checkpoint.source, checkpoint, dissect(checkpoint))
        except ForgeError as failure:
            return cls(checkpoint.source, checkpoint, weights_error=failure)

    @property
    def is_own_head(self) -> bool:
        return self.name == OWN_HEAD and not self.weights_name and not self.weights_error

    @property
    def target_name(self) -> str | None:
        """The one that its config records, or else the one in whose dflash/ folder it lies."""
        if self.config and self.config.recorded_target:
            return self.config.recorded_target
        return _enclosing_target(self.weights_name) if self.weights_name else None

    @property
    def variant(self) -> Variant:
        return variant_named(OWN_HEAD if self.is_own_head else self.require_weights()[1].variant)

    @property
    def findings(self) -> tuple[Finding, ...]:
        """What opening it showed, apart from `weights_error` and the config's syntax."""
        weights = self.anatomy or self.checkpoint
        return (
            *(self.config.notices if self.config else ()),
            *(weights.findings if weights else ()),
            *self.notices,
        )

    @property
    def unusable(self) -> tuple[Finding, ...]:
        """`weights_error`, for a caller that can go on with the config alone."""
        found = self.weights_error.finding if self.weights_error else None
        if found is None or found.code == "checkpoint-not-found":
            return ()
        if found.code in (*hub.ACCESS_FAILURES, "checkpoint-ambiguous"):
            fix = "Name them to `dflash-forge validate` with --weights."
            return (warning("weights-not-checked", found.message, fix),)
        return (found,)

    def require_weights(self) -> tuple[Checkpoint, Anatomy]:
        if self.checkpoint and self.anatomy:
            return self.checkpoint, self.anatomy
        raise self.weights_error or ForgeError(
            "checkpoint-not-found",
            f"{self.name} is a config, and this needs the drafter's weights.",
            "Name the weights, or their folder.",
        )

    def require_config(self) -> ConfigFile:
        if self.config is None:
            if files.is_in_memory(self.name):
                require_supported(self.require_weights()[1], self.name)
            raise _no_config(self.name)
        return self.config

    def downloaded(self, progress: Progress = silent) -> Drafter:
        """With values that can be read. Damage shows in the header, before gigabytes arrive."""
        if self.is_own_head:
            return self
        checkpoint = self.require_weights()[0]
        if checkpoint.opening:
            require_local(checkpoint)
            return self
        if checkpoint.files:
            checkpoint = replace(checkpoint, source=self.weights_name or self.name)
        else:
            checkpoint = local_checkpoint(self.weights_name, progress)
        return replace(self, checkpoint=checkpoint, anatomy=dissect(checkpoint))


def drafter_in(source: Source) -> Source:
    """What a user means by this drafter: the one that a target keeps, or one GGUF file of a repo.

    Engines make no such choice, so this is not for a name from a launch line or a log.
    """
    if not isinstance(source, files.PATHS):
        return source
    place = hub.locate(source := spelled_out(source, as_drafter=True))
    if isinstance(place, Path):
        own = place / DRAFTER_FOLDER
        return str(own) if holds_weights(own) and _is_target(place) else source
    weights: list[str] = []
    with suppress(ForgeError):  # opening it will say why
        names = () if place.path else hub.known_files(place)
        weights = [name for name in names if name.lower().endswith(WEIGHT_SUFFIXES)]
    if DRAFTER_FOLDER in map(posixpath.dirname, weights) and _is_target(source):
        return hub.file_url(place, DRAFTER_FOLDER)
    suffixes = {posixpath.splitext(name)[1].lower() for name in weights}
    if ".gguf" in suffixes and ".safetensors" not in suffixes:
        return gguf_url(place, weights, "", as_drafter=True)
    return source


def open_drafter(
    source: Source,
    *,
    config: Source | None = None,
    weights: Source | None = None,
    read_config: bool = True,
) -> Drafter:
    """From a file of either kind, a folder, a hub id or memory. Only headers are read.

    `config` and `weights` stand in for what `source` has, and must be usable. Without
    `read_config`, the config at `source` is left alone, so it may be damaged.
    """
    name, place = name_of(source), hub.locate(source) if isinstance(source, files.PATHS) else None
    file = None if config is None else require_config(config)
    finds_config = read_config and file is None
    if weights is not None:
        drafter = _open_weights(name, drafter_in(weights))
        drafter.require_weights()
        return _paired(drafter, find_config(source) if finds_config else file)
    if not finds_config:
        return _paired(_open_weights(name, source), file)
    if not isinstance(place, Path) or place.is_dir() or is_weights_file(place):
        drafter = _open_weights(name, source)
    elif place.name in _CONFIG_NAMES:
        drafter = _open_weights(name, place.parent)
    else:
        drafter = Drafter(name)
    return _paired(drafter, _config_beside(drafter, source))


def open_drafters(sources: Sequence[Source], *, config: Source | None = None) -> list[Drafter]:
    """Drafters to measure, each with weights or as `mtp`. `config` is for the first.

    A config alone takes the latest weights before it, and bare weights take the latest config
    of their shape.
    """
    drafters: list[Drafter] = []
    for source in sources:
        file = None if drafters or config is None else require_config(config)
        earlier = [each for each in reversed(drafters) if each.checkpoint]
        if isinstance(source, str) and source == OWN_HEAD:
            drafters.append(Drafter(OWN_HEAD))
            continue
        weights = source = drafter_in(source)
        if files.is_in_memory(name := name_of(source)) and drafters:
            name = f"{name[:-1]}_{len(drafters) + 1}>"
        if file is None and _is_config_alone(source):
            file = require_config(source)
            if earlier:
                drafters.append(_paired(replace(earlier[0], name=name, notices=()), file))
                continue
            weights = file.path.parent if file.path else source
        drafter = _open_weights(name, weights)
        drafter.require_weights()
        drafter = _paired(drafter, file or _config_beside(drafter, source))
        drafters.append(drafter if drafter.config else _with_shared_config(drafter, earlier))
    return drafters


def find_config(source: Source, checkpoint: Checkpoint | None = None) -> ConfigFile | None:
    """A JSON file itself, or the config that an engine would read with the weights at `source`.

    GGUF weights are their own config, whatever lies beside them: llama.cpp reads no config.json.
    `checkpoint` is those weights, if they are already open.
    """
    if not isinstance(source, files.PATHS):
        return _config_in_memory(source)
    place = hub.locate(source)
    if isinstance(place, hub.Repo) or place.is_dir() or is_weights_file(place):
        if checkpoint is None and _holds_gguf(place):
            checkpoint = open_checkpoint(source)
        if checkpoint and checkpoint.format == "gguf":
            origin = _gguf_file(checkpoint)
            stated = read_gguf_config(checkpoint.metadata, origin, TABLE)
            return ConfigFile(origin, write_zlab(stated), from_gguf=True)
        if isinstance(place, hub.Repo):
            return _hub_config(place)
        folder = place if place.is_dir() else place.parent
        if place.is_dir() and not files.occupied(place / CONFIG_NAME):
            folder = model_folder(place)
        if not files.occupied(place := config_in(folder)):
            return None
    document = jsontext.read_json_object(place)
    return ConfigFile(str(place), document.value, place, document.findings)


def require_config(source: Source) -> ConfigFile:
    if config := find_config(spelled_out(source, as_drafter=True)):
        return config
    raise _no_config(name_of(source))


def config_in(folder: Path) -> Path:
    """Where the drafter's config belongs. ModelOpt gives config.json to the target."""
    usual = folder / CONFIG_NAME
    if files.occupied(folder / MODELOPT_STATE):
        with suppress(ForgeError):
            is_drafters = has_drafter_keys(jsontext.read_json_object(usual).value)
            if not is_drafters and open_checkpoint(folder).is_inside_target:
                return folder / _BESIDE_A_TARGETS
    return usual


def defaults_used(config: ResolvedConfig, origin: str) -> list[Finding]:
    used = spelled(config.defaulted)
    message = f"{origin} leaves values out, so its loader's defaults were used: {used}."
    fix = "State them in the config, if the drafter was trained with others."
    return [warning("config-fallback", message, fix)] if used else []


def has_drafter_keys(config: dict[str, Any]) -> bool:
    marks = {NESTED, NOTE_KEY, "target_layer_ids"}
    return dialect_of(config) == "speculators" or bool(config.keys() & marks)


def mask_file(checkpoint: Checkpoint) -> Path | None:
    """The mask token's row, saved beside the weights. llama.cpp reads no such file."""
    if checkpoint.folder is None or checkpoint.format == "gguf":
        return None
    return path if files.occupied(path := checkpoint.folder / MASK_FILE) else None


def require_local(checkpoint: Checkpoint) -> None:
    """Refuse a hub id where tensor values are needed and nothing may be downloaded."""
    if checkpoint.opening:
        if empty := [each.stored_name for each in checkpoint.tensors.values() if not each.gather]:
            message = f"{empty[0]} in {checkpoint.source} is a meta tensor, which has no values."
            raise ForgeError("needs-local-file", message, "Load the weights into the model first.")
    elif not checkpoint.files:
        raise ForgeError(
            "needs-local-file",
            f"{checkpoint.source} is on the hub, and this needs the weights themselves.",
            "Fetch them with `hf download`, then give the folder.",
        )


def gguf_ignores(checkpoint: Checkpoint, config: str) -> Finding:
    path = _gguf_file(checkpoint)
    message = f"{path} is a GGUF file: llama.cpp reads its metadata, not {config}."
    return warning("gguf-has-own-config", message, f"Check what will be served: {_validate(path)}")


def _gguf_file(checkpoint: Checkpoint) -> str:
    return str(checkpoint.files[0]) if checkpoint.files else checkpoint.source


def _is_target(source: files.PathLike) -> bool:
    """By its config alone: a target's weights are many files."""
    with suppress(ForgeError):
        raw = config.raw if (config := find_config(source)) else {}
        classes = str(raw.get("architectures") or "").lower()
        return bool(classes) and "draft" not in classes and not has_drafter_keys(raw)
    return False


def _enclosing_target(name: str) -> str | None:
    if isinstance(place := hub.locate(name), hub.Repo):
        folder, outer = place.folder, str(place)
    else:
        path = (place if place.is_dir() else place.parent).absolute()
        folder, outer = path.name, str(path.parent)
    return outer if folder == DRAFTER_FOLDER and _is_target(outer) else None


def _validate(path: files.PathLike) -> str:
    return f"`{forge_command('validate', shell_path(path))}`"


def _no_config(name: str) -> ForgeError:
    if files.is_in_memory(name):
        fix = f"Pass one as `config`, such as `{NextSteps(name, None).infer_config()}.config`"
        return ForgeError("config-not-found", f"{name} holds no drafter's config.", fix)
    fix = f"Write one: `{NextSteps(name, _enclosing_target(name)).infer_config()}`"
    return ForgeError("config-not-found", f"No {CONFIG_NAME} was found for {name}.", fix)


def _is_config_alone(source: Source) -> bool:
    if not isinstance(source, files.PATHS):
        return name_of(source) == CONFIG
    place = hub.locate(source)
    if not isinstance(place, Path):
        return False
    if place.is_dir():
        return not holds_weights(place)
    return place.suffix.lower() == ".json" and not is_weights_file(place)


def _open_weights(name: str, source: Source) -> Drafter:
    try:
        checkpoint = open_checkpoint(source)
    except ForgeError as failure:
        return Drafter(name, weights_error=failure)
    if not isinstance(source, files.PATHS):
        source = name if name.startswith(checkpoint.source[:-1]) else checkpoint.source  # numbered
        return replace(Drafter.of(replace(checkpoint, source=source)), name=name)
    drafter = replace(Drafter.of(checkpoint), name=name, weights_name=os.fspath(source))
    if not checkpoint.folder or checkpoint.format == "gguf" or not files.as_path(source).is_dir():
        return drafter
    if (other := min(checkpoint.folder.glob("*.gguf"), default=None)) is None:
        return drafter
    message = f"{other} was not read: the folder stands for {checkpoint.files[0].name}."
    notice = info("file-not-read", message, f"If it is the file that you serve: {_validate(other)}")
    return replace(drafter, notices=(notice,))


def _config_in_memory(source: Any) -> ConfigFile | None:
    """A copy, as it would be saved. Of a module, the drafter's own, under whatever wraps it."""
    if (name := name_of(source)) == CONFIG:
        return ConfigFile(name, jsontext.as_saved(source, name))
    owners: dict[int, Any] = {}  # layers share their model's config
    for part in source.modules() if name == MODULE else ():
        owners.setdefault(id(vars(part).get("config")), part)
    for part in owners.values():
        with suppress(ForgeError):  # it has none, or another kind of thing by that name
            raw = jsontext.as_saved(vars(part).get("config"), name)
            if has_drafter_keys(raw) or "num_target_layers" in raw:
                if hasattr(part, "save_pretrained"):  # which adds this
                    raw["architectures"] = [type(part).__name__.removeprefix("FSDP")]
                return ConfigFile(f"{name}.config", raw)
    return None


def _config_beside(drafter: Drafter, source: Source) -> ConfigFile | None:
    """A hub that has refused the weights is asked again only if the cache has a config."""
    if not isinstance(source, files.PATHS):
        return find_config(source)
    place, failure = hub.locate(drafter.name), drafter.weights_error
    if isinstance(place, hub.Repo) and not hub.cached_file(place, _config_in_repo(place)):
        if failure and failure.finding.code in hub.ACCESS_FAILURES:
            raise failure
        if (weights := drafter.checkpoint) and weights.files and weights.format != "gguf":
            return None  # they came from the cache
    return find_config(drafter.name, drafter.checkpoint)


def _holds_gguf(place: Path | hub.Repo) -> bool:
    try:
        return is_gguf(weights_in(place) if isinstance(place, Path) and place.is_dir() else place)
    except ForgeError:
        return False


def _config_in_repo(repo: hub.Repo) -> str:
    return posixpath.join(repo.folder, CONFIG_NAME)


def _hub_config(repo: hub.Repo) -> ConfigFile | None:
    name = _config_in_repo(repo)
    notices: tuple[Finding, ...] = ()
    try:
        data = hub.read_file(repo, name, limits.CONFIG_BYTES)
    except ForgeError as failure:
        cached, notice = hub.fall_back(repo, [name], failure)
        data, notices = files.read_bytes(cached, limits.CONFIG_BYTES), (notice,)
    if data is None:
        return None
    document = jsontext.decode_json_object(data, f"{repo}/{name}")
    return ConfigFile(f"{repo}/{name}", document.value, findings=document.findings, notices=notices)


def _paired(drafter: Drafter, config: ConfigFile | None) -> Drafter:
    """Says so where GGUF weights meet a JSON config, which no server would put together."""
    checkpoint, notices = drafter.checkpoint, drafter.notices
    if config and checkpoint and checkpoint.format == "gguf":
        if not config.from_gguf:
            notices += (gguf_ignores(checkpoint, config.origin),)
        elif checkpoint.folder and files.occupied(beside := checkpoint.folder / CONFIG_NAME):
            message = f"{beside} was not read: a GGUF file is served under its own metadata."
            notices += (info("file-not-read", message),)
    return replace(drafter, config=config, notices=notices)


def _with_shared_config(drafter: Drafter, earlier: list[Drafter]) -> Drafter:
    for other in earlier:
        if other.config and _shape(other) == _shape(drafter):
            message = f"{drafter.name} has no config, so it ran under {other.config.origin}."
            notices = (*drafter.notices, info("config-shared", message))
            return replace(drafter, config=other.config, notices=notices)
    return drafter


def _shape(drafter: Drafter) -> object:
    checkpoint, anatomy = drafter.require_weights()
    if anatomy.geometry:
        return anatomy.variant, anatomy.geometry, anatomy.variant_shapes
    return {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
