"""A drafter's weights and the config that they came with: the one way to open either."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.folders import holds_weights
from dflash_forge.checkpoint.open import is_weights_file, open_checkpoint
from dflash_forge.checkpoint.table import MASK_FILE, Checkpoint
from dflash_forge.core import files, hub
from dflash_forge.core.advice import forge_command, shell_path
from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.core.progress import Progress, silent
from dflash_forge.drafters.config_file import (
    CONFIG_NAME,
    CONFIG_NAMES,
    ConfigFile,
    find_config,
    no_config,
    require_config,
)
from dflash_forge.drafters.registry import dissect, variant_named
from dflash_forge.drafters.variant import Variant

OWN_HEAD = "mtp"  # as an argument, the target's own head; a file of that name is ./mtp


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
    def of(cls, checkpoint: Checkpoint, config: ConfigFile | None = None) -> Drafter:
        """From a table of tensors, wherever those lie."""
        try:
            return cls(checkpoint.source, checkpoint, dissect(checkpoint), config)
        except ForgeError as failure:
            return cls(checkpoint.source, checkpoint, None, config, failure)

    @property
    def is_own_head(self) -> bool:
        return self.name == OWN_HEAD and not self.weights_name and not self.weights_error

    @property
    def variant(self) -> Variant:
        return variant_named(OWN_HEAD if self.is_own_head else self.require_weights()[1].variant)

    @property
    def findings(self) -> tuple[Finding, ...]:
        """Of the opening, but for `weights_error` and the config's syntax."""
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
            raise no_config(self.name)
        return self.config

    def downloaded(self, progress: Progress = silent) -> Drafter:
        """With values that can be read. Damage shows in the header, before gigabytes arrive."""
        if self.is_own_head:
            return self
        local = local_weights(self.require_weights()[0], self.weights_name or self.name, progress)
        return replace(self, checkpoint=local, anatomy=dissect(local))


def open_drafter(
    source: files.PathLike,
    *,
    config: files.PathLike | None = None,
    weights: files.PathLike | None = None,
    read_config: bool = True,
    download: bool = False,
    progress: Progress = silent,
) -> Drafter:
    """From a file of either kind, a folder or a hub id. Only headers are read, unless `download`.

    `config` and `weights` stand in for what `source` has, and must be usable. Without
    `read_config`, the config at `source` is left alone, so it may be damaged.
    """
    name, place = os.fspath(source), hub.locate(source)
    file = None if config is None else require_config(config)
    is_to_find = read_config and file is None
    found = _weights_of(source, place, download) if is_to_find else source
    drafter = _open_weights(found if weights is None else weights)
    drafter = replace(drafter, name=name)
    if weights is not None or download:
        drafter.require_weights()
    if is_to_find:
        file = _config_of(source, drafter if weights is None else Drafter(name))
    drafter = _paired(drafter, file)
    if isinstance(place, Path) and place.is_dir() and config is None and weights is None:
        drafter = replace(drafter, notices=(*drafter.notices, *_other_gguf_files(drafter)))
    return drafter.downloaded(progress) if download else drafter


def open_drafters(
    sources: Sequence[files.PathLike],
    *,
    config: files.PathLike | None = None,
    download: bool = False,
    progress: Progress = silent,
) -> list[Drafter]:
    """Drafters to measure, each with weights or as `mtp`. `config` is for the first.

    A config alone takes the latest weights before it, and bare weights take the latest config
    of their shape.
    """
    drafters: list[Drafter] = []
    for source in sources:
        given, weights = None if drafters else config, None
        earlier = [each for each in reversed(drafters) if each.checkpoint]
        if source == OWN_HEAD:
            drafters.append(Drafter(OWN_HEAD))
            continue
        if given is None and is_config(source):
            file = require_config(source)
            if earlier:
                drafters.append(_paired(replace(earlier[0], name=os.fspath(source)), file))
                continue
            weights = file.path and file.path.parent
        drafter = open_drafter(
            source, config=given, weights=weights, download=download, progress=progress
        )
        drafter.require_weights()
        drafters.append(drafter if drafter.config else _with_shared_config(drafter, earlier))
    return drafters


def is_config(source: files.PathLike) -> bool:
    """Whether this names a config alone: a JSON file, or a folder without weights."""
    place = hub.locate(source)
    if not isinstance(place, Path):
        return False
    if place.is_dir():
        return not holds_weights(place)
    return place.suffix.lower() == ".json" and not is_weights_file(place)


