"""Prompts and replies as the target's tokens."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any

from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.engines.client import Client
from dflash_forge.engines.completion import Completion
from dflash_forge.engines.question import Question
from dflash_forge.measure.prober import MOST_LOST, MOST_NAMED
from dflash_forge.measure.prompts import Prompt, WrittenReply
from dflash_forge.measure.template import render, variables_of
from dflash_forge.measure.texts import Text, TextOptions, Texts
from dflash_forge.measure.thinking import (
    CLOSES,
    EFFORTS,
    OPENS,
    SWITCHES,
    as_answered,
    has_thought,
    question_of,
)
from dflash_forge.targets.target import Target
from dflash_forge.targets.weights import quiet_transformers

_OTHER_TEMPLATE = (
    "The model does not see what has no place. If your server has another template, save that as "
    "the target's chat_template.jinja."
)


class Chat:
    def __init__(
        self, target: Target, *, thinking: bool = False, reasoning_effort: str | None = None
    ) -> None:
        self.facts, self.thinking, self.reasoning_effort = target.facts, thinking, reasoning_effort
        self.tokenizer = target.tokenizer
        stops = {*target.facts.eos_token_ids, self.tokenizer.eos_token_id}
        self.stop_ids: frozenset[int] = frozenset(stops - {None})
        self.retokenized = self.other_templates = 0  # of a server's replies
        self._skipped: dict[str, Finding] = {}
        self._unread: dict[str, Finding] = {}  # what prompts state, and the template does not read

    @property
    def findings(self) -> Iterator[Finding]:
        if self.tokenizer.chat_template is None:
            message = "has no chat template; prompts go in as text, without any tools."
            yield info("no-chat-template", f"{self.facts.name} {message}")
        yield from self._unread.values()
        yield from [*self._skipped.values()][:MOST_NAMED]
        if (more := len(self._skipped) - MOST_NAMED) > 0:
            yield warning("prompt-failed", f"{more} more prompts failed.", "Mend those above.")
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
        """Each prompt, with its reply if that is written already. An unusable one is left out."""
        assert options.source != "trace"
        room, items, failed = options.new_tokens, [], []
        cut = room if options.is_limited else None
        for number, prompt in enumerate(map(as_answered, options.prompts), 1):
            try:
                reply = self.encode_reply(prompt, prompt.reply)[:cut] if prompt.reply else []
                ids = self.encode(prompt, len(reply) or room)
                items.append(Text(prompt, ids + reply, len(ids), len(ids) + room))
            except ForgeError as failure:
                message = f'Prompt {number} ("{prompt.label}") failed. {failure.finding.message}'
                failed.append(replace(failure.finding, message=message))
                skip = warning("prompt-failed", f"{message} It is left out.", failure.finding.fix)
                self._skipped[prompt.key] = skip
        if len(failed) > MOST_LOST * len(options.prompts):
            others = f" So did {len(failed) - 1} more, of {len(options.prompts)} in all."
            message = failed[0].message + others * (len(failed) > 1)
            raise ForgeError.of(replace(failed[0], message=message))
        if not options.is_limited:  # with room for a stop token, which text leaves out
            room = max(room, 1 + max(len(text.reply) for text in items))
        items = [replace(text, limit=text.prompt_length + room) for text in items]
        how = options.new_tokens, options.thinking, options.sampling, options.reasoning_effort
        return Texts(tuple(items), options.source, *how)

    def encode(self, prompt: Prompt, new_tokens: int = 0) -> list[int]:
        """Refuses a prompt that leaves no room for `new_tokens` in the target's context."""
        with quiet_transformers():
            if self.tokenizer.chat_template is None:
                ids = list(self.tokenizer("\n".join(prompt.texts)).input_ids)
            else:
                ids = self.tokens_of(self._render(self._question(prompt)))
                self._note_unread(prompt)
        self.require_usable(ids)
        longest = self.facts.max_position_embeddings
        if longest and len(ids) + new_tokens > longest:
            raise ForgeError(
                "prompt-too-long",
                f"The prompt is {len(ids):,} tokens; with {new_tokens:,} new ones it "
                f"exceeds the target's context of {longest:,}.",
                "Shorten the prompt, or ask for fewer new tokens.",
            )
        return ids

    def require_usable(self, ids: list[int]) -> None:
        if not ids or max(ids) >= self.facts.vocab_size:
            message = f"The tokenizer of {self.facts.name} gives the model no usable tokens."
            fix = "Pass the model's own tokenizer, or put its files beside the weights."
            raise ForgeError("tokenizer-invalid", message, fix)

    def ask(self, server: Client, asked: Text, how: Texts, **extra: Any) -> Text:
        """The text with the server's reply."""
        question = question_of(asked.prompt, how.thinking, how.reasoning_effort)
        reply = server.chat(question, how.sampling_of(asked), how.max_new_tokens, ids=True, **extra)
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
            prompt, WrittenReply(reply.text, reply.reasoning, reply.tool_calls)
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
        """Up to its first stop token. What a server's parsers took out of it is put back."""
        is_parsed = (reply.reasoning or reply.tool_calls) and self.tokenizer.chat_template
        text = self._as_written(prompt, reply) if is_parsed else reply.text
        own = self._as_trained
        tokens = own.encode(text, add_special_tokens=False).ids if own else self.tokens_of(text)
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
        trained.no_truncation()  # a trainer's last call leaves these on
        trained.no_padding()
        return trained

    def _question(self, prompt: Prompt) -> Question:
        return question_of(prompt, self.thinking, self.reasoning_effort)

    def _as_written(self, prompt: Prompt, reply: WrittenReply) -> str:
        question, thought = self._question(prompt), reply.reasoning.strip()
        text = self._turn(question, reply)
        if any(call["function"]["name"] not in text for call in reply.tool_calls):
            raise self._refusal("it does not write the reply's tool calls")
        if thought not in text:
            text = self._thought(question, reply.reasoning) + text.removeprefix(CLOSES)
        if reply.tool_calls:
            return text
        last = reply.text.strip() or thought  # a limit may have cut it there
        return text[: text.rindex(last) + len(last)] if last in text else reply.text

    def _turn(self, question: Question, reply: WrittenReply) -> str:
        """What the template adds for this reply, up to the token that ends it."""
        turn = {"role": "assistant", "content": reply.text, **reply._asdict()}
        # One more turn can change how earlier ones are written, so it is also tried without those.
        for each in (question, question._replace(messages=Prompt.from_text("?").messages)):
            asked, whole = self._render(each), self._render(each, turn)
            if whole.startswith(asked):
                text = whole.removeprefix(asked)
                break
        else:  # the model is given an opening that past turns lack
            shared = commonprefix([asked, whole])  # noqa: RUF071  they are texts, not paths
            text = whole.removeprefix(re.sub(r"<[^<>]*\Z", "", shared))  # no half of a marker
            text = text.removeprefix(CLOSES) if asked.endswith(CLOSES) else text
        for stop in filter(None, self.tokenizer.convert_ids_to_tokens([*self.stop_ids])):
            text = text.partition(stop)[0]
        return text

    def _thought(self, question: Question, reasoning: str) -> str:
        """Where a template drops it from past turns: from all, or as Gemma's, from the answers."""
        if CLOSES in str(self.tokenizer.chat_template):
            is_open = self._render(question).rstrip().endswith(OPENS)
            return ("" if is_open else OPENS) + reasoning + CLOSES
        call = {"id": "call00001", "function": {"name": "f"}}
        both, bare = (self._turn(question, WrittenReply("", x, (call,))) for x in (reasoning, ""))
        thought = both.removesuffix(bare) if both.endswith(bare) else ""
        if not thought:
            self._note("thinking-unsupported", "place for the replies' reasoning", _OTHER_TEMPLATE)
        return thought

    def _note_unread(self, prompt: Prompt) -> None:
        read = variables_of(self.tokenizer.get_chat_template(tools=prompt.tools or None))
        options, fix = self._question(prompt).template_kwargs, "Leave that option out."
        if prompt.tools and "tools" not in read:
            self._note("tools-unsupported", "place for tools", _OTHER_TEMPLATE)
        elif prompt.tools and "tools_ts_str" in read:  # Kimi K2.5's, which falls back to JSON
            lacking = "TypeScript for tools without its repo's code, so they go in as JSON"
            self._note("tools-unsupported", lacking, "`dflash-forge probe` measures the server's.")
        is_switched = any(map(options.get, SWITCHES)) and not has_thought(prompt)
        if any(options.get(key, "none") != "none" for key in EFFORTS):
            if read.isdisjoint(EFFORTS):
                self._note("thinking-unsupported", "levels of reasoning effort", fix)
        elif is_switched and read.isdisjoint(SWITCHES):
            self._note("thinking-unsupported", "thinking switch", fix)

    def _note(self, code: str, lacking: str, fix: str) -> None:
        message = f"The chat template of {self.facts.name} has no {lacking}."
        self._unread[lacking] = warning(code, message, fix)

    def _render(self, question: Question, reply: dict[str, Any] | None = None) -> str:
        try:
            return render(self.tokenizer, question, reply)
        except Exception as cause:  # a template raises what it likes
            raise self._refusal(str(cause).rstrip(".")) from None

    def _refusal(self, cause: str) -> ForgeError:
        message = f"The chat template of {self.facts.name} refuses it: {cause}."
        fix = "Use the roles, the order of turns and the options that this model expects."
        return ForgeError("prompts-invalid", message, fix)
