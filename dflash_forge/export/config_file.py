"""The config.json of an export, which must make sense on another machine."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from dflash_forge.config.model import ResolvedConfig
from dflash_forge.config.provenance import NOTE_KEY, UNNAMED_TARGET
from dflash_forge.config.speculators import write_speculators
from dflash_forge.config.zlab import write_zlab
from dflash_forge.core.redaction import publishable
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.names import hub_name

_VLLM_TAPS = "eagle_aux_hidden_state_layer_ids"
_LOCAL_CLASS = re.compile(r"(\w{1,60})\.\w+")


def without_private_keys(spec: ResolvedConfig) -> tuple[ResolvedConfig, list[str]]:
    """Also gives the keys that held a secret, or a place on this machine or its network."""
    stated = {"quantization_config": spec.get("quantization_config")}
    kept, dropped = publishable({**spec.extras, **stated})
    kept[NOTE_KEY] = {"target": None, **kept[NOTE_KEY]}
    return spec.replace(quantization_config=kept.pop("quantization_config"), extras=kept), dropped


def exported_config(
    layout: str, spec: ResolvedConfig, original: dict[str, Any], target: TargetFacts
) -> dict[str, Any]:
    if layout == "speculators":
        name = hub_name(target) or UNNAMED_TARGET
        return write_speculators(spec.as_stated(), name, target.architectures)
    config = write_zlab(spec.as_stated())
    if original.get(_VLLM_TAPS):  # early vLLM releases and some vendors' classes need it
        config[_VLLM_TAPS] = [tap + 1 for tap in spec.target_layer_ids]
    return config


def with_modules(config: dict[str, Any], folder: Path) -> tuple[dict[str, Any], list[Path]]:
    """The files that `auto_map` names, to be copied and never run. Entries without one go."""
    entries = config.get("auto_map")
    kept, modules = {}, set()
    for kind, entry in entries.items() if isinstance(entries, dict) else ():
        classes = entry if isinstance(entry, list) else [entry]
        matches = filter(None, (_LOCAL_CLASS.fullmatch(str(name)) for name in classes))
        paths = {folder / f"{match[1]}.py" for match in matches}
        if all(path.is_file() for path in paths):
            kept[kind] = entry
            modules |= paths
    others = {key: value for key, value in config.items() if key != "auto_map"}
    return (config | {"auto_map": kept} if kept else others), sorted(modules)
