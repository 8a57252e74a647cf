"""How a file on disk is shown to be a drafter's, or this tool's, before it is replaced."""

from __future__ import annotations

import re
from pathlib import Path

from dflash_forge.checkpoint.open import STANDARD_NAMES, WEIGHT_SUFFIXES, open_checkpoint
from dflash_forge.checkpoint.table import MASK_FILE
from dflash_forge.commands.inputs import CONFIG_NAME
from dflash_forge.config.dialects import dialect_of
from dflash_forge.config.field import NESTED
from dflash_forge.config.provenance import NOTE_KEY
from dflash_forge.findings import ForgeError
from dflash_forge.io import files, jsontext
from dflash_forge.io.writing import FileKind
from dflash_forge.variants.registry import dissect

GGUF_NAME = "drafter.gguf"
_WEIGHT_NAME = re.compile(r"model(-[0-9]+-of-[0-9]+)?\.safetensors(\.index\.json)?")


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
    if dialect_of(config) == "speculators" or config.keys() & {
        NESTED,
        NOTE_KEY,
        "target_layer_ids",
    }:
        return True
    if path.name != CONFIG_NAME:
        return False
    weights = [each for each in path.parent.iterdir() if each.name.endswith(WEIGHT_SUFFIXES)]
    standard = [each for each in weights if each.name in STANDARD_NAMES]
    # Another model's config is the drafter's own only where it was copied in to serve as that.
    owners = standard if config else standard or weights
    return bool(owners) and all(map(_is_drafter, owners))


def _is_markdown_report(path: Path) -> bool:
    with files.open_binary(path) as stream:
        return re.match(rb"# dflash-forge \S+ report\r?\n", stream.read(64)) is not None


def _is_drafter_module(path: Path) -> bool:
    return _is_drafter_config(path.with_name(CONFIG_NAME))


CONFIG = FileKind("a drafter's config", _is_drafter_config, backed_up=True)
MARKDOWN_REPORT = FileKind("a report of dflash-forge", _is_markdown_report)
_WEIGHTS = FileKind("a drafter's weights", _is_drafter)
_MASK = FileKind("a drafter's mask embedding", lambda _: True)  # no other model has this file
_MODULE = FileKind("a drafter's module", _is_drafter_module)


def exported_kind(name: str, modules: tuple[str, ...] = ()) -> FileKind | None:
    """Left from an earlier export, any of these would be loaded along with the new files."""
    if name == GGUF_NAME or _WEIGHT_NAME.fullmatch(name):
        return _WEIGHTS
    return {CONFIG_NAME: CONFIG, MASK_FILE: _MASK, **dict.fromkeys(modules, _MODULE)}.get(name)
