"""How a file on disk is shown to be a drafter's, or this tool's, before it is replaced."""

from __future__ import annotations

import re
from pathlib import Path

from dflash_forge.checkpoint.folders import PICKLE_SUFFIXES
from dflash_forge.checkpoint.open import STANDARD_NAMES, WEIGHT_SUFFIXES, open_checkpoint
from dflash_forge.commands.inputs import CONFIG_NAME, config_in, has_drafter_keys
from dflash_forge.core import files, jsontext
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.writing import FileKind
from dflash_forge.drafters.registry import dissect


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
    if has_drafter_keys(config):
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


def _is_markdown_report(path: Path) -> bool:
    with files.open_binary(path) as stream:
        return re.match(rb"# dflash-forge \S+ report\r?\n", stream.read(64)) is not None


CONFIG = FileKind("a drafter's config", _is_drafter_config, backed_up=True)
MARKDOWN_REPORT = FileKind("a report of dflash-forge", _is_markdown_report)
