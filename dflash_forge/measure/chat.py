"""Prompts and replies as the target's tokens."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.engines.client import Client, Completion
from dflash_forge.measure.prompts import Prompt, WrittenReply
from dflash_forge.measure.texts import Text, TextOptions, Texts
from dflash_forge.targets.target import Target
from dflash_forge.targets.weights import quiet_transformers


class Chat:
    def __init__(self, target: Target, *, thinking: bool = False) -> None:
        self.facts, self.thinking = target.facts, thinking
        self.tokenizer = target.tokenizer
        stops = {*target.facts.eos_token_ids, self.tokenizer.eos_token_id}
        self.stop_ids: frozenset[int] = frozenset(stops - {None})
        self.retokenized = self.other_templates = 0  # of a server's replies

    @property
    def findings(self) -> Iterator[Finding]:
        name, template = self.facts.name, self.tokenizer.chat_template
        if template is None:
            yield info("no-chat-template", f"{name} has no chat template; prompts go in as text.")
        elif self.thinking and "enable_thinking" not in str(template):
            message = f"The chat template of {name} has no thinking switch."
            yield warning("thinking-unsupported", message, "Leave out --thinking.")
        if self.retokenized:
            yield info(
                "server-text-retokenized",
                f"The server gave {self.retokenized} replies as text alone. They were tokenized "
                "again, which now and then splits a word otherwise than the server did.",
            )
        if self.other_templates:
            yield warning(
                "server-template-differs",
                "The server counts other numbers of tokens than the target's chat template gives "
                f"for {self.other_templates} prompt(s), and does not tell which tokens it used.",
                "Serve the model with the template that lies beside --target.",
            )

    def texts(self, options: TextOptions) -> Texts:
        """Each prompt, with its reply if that is written already."""
        assert options.source != "trace"
        prompts, room = options.prompts, options.new_tokens
        cut = room if options.is_limited else None
        replies = [self.encode_reply(x, x.reply)[:cut] if x.reply else [] for x in prompts]
        if not options.is_limited:
            room = max(room, 1 + max(map(len, replies)))  # for a stop token, which text leaves out
        items = []
        for prompt, reply in zip(prompts, replies, strict=True):
            ids = self.encode(prompt, len(reply) or room)
            items.append(Text(prompt, ids + reply, len(ids), len(ids) + room))
        how = options.new_tokens, options.thinking, options.sampling
        return Texts(tuple(items), options.source, *how)

    def encode(self, prompt: Prompt, new_tokens: int = 0) -> list[int]:
        """Refuses a prompt that leaves no room for `new_tokens` in the target's context."""
        with quiet_transformers():
            if self.tokenizer.chat_template is None:
                ids = list(self.tokenizer("\n".join(prompt.texts)).input_ids)
            else:
                ids = self.tokens_of(self._render(prompt))
        if not ids or max(ids) >= self.facts.vocab_size:
            raise ForgeError(
                "tokenizer-invalid",
                f"The tokenizer of {self.facts.name} gives the model no usable tokens for "
                f'"{prompt.label}".',
                "Put the model's own tokenizer files beside its weights.",
            )
        longest = self.facts.max_position_embeddings
        if longest and len(ids) + new_tokens > longest:
            raise ForgeError(
                "prompt-too-long",
                f'"{prompt.label}" is {len(ids):,} tokens; with {new_tokens:,} new ones it '
                f"exceeds the target's context of {longest:,}.",
                "Shorten the prompt, or ask for fewer new tokens.",
            )
        return ids

    def ask(self, server: Client, asked: Text, how: Texts, **extra: Any) -> Text:
        """The text with the server's reply."""
        settings = how.sampling, how.max_new_tokens, how.thinking
        reply = server.chat(asked.prompt.messages, *settings, ids=True, **extra)
        return self.answered(asked, reply, how.max_new_tokens, server.url)

    def answered(self, asked: Text, reply: Completion, new_tokens: int, url: str) -> Text:
        """In the server's own tokens, where it tells them."""
        prompt = asked.prompt
        ids = reply.prompt_ids or asked.tokens
        if reply.prompt_text and reply.prompt_length != len(ids):
            ids = self.tokens_of(reply.prompt_text)
        self.other_templates += reply.prompt_length not in (None, len(ids))
        self.retokenized += reply.reply_ids is None
        new = reply.reply_ids or self.encode_reply(
            prompt, WrittenReply(reply.text, reply.reasoning)
        )
        tokens = ids + new[:new_tokens]
        if outside := [token for token in tokens if not 0 <= token < self.facts.vocab_size]:
            raise ForgeError(
                "server-other-model",
                f"{url} used token {outside[0]}, which {self.facts.name} lacks.",
                "Pass the model that it serves, or that model's unquantized base, as --target.",
            )
        return Text(prompt, tokens, len(ids), len(ids) + new_tokens)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=True))

    def encode_reply(self, prompt: Prompt, reply: WrittenReply) -> list[int]:
        """Up to its first stop token. Reasoning is put back as the chat template marks it."""
        text = reply.text
        if reply.reasoning and self.tokenizer.chat_template is not None:
            thought = dict.fromkeys(("reasoning_content", "thinking"), reply.reasoning)
            asked = self._render(prompt)
            whole = self._render(prompt, {"role": "assistant", "content": text, **thought})
            last = text.strip() or reply.reasoning.strip()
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

    def _render(self, prompt: Prompt, *reply: dict[str, str]) -> str:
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
