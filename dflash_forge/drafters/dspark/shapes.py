"""The shapes that DSpark adds: a Markov head and a confidence head, each of them optional."""

from __future__ import annotations

from dataclasses import replace

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.shapes import Shapes
from dflash_forge.drafters.dflash.shapes import read_with_head


def read_dspark(shapes: Shapes, variant: str) -> Anatomy:
    return read_with_head(shapes, variant, _with_heads)


def _with_heads(shapes: Shapes, anatomy: Anatomy, hidden: int) -> Anatomy:
    rank, kind, vocabulary = 0, None, anatomy.vocab_size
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
