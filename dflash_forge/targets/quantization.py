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

# ModelOpt writes some of llama.cpp's types. The bytes in a block tell them apart.
GGML_BLOCKS = {34: "Q8_0", 50: "IQ1_S", 56: "IQ1_M", 66: "IQ2_XXS", 74: "IQ2_XS", 82: "IQ2_S"}

_COMPRESSED_FORMATS = (
    *("dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"),
)
_MODELOPT_ALGORITHMS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "W8A8_SQ_PER_CHANNEL", "W8A16"),
    *("NVFP4", "NVFP4_AWQ", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "MXFP4", "W4A16_MXFP4"),
    *("W4A8_MXFP4_FP8", "W8A16_FP8", "INT8_PB_WO", "FP8_BLOCK_SCALES", "FP8_PB_REAL"),
    *GGML_BLOCKS.values(),
)
_SIMPLE_METHODS = {
    "fp8": "FP8",
    "fbgemm_fp8": "FP8",
    "mxfp8": "MXFP8",
    "mxfp4": "MXFP4",
    "bitsandbytes": "bitsandbytes",
}
# For each layout that can be decoded, what it took off the zero points of packed integers.
_ZERO_OFFSETS = {
    r"(auto_round:)?(auto_)?gptq(:.+)?|auto": 1,
    r"gptq_v2|auto_round(:(gptqmodel(:.+)?|exllamav2|triton(v2)?))?": 0,
    r"(auto_round:)?(auto_)?awq(:gemm)?|gemm": 0,
    r"auto_round:(llm_compressor|fp8|fp8_static|fake)": None,
}
# AutoRound's MXINT4 and E5M3 scales have the tensors of MXFP4, with other meanings.
_OTHER_NUMBERS = re.compile("mx_int|nvfp4_v2")
_ROTATIONS = ("rotation_config", "spinquant_config", "hadamard_config")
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
    zero_offset: int | None = 1  # what GPTQ took off each zero point, if that is known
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
    if rotation := next(filter(settings.get, _ROTATIONS), None):
        return replace(_read(settings | {rotation: None}), obstacle=f"it is rotated ({rotation})")
    if method.startswith("modelopt") or (not method and "quant_algo" in settings):
        return _modelopt(settings)
    if method in ("compressed-tensors", "compressed_tensors"):
        return _compressed_tensors(settings)
    if method in ("awq", "gptq"):
        stated = map(settings.get, ("checkpoint_format", "format", "version"))
        return _packed(method, method.upper(), next(filter(None, stated), method), settings)
    if re.fullmatch("(intel/)?auto[-_]round", method):
        # Before 0.5 the layout was called the backend. Since then that only picks a kernel.
        backend = str(settings.get("backend"))
        older = backend if backend.startswith("auto_round") else "gptq"
        return _packed(method, "AutoRound", settings.get("packing_format") or older, settings)
    if method in _SIMPLE_METHODS:
        sizes = _sizes(*settings.get("weight_block_size") or ())
        return Quantization(method, _SIMPLE_METHODS[method], block_sizes=sizes)
    if not method and "bits" in settings and "group_size" in settings:
        method = "mlx"  # which names no method
    method = method or "unknown"
    return Quantization(method, method, f"the quantization method {method} has no decoder here")


def _modelopt(settings: dict[str, Any]) -> Quantization:
    layers = settings.get("quantized_layers") or {}
    schemes = layers.values() or [settings]
    used = {each["quant_algo"].upper() for each in schemes if each.get("quant_algo")}
    unknown = sorted(used.difference(_MODELOPT_ALGORITHMS))
    unknown += filter(None, (each.get("weight_scale_encoding") for each in schemes))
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


def _packed(method: str, name: str, layout: str, settings: dict[str, Any]) -> Quantization:
    """AWQ, GPTQ and AutoRound. The last may give any layer a scheme of its own."""
    layout, bits = str(layout).lower(), settings.get("bits") or settings.get("w_bit")
    overrides = settings.get("extra_config") or {}
    schemes = (settings, *overrides.values())
    offsets = [offset for known, offset in _ZERO_OFFSETS.items() if re.fullmatch(known, layout)]
    types = filter(_OTHER_NUMBERS.match, (str(each.get("data_type")) for each in schemes))
    unknown = next(types, None if offsets else layout)
    sizes = [each.get("group_size") for each in schemes]
    sizes += [size for block in sizes if isinstance(block, list) for size in block]
    head: HeadForm | None = "packed" if settings.get(_HEAD) is True else None
    for module, own in overrides.items():
        if _is_head(module) and (own.get("bits") or 0) < 16:
            head = "scaled" if "fp" in str((settings | own).get("data_type")) else "packed"
    return Quantization(
        method,
        f"{name} {bits}-bit" if bits else name,
        obstacle=unknown and f"its layout {unknown} has no decoder here",
        block_sizes=_sizes(*sizes),
        zero_offset=offsets[0] if offsets else None,
        head=head,
    )


def _sizes(*sizes: Any) -> tuple[int, ...]:
    return tuple(dict.fromkeys(size for size in sizes if isinstance(size, int) and size > 0))


def _is_head(name: str) -> bool:
    return name.rpartition(".")[2] == _HEAD


def _names_head(patterns: Any) -> bool:
    return any(re.search(rf"\b{_HEAD}\b", pattern) for pattern in patterns or ())
