"""Prompts with their replies, and the options that say where those come from. Needs no torch."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import sqrt
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from dflash_forge.checkpoint.safetensors import read_safetensors
from dflash_forge.core import files
from dflash_forge.core.files import in_bytes
from dflash_forge.core.findings import Finding, ForgeError, info, listed, warning
from dflash_forge.core.options import cannot_use, flag_of, require_between
from dflash_forge.core.sampling import GREEDY, Sampling
from dflash_forge.core.writing import FileKind, Output
from dflash_forge.engines.client import Client
from dflash_forge.measure.prompt_files import Conversations, Prompts, read_conversations
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS, Prompt
from dflash_forge.measure.suites import SUITE_TOKENS
from dflash_forge.measure.thinking import thinks
from dflash_forge.measure.traffic import choose_prompts, overruled

if TYPE_CHECKING:
    from dflash_forge.measure.trace import Trace

TRACE_FORMAT = "dflash-forge-trace"
NEW_TOKENS = 48
MOST_NEW_TOKENS = 131_072
TIMEOUT = 600  # seconds for a server's reply, or one for each token if that is more
OWN_SHARE = 0.93  # of a reply's tokens; a quantized copy stays above it, and another model below
STANDARD_ERRORS = 3  # by which sampled replies may fall short of that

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
    context: int | None = None
    findings: tuple[Finding, ...] = ()  # from reading the prompts

    @classmethod
    def parse(
        cls,
        prompts: Prompts | None = None,
        text: Conversations | None = None,
        server: str | None = None,
        trace: files.PathLike | None = None,
        max_new_tokens: int | None = None,
        *,
        suite: str | None = None,
        limit: int | None = None,
        by: str | None = None,
        context: int | None = None,
        thinking: bool | None = None,
        reasoning_effort: str | None = None,
        temperature: float | None = None,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int = 0,
        save_trace: files.PathLike | None = None,
        force: bool = False,
        default_new_tokens: int = NEW_TOKENS,
    ) -> TextOptions:
        """Files are read now; the server is not contacted yet."""
        require_between("max_new_tokens", max_new_tokens, 1, MOST_NEW_TOKENS)
        sampling = Sampling.parse(temperature or 0, top_p, top_k, seed)
        thinking = thinks(thinking, reasoning_effort)
        writers = {"prompts": prompts, "server": server, "suite": suite}
        if trace is not None:
            _refuse_beside(
                "--trace",
                **writers,
                text=text,
                max_new_tokens=max_new_tokens,
                limit=limit,
                by=by,
                context=context,
                reasoning_effort=reasoning_effort,
                thinking=thinking or None,
                temperature=temperature or None,
                save_trace=save_trace,
            )
            return cls("trace", trace=files.as_path(trace))
        if context is not None and save_trace is not None:
            fix = "Record it with `dflash-forge trace --context N`, and give that as --trace."
            raise cannot_use("--context with --save-trace", fix)
        if text is None:
            traffic = choose_prompts(prompts, suite, limit, sampling.seed or 0, by)
            traffic = overruled(traffic, thinking, reasoning_effort, temperature)
        else:  # what its rows state is how they were written
            _refuse_beside("--text", **writers)
            traffic = read_conversations(text, limit, sampling.seed or 0, by)
        new_tokens = int(max_new_tokens or (SUITE_TOKENS if suite else default_new_tokens))
        return cls(
            source="text" if text is not None else "target" if server is None else "server",
            prompts=traffic.prompts,
            has_own_prompts=not (prompts is None and text is None and suite is None),
            new_tokens=new_tokens,
            is_limited=max_new_tokens is not None,
            thinking=bool(thinking),
            sampling=sampling,
            server=None if server is None else Client(server, timeout=max(TIMEOUT, new_tokens)),
            save=None if save_trace is None else trace_output(save_trace, force=force),
            reasoning_effort=reasoning_effort,
            context=context,
            findings=traffic.findings,
        )

    @cached_property
    def recorded(self) -> Trace | None:
        """The trace at `trace`, opened once for all that replay it."""
        from dflash_forge.measure.trace import Trace  # it loads torch

        return Trace.open(self.trace) if self.trace else None


def trace_output(path: files.PathLike, *, force: bool = False) -> Output:
    return Output(files.as_path(path), FileKind("a trace", _is_trace), force=force)


def _is_trace(path: Path) -> bool:
    try:
        return read_safetensors(path).metadata.get("format") == TRACE_FORMAT
    except ForgeError:
        return False


def _refuse_beside(source: str, **options: object) -> None:
    if flags := ", ".join(flag_of(name) for name, value in options.items() if value is not None):
        fix = "Leave out one or the other."
        raise cannot_use(f"{flags} with {source}, whose text is already fixed", fix)


@dataclass(frozen=True)
class Text:
    """A prompt and its reply, as tokens. Decoding adds to `tokens` in place."""

    prompt: Prompt
    tokens: list[int]
    prompt_length: int
    limit: int  # the length at which decoding would have stopped
    own: int | None = None  # tokens of the reply that are the target's greedy choice
    expected: int | None = None  # as many as chance would give, where it was sampled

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

    def sampling_of(self, text: Text) -> Sampling:
        return text.prompt.sampling or self.sampling

    @property
    def sampled(self) -> list[Text]:
        return [x for x in self if self.sampling_of(x).temperature or x.expected is not None]

    @property
    def is_own(self) -> bool:
        """Whether acceptance on this text tells what a server would see."""
        if self.source == "target" or self.own_share is None:
            return self.source != "text"
        # At most that of a binomial with the same mean.
        variance = sum(x.expected * (1 - x.expected / len(x.reply)) for x in self if x.expected)
        own = sum(text.own or 0 for text in self)
        return own >= OWN_SHARE * self._expected - STANDARD_ERRORS * sqrt(variance)

    @property
    def _expected(self) -> int:
        return sum(len(x.reply) if x.expected is None else x.expected for x in self)

    @property
    def findings(self) -> Iterator[Finding]:
        if sampled := self.sampled:
            stated = sorted({self.sampling_of(text).temperature for text in sampled})
            how = listed([f"{each:g}" if each else "the server's default" for each in stated])
            which = "The" if len(sampled) == len(self) else f"{len(sampled)} of {len(self)}"
            message = (
                f"{which} replies were sampled (temperature: {how}), and are replayed "
                "with greedy drafts. A verdict's thresholds come from greedy replies."
            )
            if self.source != "target":
                message += " Sampled text cannot prove that this target wrote it."
            yield info("sampled", message, "Judge a config on greedy replies.")
        if self.source == "target" or (sampled and self.is_own):
            return
        if self.own_share is None:
            message = "The trace cannot tell how much of its text is the target's own choice."
        else:
            message = f"{self.own_share:.1%} of the reply tokens are the target's greedy choice."
            if any(text.expected is not None for text in self):
                due = self._expected / sum(len(text.reply) for text in self)
                message += f" Sampling it would give {due:.0%} or more."
        if self.is_own:
            yield info("text-own-share", message)
        else:
            message += " Acceptance on other text than its own says little about a drafter."
            yield warning("text-foreign", message, _FOR_OWN_TEXT[self.source])


_FOR_OWN_TEXT = {
    "server": "Pass the very model that the server runs, quantized or not, as --target. "
    "If only its base can be loaded, take the figures as a guide.",
    "text": "Use replies that this target wrote. Where the rows do not say how, give --thinking "
    "and --temperature as they were. Or pass the same file as --prompts.",
}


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
