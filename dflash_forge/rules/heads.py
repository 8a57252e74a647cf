"""Rules on the heads that choose drafts left to right, and on the anchor's slot."""

from __future__ import annotations

from dataclasses import replace

from dflash_forge.core.findings import warning
from dflash_forge.drafters.registry import head_fault
from dflash_forge.rules.edits import Edit
from dflash_forge.rules.identity import is_fully_known
from dflash_forge.rules.inputs import CheckInputs, Outcomes


def damaged_head(inputs: CheckInputs) -> Outcomes:
    """A vendor's class may have a head of another form. The plain classes have not."""
    if inputs.anatomy and is_fully_known(inputs) and (fault := head_fault(inputs.anatomy)):
        yield replace(fault, severity="error")


def nested_only(inputs: CheckInputs) -> Outcomes:
    """SpecForge keeps the head's keys in dflash_config, where no server builds a head from."""
    if inputs.layout != "z-lab" or not is_fully_known(inputs):
        return
    own = [field.name for field in inputs.spec.variant_keys.fields if field.also_written]
    values = {name: inputs.spec.get(name) for name in own if inputs.get(name) is None}
    if inputs.spec.sample_from_anchor is False and inputs.get("sample_from_anchor") is None and own:
        values["sample_from_anchor"] = False
    values = {name: value for name, value in values.items() if value is not None}
    if values:
        yield warning(
            "config-key-misplaced",
            f"{', '.join(values)}: only in dflash_config, but vLLM and SGLang read these at the "
            "top level.",
            "Also set them there.",
        )
        yield from (
            Edit(name, value, "the same value, where servers look")
            for name, value in values.items()
        )


def unstated_anchor(inputs: CheckInputs) -> Outcomes:
    keys = inputs.spec.variant_keys
    is_disputed = inputs.layout == "speculators" and "sample_from_anchor" in (keys.defaults or {})
    if is_disputed and inputs.omits("sample_from_anchor"):
        yield warning(
            "drafts-from-anchor",
            "sample_from_anchor is missing. In this layout speculators and SGLang take that for "
            "true, and vLLM and llama.cpp for false. The wrong value shifts every draft by one.",
            inputs.how_to_tell("sample_from_anchor"),
        )


RULES = (damaged_head, nested_only, unstated_anchor)
