"""The same questions, asked alone and after ever more of one background. Needs no torch.

Each rung's background continues that of the rung below, so a cache computes it only once.
"""

from __future__ import annotations

import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any

from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.engines.server import count_of
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS, Prompt, Traffic, built_in_questions

MOST_CONTEXT = 1 << 20
LOWEST_RUNG, MOST_RUNGS = 256, 5  # each is twice as long as the one below
QUESTIONS, SERVED_QUESTIONS = 8, 16  # a server's replies are cheap
QUESTION_CHARACTERS = 2000
CLOSE_ENOUGH, TRIES = 0.95, 6

Count = Callable[[Prompt], int]  # its tokens; raises ForgeError if it is refused


def require_room(context: int, new_tokens: int, limit: int | None, whose: str) -> None:
    least, most = LOWEST_RUNG + new_tokens, min(limit or MOST_CONTEXT, MOST_CONTEXT)
    if not least <= context <= most:
        message = f"Cannot use --context {context}, which includes {new_tokens:,} new tokens."
        message += f" The {whose}'s context is {limit:,}." if limit else ""
        fix = f"Give {least} to {most}." if least <= most else "Lower --max-new-tokens."
        raise ForgeError("option-invalid", message, fix)


def require_served(context: int, new_tokens: int, card: dict[str, Any]) -> None:
    """`card` is the model's entry in /v1/models."""
    limit = count_of(card, "max_model_len") or count_of(card.get("meta"), "n_ctx")
    require_room(context, new_tokens, limit, "server")


def ladder(
    prompts: Sequence[Prompt],
    context: int,
    new_tokens: int,
    count: Count,
    questions: int = SERVED_QUESTIONS,
) -> Traffic:
    """The short ones of `prompts` are the questions, and the others begin the background."""
    short = (x for x in prompts if len(x.key) <= min(QUESTION_CHARACTERS, context))
    distinct = {x.key: x for x in {_thread(x): x for x in short}.values()}
    own = [x for x in islice(distinct.values(), questions) if _is_taken(x, count)]
    chosen = [*own, *(x for x in built_in_questions() if x.key not in distinct)][:questions]
    asked = [
        replace(each, reply=None, later_turns=(), conversation=number, rung=0)
        for number, each in enumerate(chosen)
    ]
    background, of_the_user = _background(prompts, chosen, 16 * context)
    tokens, widest = max(((count(x), x) for x in asked), key=lambda pair: pair[0])
    top, size, rate = context - new_tokens, 0, 3.0  # characters, and those of a token
    goals = [min(context >> halvings, top) for halvings in reversed(range(MOST_RUNGS))]
    rungs, refusal = list(asked), None
    for goal in goals:
        if goal < LOWEST_RUNG or (goal < 1.5 * tokens and goal < top):
            continue
        below = size, tokens
        for _ in range(TRIES):
            tried = min(size + int((0.99 * goal - tokens) * rate), len(background))
            if tokens >= CLOSE_ENOUGH * goal or tried <= size:
                break
            try:
                counted = count(_after(background[:tried], widest))
            except ForgeError as failure:
                refusal, rate = failure.finding, rate / 2
                continue
            rate = (tried - size) / max(counted - tokens, 1)
            if counted <= goal:
                size, tokens = tried, counted
        if refusal and tokens < CLOSE_ENOUGH * goal:  # so near a limit, replies would be cut short
            size, tokens = below
            break
        if (size, tokens) != below:
            rungs += (replace(_after(background[:size], x), rung=tokens) for x in asked)
    findings: list[Finding] = []
    if tokens < CLOSE_ENOUGH * top:
        message = f"Only {tokens:,} of the {context:,} tokens of context were reached."
        cause = f" {refusal.message}" if refusal else ""
        findings.append(warning("context-unmeasured", message + cause, "Give a lower --context."))
    if of_the_user < size and prompts != BUILT_IN_PROMPTS:
        message = (
            f"Your text gives {len(own)} of the {len(asked)} questions and "
            f"{of_the_user / size:.0%} of their background. The rest is built in, or comes from "
            "Python's manual and library."
        )
        findings.append(info("context-filled", message))
    return Traffic(tuple(rungs), tuple(findings))


def _is_taken(prompt: Prompt, count: Count) -> bool:
    with suppress(ForgeError):  # the main run tells of a prompt that is refused
        return count(prompt) > 0
    return False


def _thread(prompt: Prompt) -> int | str:
    return prompt.key if prompt.conversation is None else prompt.conversation


def _after(background: str, question: Prompt) -> Prompt:
    """As an earlier exchange, which leaves the question a turn of its own."""
    messages = question.messages
    system = tuple(takewhile(lambda each: each["role"] in ("system", "developer"), messages))
    read = {"role": "user", "content": background}, {"role": "assistant", "content": "Noted."}
    return replace(question, messages=system + read + messages[len(system) :])


def _background(prompts: Sequence[Prompt], asked: Sequence[Prompt], size: int) -> tuple[str, int]:
    """No paragraph twice, and nothing that a reply could copy. Also how much of it is theirs."""
    threads = set(map(_thread, asked))
    others = (x for x in prompts if _thread(x) not in threads and x not in asked)
    theirs = (text for x in others for text in (*x.texts, x.reply.text if x.reply else ""))
    seen, kept, length, own = {"", *(text for x in asked for text in x.texts)}, [], 0, 0
    for is_theirs, text in chain(((True, x) for x in theirs), ((False, x) for x in _at_hand())):
        for paragraph in (each.strip("\n") for each in text.split("\n\n")):
            if paragraph not in seen:
                seen.add(paragraph)
                kept.append(paragraph)
                length += len(paragraph) + 2
        own = length if is_theirs else own
        if length >= size:
            break
    return "\n\n".join(kept), own


def _at_hand() -> Iterator[str]:
    """Real prose and code that every Python brings, about a million tokens of it."""
    from pydoc_data.topics import topics

    yield from topics.values()
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        if path.stem in sys.stdlib_module_names:  # others may hold this machine's settings
            yield path.read_text("utf-8", "replace")
