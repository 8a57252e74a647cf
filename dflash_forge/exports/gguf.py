"""A drafter as one GGUF file for llama.cpp. It needs numpy and gguf, so it is imported late."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.gguf import gguf_name
from dflash_forge.checkpoint.table import Checkpoint, Tensor
from dflash_forge.config.gguf import ARCHITECTURE, write_gguf_config
from dflash_forge.config.model import ResolvedConfig
from dflash_forge.core import files, hub, jsontext, limits
from dflash_forge.core.extra import require_run_extra
from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.core.progress import Progress
from dflash_forge.drafters.own_tables import embedding_of
from dflash_forge.drafters.reading import Reading
from dflash_forge.engines.catalog.llama_cpp import embedding_scale
from dflash_forge.exports import tensors
from dflash_forge.exports.folder import GGUF_NAME, Stage
from dflash_forge.exports.plan import Plan
from dflash_forge.exports.tensors import Outgoing
from dflash_forge.targets.facts import TargetFacts, hub_name
from dflash_forge.targets.folder import Folder

_EMBEDDING = "token_embd.weight"
_ROTATED = ("attn_q.weight", "attn_k.weight", "attn_q_norm.weight", "attn_k_norm.weight")
_FILE_TYPES = {"F32": "ALL_F32", "F16": "MOSTLY_F16", "BF16": "MOSTLY_BF16"}
_SCALARS = {bool: "BOOL", int: "UINT32", float: "FLOAT32", str: "STRING"}
_TOKENIZER = "tokenizer.json"
_ROLE_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def write_gguf(plan: Plan, stage: Stage) -> list[Finding]:
    config, target = plan.reading.config, plan.target
    outgoing = _tensors(plan.reading.checkpoint, plan.anatomy, config)
    tokenizer, findings = _tokenizer_metadata(target)
    stated = config.as_stated().replace(is_causal=all(config.causal))
    if stated.input_embedding_scale is None and (scale := embedding_scale(target)):
        stated = stated.replace(input_embedding_scale=scale)
        message = (
            f"The config gives no input_embedding_scale, so {scale:g} was written, "
            "as llama.cpp's converter does for a Gemma target."
        )
        findings.append(warning("config-fallback", message, "State it if training used another."))
    if _unloadable(config):
        stated = stated.replace(enable_confidence_head=False)
    if plan.mask_file:
        outgoing = [each for each in outgoing if each.name != _EMBEDDING]
        outgoing.append(_embedding_with_mask(plan.mask_file, plan.reading, target))
        message = f"{plan.mask_file.name} became the mask's row in a copy of the embedding table."
        findings.append(info("weights-rewritten", message))
    title = f"DFlash drafter for {name}" if (name := hub_name(target)) else "DFlash drafter"
    metadata = {"general.name": title, **write_gguf_config(stated)}
    if target.mrope_section:
        # Such a target's positions have four parts; the drafter rotates by the first alone.
        metadata[f"{ARCHITECTURE}.rope.dimension_sections"] = [config.head_dim // 2, 0, 0, 0]
    _write(stage.new_file(GGUF_NAME), metadata | tokenizer, outgoing, stage.progress)
    return findings


def _unloadable(config: ResolvedConfig) -> tuple[str, ...]:
    """llama.cpp has only the confidence head that reads the Markov embedding too."""
    is_narrow = config["enable_confidence_head"] and not config["confidence_head_with_markov"]
    return ("confidence_head.",) if is_narrow else ()


def _tensors(checkpoint: Checkpoint, anatomy: Anatomy, config: ResolvedConfig) -> list[Outgoing]:
    """Matrices keep their bits; what ggml applies element by element becomes F32."""
    outgoing = []
    for name, tensor in checkpoint.tensors.items():
        if name in anatomy.ignored or name == "t2d" or name.startswith(_unloadable(config)):
            continue
        if (new_name := gguf_name(name)) is None:
            raise ForgeError(
                "engine-cannot-express",
                f"llama.cpp has no place for the tensor {tensor.stored_name}.",
                "Export for another engine.",
            )
        if name == "d2t":
            was_ids = checkpoint.format == "gguf"
            each = tensors.vocabulary_map(tensor, config.vocab_size, was_ids=was_ids, as_ids=True)
        elif len(tensor.shape) == 2 and _keeps_its_type(tensor, checkpoint):
            each = tensors.unchanged(new_name, tensor)
        else:
            each = tensors.converted(new_name, tensor, "F32")
        if not config.rope_is_neox_style and new_name.endswith(_ROTATED):
            rotated = int(config.head_dim * config.partial_rotary_factor)
            each = tensors.deinterleaved(each, config.head_dim, rotated)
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


def _write(
    path: Path, metadata: dict[str, Any], outgoing: Sequence[Outgoing], progress: Progress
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
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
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


def _embedding_with_mask(mask_file: Path, reading: Reading, target: TargetFacts) -> Outgoing:
    """llama.cpp has no separate mask vector, so the drafter gets a table of its own."""
    table = reading.checkpoint.tensors.get("embed_tokens.weight") or embedding_of(target)
    if table is None or table.dtype not in tensors.FLOAT_BYTES:
        raise ForgeError(
            "target-weights-missing",
            f"llama.cpp needs {mask_file.name} inside the target's embedding table, and no "
            f"unquantized table of {target.name} is on this machine.",
            "Pass the folder with the target's weights as --target.",
        )
    require_run_extra()  # the file is a pickle, and only torch reads one safely
    from dflash_forge.drafters.loader import read_mask_row

    row = read_mask_row(mask_file, reading.config).float().numpy()
    return tensors.with_row(_EMBEDDING, table, reading.config.mask_token_id, row)


def _tokenizer_metadata(target: TargetFacts) -> tuple[dict[str, Any], list[Finding]]:
    """The target's tokens, or as many placeholders if its tokenizer is not to be had.

    llama.cpp tokenizes with the target's file. From a drafter's it takes the number of tokens and
    the mask id, and token texts only for its debug log.
    """
    findings = []
    try:
        vocabulary, merges = _read_tokenizer(target)
    except ForgeError as failure:
        vocabulary, merges = {}, []
        message = (
            f"{failure.finding.message} The GGUF file has placeholder tokens, which llama.cpp "
            "drafts with just as well: it reads text with the target's own file."
        )
        findings.append(info("gguf-placeholder-tokens", message))
    tokens, kinds = _token_table(target, vocabulary)
    metadata: dict[str, Any] = {
        "model": "gpt2" if merges else "llama",
        "pre": "default",
        "tokens": tokens,
        "token_type": kinds,
        **({"merges": merges} if merges else {}),
    }
    for role, token in (target.tokens.roles if target.tokens else {}).items():
        if role in _ROLE_KEYS and 0 <= token < target.vocab_size:
            metadata[f"{_ROLE_KEYS[role]}_token_id"] = token
    return {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}, findings


def _token_table(target: TargetFacts, vocabulary: dict[str, int]) -> tuple[list[str], list[int]]:
    """One distinct text for each id, as llama.cpp asserts."""
    added = target.tokens.added if target.tokens else {}
    plain = target.tokens.plain if target.tokens else frozenset()
    ids = {**vocabulary, **{text: token for token, text in added.items()}}
    texts = {token: text for text, token in ids.items()}
    tokens, kinds = [], []
    for token in range(target.vocab_size):
        text, kind = texts.get(token), gguf.TokenType.NORMAL
        if not text:
            text, kind = f"[PAD{token}]", gguf.TokenType.UNUSED
            while text in ids:
                text += "_"
        elif token in plain:
            kind = gguf.TokenType.USER_DEFINED
        elif token in added:
            kind = gguf.TokenType.CONTROL
        tokens.append(text)
        kinds.append(int(kind))
    return tokens, kinds


def _read_tokenizer(target: TargetFacts) -> tuple[dict[str, int], list[str]]:
    """The vocabulary, and the merges if it is a byte-level one."""
    origin = f"{target.name}/{_TOKENIZER}"
    if (data := _tokenizer_bytes(target)) is None:
        raise ForgeError("file-not-found", f"{origin} is not at hand.", "")
    text = files.decode_text(data, origin)
    del data
    jsontext.check_value_count(text, origin)
    try:
        tokenizer = json.loads(text)  # no one writes this by hand, and the tolerant reader is slow
        model = tokenizer["model"]
        vocabulary = model["vocab"]
        if isinstance(vocabulary, list):
            vocabulary = {piece[0]: token for token, piece in enumerate(vocabulary)}
        vocabulary = {str(piece): int(token) for piece, token in vocabulary.items()}
        byte_level = "ByteLevel" in str(tokenizer.get("decoder"))
        listed = model.get("merges", ()) if byte_level else ()
        merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in listed]
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError):
        raise ForgeError("tokenizer-invalid", f"{origin} is not in a known layout.", "") from None
    return vocabulary, merges


def _tokenizer_bytes(target: TargetFacts) -> bytes | None:
    place = hub.locate(target.adapter.base if target.adapter else target.name)
    if isinstance(place, Path):
        return Folder(place if place.is_dir() else place.parent).read(_TOKENIZER)
    if cached := hub.cached_file(place, _TOKENIZER):
        return files.read_bytes(cached, limits.LARGE_JSON_BYTES)
    # With any other origin, the hub has just failed to answer.
    return Folder(place).read(_TOKENIZER) if target.origin == "hub" else None
