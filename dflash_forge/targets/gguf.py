"""What a GGUF target's header says about it: sizes, tokens, quantization and base model."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.gguf import read_gguf_part, read_hub_gguf_part
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.core import files, hub
from dflash_forge.core.findings import ForgeError
from dflash_forge.targets.config import read_target_config
from dflash_forge.targets.facts import TargetFacts, TokenFacts
from dflash_forge.targets.folder import Place, part_names
from dflash_forge.targets.gguf_config import gguf_config
from dflash_forge.targets.quantization import Quantization

TOKENS, TOKEN_TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"

_CONTROL, _USER_DEFINED, _UNUSED = 3, 4, 5
_ROLES = {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown", "mask": "mask"}
_FLOATS = ("F32", "F16", "BF16", "F64")


def read_target_gguf(place: Place) -> Checkpoint:
    """Any part of a split file stands for all of them. The first holds the metadata."""
    names = part_names(place.name if isinstance(place, Path) else place.path)
    parts = [_read_part(place, name, len(names)) for name in names]
    first, tensors = parts[0], {key: each for part in parts for key, each in part.tensors.items()}
    count = first.metadata.get("split.count") or 1
    stated_tensors = first.metadata.get("split.tensors.count", len(tensors))
    if count != len(parts) or stated_tensors != len(tensors):
        raise ForgeError(
            "shard-missing",
            f"{first.source} is one of {count} parts, and the others were not all found beside it.",
            "Keep the parts of one split together, named as llama-gguf-split named them.",
        )
    size, paths = sum(part.size for part in parts), [path for part in parts for path in part.files]
    return replace(first, tensors=tensors, size=size, files=tuple(paths))


def _read_part(place: Place, name: str, count: int) -> Checkpoint:
    part = None
    if isinstance(place, hub.Repo):
        part = read_hub_gguf_part(place, name, (TOKENS, TOKEN_TYPES))
    elif files.occupied(place.with_name(name)):
        part = read_gguf_part(place.with_name(name), (TOKENS, TOKEN_TYPES))
    if part is None and count == 1:
        raise ForgeError("checkpoint-not-found", f"{place} has no file {name}.", "Check the name.")
    if part is None:
        raise ForgeError(
            "shard-missing",
            f"{place} is split into {count} parts, and {name} is missing.",
            "Download that part into the same folder.",
        )
    return part


def gguf_facts(checkpoint: Checkpoint, name: str, origin: str) -> TargetFacts:
    quantization, metadata = gguf_quantization(checkpoint), checkpoint.metadata
    url = str(metadata.get("general.base_model.0.repo_url"))
    base = url.partition("https://huggingface.co/")[2]
    return replace(
        read_target_config(gguf_config(checkpoint), checkpoint.source, name, origin),
        tokens=_tokens(metadata),
        is_gguf=True,
        quant_method=quantization.method if quantization else None,
        quantization=quantization.label if quantization else None,
        base_model=base or None,
    )


def gguf_quantization(checkpoint: Checkpoint) -> Quantization | None:
    values: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        if tensor.dtype not in _FLOATS:
            values[tensor.dtype] += tensor.elements
    if not values:
        return None
    from gguf import LlamaFileType

    # A recipe such as Q4_K_M mixes types. Where the file names none, the commonest type stands in.
    stated = checkpoint.metadata.get("general.file_type")
    recipes = (each.name.partition("_")[2] for each in LlamaFileType if each == stated)
    name = next((x for x in recipes if x and x not in _FLOATS), values.most_common(1)[0][0])
    rotated = any(key.startswith("prism.hadamard") for key in checkpoint.metadata)
    obstacle = "it rotates activations as it runs (prism.hadamard)" if rotated else None
    return Quantization("gguf", f"GGUF {name}", obstacle)


def _tokens(metadata: dict[str, Any]) -> TokenFacts | None:
    """The converter pads the vocabulary to the embedding's rows with unused tokens."""
    names, kinds = metadata.get(TOKENS), metadata.get(TOKEN_TYPES)
    if not (isinstance(names, list) and isinstance(kinds, list) and len(names) == len(kinds)):
        return None
    length = next((i + 1 for i in reversed(range(len(kinds))) if kinds[i] != _UNUSED), 0)
    marked = (_CONTROL, _USER_DEFINED, _UNUSED)
    added = {token: str(names[token]) for token in range(length) if kinds[token] in marked}
    ids = {role: metadata.get(f"tokenizer.ggml.{key}_token_id") for role, key in _ROLES.items()}
    template = str(metadata.get("tokenizer.chat_template", ""))
    return TokenFacts(
        length=length,
        added=added,
        plain=frozenset(token for token in added if kinds[token] == _USER_DEFINED),
        roles={role: token for role, token in ids.items() if isinstance(token, int)},
        in_template=frozenset(token for token, name in added.items() if name in template),
    )
