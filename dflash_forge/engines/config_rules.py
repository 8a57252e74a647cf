"""Steps in reading a config that several engines take."""

from __future__ import annotations

from collections.abc import Collection

from dflash_forge.config.dialects import dialect_of
from dflash_forge.config.model import FULL, SLIDING, causal_layers, even_taps
from dflash_forge.drafters.dflash2 import DFLASH2_KEYS
from dflash_forge.drafters.registry import variant_named
from dflash_forge.engines import config_class
from dflash_forge.engines.effective import EffectiveConfig, NoValue

TRAINED_MASK = "Use the mask id that the drafter was trained with."
_MLX_SCALINGS = ("default", "mrope", "linear", "llama3", "yarn", "longrope", "proportional")


def is_speculators_layout(effective: EffectiveConfig) -> bool:
    return dialect_of(effective.config) == "speculators"


def refuse_speculators_layout(effective: EffectiveConfig) -> None:
    message = "does not read the speculators layout of a DFlash drafter"
    effective.stop("engine-layout", message, "Convert it with `dflash-forge export`.")


def variant_of_class(effective: EffectiveConfig) -> str | None:
    """The variant of the first listed architecture that the engine has a class for."""
    variants = effective.variants.items()
    classes = {name: variant for variant, entry in variants for name in entry.architectures}
    return next((classes[name] for name in effective.architectures if name in classes), None)


def require_architecture(effective: EffectiveConfig) -> str | None:
    known = variant_of_class(effective)
    family = variant_named(known).family if known else NoValue.UNKNOWN
    effective.set("variant", family, key="architectures")
    if known is None:
        effective.stop(
            "architectures-foreign",
            f"has no drafter class for architectures {effective.get('architectures')}",
            'Set architectures to ["DFlashDraftModel"], or ["DFlash2DraftModel"] for DFlash 2.',
        )
    return known


def is_vendors_dspark(effective: EffectiveConfig, *others: str) -> bool:
    """It has its own layers and keys, also under a class name that is shared.

    `others` are further classes that the engine builds from Qwen3's layers.
    """
    known = {*effective.variants["dspark"].architectures, *others}
    is_plain = known & {*effective.architectures} and effective.get("model_type") in ("qwen3", None)
    return any("DSpark" in name for name in effective.architectures) and not is_plain


def require_dflash2_keys(effective: EffectiveConfig, *prefixes: str) -> None:
    for name in DFLASH2_KEYS:
        if effective.take(name, *(prefix + name for prefix in prefixes)) is None:
            fix = f"Add {name} to dflash_config."
            effective.stop("dflash2-key-missing", f"needs {prefixes[0]}{name}", fix)


def stop_without(effective: EffectiveConfig, name: str) -> None:
    """For a key that the engine reads only at the top level."""
    effective.set(name, NoValue.UNKNOWN)
    if effective.get(f"dflash_config.{name}") is None:
        effective.stop("config-key-missing", f"needs {name}", f"Add {name}.")
    else:
        message = f"needs {name} at the top level, and does not look in dflash_config"
        effective.stop("config-key-misplaced", message, f"Also set {name} at the top level.")


def is_outside_target(effective: EffectiveConfig, token: int) -> bool:
    return token < 0 or (effective.target is not None and token >= effective.target.vocab_size)


def spaced_taps(effective: EffectiveConfig, depth: int | None) -> list[int] | None:
    layers = effective.value("num_hidden_layers")
    return list(even_taps(depth, layers)) if depth and layers else None


def take_speculators_taps(effective: EffectiveConfig) -> None:
    if ids := effective.take("target_layer_ids", "aux_hidden_state_layer_ids"):
        effective.revise("target_layer_ids", [layer - 1 for layer in ids])


def require_taps_in_target(effective: EffectiveConfig, *, lowest: int) -> None:
    if effective.target:
        require_taps_below(effective, effective.target.num_hidden_layers, lowest=lowest)


def require_taps_below(effective: EffectiveConfig, depth: int, *, lowest: int = 0) -> None:
    taps = effective.value("target_layer_ids") or []
    if outside := [tap for tap in taps if not lowest <= tap < depth]:
        message = f"cannot read taps {outside} from {depth} target layers"
        effective.stop("tap-out-of-range", message, f"Use layers from 0 to {depth - 1}.")


def require_increasing_taps(effective: EffectiveConfig) -> None:
    taps = effective.value("target_layer_ids") or []
    if taps != sorted(set(taps)):
        effective.stop(
            "taps-duplicate" if len(set(taps)) < len(taps) else "taps-unsorted",
            "refuses taps that do not increase",
            "List each tap once, lowest first, if that is the order from training.",
        )


def capture_in_layer_order(effective: EffectiveConfig) -> None:
    """Servers collect hidden states as the target runs: once per layer, lowest first."""
    taps = effective.value("target_layer_ids") or []
    if taps != sorted(taps):
        effective.revise("target_layer_ids", sorted(taps), "captured in layer order")
    if len(set(taps)) < len(taps):
        message = "captures a layer only once, so fc gets too few inputs"
        effective.stop("taps-duplicate", message, "List each tap once.")


def plain_layer_types(effective: EffectiveConfig) -> list[str]:
    """Any layer that does not slide attends in full."""
    return [SLIDING if kind == SLIDING else FULL for kind in effective.value("layer_types")]


def use_plain_layer_types(effective: EffectiveConfig) -> None:
    if (plain := plain_layer_types(effective)) != effective.value("layer_types"):
        effective.revise("layer_types", plain)


def require_layer_types(effective: EffectiveConfig) -> None:
    if effective.value("num_hidden_layers"):
        config_class.require_layer_count(effective)
    if foreign := sorted(set(effective.value("layer_types")) - {FULL, SLIDING}):
        fix = "Use full_attention and sliding_attention only."
        effective.stop("layer-types-foreign", f"refuses layers of type {foreign[0]}", fix)


def require_window(effective: EffectiveConfig) -> None:
    """Sliding layers without a window stop the engine. Without them the window is moot."""
    if SLIDING not in (effective.value("layer_types") or []):
        effective.set("sliding_window", None)
    elif effective.values["sliding_window"].value is None and effective.get("sliding_window"):
        message = "fails on sliding layers whose window Qwen3Config has cleared"
        effective.stop("sliding-window-off", message, "Set use_sliding_window to true.")
    elif effective.values["sliding_window"].value is None:
        fix = "Set sliding_window, and use_sliding_window to true."
        effective.stop("sliding-window-missing", "fails on sliding layers without a window", fix)


def use_causality(effective: EffectiveConfig, *paths: str, default: bool | None = None) -> None:
    """One flag per layer. `default` stands in where no path has a value."""
    stated = effective.take("is_causal", *paths, default=default, skip_null=True)
    effective.revise("is_causal", list(causal_layers(effective.value("layer_types") or (), stated)))


def use_mlx_scaling(effective: EffectiveConfig, group: str, also: Collection[str] = ()) -> None:
    """`group` is the key of the object that mlx-lm is given; `also` are further types it has."""
    kind = effective.get(f"{group}.type") or effective.get(f"{group}.rope_type", "default")
    config_class.take_scaling(effective, group, kind)
    if kind not in (*_MLX_SCALINGS, *also):
        effective.stop("engine-unsupported", f"has no RoPE of type {kind}", "Use another engine.")
