"""Prompts as the target's tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from transformers import AutoTokenizer

from dflash_forge.acceptance.prompts import Prompt
from dflash_forge.findings import Finding, ForgeError, info, warning
from dflash_forge.runtime.quiet import quiet_transformers
from dflash_forge.runtime.target_files import TargetFiles

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")


class Chat:
    def __init__(self, files: TargetFiles, *, thinking: bool = False) -> None:
        self.facts, self.thinking = files.facts, thinking
        self.tokenizer = _load_tokenizer(files)
        stops = {*files.facts.eos_token_ids, self.tokenizer.eos_token_id}
        self.stop_ids: frozenset[int] = frozenset(stops - {None})

    @property
    def findings(self) -> list[Finding]:
        name, template = self.facts.name, self.tokenizer.chat_template
        if template is None:
            return [
                info("no-chat-template", f"{name} has no chat template; prompts go in as text.")
            ]
        if self.thinking and "enable_thinking" not in str(template):
            message = f"The chat template of {name} has no thinking switch."
            return [warning("thinking-unsupported", message, "Leave out --thinking.")]
        return []

    def encode(self, prompts: Sequence[Prompt], new_tokens: int) -> list[list[int]]:
        """Refuses a prompt that leaves no room for `new_tokens` in the target's context."""
        with quiet_transformers():
            encoded = [self._encode(prompt) for prompt in prompts]
        longest = self.facts.max_position_embeddings
        for prompt, ids in zip(prompts, encoded, strict=True):
            if not ids or max(ids) >= self.facts.vocab_size:
                raise ForgeError(
                    "tokenizer-invalid",
                    f'The tokenizer of {self.facts.name} gives the model no usable tokens for "'
                    f'{prompt.label}".',
                    "Put the model's own tokenizer files beside its weights.",
                )
            if longest and len(ids) + new_tokens > longest:
                raise ForgeError(
                    "prompt-too-long",
                    f'"{prompt.label}" is {len(ids):,} tokens; with {new_tokens:,} new ones it '
                    f"exceeds the target's context of {longest:,}.",
                    "Shorten the prompt, or ask for fewer new tokens.",
                )
        return encoded

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=True))

    def _encode(self, prompt: Prompt) -> list[int]:
        if self.tokenizer.chat_template is None:
            return list(self.tokenizer("\n".join(m["content"] for m in prompt.messages)).input_ids)
        try:
            encoded = self.tokenizer.apply_chat_template(
                list(prompt.messages), add_generation_prompt=True, enable_thinking=self.thinking
            )
        except Exception as cause:  # a template raises what it likes
            raise ForgeError(
                "prompts-invalid",
                f'The chat template of {self.facts.name} refuses "{prompt.label}": {cause}.',
                "Use the roles, and the order of turns, that this model expects.",
            ) from None
        return list(encoded["input_ids"])


def _load_tokenizer(files: TargetFiles) -> Any:
    # Without its files transformers would build an empty tokenizer, and say nothing.
    cause = "its files are missing"
    if any((files.folder / name).exists() for name in _TOKENIZER_FILES):
        try:
            with quiet_transformers():
                return AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False)
        except Exception as failure:  # transformers has no one type for a bad file
            cause = str(failure).strip().partition("\n")[0]
    raise ForgeError(
        "tokenizer-invalid",
        f"The tokenizer of {files.facts.name} cannot be loaded: {cause}.",
        "Put the model's tokenizer.json and tokenizer_config.json beside its weights.",
    )
