"""DSpark: DFlash with a Markov head that chooses left to right, and a confidence head."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy, Geometry, Shapes
from dflash_forge.config.fields import NESTED, Field
from dflash_forge.config.kinds import FLAG, ID, TEXT, Kind, choices
from dflash_forge.config.provenance import Sourced
from dflash_forge.drafters.dflash import layer_conventions
from dflash_forge.drafters.variant import Variant, assumed, shape_field

_HEAD_TYPES = ("vanilla", "gated", "rnn", "rnn_hidden")  # the last is only in a vendor's class
_HEAD_TYPE = replace(TEXT, convert=lambda name: TEXT.convert(name).lower()).within(
    choices(_HEAD_TYPES[:3]), lambda name: name in _HEAD_TYPES
)
_RANK = ID.within("zero or more", lambda rank: rank >= 0)


def _field(name: str, kind: Kind, seen_in: str, **more: Any) -> Field[Any]:
    """SpecForge reads these in dflash_config, and the servers at the top level."""
    return shape_field(name, seen_in, kind, also_written=(name,), **more)


def _conventions(layers: int) -> dict[str, Sourced]:
    return {
        **layer_conventions(layers, "usual for DSpark"),
        "block_size": assumed(7, "usual for DSpark", 16, 8),
        "sample_from_anchor": assumed(True, "as SpecForge and speculators train DSpark", False),
    }


def _read_head(shapes: Shapes, anatomy: Anatomy, geometry: Geometry) -> Anatomy:
    hidden, vocabulary = geometry.hidden_size, anatomy.vocab_size
    rank, kind = 0, None
    if any("markov_head." in name for name in shapes.tensors):
        rows, rank = shapes.shape("markov_head.markov_w1.weight", 2)
        vocabulary = vocabulary or rows
        shapes.expect("markov_head.markov_w1.weight", vocabulary, rank)
        shapes.expect_linear("markov_head.markov_w2", anatomy.draft_vocab_size or vocabulary, rank)
        kind = _head_type(shapes, hidden, rank)
    width = _confidence_width(shapes, hidden, rank)
    own = {
        "markov_rank": rank,
        "markov_head_type": kind,
        "enable_confidence_head": width > 0,
        "confidence_head_with_markov": width > hidden,
    }
    return replace(anatomy, vocab_size=vocabulary, variant_shapes=own)


def _head_type(shapes: Shapes, hidden: int, rank: int) -> str:
    for kind, module, rows, inputs in (
        ("gated", "markov_head.gate_proj", rank, hidden + rank),
        ("rnn", "markov_head.joint_proj", 3 * rank, hidden + 2 * rank),
    ):
        if any(name.startswith(f"{module}.") for name in shapes.tensors):
            shapes.expect_linear(module, rows, inputs)
            shapes.expect(f"{module}.bias", rows)
            return kind
    return "vanilla"


def _confidence_width(shapes: Shapes, hidden: int, rank: int) -> int:
    weight, bias = "confidence_head.proj.weight", "confidence_head.proj.bias"
    if not any(name.startswith("confidence_head.") for name in shapes.tensors):
        return 0
    # llama.cpp's quantizer drops a matrix's dimension of length one.
    is_flat = weight in shapes.tensors and len(shapes.tensors[weight].shape) == 1
    rows = () if is_flat else (1,)
    width = shapes.shape(weight, len(rows) + 1)[-1]
    shapes.expect(weight, *rows, width if width == hidden else hidden + rank)
    if bias in shapes.tensors:
        shapes.expect(bias, 1)
    return width


VARIANT = Variant(
    name="dspark",
    title="a DSpark drafter",
    model="DSparkModel",
    signature=r"(^|\.)markov_head\.|^confidence_head\.",
    read_head=_read_head,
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
    other_architectures=(
        *("DSparkDraftModel", "DSparkSpeculator"),
        *("Lfm2DSparkDraftModel", "LingDSparkModel"),  # these name only the target's family
    ),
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
