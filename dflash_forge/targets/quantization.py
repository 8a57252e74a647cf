"""How a target's weights are quantized, by its config, and whether they can be decoded here."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from dflash_forge.targets.facts import HeadForm, TargetFacts
from dflash_forge.targets.folder import Folder

QUANTIZATION_KEYS = ("quantization_config", "compression_config")
MODELOPT_FILE = "hf_quant_config.json"  # where ModelOpt wrote its settings before config.json

_COMPRESSED_FORMATS = (
    *("dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"),
)
_MODELOPT_ALGORITHMS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "W8A8_SQ_PER_CHANNEL", "W8A16"),
    *("NVFP4", "NVFP4_AWQ", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "MXFP4", "W4A16_MXFP4"),
    "W4A8_MXFP4_FP8",
)
_SIMPLE_METHODS = {
    "fp8": "FP8",
    "fbgemm_fp8": "FP8",
    "mxfp8": "MXFP8",
    "mxfp4": "MXFP4",
    "bitsandbytes": "bitsandbytes",
}
# For each layout of packed integers that can be decoded, what it took off the zero points.
_ZERO_OFFSETS = {
    **dict.fromkeys(("gptq", "auto-round", "auto_round:auto_gptq"), 1),
    **dict.fromkeys(("gptq_v2", "auto_round", "auto_round:gptqmodel"), 0),
    **dict.fromkeys(("awq", "gemm", "auto_round:auto_awq"), 0),
}
_HEAD = "lm_head"


@dataclass(frozen=True)
class IntegerGroup:
    """One of compressed-tensors' `config_groups`."""

    bits: int
    size: int | None  # values to a scale; None for a whole row or tensor
    targets: tuple[str, ...]


@dataclass(frozen=True)
class Quantization:
    method: str  # as in quantization_config.quant_method
    label: str  # for people: "AWQ 4-bit"
    obstacle: str | None = None  # why its weights cannot be decoded, if they cannot
    block_sizes: tuple[int, ...] = ()  # of groups and blocks, along any dimension
    integers: tuple[IntegerGroup, ...] = ()
    zero_offset: int = 1  # what GPTQ took off each zero point
    # A drafter borrows the head. Engines judge its form by the quantizer's settings alone.
    head: HeadForm | None = None

    def added_to(self, facts: TargetFacts) -> TargetFacts:
        method, label = self.method or None, self.label or None
        return replace(facts, quant_method=method, quantization=label, quantized_head=self.head)


UNQUANTIZED = Quantization("", "")


def stated_quantization(config: dict[str, Any], folder: Folder | None) -> Quantization:
    """From a target's config, or else from ModelOpt's own file beside it."""
    sections = [config, *(value for value in config.values() if isinstance(value, dict))]
    stated = (section.get(key) for section in sections for key in QUANTIZATION_KEYS)
    settings = next(filter(None, stated), None) or (folder and folder.read_config(MODELOPT_FILE))
    try:
        return _read(settings) if settings else UNQUANTIZED
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        return Quantization("unknown", "unknown", "its settings are not in a known layout")


def _read(settings: dict[str, Any]) -> Quantization:
    settings = {**settings, **(settings.get("quantization") or {})}
    method = str(settings.get("quant_method") or "").lower()
    if method.startswith("modelopt") or (not method and "quant_algo" in settings):
        return _modelopt(settings)
    if method in ("compressed-tensors", "compressed_tensors"):
        return _compressed_tensors(settings)
    if method in ("awq", "gptq", "auto-round"):
        return _packed_integers(method, settings)
    if method in _SIMPLE_METHODS:
        sizes = _sizes(*settings.get("weight_block_size") or ())
        return Quantization(method, _SIMPLE_METHODS[method], block_sizes=sizes)
    if not method and "bits" in settings and "group_size" in settings:
        method = "mlx"  # which names no method
    method = method or "unknown"
    return Quantization(method, method, f"the quantization method {method} has no decoder here")


