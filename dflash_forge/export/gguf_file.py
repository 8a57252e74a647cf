"""A drafter as one GGUF file for llama.cpp."""

from __future__ import annotations

from collections.abc import Sequence
from math import sqrt
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.gguf_names import gguf_name
from dflash_forge.checkpoint.table import Checkpoint, Tensor
from dflash_forge.config.gguf import ARCHITECTURE, write_gguf_spec
from dflash_forge.config.model import ResolvedConfig
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.progress import Progress
from dflash_forge.export import tensors
from dflash_forge.export.tensors import Outgoing
from dflash_forge.targets.facts import TargetFacts

_ROTATED = ("attn_q.weight", "attn_k.weight", "attn_q_norm.weight", "attn_k_norm.weight")
_FILE_TYPES = {"F32": "ALL_F32", "F16": "MOSTLY_F16", "BF16": "MOSTLY_BF16"}
_SCALARS = {bool: "BOOL", int: "UINT32", float: "FLOAT32", str: "STRING"}


def gguf_metadata(spec: ResolvedConfig, target: TargetFacts) -> dict[str, Any]:
    """The spec as llama.cpp must be told it, with what it would not take from the target."""
    stated = spec.as_stated().replace(is_causal=all(spec.causal))
    if stated.input_embedding_scale is None:
        stated = stated.replace(input_embedding_scale=borrowed_scale(target))
    if _unloadable(spec):
        stated = stated.replace(enable_confidence_head=False)
    metadata = write_gguf_spec(stated)
    if target.mrope_section:
        # Such a target's positions have four parts; the drafter rotates by the first alone.
        metadata[f"{ARCHITECTURE}.rope.dimension_sections"] = [spec.head_dim // 2, 0, 0, 0]
    return metadata


def _unloadable(spec: ResolvedConfig) -> tuple[str, ...]:
    """llama.cpp has only the confidence head that reads the Markov embedding too."""
    is_narrow = spec["enable_confidence_head"] and not spec["confidence_head_with_markov"]
    return ("confidence_head.",) if is_narrow else ()


def borrowed_scale(target: TargetFacts) -> float | None:
    """llama.cpp borrows the bare embedding table, which a Gemma model scales after the look-up."""
    is_gemma = any(name.startswith("Gemma") for name in target.architectures)
    return sqrt(target.hidden_size) if is_gemma else None


def gguf_tensors(checkpoint: Checkpoint, anatomy: Anatomy, spec: ResolvedConfig) -> list[Outgoing]:
    """Matrices keep their bits; what ggml applies element by element becomes F32."""
    outgoing = []
    for name, tensor in checkpoint.tensors.items():
        if name in anatomy.ignored or name == "t2d" or name.startswith(_unloadable(spec)):
            continue
        if (new_name := gguf_name(name)) is None:
            raise ForgeError(
                "engine-cannot-express",
                f"llama.cpp has no place for the tensor {tensor.stored_name}.",
                "Export for another engine.",
            )
        if name == "d2t":
            was_ids = checkpoint.format == "gguf"
            each = tensors.vocabulary_map(tensor, spec.vocab_size, was_ids=was_ids, as_ids=True)
        elif len(tensor.shape) == 2 and _keeps_its_type(tensor, checkpoint):
            each = tensors.unchanged(new_name, tensor)
        else:
            each = tensors.converted(new_name, tensor, "F32")
        if not spec.rope_is_neox_style and new_name.endswith(_ROTATED):
            rotated = int(spec.head_dim * spec.partial_rotary_factor)
            each = tensors.deinterleaved(each, spec.head_dim, rotated)
        outgoing.append(each)
    return outgoing


def _keeps_its_type(tensor: Tensor, checkpoint: Checkpoint) -> bool:
    if checkpoint.format != "gguf":
        return tensor.dtype in tensors.FLOAT_BYTES
    if tensor.dtype not in gguf.GGMLQuantizationType.__members__:
        raise ForgeError(
            "dtype-unsupported",
            f"{checkpoint.source} stores {tensor.stored_name} as {tensor.dtype}, which the gguf "
            "package cannot write.",
            "Run pip install --upgrade gguf, or export the unquantized checkpoint.",
        )
    return True


def write_gguf(
    path: Path,
    metadata: dict[str, Any],
    outgoing: Sequence[Outgoing],
    progress: Progress,
) -> None:
    writer = gguf.GGUFWriter(path, ARCHITECTURE)
    writer.add_type("model")
    largest = max(outgoing, key=lambda each: each.nbytes)
    if largest.dtype in _FILE_TYPES:  # llama.cpp works out a quantized mix by itself
        writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES[largest.dtype]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in metadata.items():
        _check_range(key, value)
        if type(value) in _SCALARS:
            writer.add_key_value(key, value, gguf.GGUFValueType[_SCALARS[type(value)]])
        else:
            # A tokenizer.json can hold half a surrogate pair, which gguf's own encoding refuses.
            items = [v.encode(errors="surrogatepass") if type(v) is str else v for v in value]
            item_type = gguf.GGUFValueType.get_type(items[0])
            writer.add_key_value(key, items, gguf.GGUFValueType.ARRAY, item_type)
    for each in outgoing:
        kind = gguf.GGMLQuantizationType[each.dtype]
        writer.add_tensor_info(each.name, each.shape, np.dtype(np.float32), each.nbytes, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    with path.open("ab") as stream:
        tensors.write_pieces(stream, outgoing, progress, alignment=writer.data_alignment)


def _check_range(key: str, value: Any) -> None:
    too_wide = type(value) is int and not 0 <= value < 2**32
    if too_wide or (type(value) is float and abs(value) > 3.4e38):
        raise ForgeError(
            "engine-cannot-express",
            f"GGUF holds {key} in 32 bits, and {value} does not fit.",
            "Correct the value in the config.",
        )
