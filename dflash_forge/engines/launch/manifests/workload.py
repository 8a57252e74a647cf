"""One container of a Compose or Kubernetes file, with the place of each of its arguments."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from yaml import Node, ScalarNode

from dflash_forge.engines.launch.container import Container
from dflash_forge.engines.launch.manifests.document import Document, Traced, items
from dflash_forge.engines.launch.shell import Word, unreadable

_NO_STRING = re.compile(r"-?[0-9]+(\.[0-9]+)?|true|false")
_HARMLESS_LENGTH = 5  # of a port or a size


class Argument(NamedTuple):
    value: Traced
    start: int  # in the file, with its quotes
    end: int
    holder: Node | None = None  # the list or the string that it is part of; None if it is implied
    scalar: Node | None = None


class Addition(NamedTuple):
    """Items for the list under a key."""

    mapping: Node | None  # None if the file is a fragment without it
    key: str
    items: Sequence[Any]


@dataclass
class Workload:
    document: Document
    node: Node
    container: Container
    arguments: list[Argument]  # those of its entrypoint first
    arguments_key: str  # where arguments go if it has none
    mounting: Callable[[Path], list[Addition]]  # what lets it see a folder under the same path
    unread: list[str] = field(default_factory=list)  # what else may shape its command
    unread_variables: list[str] = field(default_factory=list)  # where more of those are set
    inherited: dict[str, str] = field(default_factory=dict)  # variables from outside the file
    unset: set[str] = field(default_factory=set)  # those that were asked for in vain

    @property
    def values(self) -> list[str]:
        return [argument.value.text for argument in self.arguments]

    @property
    def numbers(self) -> list[Argument]:
        """Items that YAML takes for no strings, which both formats refuse."""
        listed = (each for each in self.arguments if each.scalar is not each.holder)
        text = self.document.text
        return [each for each in listed if _NO_STRING.fullmatch(text, each.start, each.end)]

    def hidden(self, text: str) -> str:
        """With names for the values that came from outside the file, which may be secrets."""
        for name, value in sorted(self.inherited.items(), key=lambda each: -len(each[1])):
            text = text.replace(value, f"${{{name}}}") if len(value) > _HARMLESS_LENGTH else text
        return text


def escaped(text: str) -> str:
    """Both formats take $$ for a dollar that starts no variable."""
    return text.replace("$", "$$")


def image_word(node: Node | None, value: str) -> Word:
    start, end = (node.start_mark.index, node.end_mark.index) if node else (0, 0)
    return Word(start, end, value, value, value)


def listed_arguments(
    document: Document, node: Node | None, filled: Callable[[ScalarNode], Traced]
) -> Iterator[Argument]:
    for item in items(node):
        if not isinstance(item, ScalarNode):
            subject = f"In {document.name}, the argument at line {item.start_mark.line + 1}"
            refusal = unreadable("is not a string to YAML", "Put it in single quotes.", subject)
            raise document.template() if document.has_placeholder else refusal
        yield Argument(filled(item), document.start(item), document.end(item), node, item)