def local_weights(checkpoint: Checkpoint, name: str, progress: Progress) -> Checkpoint:
    if checkpoint.files:
        return replace(checkpoint, source=name)
    from dflash_forge.checkpoint.download import local_checkpoint  # it loads the hub's client

    return local_checkpoint(name, progress)


def mask_file(checkpoint: Checkpoint) -> Path | None:
    """The mask token's row, saved beside the weights. llama.cpp reads no such file."""
    if checkpoint.folder is None or checkpoint.format == "gguf":
        return None
    return path if files.occupied(path := checkpoint.folder / MASK_FILE) else None


def require_local(checkpoint: Checkpoint) -> None:
    """Refuse a hub id where tensor values are needed and nothing may be downloaded."""
    if not checkpoint.files:
        raise ForgeError(
            "needs-local-file",
            f"{checkpoint.source} is on the hub, and this needs the weights themselves.",
            "Fetch them with `hf download`, then give the folder.",
        )


def _weights_of(
    source: files.PathLike, place: Path | hub.Repo, are_needed: bool
) -> files.PathLike | None:
    """A config under a name of the user's choice need not belong to the weights beside it."""
    if isinstance(place, hub.Repo) or place.is_dir() or is_weights_file(place):
        return source
    if place.name in CONFIG_NAMES:
        return place.parent
    return source if are_needed and not is_config(source) else None


def _open_weights(source: files.PathLike | None) -> Drafter:
    if source is None:
        return Drafter("")
    try:
        return replace(Drafter.of(open_checkpoint(source)), weights_name=os.fspath(source))
    except ForgeError as failure:
        return Drafter("", weights_error=failure)


def _config_of(source: files.PathLike, weights: Drafter) -> ConfigFile | None:
    """A hub that has refused the weights is asked again only if the cache has a config."""
    place, failure = hub.locate(source), weights.weights_error
    is_refused = failure and failure.finding.code in hub.ACCESS_FAILURES
    is_cached = weights.checkpoint and weights.checkpoint.files
    if (
        isinstance(place, hub.Repo)
        and (is_refused or is_cached)
        and not hub.cached_file(place, posixpath.join(place.folder, CONFIG_NAME))
    ):
        if failure and is_refused:
            raise failure
        return None
    return find_config(source, weights.checkpoint)


def _paired(drafter: Drafter, config: ConfigFile | None) -> Drafter:
    """Says so where GGUF weights meet a JSON config, which no server would put together."""
    checkpoint, notices = drafter.checkpoint, []
    if config and checkpoint and checkpoint.format == "gguf":
        path = checkpoint.files[0]
        if not config.from_gguf:
            message = f"{path} is a GGUF file: llama.cpp reads its metadata, not {config.origin}."
            fix = f"Check what will be served: `{forge_command('validate', shell_path(path))}`"
            notices.append(warning("gguf-has-own-config", message, fix))
        elif files.occupied(beside := path.with_name(CONFIG_NAME)):
            message = f"{beside} was not read: a GGUF file is served under its own metadata."
            notices.append(info("file-not-read", message))
    return replace(drafter, config=config, notices=tuple(notices))


def _other_gguf_files(drafter: Drafter) -> list[Finding]:
    checkpoint = drafter.checkpoint
    if not (checkpoint and checkpoint.folder) or checkpoint.format == "gguf":
        return []
    return [
        info(
            "file-not-read",
            f"{path} was not read: the folder stands for {checkpoint.files[0].name}.",
            f"If it is the file that you serve: `{forge_command('validate', shell_path(path))}`",
        )
        for path in sorted(checkpoint.folder.glob("*.gguf"))[:1]
    ]


def _with_shared_config(drafter: Drafter, earlier: list[Drafter]) -> Drafter:
    for other in earlier:
        if other.config and _shape(other) == _shape(drafter):
            message = f"{drafter.name} has no config, so it ran under {other.config.origin}."
            return replace(drafter, config=other.config, notices=(info("config-shared", message),))
    return drafter


def _shape(drafter: Drafter) -> object:
    checkpoint, anatomy = drafter.require_weights()
    if anatomy.geometry:
        return anatomy.variant, anatomy.geometry, anatomy.variant_shapes
    return {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
