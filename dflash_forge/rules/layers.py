"""Rules on the drafter's own layers: attention, rotary embeddings, norms and the activation."""

from __future__ import annotations

import json

from dflash_forge.config.model import FULL, SLIDING, same
from dflash_forge.core.findings import REMOVE, Cure, Finding, info, warning
from dflash_forge.engines.hf_config import DEFAULT_THETA
from dflash_forge.rules.case import Case
from dflash_forge.rules.loadable import is_strictly_typed
from dflash_forge.rules.provenance import how_to_tell, is_as_published, published_values
from dflash_forge.rules.records import follows_conventions
from dflash_forge.rules.rule import Outcomes, error_if, rule
from dflash_forge.rules.typed_config import TypedConfig
from dflash_forge.targets.facts import TargetFacts

_RELIST = "List full_attention or sliding_attention for each drafter layer, as in training."


@rule("layer-types", guards="layer_types")
def layer_types(case: Case, config: TypedConfig) -> Outcomes:
    """layer_types has one known type for each layer."""
    if (listed := config.stated.layer_types) is None:
        return
    if foreign := sorted(set(listed) - {FULL, SLIDING}):
        copied = case.target and set(foreign) <= set(case.target.layer_types)
        is_refused = foreign != ["linear_attention"] and _qwen3_refuses(case, config)
        yield Finding(
            "layer-types-foreign",
            error_if(case.geometry or is_refused),
            f"layer_types holds {', '.join(foreign[:3])}{', as in the target' if copied else ''}. "
            "A drafter's layers are all ordinary attention.",
            _RELIST,
        )
    layers = (case.geometry or config.stated).num_hidden_layers
    if layers and len(listed) != layers:
        cure = None
        if case.is_copied and not foreign and len(set(listed)) == 1:
            reason = "the one type in the list, for each layer of the weights"
            cure = Cure(reason, {config.place("layer_types"): [listed[0]] * layers})
        is_refused = any(stop.code == "layer-types-length" for stop in config.loaded.stops)
        severity = error_if(case.geometry or (is_refused and _qwen3_refuses(case, config)))
        message = f"layer_types has {len(listed)} entries for {layers} layers."
        yield Finding("layer-types-length", severity, message, _RELIST, cure)


def _qwen3_refuses(case: Case, config: TypedConfig) -> bool:
    return is_strictly_typed(case) and bool(config.qwen3_keys)


@rule("window")
def window(case: Case, config: TypedConfig) -> Outcomes:
    """Sliding layers have a window, and a window has its layers."""
    stated, checkpoint = config.stated, case.drafter.checkpoint
    marks = checkpoint.metadata.get("dflash.attention.sliding_window_pattern") if checkpoint else ()
    if stated.slides and stated.sliding_window is None:
        default = config.loaded.value("sliding_window")
        outcome = f", so it silently becomes {default}" if default else ""
        yield warning(
            "sliding-window-missing",
            f"layer_types has sliding layers, but no sliding_window is set{outcome}.",
            "Set sliding_window to the size from training, and use_sliding_window to true.",
        )
    elif config.layout == "gguf" and any(marks or ()) and not stated.sliding_window:
        yield warning(
            "sliding-window-missing",
            "The file marks layers as sliding but has no window, so they attend to everything.",
            "Export it again from a config with the sliding_window from training.",
        )
    elif config.window_is_switched_off:
        reason = "the config has sliding layers and a window"
        cure = Cure(reason, {config.place("use_sliding_window"): True})
        yield warning(
            "sliding-window-off",
            "Layers are meant to slide, but without use_sliding_window: true the window is "
            "silently cleared.",
            f"Set use_sliding_window to true, with sliding_window {stated.sliding_window}.",
            cure if config.get(config.place("sliding_window")) else None,
        )
    elif stated.layer_types is None and stated.sliding_window:
        yield warning(
            "layer-types-missing",
            f"A window of {stated.sliding_window} is set, but layer_types does not say which "
            "layers slide, so max_window_layers decides.",
            _RELIST,
        )


