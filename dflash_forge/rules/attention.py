"""Rules on layer types and the sliding window."""

from __future__ import annotations

from dflash_forge.config.model import FULL, SLIDING
from dflash_forge.core.findings import Finding, warning
from dflash_forge.rules.edits import Edit
from dflash_forge.rules.inputs import CheckInputs, Outcomes, error_if

_RELIST = "List full_attention or sliding_attention for each drafter layer, as in training."


def layer_types(inputs: CheckInputs) -> Outcomes:
    listed, geometry = inputs.spec.layer_types, inputs.geometry
    if listed is None:
        return
    if foreign := sorted(set(listed) - {FULL, SLIDING}):
        copied = inputs.target and set(foreign) <= set(inputs.target.layer_types)
        yield Finding(
            "layer-types-foreign",
            error_if(geometry),
            f"layer_types holds {', '.join(foreign[:3])}{', as in the target' if copied else ''}. "
            "A drafter's layers are all ordinary attention.",
            _RELIST,
        )
    layers = geometry.num_hidden_layers if geometry else inputs.spec.num_hidden_layers
    if layers and len(listed) != layers:
        message = f"layer_types has {len(listed)} entries for {layers} layers."
        yield Finding("layer-types-length", error_if(geometry), message, _RELIST)
        if inputs.is_copied and not foreign and len(set(listed)) == 1:
            reason = "the one type in the list, for each layer of the weights"
            yield Edit(inputs.place("layer_types"), [listed[0]] * layers, reason)


def window_is_switched_off(inputs: CheckInputs) -> bool:
    """Qwen3Config clears the window; the classes of other model types do not."""
    spec = inputs.spec
    cleared = inputs.loaded.values["sliding_window"].value is None
    own_window = inputs.get("dflash_config.use_swa") and inputs.get("dflash_config.swa_window_size")
    return bool(spec.slides and spec.sliding_window and cleared and not own_window)


def window(inputs: CheckInputs) -> Outcomes:
    spec, switch = inputs.spec, inputs.place("use_sliding_window")
    if spec.slides and spec.sliding_window is None:
        default = inputs.loaded.value("sliding_window")
        outcome = f", so it silently becomes {default}" if default else ""
        yield warning(
            "sliding-window-missing",
            f"layer_types has sliding layers, but no sliding_window is set{outcome}.",
            "Set sliding_window to the size from training, and use_sliding_window to true.",
        )
    elif window_is_switched_off(inputs):
        yield warning(
            "sliding-window-off",
            "Layers are meant to slide, but without use_sliding_window: true the window is "
            "silently cleared.",
            f"Set use_sliding_window to true, with sliding_window {spec.sliding_window}.",
        )
        if inputs.get(inputs.place("sliding_window")):
            yield Edit(switch, True, "the config has sliding layers and a window")
    elif spec.layer_types is None and spec.sliding_window:
        yield warning(
            "layer-types-missing",
            f"A window of {spec.sliding_window} is set, but layer_types does not say which layers "
            "slide, so max_window_layers decides.",
            _RELIST,
        )


RULES = (layer_types, window)
