"""DSpark: DFlash with a head that chooses drafts left to right."""

from dataclasses import replace
from typing import Any

from dflash_forge.config.field import NESTED, Field
from dflash_forge.config.fields import FIXES_SHAPES
from dflash_forge.config.provenance import Sourced
from dflash_forge.config.values import FLAG, ID, TEXT, Kind, choices
from dflash_forge.drafters.dflash import layer_conventions
from dflash_forge.drafters.dspark.shapes import read_dspark
from dflash_forge.drafters.variant import Variant, assumed

_HEAD_TYPES = ("vanilla", "gated", "rnn", "rnn_hidden")  # the last is only in a vendor's class
_HEAD_TYPE = replace(TEXT, convert=lambda name: TEXT.convert(name).lower()).within(
    choices(_HEAD_TYPES[:3]), lambda name: name in _HEAD_TYPES
)
_RANK = ID.within("zero or more", lambda rank: rank >= 0)


def _field(name: str, kind: Kind, seen_in: str, **more: Any) -> Field[Any]:
    """SpecForge reads these in dflash_config, and the servers at the top level."""
    more |= {"name": name, "nested": True, "also_written": (name,)}
    return Field(kind, "shape", FIXES_SHAPES, seen_in=seen_in, **more)


def _conventions(layers: int) -> dict[str, Sourced]:
    return {
        **layer_conventions(layers, "usual for DSpark"),
        "block_size": assumed(7, "usual for DSpark", 16, 8),
        "sample_from_anchor": assumed(True, "as SpecForge and speculators train DSpark", False),
    }


VARIANT = Variant(
    name="dspark",
    title="a DSpark drafter",
    signature=r"(^|\.)markov_head\.|^confidence_head\.",
    read_shapes=read_dspark,
    conventions=_conventions,
    fields=(
        _field("markov_rank", _RANK, "markov_w1 columns"),
        _field("markov_head_type", _HEAD_TYPE, "the Markov head's tensors", optional=True),
        _field(
            "enable_confidence_head",
            FLAG,
            "whether there is a confidence_head",
            off=False,
            also_read=(f"{NESTED}.use_confidence_head",),  # ModelOpt's
            gguf="has_confidence_head",
        ),
        _field("confidence_head_with_markov", FLAG, "confidence_head columns", off=False),
    ),
    architecture="Qwen3DSparkModel",
    other_architectures=("DSparkDraftModel", "DSparkSpeculator"),
    architecture_part="DSpark",
    projector_type="dspark",
    marked_by="sample_from_anchor",
    head_size_key="markov_rank",
    own_keys=("markov_", "confidence_head_", "dspark_"),
    defaults={"sample_from_anchor": True},
    anchor_keys=("sample_from_anchor", f"{NESTED}.sample_from_anchor"),
    other_anchor_key=f"{NESTED}.shift_label",  # ModelOpt's
    speculators_class="DSparkSpeculatorConfig",
    speculators_architecture="DSparkDraftModel",
    has_other_forms=True,
)
