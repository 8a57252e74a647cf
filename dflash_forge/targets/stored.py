"""The config and the tensor tables that running a target takes, here or on the hub."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.download import cached_folder
from dflash_forge.checkpoint.open import STANDARD_NAMES, open_checkpoint
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.core import files, hub
from dflash_forge.core.findings import ForgeError
from dflash_forge.targets.adapter import ADAPTER_WEIGHTS
from dflash_forge.targets.base_model import cannot_run
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.folder import CONFIG, Folder, file_url
from dflash_forge.targets.gguf import gguf_quantization
from dflash_forge.targets.gguf_config import architecture_of, gguf_config
from dflash_forge.targets.gguf_files import cached_parts, is_gguf, read_target_gguf
from dflash_forge.targets.quantization import UNQUANTIZED, Quantization, stated_quantization

Place = Path | hub.Repo


@dataclass(frozen=True)
class StoredTarget:
    facts: TargetFacts
    config: dict[str, Any]  # for a GGUF file, rebuilt from its metadata
    quantization: Quantization
    checkpoint: Checkpoint  # for an adapter, its base's
    adapter: Checkpoint | None = None


def at_hand(name: str) -> Place:
    """The path, or a whole copy in the hub cache, or else the repo, whose headers can be read."""
    place = hub.locate(name)
    if isinstance(place, Path):
        return place
    if is_gguf(place):
        return cached_parts(place) or place
    if folder := cached_folder(place):
        with suppress(ForgeError):  # a download that was cut short
            open_checkpoint(folder)
            return folder
    adapter = hub.cached_file(place, ADAPTER_WEIGHTS)
    return adapter.parent if adapter else place


def open_stored(facts: TargetFacts, find: Callable[[str], Place] = at_hand) -> StoredTarget:
    """Refuses a format that cannot be decoded before it reads any tensor table."""
    if facts.adapter is None:
        return _open_model(facts, find(facts.name))
    if facts.adapter.obstacle:
        raise cannot_run(facts, facts.adapter.obstacle)
    adapter = _open_adapter(facts, find(facts.name))
    return replace(_open_model(facts, find(facts.adapter.base)), adapter=adapter)


def _open_model(facts: TargetFacts, place: Place) -> StoredTarget:
    if is_gguf(place):
        checkpoint = read_target_gguf(place)
        config, quantization = gguf_config(checkpoint), gguf_quantization(checkpoint)
        if "model_type" not in config:
            cause = (
                f"no model is rebuilt from GGUF files of this kind of {architecture_of(checkpoint)}"
            )
            raise cannot_run(facts, cause)
        return StoredTarget(facts, config, _decodable(quantization, facts), checkpoint)
    file = place.name if isinstance(place, Path) and place.is_file() else CONFIG
    if isinstance(place, Path) and place.is_file():
        place = place.parent
    folder = Folder(place)
    config = folder.read_config(file) or {}
    quantization = _decodable(stated_quantization(config, folder), facts)
    if isinstance(place, Path) and not any(files.occupied(place / x) for x in STANDARD_NAMES):
        raise ForgeError(
            "target-weights-missing",
            f"{place} has no {STANDARD_NAMES[0]} or shard index, and measuring runs the target.",
            "Pass its hub id or its full folder as --target; convert .bin weights to safetensors.",
        )
    checkpoint = open_checkpoint(place if isinstance(place, Path) else str(place))
    return StoredTarget(facts, config, quantization, checkpoint)


def _decodable(quantization: Quantization | None, facts: TargetFacts) -> Quantization:
    if quantization and quantization.obstacle:
        raise cannot_run(facts, quantization.obstacle)
    return quantization or UNQUANTIZED


def _open_adapter(facts: TargetFacts, place: Place) -> Checkpoint:
    if isinstance(place, hub.Repo):
        return open_checkpoint(file_url(place, ADAPTER_WEIGHTS))
    if not files.occupied(place / ADAPTER_WEIGHTS):
        raise ForgeError(
            "target-weights-missing",
            f"{place} has no {ADAPTER_WEIGHTS}, and measuring runs the target.",
            "Save the adapter again with PEFT's save_pretrained, which writes that file.",
        )
    return open_checkpoint(place / ADAPTER_WEIGHTS)