def _modelopt(settings: dict[str, Any]) -> Quantization:
    layers = settings.get("quantized_layers") or {}
    used = {each.get("quant_algo") for each in layers.values() or [settings]} - {None}
    unknown = sorted(used.difference(_MODELOPT_ALGORITHMS))
    excluded = settings.get("exclude_modules") or settings.get("ignore") or ()
    is_spared = any(_HEAD in pattern or fnmatchcase(_HEAD, pattern) for pattern in excluded)
    covers_head = any(map(_is_head, layers)) if layers else used and excluded and not is_spared
    return Quantization(
        "modelopt",
        f"ModelOpt {' and '.join(sorted(used))}".strip(),
        obstacle=f"ModelOpt's {unknown[0]} has no decoder here" if unknown else None,
        block_sizes=_sizes(*(each.get("group_size") for each in (settings, *layers.values())), 128),
        head="scaled" if covers_head else None,
    )


def _compressed_tensors(settings: dict[str, Any]) -> Quantization:
    groups = [
        group
        for group in (settings.get("config_groups") or {}).values()
        if isinstance(group, dict) and group.get("weights")  # a list names a preset's targets
    ]
    weights = [group["weights"] for group in groups]
    formats = {each.get("format") or "dense" for each in (settings, *groups)}
    formats.add((settings.get("sparsity_config") or {}).get("format") or "dense")
    transforms = (settings.get("transform_config") or {}).get("config_groups") or {}
    places = {place["location"] for each in transforms.values() for place in each["apply"]}
    obstacle = None
    if unknown := sorted(formats.difference(_COMPRESSED_FORMATS)):
        obstacle = f"its format {unknown[0]} has no decoder here"
    elif places - {"weight_input", "weight_output"}:
        obstacle = "it rotates activations as it runs (transform_config)"
    kinds = {f"{'FP' if w.get('type') == 'float' else 'INT'}{w['num_bits']}" for w in weights}
    sizes = [size for w in weights for size in w.get("block_structure") or [w.get("group_size")]]
    integers = tuple(
        IntegerGroup(
            bits=int(each["num_bits"]),
            size=next(iter(_sizes(each.get("group_size"))), None),
            targets=tuple(map(str, group.get("targets") or ())),
        )
        for group, each in zip(groups, weights, strict=True)
        if each.get("type", "int") == "int" and 1 <= int(each["num_bits"]) <= 8
    )
    # Engines do not count their head as a Linear, so it has to be named.
    naming_head = [group for group in groups if _names_head(group.get("targets"))]
    head: HeadForm | None = None
    if naming_head and not _names_head(settings.get("ignore")):
        head_format = naming_head[0].get("format") or settings.get("format")
        head = "packed" if head_format == "pack-quantized" else "scaled"
    label = f"compressed-tensors {' and '.join(sorted(kinds))}".strip()
    return Quantization("compressed-tensors", label, obstacle, _sizes(*sizes), integers, head=head)


def _packed_integers(method: str, settings: dict[str, Any]) -> Quantization:
    stated = ("checkpoint_format", "format", "packing_format", "version")
    layout = next((str(settings[key]).lower() for key in stated if settings.get(key)), method)
    name = "AutoRound" if method == "auto-round" else method.upper()
    bits = settings.get("bits") or settings.get("w_bit")
    overrides = (settings.get("extra_config") or {}).items()
    narrows_head = any(_is_head(module) and own.get("bits", 0) < 16 for module, own in overrides)
    return Quantization(
        method,
        f"{name} {bits}-bit" if bits else name,
        obstacle=None if layout in _ZERO_OFFSETS else f"its layout {layout} has no decoder here",
        block_sizes=_sizes(settings.get("group_size")),
        zero_offset=_ZERO_OFFSETS.get(layout, 0),
        head="packed" if settings.get(_HEAD) is True or narrows_head else None,
    )


def _sizes(*sizes: Any) -> tuple[int, ...]:
    return tuple(dict.fromkeys(size for size in sizes if isinstance(size, int) and size > 0))


def _is_head(name: str) -> bool:
    return name.rpartition(".")[2] == _HEAD


def _names_head(patterns: Any) -> bool:
    return any(re.search(rf"\b{_HEAD}\b", pattern) for pattern in patterns or ())