@rule("theta-stated")
def theta_stated(case: Case, config: TypedConfig) -> Outcomes:
    """There is one rope_theta, and it reaches every loader."""
    stated, usual = config.stated.rope_theta, case.target and case.target.rope_theta
    places, loaded = config.rope_places("rope_theta"), config.loaded.value("rope_theta")
    if config.omits("rope_theta"):
        hint = f": {usual:.10g}" if usual else ""
        yield warning(
            "rope-theta-missing",
            f"rope_theta is missing, so it silently becomes {DEFAULT_THETA:.0f}.",
            f"Set it to the value from training, most often the target's{hint}.",
        )
    elif stated and loaded and not same(loaded, stated) and len(set(places.values())) <= 1:
        yield warning(
            "rope-theta-lost",
            f"rope_scaling replaces rope_parameters and the theta in it, which silently becomes "
            f"{loaded:.10g}.",
            f"Also set rope_theta to {stated:.10g} beside them.",
            Cure("the value in rope_parameters", {config.place("rope_theta"): stated}),
        )
    is_nested_only = config.layout == "z-lab" and stated and config.get("rope_theta") is None
    if is_nested_only and not case.release:  # what a named engine reads is in its own view
        yield info(
            "config-key-misplaced",
            "rope_theta is not at the top level, where transformers 4 and some MLX loaders look.",
            f"Only for those, also set rope_theta to {stated:.10g} there.",
            Cure("the same value, where every loader looks", {"rope_theta": stated}),
        )


@rule("theta")
def theta(case: Case, config: TypedConfig, target: TargetFacts) -> Outcomes:
    """A rope_theta that nothing else vouches for is the target's."""
    stated, usual = config.stated.rope_theta, target.rope_theta
    # Two values, one that is lost in loading, or another drafter's config have been reported.
    values = {
        *config.rope_places("rope_theta").values(),
        config.loaded.value("rope_theta") or stated,
    }
    if len(values) > 1 or case.is_copied or published_values(case, "rope_theta"):
        return
    is_vouched_for = config.is_measured("rope_theta") or is_as_published(case, "rope_theta")
    if stated and usual and not same(stated, usual) and not is_vouched_for:
        yield info(
            "rope-theta-unlike-target",
            f"rope_theta is {stated:.10g}, but the target has {usual:.10g}. Most drafters are "
            "trained with their target's, and some with their own.",
            how_to_tell(case, "rope_theta"),
        )


@rule("rope-of-target")
def rope_of_target(case: Case, config: TypedConfig) -> Outcomes:
    """Neither a partial nor a multimodal RoPE was copied from the target."""
    factor = config.stated.partial_rotary_factor
    is_meant = not follows_conventions(config) or is_as_published(case, "partial_rotary_factor")
    if factor not in (None, 1) and not is_meant:
        copied = case.target and case.target.partial_rotary_factor == factor
        yield warning(
            "rope-partial",
            f"partial_rotary_factor is {factor}{', as in the target' if copied else ''}. z-lab and "
            "speculators train with whole heads rotated and ignore this key, but servers obey it.",
            "Remove it, unless the drafter's own trainer rotated part of each head.",
        )
    if places := config.rope_places("mrope_section") | config.rope_places("mrope_interleaved"):
        # The legacy type "mrope" needs its sections, so that form is left to the user.
        kinds = (config.rope_places("type") | config.rope_places("rope_type")).values()
        cure = Cure("a drafter has no use for it", dict.fromkeys(places, REMOVE))
        yield warning(
            "rope-mrope",
            f"{next(iter(places))} belongs to a multimodal target; a drafter has one position "
            "for each token.",
            "Remove mrope_section and mrope_interleaved.",
            None if "mrope" in kinds else cure,
        )


@rule("norm-and-activation")
def norm_and_activation(config: TypedConfig) -> Outcomes:
    """The norms' epsilon is stated, and the activation is the usual one."""
    if config.omits("rms_norm_eps"):
        yield warning(
            "config-key-missing",
            "rms_norm_eps is missing, so engines silently use 1e-06.",
            "Set it to the value from training, most often the target's.",
        )
    if config.stated.hidden_act not in (None, "silu") and follows_conventions(config):
        yield warning(
            "hidden-act-unusual",
            f"hidden_act is {json.dumps(config.stated.hidden_act)[:80]}; every recorded drafter "
            "uses silu, whatever its target does.",
            'Set hidden_act to "silu", unless the drafter was trained with another.',
        )
