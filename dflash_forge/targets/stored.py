"""The config and the tensor tables that running a target takes, here or on the hub."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.folders import STANDARD_NAMES
from dflash_forge.checkpoint.open import cached_folder, open_checkpoint
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.core import files, hub, limits
from dflash_forge.core.findings import ForgeError
from dflash_forge.targets.facts import TargetFacts, bundled_targets
from dflash_forge.targets.folder import (
    ADAPTER_WEIGHTS,
    CONFIG,
    Folder,
    Place,
    cached_parts,
    gguf_models,
    is_gguf,
)
from dflash_forge.targets.gguf import GgufHeader, read_target_gguf
from dflash_forge.targets.quantization import Quantization, stated_quantization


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


def is_here(facts: TargetFacts) -> bool:
    """Whether its values can be read without a download."""
    return all(isinstance(at_hand(name), Path) for name in facts.sources)


def open_stored(facts: TargetFacts, find: Callable[[str], Place] = at_hand) -> StoredTarget:
    """Refuses a format that cannot be decoded before it reads any tensor table."""
    if facts.model is not None:
        from dflash_forge.targets.in_memory import checkpoint_of, config_of  # it loads numpy

        config = config_of(facts.model)
        return StoredTarget(facts, config, stated_quantization(config, None), checkpoint_of(facts))
    if facts.adapter is None:
        return _open_model(facts, find(facts.name))
    if facts.adapter.obstacle:
        raise cannot_run(facts, facts.adapter.obstacle)
    adapter = _open_adapter(facts, find(facts.name))
    return replace(_open_model(facts, find(facts.adapter.base)), adapter=adapter)


def _open_model(facts: TargetFacts, place: Place) -> StoredTarget:
    if is_gguf(place):
        checkpoint = read_target_gguf(place)
        header = GgufHeader(checkpoint)
        if obstacle := header.obstacle or header.quantization.obstacle:
            raise cannot_run(facts, obstacle)
        return StoredTarget(facts, header.config(), header.quantization, checkpoint)
    file = CONFIG
    if isinstance(place, Path) and place.is_file():
        place, file = place.parent, place.name
    folder = Folder(place)
    config = folder.read_config(file) or {}
    quantization = stated_quantization(config, folder)
    if quantization.obstacle:
        raise cannot_run(facts, quantization.obstacle)
    _require_safetensors(folder)
    checkpoint = open_checkpoint(place if isinstance(place, Path) else str(place))
    return StoredTarget(facts, config, quantization, checkpoint)


def _require_safetensors(folder: Folder) -> None:
    place, models = folder.place, gguf_models(folder.names)
    has_others = models or any(name.startswith("pytorch_model") for name in folder.names)
    if folder.has_safetensors or (isinstance(place, hub.Repo) and not has_others):
        return  # a repo's weights may have another name, which `open_checkpoint` looks for
    fix = "Pass its hub id or its full folder as --target; convert .bin weights to safetensors."
    if models:
        file = place / models[0] if isinstance(place, Path) else hub.file_url(place, models[0])
        fix = f"Pass the GGUF file that you serve as --target, such as {file}."
    message = f"{place} has no {STANDARD_NAMES[0]} or shard index, and measuring runs the target."
    raise ForgeError("target-weights-missing", message, fix)


def _open_adapter(facts: TargetFacts, place: Place) -> Checkpoint:
    if isinstance(place, hub.Repo):
        return open_checkpoint(hub.file_url(place, ADAPTER_WEIGHTS))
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
    shape = attrgetter("hidden_size", "num_hidden_layers", "vocab_size")
    others = (each.facts for each in bundled_targets() if each.facts.name != facts.name)
    alike = [other.name for other in others if shape(other) == shape(facts)]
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
