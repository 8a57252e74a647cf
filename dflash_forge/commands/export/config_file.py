"""The config.json of an export, which must make sense on another machine."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from dflash_forge.config.model import ResolvedConfig
from dflash_forge.config.speculators import write_speculators
from dflash_forge.config.zlab import write_zlab
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.names import public_name

_VLLM_TAPS = "eagle_aux_hidden_state_layer_ids"
_LOCAL_CLASS = re.compile(r"(\w{1,60})\.\w+")


def exported_config(
    layout: str, spec: ResolvedConfig, original: dict[str, Any], verifier: str, target: TargetFacts
) -> dict[str, Any]:
    if layout == "speculators":
        name = public_name(target)
        return write_speculators(
            spec.as_stated(), verifier if name == target.name else name, target.architectures
        )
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
