"""A target's tokenizer files to the facts that the choice of a mask token needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dflash_forge.findings import ForgeError
from dflash_forge.io import files, jsontext
from dflash_forge.targets.facts import TokenFacts

ROLES = ("bos", "eos", "pad", "unk", "mask")

ReadFile = Callable[[str], bytes | None]


def read_tokenizer(read_file: ReadFile, origin: str) -> TokenFacts | None:
    """None if no file tells how long the vocabulary is."""

    def read_object(name: str) -> dict[str, Any]:
        data, file = read_file(name), f"{origin}/{name}"
        if data is None:
            return {}
        return dict(jsontext.decode_json_object(_without_merges(data), file).value)

    settings = {**read_object("special_tokens_map.json"), **read_object("tokenizer_config.json")}
    tokenizer = read_object("tokenizer.json")
    template = files.decode_text(read_file("chat_template.jinja") or b"", origin)
    try:
        vocabulary = tokenizer.get("model", {}).get("vocab") or read_object("vocab.json")
        if isinstance(vocabulary, list):  # a unigram model lists (piece, score) by id
            vocabulary = {piece[0]: token for token, piece in enumerate(vocabulary)}
        entries = {int(i): entry for i, entry in settings.get("added_tokens_decoder", {}).items()}
        entries.update({int(entry["id"]): entry for entry in tokenizer.get("added_tokens", ())})
        for content, token in read_object("added_tokens.json").items():
            entries.setdefault(int(token), {"content": content})
        return _facts(vocabulary, entries, settings, template + str(settings.get("chat_template")))
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
        raise ForgeError(
            "tokenizer-invalid",
            f"The tokenizer files of {origin} are not in a known layout.",
            "Download them again.",
        ) from None


def _without_merges(data: bytes) -> bytes:
    """Merges are most of a tokenizer.json and say nothing about ids. They are saved last."""
    head, found, merges = data.partition(b',\n    "merges": [\n')
    is_last = found and merges.rstrip().endswith(b"\n    ]\n  }\n}")
    return head + b"}}" if is_last and merges.count(b"\n    ]") == 1 else data


def _facts(
    vocabulary: dict[str, int], entries: dict[int, Any], settings: dict[str, Any], template: str
) -> TokenFacts | None:
    added = {token: str(entry["content"]) for token, entry in sorted(entries.items())}
    # Added tokens that start far from zero follow the base vocabulary, and so show its end.
    if not vocabulary and (not added or min(added) < len(added)):
        return None
    ids = {**vocabulary, **{content: token for token, content in added.items()}}
    roles = {}
    for role in ROLES:
        named = settings.get(f"{role}_token")
        content = named.get("content") if isinstance(named, dict) else named
        if content in ids:
            roles[role] = int(ids[content])
    return TokenFacts(
        length=int(max([*vocabulary.values(), *added])) + 1,
        added=added,
        plain=frozenset(token for token, entry in entries.items() if entry.get("special") is False),
        roles=roles,
        in_template=frozenset(token for token, content in added.items() if content in template),
    )
