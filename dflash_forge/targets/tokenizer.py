"""A target's tokenizer, built without any code from its repo."""

from __future__ import annotations

from base64 import b64decode
from copy import deepcopy
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from dflash_forge.core import files, hub
from dflash_forge.core.findings import ForgeError
from dflash_forge.targets.folder import Folder
from dflash_forge.targets.stored import StoredTarget
from dflash_forge.targets.tokens import TIKTOKEN_FILE, kimi_ranks, read_tokenizer
from dflash_forge.targets.weights import quiet_transformers

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")

# How Kimi splits text. Its files do not say, and transformers would split it as GPT-4 does.
_UPPER, _LOWER = (
    rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_WORD = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}%s{_LOWER}%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_PIECES = (
    *(r"\p{Han}+", _WORD % ("*", "+"), _WORD % ("+", "*"), r"\p{N}{1,3}"),
    *(r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
)


def load_tokenizer(stored: StoredTarget) -> Any:
    """The caller's, else an adapter's own if it brings one, else that of the weights."""
    facts, is_gguf = stored.facts, stored.checkpoint.format == "gguf"
    if facts.tokenizer is not None:
        return _copy_of(facts.tokenizer)
    checkpoints = (each for each in (stored.adapter, stored.checkpoint) if each and each.files)
    folders = [(each.index or each.files[0]).parent for each in checkpoints]
    cause = "its files are missing"
    try:
        with quiet_transformers():
            for folder in [facts.folder] if facts.folder else folders:
                if is_gguf and folder is folders[-1]:
                    name = stored.checkpoint.files[0].name
                    return PreTrainedTokenizerFast.from_pretrained(folder, gguf_file=name)
                if ranks := kimi_ranks(Folder(folder).read):
                    return _kimi_tokenizer(ranks, Folder(folder))
                # Without its files transformers would build an empty tokenizer, and say nothing.
                if any((folder / name).exists() for name in _FILES):
                    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
                if (folder / TIKTOKEN_FILE).exists():
                    cause = f"only its own code, which is never run, can read its {TIKTOKEN_FILE}"
    except ForgeError:
        raise
    except Exception as failure:  # transformers has no one type for a bad file
        cause = str(failure).strip().partition("\n")[0].rstrip(".")
    fix = "Put the model's tokenizer.json and tokenizer_config.json beside its weights."
    if is_gguf:
        fix = "Upgrade transformers, which builds it from the file's metadata."
    elif facts.model is not None:
        fix = "Pass it beside the model, as `tokenizer=`."
    message = f"The tokenizer of {facts.name} cannot be loaded: {cause}."
    raise ForgeError("tokenizer-invalid", message, fix)


def _copy_of(given: Any) -> Any:
    """Encoding resets a tokenizer's padding and truncation. Its name is to lead to its files."""
    tokenizer = deepcopy(given)
    if hub.is_hub_id(name := given.name_or_path):
        tokenizer.name_or_path = str(hub.cached_snapshot(hub.Repo(name)))
    return tokenizer


def _kimi_tokenizer(ranks: list[str], folder: Folder) -> Any:
    """tiktoken joins any two pieces that make a token, the token of the lowest rank first."""
    letters = bytes_to_unicode()
    vocabulary = {b64decode(x).decode("latin-1").translate(letters): i for i, x in enumerate(ranks)}
    halves = ((token[:at], token[at:]) for token in vocabulary for at in range(1, len(token)))
    merges = [(left, right) for left, right in halves if left in vocabulary and right in vocabulary]
    core = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    split = pre_tokenizers.Split(Regex("|".join(_KIMI_PIECES)), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    core.decoder = decoders.ByteLevel()
    tokens = read_tokenizer(folder.read, str(folder.place))
    if tokens is None:
        raise ValueError(f"{TIKTOKEN_FILE} has too few tokens")
    for token, name in tokens.added.items():
        core.add_tokens([AddedToken(name, special=token not in tokens.plain, normalized=False)])
        if core.token_to_id(name) != token:
            raise ValueError(f"{TIKTOKEN_FILE} does not end where its added tokens start")
    settings = folder.read_config("tokenizer_config.json") or {}
    template = files.decode_text(folder.read("chat_template.jinja") or b"", str(folder.place))
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=template or settings.get("chat_template"),
        **{f"{role}_token": core.id_to_token(token) for role, token in tokens.roles.items()},
    )
