"""Bash as it is pasted from a model card or a terminal, with prompts and broken line ends."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator

from dflash_forge.engines.launch.scripts.bash_tree import Node, parse

_PROMPT = r"(?:\([\w.-]+\) )?(?:\[?[\w.-]+@[\w.-]+[: ][^\s$#]*[$#]|[$%])"
_FROM_A_TERMINAL = re.compile(rf"(?m)^[^\S\n]*{_PROMPT}\s|\A\s*>\s")
_SECOND_PROMPT = re.compile(r"(?m)^>(?:[^\S\n]|$)")  # in a script, that is a redirection
_DECORATION = re.compile(
    rf"^[^\S\n]*(?:```\w*[^\S\n]*$|{_PROMPT}(?:[^\S\n]|(?=vllm|python))"
    r"|! ?(?=vllm|python|\./)|> ?(?=vllm|python| *-))",
    re.MULTILINE,
)
_BROKEN_CONTINUATION = re.compile(r"(?<!\\)\\(?= +(?:#|$)|\t+$|\Z)", re.MULTILINE)
_FENCED = re.compile(r"(?ms)^[ \t]*```\w*\s*?\n(.*?)^[ \t]*```")
# ps and pgrep print a process's words after some columns, and without their quotes.
_PROCESS = re.compile(
    r"(?m)^ *(?:(?:[\w.+-]+ +)?[0-9]+ +(?:[\w?][\w.:/<+]* +){2,7}[0-9:-]+:[0-9]{2} +"
    r"|[0-9]+ (?=/))(.*)"
)
_JSON = re.compile(r'(?<=[ =])\{ *".*?\}(?!\S| +[},])')
_GAP = re.compile(r"(?:\s|\\|#[^\n]*(?![^\n]))*")


def mended(pasted: str) -> tuple[str, list[str]]:
    """The text as bash needs it, and the flags that bash would have cut off."""
    if "<<" not in pasted:  # the prose around a page's blocks of code is no script
        pasted = "".join(_FENCED.findall(pasted)) or pasted
    text = "\n".join(pasted.splitlines()).rstrip()
    if not text.startswith("#!"):
        text = _SECOND_PROMPT.sub("", text) if _FROM_A_TERMINAL.search(text) else text
        text = _DECORATION.sub("", text).rstrip()
        text = _PROCESS.sub(lambda row: _JSON.sub(lambda json: shlex.quote(json[0]), row[1]), text)
    spaced = re.sub(r"[^\S\n\t]", " ", text)
    tree = parse(_BROKEN_CONTINUATION.sub(" ", spaced))
    pieces, rejoined, at, is_after_word = [], list[str](), 0, False
    for start, end, kind in sorted(set(_words(tree))):
        gap, is_document = spaced[at:start], kind == "document"
        if is_after_word and not is_document and _GAP.fullmatch(gap):
            gap = _mended_gap(gap, text[start:], rejoined)
        else:
            gap = re.sub(r"(?m)\\ +$", r"\\", gap)
        at, is_after_word = end, not is_document
        pieces += [gap, text[start:end]]
    return "".join([*pieces, re.sub(r"\\ *\Z", "", spaced[at:]).rstrip()]), rejoined


def _words(node: Node) -> Iterator[tuple[int, int, str]]:
    if node.kind in ("word", "array", "document"):
        yield node.start, node.end, node.kind
    else:
        for part in node.parts:
            yield from _words(part)


def _mended_gap(gap: str, rest: str, rejoined: list[str]) -> str:
    *lines, last = gap.split("\n")
    if all(line.lstrip() == "\\" for line in lines):
        return gap
    is_continued = len(lines) == 1 and "\\" in lines[0].partition("#")[0]
    if not (is_continued or re.match(r"(`#[^`]*`[\s\\]*)*-", rest)):
        return re.sub(r"(?m)(#.*)|\\ *$|\\ +(?=#)", r"\1", gap)
    rejoined.append(re.split(r"[\s=]", rest)[0])
    return f" \\\n{last}"
