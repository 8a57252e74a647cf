"""The config and the tensor tables that running a target takes, here or on the hub."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.download import cached_folder
from dflash_forge.checkpoint.folders import STANDARD_NAMES
from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.core import files, hub, limits
from dflash_forge.core.findings import ForgeError
from dflash_forge.targets.bundled import bundled_targets
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.folder import (
    ADAPTER_WEIGHTS,
    CONFIG,
    Folder,
    Place,
    cached_parts,
    file_url,
    gguf_models,
    is_gguf,
)
from dflash_forge.targets.gguf import gguf_quantization, read_target_gguf
from dflash_forge.targets.gguf_config import gguf_config, rebuilding_obstacle
from dflash_forge.targets.quantization import UNQUANTIZED, Quantization, stated_quantization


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
        if obstacle := rebuilding_obstacle(checkpoint):
            raise cannot_run(facts, obstacle)
        quantization = _decodable(gguf_quantization(checkpoint), facts)
        return StoredTarget(facts, gguf_config(checkpoint), quantization, checkpoint)
    file = CONFIG
    if isinstance(place, Path) and place.is_file():
        place, file = place.parent, place.name
    folder = Folder(place)
    config = folder.read_config(file) or {}
    quantization = _decodable(stated_quantization(config, folder), facts)
    if isinstance(place, Path) and not any(files.occupied(place / x) for x in STANDARD_NAMES):
        fix = "Pass its hub id or its full folder as --target; convert .bin weights to safetensors."
        if models := gguf_models(folder.names()):
            fix = f"Pass {place / min(models)} as --target: a GGUF file is its own config."
        raise ForgeError(
            "target-weights-missing",
            f"{place} has no {STANDARD_NAMES[0]} or shard index, and measuring runs the target.",
            fix,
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


def cannot_run(facts: TargetFacts, cause: str) -> ForgeError:
    kind = f" ({facts.quantization})" if facts.quantization else ""
    return ForgeError(
        "target-format-unsupported",
        f"{facts.name}{kind} cannot be run here: {cause}.",
        use_the_base(facts),
    )


def use_the_base(facts: TargetFacts) -> str:
    """The user's server can run any format, and the base gives nearly the same hidden states."""
    advice = "Give `smoke` or `recover` your running server's URL as --server, and pass "
    if stated := facts.base_model or _base_in_model_card(facts.name):
        return advice + f"--target {stated}, the model that it says it was made from."
    advice += "as --target the unquantized model that it was made from"
    alike = [each.facts.name for each in bundled_targets() if _same_shape(each.facts, facts)]
    return f"{advice}; it has the shape of {' and '.join(alike)}." if alike else f"{advice}."


def _base_in_model_card(name: str) -> str | None:
    from huggingface_hub import ModelCard

    with suppress(Exception):  # a hint must not hide the refusal, whatever the card or the hub does
        place = hub.locate(name)
        folder = Folder(place.parent if isinstance(place, Path) and place.is_file() else place)
        text = (folder.read("README.md", limits.CONFIG_BYTES) or b"").decode()
        stated: Any = text.startswith("---") and ModelCard(text).data.get("base_model")
        (base,) = stated if isinstance(stated, list) else [stated]
        return str(base) if isinstance(hub.locate(base), hub.Repo) else None
    return None


def _same_shape(known: TargetFacts, facts: TargetFacts) -> bool:
    sizes = ("hidden_size", "num_hidden_layers", "vocab_size")
    return known.name != facts.name and all(getattr(known, x) == getattr(facts, x) for x in sizes)
