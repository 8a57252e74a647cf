"""YAML or JSON whose every character keeps its place in the file, to be quoted and edited."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from dflash_forge.core import files
from dflash_forge.core.findings import ForgeError
from dflash_forge.engines.launch.shell import unreadable

_MOST_NODES = 200_000  # with every alias written out
PLACEHOLDER = re.compile(r"\{\{-? ?[\w.$][^{}\n]*\}\}")
_HELM = re.compile(r"(?m)^[^#\n]*\{\{[^{}\n]*(\.(Values|Release|Chart)\b|include \")")
_PROPERTIES = re.compile(r"(?:[&!]\S*\s+)*")  # an anchor or a tag
_ESCAPE = r"\\(?:x..|u....|U........|[\s\S])"
_WHITE_ESCAPE = re.compile(r"\\([\snrtvfNLP_]|(x|u00)(0[9a-dA-D]|20))")


class Traced(NamedTuple):
    """A string that has been through some decoding."""

    text: str
    spans: Sequence[tuple[int, int]]  # for each character, what stands for it in the file
    encode: Callable[[str], str]  # how other text would have to be written there

    def part(self, start: int, end: int) -> Traced:
        return Traced(self.text[start:end], self.spans[start:end], self.encode)

    def decoded(
        self, pattern: str, meaning: Callable[[re.Match[str]], str], encode: Callable[[str], str]
    ) -> Traced:
        """After one more step, which replaces each match, and which `encode` undoes."""
        pieces, spans, at = [], list[tuple[int, int]](), 0
        for found in re.finditer(pattern, self.text):
            start, end = found.span()
            pieces += [self.text[at:start], new := meaning(found)]
            spans += self.spans[at:start]
            spans += [(self.spans[start][0], self.spans[end - 1][1])] * len(new)
            at = end
        text = "".join([*pieces, self.text[at:]])
        return Traced(text, [*spans, *self.spans[at:]], lambda new: self.encode(encode(new)))


class Document:
    def __init__(self, text: str, path: Path | None = None, name: str | None = None) -> None:
        """Raises ForgeError unless the text is well formed. No object is built from it."""
        self.text, self.path = text.rstrip("\n") + "\n", path
        self.name = name or str(path or "the launch file")
        self.folder = path.parent if path else Path()
        self.is_json = text.lstrip().startswith(("{", "["))
        self.has_placeholder = bool(PLACEHOLDER.search(text))
        if _HELM.search(text):
            raise self.template()
        try:
            # JSON may be indented with tabs, and YAML may not.
            spaced = self.text.replace("\t", " ") if self.is_json else self.text
            self.roots: list[Node] = list(yaml.compose_all(spaced, yaml.SafeLoader))
            size = cache(lambda node: 1 + sum(map(size, children(node))))
            is_bounded = sum(map(size, self.roots)) <= _MOST_NODES
        except RecursionError:
            is_bounded = False
        except (yaml.YAMLError, ValueError, OverflowError) as failure:
            raise self.template() if self.has_placeholder else self._broken(failure) from None
        if not is_bounded:
            message = f"is nested too deeply, or its aliases make over {_MOST_NODES:,} values"
            raise files.past_limit(f"The YAML of {self.name} {message}.")

    def unreadable(self, cause: str, fix: str) -> ForgeError:
        return unreadable(cause, fix, subject=f"The text of {self.name}")

    def template(self) -> ForgeError:
        return self.unreadable(
            "is a template: its {{ }} have yet to be filled in",
            "Give the result instead, such as the output of `helm template`.",
        )

    def _broken(self, failure: Exception) -> ForgeError:
        """PyYAML's own text quotes the line, which may hold a key."""
        mark = getattr(failure, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        problem = getattr(failure, "problem", None) or "a character or a value is not allowed"
        return self.unreadable(
            f"is not valid {'JSON' if self.is_json else 'YAML'}{where}: {problem}",
            "Check the indentation there, and put a value that holds ': ' in quotes or after >-.",
        )

    def value(self, node: Node) -> Any:
        """As yaml.safe_load gives it, a mapping as JSON."""
        try:
            value = yaml.SafeLoader("").construct_document(node)
            return json.dumps(value) if isinstance(value, dict) else value
        except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError) as failure:
            raise self._broken(failure) from None

    def start(self, node: Node) -> int:
        properties = _PROPERTIES.match(self.text, node.start_mark.index, node.end_mark.index)
        return properties.end() if properties else node.start_mark.index

    def end(self, node: Node) -> int:
        """PyYAML's mark for a block lies after the comments and blank lines that follow it."""
        if isinstance(node, MappingNode | SequenceNode) and not node.flow_style:
            return max(map(self.end, children(node)))
        start = node.start_mark.index
        return start + len(self.text[start : node.end_mark.index].rstrip())

    def line_end(self, at: int) -> int:
        return self.text.index("\n", at)

    def line_before(self, at: int) -> str:
        return self.text[self.text.rfind("\n", 0, at) + 1 : at]

    def inner_indent(self, at: int) -> str:
        """Deep enough to continue a value that starts here."""
        before = self.line_before(at)
        depth = len(before) - len(before.lstrip(" -"))
        return " " * (depth + 2 if before.strip() else depth)

    def traced(self, node: ScalarNode) -> Traced:
        """Folding changes only white space, so the other characters pair off with the file's."""
        start, end, style = self.start(node), self.end(node), node.style
        indent = self.inner_indent(start)
        if style in ("|", ">"):
            start = self.line_end(start)
            first = re.compile(r"\n( *)\S").search(self.text, start, end)
            indent = first[1] if first else indent
        elif style:
            start, end = start + 1, end - 1
        unit = re.compile({'"': rf"{_ESCAPE}|\S", "'": r"''|\S"}.get(style or "", r"\S"))
        units = unit.finditer(self.text, start, end)
        solid = [found.span() for found in units if not _WHITE_ESCAPE.fullmatch(found[0])]
        spans, passed = list[tuple[int, int]](), 0
        for character in node.value:
            after = spans[-1][1] if passed == len(solid) and spans else start
            if passed == len(solid):
                spans.append((after, after))
            elif character.isspace():
                spans.append((solid[passed - 1][1] if passed else start, solid[passed][0]))
            else:
                spans.append(solid[passed])
                passed += 1

        def encode(text: str) -> str:
            if style == '"':
                return json.dumps(text, ensure_ascii=False)[1:-1]
            text = text.replace("'", "''") if style == "'" else text
            return text.replace("\n", ("\n" if style in ("|", ">") else "\n\n") + indent)

        return Traced(node.value, spans, encode)


