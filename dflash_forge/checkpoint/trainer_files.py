"""The way in to a trainer's pickles. torch is imported only when one is read."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.folders import DISTRIBUTED_INDEX
from dflash_forge.checkpoint.header import Header
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.core import files, jsontext
from dflash_forge.core.extra import require_packages
from dflash_forge.core.findings import ForgeError, warning

MODELOPT_STATE = "modelopt_state.pth"


def read_pickle(path: Path) -> Header:
    require_packages(["torch"], f"{path} is a PyTorch file, and reading it")
    from dflash_forge.checkpoint.pickles.saved import read_saved

    return read_saved(path)


def read_distributed_folder(folder: Path) -> Header:
    index = folder / DISTRIBUTED_INDEX
    if not files.occupied(index):
        raise ForgeError(
            "index-invalid",
            f"{folder} is a distributed checkpoint without its hidden {DISTRIBUTED_INDEX} file.",
            "Copy the whole folder (`cp folder/*` leaves it out), or let the trainer finish.",
        )
    require_packages(["torch"], f"{folder} is a PyTorch checkpoint, and reading it")
    from dflash_forge.checkpoint.pickles.distributed import read_distributed

    return read_distributed(index)


def with_settings_beside(checkpoint: Checkpoint) -> Checkpoint:
    """Add the settings that a trainer keeps in a file of their own."""
    path = next(filter(files.occupied, _settings_files(checkpoint)), None)
    if path is None:
        return checkpoint
    try:
        name = f"{path.parent.name}/{path.name}" if path.suffix == ".json" else path.name
        return replace(checkpoint, settings={**checkpoint.settings, name: _read_settings(path)})
    except ForgeError as failure:
        message = f"The trainer's settings were not read. {failure.finding.message}"
        unread = warning("trainer-setting-unused", message, failure.finding.fix)
        return replace(checkpoint, findings=(*checkpoint.findings, unread))


def _settings_files(checkpoint: Checkpoint) -> list[Path]:
    folder = checkpoint.files[0].absolute().parent
    if checkpoint.is_inside_target:
        return [folder / MODELOPT_STATE]
    if folder.name != "model":
        return []
    # NeMo Automodel's, for weights that it has not yet consolidated and given a config.
    metas = (folder.parent / f"{method}_meta.pt" for method in ("dflash", "dspark"))
    return [folder / ".hf_metadata" / "config.json", *metas]


def _read_settings(path: Path) -> dict[str, Any]:
    if path.suffix == ".json":
        return dict(jsontext.read_json_object(path).value)
    require_packages(["torch"], f"Reading {path}")
    from dflash_forge.checkpoint.pickles.saved import read_settings

    return read_settings(path)
