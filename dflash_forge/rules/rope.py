"""Rules on rotary position embeddings."""

from __future__ import annotations

from dflash_forge.config.compare import same
from dflash_forge.core.findings import info, warning
from dflash_forge.engines.config_class import DEFAULT_THETA
from dflash_forge.engines.effective import NoValue
from dflash_forge.rules.edits import Edit
from dflash_forge.rules.inputs import CheckInputs, Outcomes
from dflash_forge.rules.typed import ROPE_GROUPS


def _places(inputs: CheckInputs, key: str) -> dict[str, object]:
    paths = [inputs.place(path) for path in (*(f"{group}.{key}" for group in ROPE_GROUPS), key)]
    return {path: value for path in paths if (value := inputs.get(path)) is not None}


def theta(inputs: CheckInputs) -> Outcomes:
    stated, target = inputs.spec.rope_theta, inputs.target
    usual = target.rope_theta if target else None
    places = _places(inputs, "rope_theta")
    loaded = inputs.loaded.value("rope_theta")
    is_vouched_for = inputs.references or inputs.is_measured("rope_theta")
    if inputs.omits("rope_theta"):
        hint = f", most often the target's: {usual:.10g}" if usual else ", most often the target's"
        yield warning(
            "rope-theta-missing",
            f"rope_theta is missing, so it silently becomes {DEFAULT_THETA:.0f}.",
            f"Set it to the value from training{hint}.",
        )
    elif len(set(places.values())) > 1:
        said = " but ".join(f"{path} is {value}" for path, value in places.items())
        yield warning(
            "rope-theta-conflict",
            f"{said}. transformers 5 takes the nested one; older code takes the other.",
            "Give both the value from training.",
        )
    elif stated and loaded and not same(loaded, stated):
        yield warning(
            "rope-theta-lost",
            f"rope_scaling replaces rope_parameters and the theta in it, which silently becomes "
            f"{loaded:.10g}.",
            f"Also set rope_theta to {stated:.10g} beside them.",
        )
        yield Edit(inputs.place("rope_theta"), stated, "the value in rope_parameters")
    elif stated and usual and not same(stated, usual) and not is_vouched_for:
        yield warning(
            "rope-theta-unlike-target",
            f"rope_theta is {stated:.10g}, but the target has {usual:.10g}. Most drafters are "
            "trained with their target's.",
            f"Check the training config. {inputs.how_to_tell('rope_theta')}",
        )


def theta_in_one_place(inputs: CheckInputs) -> Outcomes:
    stated = inputs.spec.rope_theta
    if inputs.layout == "z-lab" and stated and inputs.get("rope_theta") is None:
        yield info(
            "rope-theta-one-place",
            "rope_theta is not at the top level, where transformers 4 and some MLX loaders look.",
            f"Also set rope_theta to {stated:.10g} at the top level.",
        )
        yield Edit("rope_theta", stated, "the same value, where every loader looks")


def partial_rotary(inputs: CheckInputs) -> Outcomes:
    factor = inputs.spec.partial_rotary_factor
    if factor in (None, 1) or inputs.is_as_published("partial_rotary_factor"):
        return
    copied = inputs.target and inputs.target.partial_rotary_factor == factor
    yield warning(
        "rope-partial",
        f"partial_rotary_factor is {factor}{', as in the target' if copied else ''}. z-lab and "
        "speculators train with whole heads rotated and ignore this key, but servers obey it.",
        "Remove it, unless the drafter's own trainer rotated part of each head.",
    )


def multimodal(inputs: CheckInputs) -> Outcomes:
    if not (places := _places(inputs, "mrope_section") | _places(inputs, "mrope_interleaved")):
        return
    yield warning(
        "rope-mrope",
        f"{next(iter(places))} belongs to a multimodal target; a drafter has one position "
        "for each token.",
        "Remove mrope_section and mrope_interleaved.",
    )
    # The legacy type "mrope" needs its sections, so that form is left to the user.
    if "mrope" not in (_places(inputs, "type") | _places(inputs, "rope_type")).values():
        yield from (Edit(path, NoValue.ABSENT, "a drafter has no use for it") for path in places)


RULES = (theta, theta_in_one_place, partial_rotary, multimodal)
