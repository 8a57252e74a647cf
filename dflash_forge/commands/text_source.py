"""Where the text of a measurement comes from. Importing this needs no torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from dflash_forge.core import files
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.sampling import GREEDY, Sampling
from dflash_forge.engines.client.replies import Replier
from dflash_forge.measure.conversations import Reply, conversations_from
from dflash_forge.measure.prompts import Prompt, prompts_from

NEW_TOKENS = 48
MOST_NEW_TOKENS = 131_072

Kind = Literal["target", "server", "text", "trace"]  # what gives the replies
Prompts = files.PathLike | Sequence[str | Mapping[str, Any]]
Conversations = files.PathLike | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class TextSource:
    kind: Kind
    prompts: tuple[Prompt, ...] = ()  # none for a trace, which holds its own
    has_own_prompts: bool = False  # as against the built-in ones
    new_tokens: int = NEW_TOKENS
    thinking: bool = False
    sampling: Sampling = GREEDY  # of the replies that the target or the server writes
    replies: tuple[Reply, ...] = ()
    is_limited: bool = False  # by --max-new-tokens, without which written replies stay whole
    server: Replier | None = None
    trace: Path | None = None

    @classmethod
    def parse(
        cls,
        *,
        prompts: Prompts | None = None,
        text: Conversations | None = None,
        server: str | None = None,
        trace: files.PathLike | None = None,
        max_new_tokens: int | None = None,
        thinking: bool = False,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int = 0,
        default_new_tokens: int = NEW_TOKENS,
    ) -> TextSource:
        """From the options as given. Files are read now; the server is not contacted yet."""
        is_limited = max_new_tokens is not None
        if max_new_tokens is not None and not 0 < max_new_tokens <= MOST_NEW_TOKENS:
            message = f"Cannot use --max-new-tokens {max_new_tokens}."
            raise ForgeError("option-invalid", message, f"Give 1 to {MOST_NEW_TOKENS}.")
        sampling = Sampling.parse(temperature, top_p, top_k, seed)
        writers = {
            "prompts": prompts is not None,
            "server": server is not None,
            "temperature": temperature > 0,
        }
        if trace is not None:
            source = cls("trace", trace=files.as_path(trace))
            source.refuse(
                **writers, text=text is not None, max_new_tokens=is_limited, thinking=thinking
            )
            return source
        new_tokens = int(max_new_tokens or default_new_tokens)
        source = cls("target", new_tokens=new_tokens, thinking=thinking, is_limited=is_limited)
        if text is not None:
            source = replace(source, kind="text", has_own_prompts=True)
            source.refuse(**writers)
            asked, replies = zip(*conversations_from(text), strict=True)
            return replace(source, prompts=asked, replies=replies)
        if server is not None:
            source = replace(source, kind="server", server=Replier(server))
        chosen = tuple(prompts_from(prompts))
        is_own = prompts is not None
        return replace(source, prompts=chosen, has_own_prompts=is_own, sampling=sampling)

    def with_prompts(self, prompts: Sequence[Prompt]) -> TextSource:
        """Other prompts for the target or the server to answer."""
        assert self.kind in ("target", "server")
        return replace(self, prompts=tuple(prompts))

    def refuse(self, **given: bool) -> None:
        """Options that make no sense beside this source, by whether each was given."""
        if names := [f"--{name.replace('_', '-')}" for name, is_given in given.items() if is_given]:
            raise ForgeError(
                "option-invalid",
                f"Cannot use {', '.join(names)} with --{self.kind}, whose text is already fixed.",
                "Leave out one or the other.",
            )
