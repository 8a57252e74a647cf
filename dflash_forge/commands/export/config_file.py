"""The config.json of an export, which must make sense on another machine."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from dflash_forge.config.model import ResolvedConfig
from dflash_forge.config.speculators import write_speculators
from dflash_forge.config.zlab import write_zlab
from dflash_forge.targets.facts import TargetFacts

_VLLM_TAPS = "eagle_aux_hidden_state_layer_ids"
_LOCAL_CLASS = re.compile(r"(\w{1,60})\.\w+")


def portable_name(target: TargetFacts, local: str | None = None) -> str:
    """The target's hub id if it is known, and only otherwise its place on this machine."""
    if Path(target.name).is_absolute() and target.hub_id and not target.adapter:
        return target.hub_id
    return local or target.name


def exported_config(
    layout: str, spec: ResolvedConfig, original: dict[str, Any], verifier: str, target: TargetFacts
) -> dict[str, Any]:
    if layout == "speculators":
        config = write_speculators(
            spec.as_stated(), portable_name(target, verifier), target.architectures
        )
    else:
        config = write_zlab(spec.as_stated())
        if original.get(_VLLM_TAPS):  # early vLLM releases and some vendors' classes need it
            config[_VLLM_TAPS] = [tap + 1 for tap in spec.target_layer_ids]
    if Path(str(config.get("_name_or_path"))).is_absolute():
        del config["_name_or_path"]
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
