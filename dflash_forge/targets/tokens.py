"""A target's tokens: what its tokenizer files say, and which can be a drafter's mask."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from typing import Any

from dflash_forge.core import files, jsontext
from dflash_forge.core.findings import ForgeError, warning
from dflash_forge.targets.config import token_ids
from dflash_forge.targets.facts import MOST_PADDING, TargetFacts, TokenFacts, bundled_target

ROLES = ("bos", "eos", "pad", "unk", "mask")
_VOCABULARY, _MERGES = b'\n    "vocab": {\n', b'\n    },\n    "merges": ['

TIKTOKEN_FILE = "tiktoken.model"
_KIMI_CLASS = re.compile(rb"tokenization_(kimi|moonshot)\.TikTokenTokenizer")
_KIMI_SPECIAL_TOKENS = 256  # they follow the ranks, and its settings name only those in use

ReadFile = Callable[[str], bytes | None]

RESERVED_NAME = re.compile(r"reserved|unused|place.?holder|^\W*(extra|special)_\d+\W*$", re.I)
MASK_NAME = re.compile(r"\W+mask\W+", re.I)

# Tokens that frame a chat. Tokenizer files do not always say so, but their names do.
_CHAT_NAME = re.compile(
    r"\W+(im_(start|end)|endoftext|(begin|end)_of_(text|turn)|start_of_turn|eo[tm]_id|s|bos|eos|pad"
    r"|(start|end)_header_id|think|tool_(call|response)|user|assistant|system)\W+",
    re.I,
)


def with_tokens(facts: TargetFacts, read_file: ReadFile) -> TargetFacts:
    """A damaged tokenizer costs the mask check, not the whole job."""
    read = cache(read_file)
    try:
        facts = _with_stop_tokens(facts, read("generation_config.json"))
        tokens = read_tokenizer(read, facts.name)
        own_code = b'"AutoTokenizer"' in (read("tokenizer_config.json") or b"")  # in its auto_map
        # For a model that it knows, transformers reads tokenizer.json without that code.
        needs_it = own_code and (facts.remote_config or read("tokenizer.json") is None)
        facts = replace(facts, remote_tokenizer=needs_it)
    except ForgeError as failure:
        tokens = None
        note = warning("tokenizer-invalid", failure.finding.message, failure.finding.fix)
        facts = replace(facts, findings=(note,))
    if tokens is None and (bundled := bundled_target(facts.hub_id)):
        tokens = bundled.facts.tokens if bundled.facts.vocab_size == facts.vocab_size else None
    return replace(facts, tokens=tokens)


def with_tokenizer(facts: TargetFacts, given: Any) -> TargetFacts:
    tokenizer, fault = getattr(given, "tokenizer", given), None  # a processor holds one
    rows = facts.vocab_size
    if not hasattr(tokenizer, "added_tokens_decoder"):
        fault = "is not one of transformers"
    elif tokenizer.vocab_size > rows or rows - len(tokenizer) > max(MOST_PADDING, rows // 20):
        fault = f"has {len(tokenizer):,} tokens, and the target's embedding {rows:,}"
    if fault:
        message = f"The tokenizer ({type(given).__name__}) {fault}."
        fix = "Pass the target's own, as AutoTokenizer loads it."
        if isinstance(given, list | tuple | str | os.PathLike):
            fix += " Prompts are given as `prompts=`."
        raise ForgeError("tokenizer-invalid", message, fix)
    added = tokenizer.added_tokens_decoder.items()
    entries = {token: {"content": each.content, "special": each.special} for token, each in added}
    named = {role: getattr(tokenizer, f"{role}_token") for role in ROLES}
    tokens = _facts(tokenizer.get_vocab(), entries, named, str(tokenizer.chat_template))
    return replace(facts, tokens=tokens, tokenizer=tokenizer)


def _with_stop_tokens(facts: TargetFacts, data: bytes | None) -> TargetFacts:
    if data is None:
        return facts
    file = f"{facts.name}/generation_config.json"
    generation = jsontext.decode_json_object(data, file).value
    stated = {"eos_token_id": list(facts.eos_token_ids)}
    pad = token_ids("pad_token_id", file, {"pad_token_id": facts.pad_token_id}, generation)
    return replace(
        facts,
        eos_token_ids=token_ids("eos_token_id", file, stated, generation),
        pad_token_id=pad[0] if pad else None,
    )


def read_tokenizer(read_file: ReadFile, origin: str) -> TokenFacts | None:
    """None if no file tells how long the vocabulary is."""

    def read_object(name: str, abridge: Callable[[bytes], bytes] = bytes) -> dict[str, Any]:
        if (data := read_file(name)) is None:
            return {}
        return dict(jsontext.decode_json_object(abridge(data), f"{origin}/{name}").value)

    settings = {**read_object("special_tokens_map.json"), **read_object("tokenizer_config.json")}
    named = {role: _content(settings.get(f"{role}_token")) for role in ROLES}
    tokenizer = read_object("tokenizer.json", lambda data: _abridged(data, named.values()))
    template = files.decode_text(read_file("chat_template.jinja") or b"", origin)
    try:
        vocabulary = tokenizer.get("model", {}).get("vocab") or read_object("vocab.json")
        if isinstance(vocabulary, list):  # a unigram model lists (piece, score) by id
            vocabulary = {piece[0]: token for token, piece in enumerate(vocabulary)}
        entries = {int(i): entry for i, entry in settings.get("added_tokens_decoder", {}).items()}
        entries.update({int(entry["id"]): entry for entry in tokenizer.get("added_tokens", ())})
        for content, token in read_object("added_tokens.json").items():
            entries.setdefault(int(token), {"content": content})
        if count := len(kimi_ranks(read_file)):
            for token in range(count, count + _KIMI_SPECIAL_TOKENS):
                entries.setdefault(token, {"content": f"<|reserved_token_{token}|>"})
        return _facts(vocabulary, entries, named, template + str(settings.get("chat_template")))
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
        raise ForgeError(
            "tokenizer-invalid",
            f"The tokenizer files of {origin} are not in a known layout.",
            "Download them again.",
        ) from None


def kimi_ranks(read_file: ReadFile) -> list[str]:
    """The tokens of text, in base64 and by id. Empty unless the tokenizer is Kimi's."""
    if not _KIMI_CLASS.search(read_file("tokenizer_config.json") or b""):
        return []
    data = read_file(TIKTOKEN_FILE)
    if data is not None and (impostor := files.impostor(data, TIKTOKEN_FILE)):
        raise impostor
    words = files.decode_text(data or b"", TIKTOKEN_FILE).split()
    if words[1::2] != [str(rank) for rank in range(len(words[::2]))]:
        raise ValueError(f"{TIKTOKEN_FILE} is not a list of tokens with their ranks")
    return words[::2]


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _abridged(data: bytes, needed: Iterable[Any]) -> bytes:
    """A tokenizer.json without its merges, and with only the last entry of its vocabulary.

    Parsing those takes longer than the rest of a header command. They can go where the file is
    laid out as `tokenizers` saves it, one token a line in order of id, and adds the needed tokens.
    """
    start, end = data.find(_VOCABULARY), data.find(_MERGES)
    if not 0 < start < end or not data[-64:].rstrip().endswith(b"]\n  }\n}"):
        return data
    head, last = data[:start], data[data.rfind(b"\n", start, end) : end]
    in_order = last.endswith(b": %d" % (data.count(b"\n", start, end) - 2))
    added = (f'"content": {json.dumps(token, ensure_ascii=False)}' for token in needed if token)
    if in_order and all(entry.encode(errors="replace") in head for entry in added):
        return head + _VOCABULARY + last + b"}}}"
    return data


