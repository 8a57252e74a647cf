"""Whether a target's output head is quantized. A drafter borrows that head."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from typing import Any, Literal

# packed: integers under another name than `weight`. scaled: a `weight` with scales beside it.
HeadForm = Literal["packed", "scaled"]

_HEAD = "lm_head"


def quantized_head(method: str, settings: dict[str, Any]) -> HeadForm | None:
    """By the quantizer's settings, which is how engines decide. None unless those say so."""
    if method == "modelopt":
        return "scaled" if _modelopt_covers_head(settings) else None
    if method == "compressed-tensors":
        return _compressed_head(settings)
    if method in ("gptq", "auto-round", "awq"):
        overrides = settings.get("extra_config") or {}
        bits = (each.get("bits", 0) for name, each in overrides.items() if _is_head(name))
        return "packed" if settings.get(_HEAD) is True or min(bits, default=16) < 16 else None
    return None


def _is_head(name: str) -> bool:
    return name.rpartition(".")[2] == _HEAD


def _modelopt_covers_head(settings: dict[str, Any]) -> bool:
    if layers := settings.get("quantized_layers"):
        return any(map(_is_head, layers))
    excluded = settings.get("exclude_modules") or settings.get("ignore") or ()
    spared = any(_HEAD in pattern or fnmatchcase(_HEAD, pattern) for pattern in excluded)
    return bool(settings.get("quant_algo") and excluded and not spared)


def _compressed_head(settings: dict[str, Any]) -> HeadForm | None:
    """Engines do not count their head as a Linear, so it has to be named."""

    def names_head(patterns: Any) -> bool:
        return any(re.search(rf"\b{_HEAD}\b", pattern) for pattern in patterns or ())

    for group in (settings.get("config_groups") or {}).values():
        is_covered = isinstance(group, dict) and names_head(group.get("targets"))
        if is_covered and group.get("weights") and not names_head(settings.get("ignore")):
            form = group.get("format") or settings.get("format")
            return "packed" if form == "pack-quantized" else "scaled"
    return None