def children(node: Node) -> list[Node]:
    if isinstance(node, MappingNode):
        return [each for pair in node.value for each in pair]
    return items(node)


def child(node: Node | None, *keys: str) -> Node | None:
    for key in keys:
        node = entries(node).get(key)
    return node


def items(node: Node | None, *keys: str) -> list[Node]:
    node = child(node, *keys)
    return node.value if isinstance(node, SequenceNode) else []


def pairs(node: Node | None) -> dict[str, tuple[Node, Node]]:
    """Of a mapping, with those that `<<` merges in. Anything else has none."""
    own = node.value if isinstance(node, MappingNode) else []
    found: dict[str, tuple[Node, Node]] = {}
    for key, value in own:
        for merged in reversed(items(value) or [value]) if string(key) == "<<" else ():
            found |= pairs(merged)
    return found | {string(key): (key, value) for key, value in own if string(key) != "<<"}


def entries(node: Node | None) -> dict[str, Node]:
    return {name: value for name, (_, value) in pairs(node).items()}


def is_given(node: Node | None) -> bool:
    return node is not None and not node.tag.endswith((":null", "!reset"))


def string(node: Node | None, *keys: str) -> str:
    """The scalar at these keys, as it is written; empty if there is none."""
    node = child(node, *keys)
    return node.value if isinstance(node, ScalarNode) and is_given(node) else ""


def mappings(node: Node) -> Iterator[MappingNode]:
    if isinstance(node, MappingNode):
        yield node
    for each in children(node):
        yield from mappings(each)
