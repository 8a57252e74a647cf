"""Prompts as the target's tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.targets.skeleton import quiet_transformers
from dflash_forge.targets.target import Target


class Conversation(Protocol):
    @property
    def messages(self) -> Sequence[Mapping[str, Any]]: ...

    @property
    def label(self) -> str:
        """How an error names it."""


class Chat:
    def __init__(self, target: Target, *, thinking: bool = False) -> None:
        self.facts, self.thinking = target.facts, thinking
        self.tokenizer = target.tokenizer
        stops = {*target.facts.eos_token_ids, self.tokenizer.eos_token_id}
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

    def encode(self, prompts: Sequence[Conversation], new_tokens: int) -> list[list[int]]:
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

    def encode_reply(
        self, prompt: Conversation, text: str, reasoning: str | None = None
    ) -> list[int]:
        """Up to its first stop token. Reasoning is put back as the chat template marks it."""
        if reasoning and self.tokenizer.chat_template is not None:
            thought = dict.fromkeys(("reasoning_content", "thinking"), reasoning)
            asked = self._render(prompt)
            whole = self._render(prompt, {"role": "assistant", "content": text, **thought})
            last = text.strip() or reasoning.strip()
            if whole.startswith(asked) and last in whole[len(asked) :]:
                text = whole[len(asked) : whole.rindex(last) + len(last)]
        if trained := self._as_trained:
            tokens = list(trained.encode(text, add_special_tokens=False).ids)
        else:
            tokens = self.tokens_of(text)
        stops = (at for at, token in enumerate(tokens, 1) if token in self.stop_ids)
        return tokens[: next(stops, None)]

    def tokens_of(self, text: str) -> list[int]:
        with quiet_transformers():
            return list(self.tokenizer(text, add_special_tokens=False).input_ids)

    @cached_property
    def _as_trained(self) -> Any:
        """The tokenizer with the rules of tokenizer.json for splitting text, if there is one.

        transformers replaces those with its class's own, which for SmolLM2 do not part digits. A
        server's prompts are split so too, but a model writes the tokens that it was trained on.
        """
        path = Path(self.tokenizer.name_or_path, "tokenizer.json")
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if not (backend and self.tokenizer.name_or_path and path.is_file()):
            return None
        stored, trained = backend.from_file(str(path)), deepcopy(backend)
        trained.normalizer, trained.pre_tokenizer = stored.normalizer, stored.pre_tokenizer
        return trained

    def _encode(self, prompt: Conversation) -> list[int]:
        if self.tokenizer.chat_template is None:
            return list(self.tokenizer("\n".join(m["content"] for m in prompt.messages)).input_ids)
        return self.tokens_of(self._render(prompt))

    def _render(self, prompt: Conversation, *reply: dict[str, str]) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                [*prompt.messages, *reply],
                add_generation_prompt=not reply,
                enable_thinking=self.thinking,
                tokenize=False,
            )
        except Exception as cause:  # a template raises what it likes
            raise ForgeError(
                "prompts-invalid",
                f'The chat template of {self.facts.name} refuses "{prompt.label}": {cause}.',
                "Use the roles, and the order of turns, that this model expects.",
            ) from None
        return str(text)


# shims
_new = Chat.encode_reply
Chat.encode_reply = lambda self, prompt, text, reasoning=None: (
    _new(self, prompt, text, reasoning)
    if isinstance(text, str)
    else _new(self, prompt, text.text, text.reasoning)
)
