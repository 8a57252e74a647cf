"""A target's tokenizer: an adapter's own if it brings one, else that of the weights."""

from __future__ import annotations

from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from dflash_forge.core.findings import ForgeError
from dflash_forge.targets.quiet import quiet_transformers
from dflash_forge.targets.stored import StoredTarget

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")


def load_tokenizer(stored: StoredTarget) -> Any:
    is_gguf = stored.checkpoint.format == "gguf"
    try:
        with quiet_transformers():
            for checkpoint in filter(None, (stored.adapter, stored.checkpoint)):
                file = checkpoint.index or checkpoint.files[0]
                if checkpoint.format == "gguf":
                    return PreTrainedTokenizerFast.from_pretrained(file.parent, gguf_file=file.name)
                # Without its files transformers would build an empty tokenizer, and say nothing.
                if any((file.parent / name).exists() for name in _TOKENIZER_FILES):
                    return AutoTokenizer.from_pretrained(file.parent, trust_remote_code=False)
        cause = "its files are missing"
    except Exception as failure:  # transformers has no one type for a bad file
        cause = str(failure).strip().partition("\n")[0]
    beside = "Put the model's tokenizer.json and tokenizer_config.json beside its weights."
    raise ForgeError(
        "tokenizer-invalid",
        f"The tokenizer of {stored.facts.name} cannot be loaded: {cause}.",
        "Upgrade transformers, which builds it from the file's metadata." if is_gguf else beside,
    )