def _facts(
    vocabulary: dict[str, int], entries: dict[int, Any], named: dict[str, Any], template: str
) -> TokenFacts | None:
    added = {token: str(entry["content"]) for token, entry in sorted(entries.items())}
    # Added tokens that start far from zero follow the base vocabulary, and so show its end.
    if not vocabulary and (not added or min(added) < len(added)):
        return None
    ids = {**vocabulary, **{content: token for token, content in added.items()}}
    return TokenFacts(
        length=int(max([*vocabulary.values(), *added])) + 1,
        added=added,
        plain=frozenset(token for token, entry in entries.items() if entry.get("special") is False),
        roles={role: int(ids[content]) for role, content in named.items() if content in ids},
        in_template=frozenset(token for token, content in added.items() if content in template),
    )


def mask_objection(target: TargetFacts, token_id: int) -> str | None:
    """Why this id cannot be the mask, to follow "mask_token_id N ..."; None if nothing is known."""
    if not 0 <= token_id < target.vocab_size:
        return f"is outside the target's embedding of {target.vocab_size} rows"
    if roles := token_roles(target, token_id):
        return f"is the target's {' and '.join(roles)} token"
    tokens = target.tokens
    if tokens is None or token_id >= tokens.length or token_id == tokens.roles.get("mask"):
        return None
    name = tokens.added.get(token_id)
    if name is None:
        return None if token_id == tokens.roles.get("unk") else "is an ordinary token of text"
    if token_id in tokens.in_template or _CHAT_NAME.fullmatch(name):
        return f"is {name}, which occurs in ordinary chats"
    if token_id in tokens.plain and not (RESERVED_NAME.search(name) or MASK_NAME.fullmatch(name)):
        return f"is {name}, an ordinary token of text"
    return None


def token_roles(target: TargetFacts, token_id: int) -> list[str]:
    """Which of pad, bos and eos this id is, by the target's config or its tokenizer."""
    by_tokenizer = target.tokens.roles if target.tokens else {}
    by_config = {
        "pad": (target.pad_token_id,),
        "bos": (target.bos_token_id,),
        "eos": target.eos_token_ids,
    }
    return [role for role, ids in by_config.items() if token_id in (*ids, by_tokenizer.get(role))]
