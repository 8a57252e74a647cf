"""What kind of text a step commits: thinking or answer, prose, code or tool call, and its script.

The markers are those of published chat templates. Needs no torch.
"""

from __future__ import annotations

import re
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from dflash_forge.measure.prompts import WrittenReply
from dflash_forge.measure.texts import Text

PARTLY, PERHAPS = "partly ", "perhaps "  # before the label of a whole request
NO_VALUE = "(not stated)"
PLAINLY = 0.9  # of a request's text, to be of one kind
_USUAL = ("answer", "prose", "Latin")
_FEWEST_LETTER_BYTES = 4  # a line with less, such as "π = 3", keeps the script before it
_PROMPT_END = 32  # tokens, which hold any marker that the template leaves open
_MOST_PENDING = 16  # tokens that end within a character; more are taken for noise

_THINK = r"(?:\w+[:|])?think(?:ing|_fast|_faster)?(?::\w+)?>"
_OPENS = (
    rf"<{_THINK}|\[THINK]|◁think▷|<\|(?:START_THINKING|think|content_thinking|inner_prefix)\|>"
    r"|<\|channel\|?>(?:analysis|thought)|<\|open\|>think<\|sep\|>|to=self<\|message\|>"
)
_CLOSES = (
    rf"</{_THINK}|\[/THINK]|◁/think▷|<\|(?:END_THINKING|inner_suffix|end|eom|end_message)\|>"
    r"|<channel\|>|<\|close\|>think<\|sep\|>"
)
_CALLS = (
    r"<(?!/)[^<>\s]{0,12}(?i:tool|function)[_▁]?(?i:call)[^<>\s]{0,20}>|\[TOOL_CALLS]"
    r"|<\|(?:START_ACTION|tools_prefix|python_tag|content_invoke_tool_json)\|>|<\|open\|>tools"
    r"|<function(?:=| name=)|(?:\A|(?<=assistant)|(?<=commentary)|(?<=analysis)) ?to="
    r'(?!self|user|commentary)\w|\A\s*\{\s*"name": ?"[^"]+",\s*"(?:parameters|arguments)"'
)
_MARKER = re.compile(rf"(?<!`)(?:({_OPENS})|({_CLOSES})|({_CALLS}))")  # unless it is quoted
_FENCE = re.compile(r"\s*(`{3,}|~{3,})([^`]*)")
_SCRIPTS = {"Cjk": "Han", "Hiragana": "Japanese", "Katakana": "Japanese"}

Decode = Callable[[list[int]], str]  # it must keep special tokens


class Labels(NamedTuple):
    """Each field is a way to split a Score. None where it is not known."""

    phase: str | None = None
    content: str | None = None
    script: str | None = None
    context: int | None = None  # the end of its band
    temperature: str | None = None
    group: str | None = None
    kind: str | None = None

    def of_request(self, temperature: float | None, group: str | None) -> Labels:
        """A temperature of None is that of a log which was sampled, and does not say how."""
        sampled = NO_VALUE if temperature is None else f"{temperature:g}"
        return self._replace(temperature=sampled, group=group)


def step_labels(text: Text, lengths: Sequence[int], decode: Decode) -> list[Labels]:
    """Each step goes by its first token, so that its label does not depend on its length."""
    start = text.prompt_length
    prompt_end = decode(text.tokens[max(start - _PROMPT_END, 0) : start])
    is_thinking = re.search(rf"(?:{_OPENS})\s*\Z", prompt_end) is not None
    pieces, done = [], start
    # The first token comes from the prefill, and is no step's.
    for before, end in pairwise([start, *accumulate(lengths, initial=start + 1)]):
        piece = decode(text.tokens[done:end])
        is_unfinished = piece.endswith("\ufffd") and before - done < _MOST_PENDING
        pieces.append("" if is_unfinished else piece)
        done = done if is_unfinished else end
    lines = _lines("".join(pieces), is_thinking)
    starts = [*accumulate((len(line) for line, _ in lines[:-1]), initial=0)]
    return [lines[bisect_right(starts, at) - 1][1] for at in accumulate(map(len, pieces[:-1]))]


def request_labels(reply: WrittenReply, may_think: bool) -> Labels:
    """For a server's counts, which are of the whole reply. A mixed one goes by its unusual part.

    `may_think`: it was cut short, within any thinking that the template may have opened.
    """
    text = f"{reply.reasoning}</think>{reply.text}" if reply.reasoning else reply.text
    first = _MARKER.search(text)
    calls = "".join(f"<tool_call>{call.get('function')}" for call in reply.tool_calls)
    lines = _lines(text + calls, is_thinking=bool(reply.reasoning or (first and first[2])))

    def whole(field: str) -> str | None:
        sizes: Counter[str] = Counter()
        for line, labels in lines:
            sizes[getattr(labels, field)] += 0 if _MARKER.fullmatch(line) else len(line.encode())
        label, size = sizes.most_common(1)[0]
        if size >= PLAINLY * sizes.total():
            return label if size else None
        return PARTLY + next(each for each, _ in sizes.most_common() if each not in _USUAL)

    phase = f"{PERHAPS}thinking" if may_think and not (first or calls) else whole("phase")
    return Labels(phase, whole("content"), whole("script"))


def _lines(reply: str, is_thinking: bool) -> list[tuple[str, Labels]]:
    """The lines and markers of a reply, at least one."""
    is_japanese = "Japanese" in map(_script, set(reply))
    found = list(_forms(reply, is_thinking)) or [("", Labels("answer", "prose"))]
    scripts = [None if _MARKER.fullmatch(x) else _line_script(x, is_japanese) for x, _ in found]
    first = next(filter(None, scripts), "no letters")
    _, *carried = accumulate(scripts, lambda last, script: script or last, initial=first)
    return [(x, labels._replace(script=s)) for (x, labels), s in zip(found, carried, strict=True)]


def _forms(reply: str, is_thinking: bool) -> Iterator[tuple[str, Labels]]:
    """Tool calls end a turn, so they need no closing marker."""
    fence, is_call = "", False
    split = [None, None, None, *_MARKER.split(reply)]
    for opens, closes, calls, rest in zip(*[iter(split)] * 4, strict=True):
        is_closing = bool(closes and is_thinking)  # even within a fence that was left open
        if not fence and (opens or calls):
            is_thinking, is_call = bool(opens), bool(calls)
        for line in filter(None, [opens, closes, calls, *(rest or "").splitlines(keepends=True)]):
            content, mark = "code" if fence else "prose", _FENCE.fullmatch(line)
            if mark and not fence:
                content, fence = "code", mark[1]
            elif mark and mark[1].startswith(fence) and not mark[2].strip():
                fence = ""
            phase = "thinking" if is_thinking else "answer"
            yield line, Labels(phase, "tool call" if is_call else content)
            if is_closing:
                is_closing, is_thinking, fence = False, False, ""


def _line_script(line: str, is_japanese: bool) -> str | None:
    """By bytes, so that a few English words do not outweigh a Chinese sentence."""
    sizes: Counter[str] = Counter()
    for letter, count in Counter(line).items():
        if script := _script(letter):
            script = "Japanese" if is_japanese and script == "Han" else script
            sizes[script] += count * len(letter.encode())
    return sizes.most_common(1)[0][0] if sizes.total() >= _FEWEST_LETTER_BYTES else None


@cache
def _script(character: str) -> str | None:
    letter = unicodedata.normalize("NFKC", character)[0]
    if unicodedata.category(letter) not in ("Lu", "Ll", "Lo"):
        return None
    name = unicodedata.name(letter, "").partition(" ")[0].title()
    return _SCRIPTS.get(name, name)
