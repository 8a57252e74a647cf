"""Prompts with their replies, and the options that say where those come from. Needs no torch."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from dflash_forge.checkpoint.safetensors import read_safetensors
from dflash_forge.core import files
from dflash_forge.core.files import in_bytes
from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.core.sampling import GREEDY, Sampling
from dflash_forge.core.writing import FileKind, Output
from dflash_forge.engines.client import Client
from dflash_forge.measure.prompt_files import (
    Conversations,
    Prompts,
    read_conversations,
    read_prompts,
)
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS, Prompt

TRACE_FORMAT = "dflash-forge-trace"
NEW_TOKENS = 48
MOST_NEW_TOKENS = 131_072
OWN_SHARE = 0.93  # of a reply's tokens; a quantized copy stays above it, and another model below

Source = Literal["target", "server", "text"]  # what wrote the replies


@dataclass(frozen=True)
class TextOptions:
    source: Source | Literal["trace"] = "target"
    prompts: tuple[Prompt, ...] = BUILT_IN_PROMPTS  # a trace holds its own
    has_own_prompts: bool = False
    new_tokens: int = NEW_TOKENS
    is_limited: bool = False  # by --max-new-tokens, without which written replies stay whole
    thinking: bool = False
    sampling: Sampling = GREEDY  # of the replies that the target or the server writes
    server: Client | None = None
    trace: Path | None = None
    save: Output | None = None  # where a new trace is kept
    reasoning_effort: str | None = None

    @classmethod
    def parse(
        cls,
        prompts: Prompts | None = None,
        text: Conversations | None = None,
        server: str | None = None,
        trace: files.PathLike | None = None,
        max_new_tokens: int | None = None,
        thinking: bool = False,
        sampling: Sampling = GREEDY,
        save_trace: files.PathLike | None = None,
        force: bool = False,
        *,
        default_new_tokens: int = NEW_TOKENS,
    ) -> TextOptions:
        """Files are read now; the server is not contacted yet."""
        is_limited = max_new_tokens is not None
        if max_new_tokens is not None and not 0 < max_new_tokens <= MOST_NEW_TOKENS:
            message = f"Cannot use --max-new-tokens {max_new_tokens}."
            raise ForgeError("option-invalid", message, f"Give 1 to {MOST_NEW_TOKENS}.")
        writers = {
            "--prompts": prompts is not None,
            "--server": server is not None,
            "--temperature": sampling.temperature > 0,
        }
        if trace is not None:
            others = {"--text": text is not None, "--max-new-tokens": is_limited}
            others |= {"--thinking": thinking, "--save-trace": save_trace is not None}
            _refuse_beside("--trace", writers | others)
            return cls("trace", trace=files.as_path(trace))
        if text is not None:
            _refuse_beside("--text", writers)
        return cls(
            source="text" if text is not None else "target" if server is None else "server",
            prompts=read_prompts(prompts) if text is None else read_conversations(text),
            has_own_prompts=not (prompts is None and text is None),
            new_tokens=int(max_new_tokens or default_new_tokens),
            is_limited=is_limited,
            thinking=thinking,
            sampling=sampling if text is None else GREEDY,
            server=None if server is None else Client(server),
            save=None if save_trace is None else trace_output(save_trace, force=force),
        )


def trace_output(path: files.PathLike, *, force: bool = False) -> Output:
    return Output(files.as_path(path), FileKind("a trace", _is_trace), force=force)


def _is_trace(path: Path) -> bool:
    try:
        return read_safetensors(path).metadata.get("format") == TRACE_FORMAT
    except ForgeError:
        return False


def _refuse_beside(source: str, is_given: dict[str, bool]) -> None:
    if names := ", ".join(name for name in is_given if is_given[name]):
        message = f"Cannot use {names} with {source}, whose text is already fixed."
        raise ForgeError("option-invalid", message, "Leave out one or the other.")


@dataclass(frozen=True)
class Text:
    """A prompt and its reply, as tokens. Decoding adds to `tokens` in place."""

    prompt: Prompt
    tokens: list[int]
    prompt_length: int
    limit: int  # the length at which decoding would have stopped
    own: int | None = None  # tokens of the reply that are the target's greedy choice

    @property
    def reply(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def capacity(self) -> int:
        """The most tokens that it can come to: a written reply may yet get its stop token."""
        return min(len(self.tokens) + 1, self.limit) if self.reply else self.limit

    def ends_in(self, stop_ids: Collection[int]) -> bool:
        return len(self.tokens) > self.prompt_length and self.tokens[-1] in stop_ids


@dataclass(frozen=True)
class Texts:
    """Texts, and how their replies came about."""

    items: tuple[Text, ...]
    source: Source = "target"
    max_new_tokens: int = NEW_TOKENS  # as asked for; written replies may be longer
    thinking: bool = False
    sampling: Sampling = GREEDY
    reasoning_effort: str | None = None

    def __iter__(self) -> Iterator[Text]:
        return iter(self.items)

    def __getitem__(self, index: int) -> Text:
        return self.items[index]

    def __len__(self) -> int:
        return len(self.items)

    def with_items(self, items: Iterable[Text]) -> Texts:
        return replace(self, items=tuple(items))

    @property
    def prompts(self) -> tuple[Prompt, ...]:
        return tuple(text.prompt for text in self)

    @property
    def capacity(self) -> int:
        return sum(text.capacity for text in self)

    @property
    def new_tokens(self) -> int:
        """The token limit of the replies."""
        return max(text.limit - text.prompt_length for text in self)

    @property
    def own_share(self) -> float | None:
        """Of the replies' tokens that are the target's greedy choice, where that was checked."""
        if any(text.own is None for text in self):
            return None
        return sum(text.own or 0 for text in self) / sum(len(text.reply) for text in self)

    @property
    def is_own(self) -> bool:
        """Whether acceptance on this text tells what a server would see."""
        if self.own_share is None or self.sampling.temperature:
            return self.source != "text"
        return self.source == "target" or self.own_share >= OWN_SHARE

    @property
    def findings(self) -> list[Finding]:
        if temperature := self.sampling.temperature:
            message = (
                f"The replies were sampled at temperature {temperature:g}, and are replayed "
                "with greedy drafts. A verdict's thresholds come from greedy replies."
            )
            if self.source == "server":
                message += " Sampled text cannot show that the server runs this target."
            return [info("sampled", message, "Judge a config on greedy replies.")]
        if self.source == "target":
            return []
        if self.own_share is None:
            message = "The trace cannot tell how much of its text is the target's own choice."
        else:
            message = f"{self.own_share:.1%} of the reply tokens are the target's greedy choice."
        if self.is_own:
            return [info("text-own-share", message)]
        message += " Acceptance on other text than its own says little about a drafter."
        return [warning("text-foreign", message, _FOR_OWN_TEXT[self.source])]


_FOR_OWN_TEXT = {
    "server": "Pass the very model that the server runs, quantized or not, as --target. "
    "If only its base can be loaded, take the figures as a guide.",
    "text": "Use replies that this target wrote at temperature 0, with --thinking if it was on, "
    "or pass the same file as --prompts.",
}


def with_own_counts(
    texts: Sequence[Text], chosen: Sequence[list[int]], stop_ids: Collection[int]
) -> list[Text]:
    """Written texts, given the target's choice after each token, with the ends that they had.

    Text holds neither its stop token nor the token limit that it was written under, and both
    shape the last steps. A reply ended if the target would stop there. If one of the longest did
    not end, its length was the limit.
    """
    pairs = list(zip(texts, chosen, strict=True))
    longest = max(len(text.reply) for text in texts)
    were_cut = any(
        0 < len(text.reply) == longest
        and not text.ends_in(stop_ids)
        and choices[-1] not in stop_ids
        for text, choices in pairs
    )
    result = []
    for text, choices in pairs:
        if were_cut:
            text = replace(text, limit=text.prompt_length + longest)
        may_end = not text.ends_in(stop_ids) and len(text.tokens) < text.limit
        if may_end and (choices[-1] in stop_ids or not text.reply):
            text = replace(text, tokens=[*text.tokens, choices[-1]])
        own = sum(token == choice for token, choice in zip(text.reply, choices, strict=False))
        limit = text.limit if text.ends_in(stop_ids) else len(text.tokens)
        result.append(replace(text, limit=limit, own=own))
    return result


@dataclass(frozen=True)
class Estimate:
    target_passes: int
    seconds: float  # of the target's products at the measured rate, and of reading its weights
    disk_bytes: int

    @property
    def sentence(self) -> str:
        passes = "1 pass" if self.target_passes == 1 else f"up to {self.target_passes:,} passes"
        disk = f", and up to {in_bytes(self.disk_bytes)} of disk" if self.disk_bytes else ""
        return f"the target needs {passes}, {_duration(self.seconds)}{disk}."


def _duration(seconds: float) -> str:
    if seconds < 90:
        return "about a minute or less"
    if seconds < 2 * 3600:
        return f"roughly {seconds / 60:.0f} minutes"
    return f"roughly {seconds / 3600:.0f} hours"
