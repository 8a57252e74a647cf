"""The tokenizer section of a GGUF drafter.

llama.cpp tokenizes with the target's file. From a drafter's it takes the number of tokens and the
mask id, and token texts only for its debug log.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from dflash_forge.core import files, hub, jsontext, limits
from dflash_forge.core.findings import Finding, ForgeError, info
from dflash_forge.targets.facts import TargetFacts

_FILE = "tokenizer.json"
_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED = 1, 3, 4, 5
_ROLE_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def tokenizer_metadata(target: TargetFacts) -> tuple[dict[str, Any], list[Finding]]:
    """The target's tokens, or as many placeholders if its tokenizer is not to be had."""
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
        text = texts.get(token)
        if text:
            kind = _USER_DEFINED if token in plain else _CONTROL if token in added else _NORMAL
        else:
            text, kind = f"[PAD{token}]", _UNUSED
            while text in ids:
                text += "_"
        tokens.append(text)
        kinds.append(kind)
    return tokens, kinds


def _read_tokenizer(target: TargetFacts) -> tuple[dict[str, int], list[str]]:
    """The vocabulary, and the merges if it is a byte-level one."""
    origin = f"{target.name}/{_FILE}"
    if (data := _fetch(target)) is None:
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


def _fetch(target: TargetFacts) -> bytes | None:
    place = hub.locate(target.adapter.base if target.adapter else target.name)
    if isinstance(place, Path):
        path = (place if place.is_dir() else place.parent) / _FILE
    elif cached := hub.cached_file(place, _FILE):
        path = cached
    elif target.origin == "hub":
        return hub.read_file(place, _FILE, limits.LARGE_JSON_BYTES)
    else:
        return None  # the hub has just failed to answer
    return files.read_bytes(path, limits.LARGE_JSON_BYTES) if files.occupied(path) else None
