"""Bash text as a tree, by recursive descent with no backtracking."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

from dflash_forge.core import files
from dflash_forge.engines.launch.scripts.nested import IN_INNER_SHELL
from dflash_forge.engines.launch.shell import line_number, unclosed_quote, unreadable

DECLARING = ("export", "local", "declare", "typeset", "readonly")
_DEEPEST = 50
_compiled = cache(partial(re.compile, flags=re.ASCII | re.DOTALL))
_TOKEN = re.compile(
    r";;&|;[;&]|&&|\|[|&]|&(?!>)|[;|()\n]"
    r"|(?:[a-z]+|[{}!]|\[\[|]])(?=(?:\\\n)*(?:[ \t\n;&|()<>]|\Z))"
)
_OPENERS = ("(", "{", "[[", "if", "case", "while", "until", "for", "select")
_CLOSERS = (")", "}", "]]", "then", "elif", "else", "fi", "do", "done", "esac", ";;", ";&", ";;&")
_FUNCTION = r"function[ \t]+([^\s;&|()<>]+)(?:[ \t]*\( *\))?|([\w:.+/@-]+)[ \t]*\( *\)"
_PLACEHOLDER = r"(?<=[ =])<[A-Za-z][\w./-]*>(?!\w)"  # a page's <model> is no redirection
_REDIRECTION = rf"(?!{_PLACEHOLDER})(\d*|{{\w+}})(<<[<-]?|<[>&]|>[>&|]|&>>?|[<>](?!\())"


class Node(NamedTuple):
    """Its kind says what its parts are.

    list            commands; the kinds && and || hold one that depends on those before it
    ! & ( |         commands that are negated, in the background, in a subshell or in a pipe
    if              a condition and a body, for each branch of an `if` or a `case`
    while           a condition and a body
    for             the words for the variable `value`, if any are listed, then a body
    function        the body of the function `value`
    test, match     the words within [[ ]]; a subject and its patterns
    simple          assignments, words and redirections
    assignment      a word or an array of words, for the variable `value`
    redirection     a word, and perhaps a document, for the descriptor `value`
    word, document  text, escaped, ', ", parameter, substitution, arithmetic and opaque
    """

    kind: str
    start: int
    end: int
    parts: Sequence[Node] = ()
    value: str = ""
    operator: str = ""


class _Quoting(NamedTuple):
    text: str  # a pattern for what stands for itself
    escapes: str  # and one for what a backslash protects
    has_quotes: bool = True


_BARE = _Quoting(rf"""[^ \t\n;&|()<>'"\\$`]+|{_PLACEHOLDER}""", ".")
_QUOTED = _Quoting(r'[^"\\$`]+', r'["\\$`]', has_quotes=False)
_DOCUMENT = _Quoting(r"[^\\$`]+", r"[\\$`]", has_quotes=False)
_BRACED = _Quoting(r"""[^}'"\\$`]+""", ".")
_BRACED_IN_QUOTES = _Quoting(_BRACED.text, r'[}"\\$`]')


class _Invalid(Exception):
    """Its arguments are a place and a cause. Without a cause, a quote there is not closed."""


def parse(text: str, start: int = 0, end: int | None = None) -> Node:
    """Raises ForgeError where bash would refuse the text."""
    try:
        return _Parser(text[:end].translate(IN_INNER_SHELL), start, len(text[:end])).whole()
    except _Invalid as invalid:
        at, *cause = invalid.args
    if not cause:
        raise unclosed_quote(text, at)
    raise unreadable(
        f"is not valid bash at line {line_number(text, at)}: {cause[0]}",
        "Mend that, or give only the command that starts the server.",
    )


@dataclass
class _Parser:
    text: str
    at: int
    end: int
    depth: int = 0
    is_substitution: bool = False
    # Each here-document's redirection, and its parts, which get the body after the line ends.
    awaited: list[tuple[Node, list[Node]]] = field(default_factory=list)

    def whole(self) -> Node:
        commands = self.commands(may_be_empty=True)
        if self.peek() or self.at < self.end:
            raise self.unexpected()
        self.documents()
        return commands

    # Commands

    def commands(self, *, may_be_empty: bool = False) -> Node:
        start, parts, separator = self.at, [], ";"
        while separator and self.peek_past_lines() not in _CLOSERS and self.at < self.end:
            chain = self.chain(self.pipeline, "&&", "||")
            separator = self.accept(";", "&", "\n")
            parts.append(self.node("&", chain.start, [chain]) if separator == "&" else chain)
        if not (parts or may_be_empty or self.at == self.end):
            raise self.unexpected()
        return self.node("list", start, parts)

    def chain(self, link: Callable[[], Node], *operators: str) -> Node:
        parts = [link()]
        while operator := self.accept(*operators):
            self.peek_past_lines()
            parts.append(self.node(operator, self.at, [link()]))
        return self.node("list", parts[0].start, parts) if parts[1:] else parts[0]

    def pipeline(self) -> Node:
        start, is_negated = self.at, False
        while prefix := self.accept("!", "time"):
            is_negated ^= prefix == "!"
            self.take(r" +-p\b")
            if self.peek() in (";", "\n") or self.at == self.end:
                return self.node("list", start)
        parts = [self.nested(self.command)]
        while self.accept("|", "|&"):
            self.peek_past_lines()
            parts.append(self.nested(self.command))
        pipe = self.node("|", start, parts) if parts[1:] else parts[0]
        return self.node("!", start, [pipe]) if is_negated else pipe

    def command(self) -> Node:
        token, start = self.peek(), self.at
        if token in _OPENERS:
            compound = self.arithmetic() or self.compound(self.accept(token), start)
            outputs = self.node("simple", self.at, list(iter(self.redirection, None)))
            return self.node("list", start, [outputs, compound]) if outputs.parts else compound
        if token not in (*_CLOSERS, "in", "!"):
            name = self.take(_FUNCTION)
            if name and self.peek_past_lines() in _OPENERS:
                return self.node("function", start, [self.command()], name[1] or name[2])
            if not name and token != "function":
                return self.simple()
        raise self.unexpected()

    def compound(self, opener: str, start: int) -> Node:
        match opener:
            case "(":
                return self.node("(", start, [self.body(")", start)])
            case "{":
                return self.body("}", start)
            case "[[":
                return self.tests("]]", start)
            case "if":
                parts = [self.body("then", start), self.commands()]
                while self.accept("elif"):
                    parts += [self.body("then", start), self.commands()]
                if self.accept("else"):
                    parts += [self.node("list", self.at), self.commands()]
                self.expect("fi", start)
                return self.node("if", start, parts)
            case "case":
                return self.case(start)
            case "while" | "until":
                condition = self.node(
                    "list" if opener == "while" else "!", start, [self.commands()]
                )
                return self.node("while", start, [condition, self.loop_body(start)])
        if condition_and_steps := self.arithmetic():
            return self.node("while", start, [condition_and_steps, self.loop_body(start)])
        name = self.required_word()
        has_words = self.peek_past_lines() == "in" and self.accept("in")
        words = list(iter(self.word, None)) if has_words else []
        return self.node("for", start, [*words, self.loop_body(start)], self.spelling(name))

    def body(self, closer: str, start: int) -> Node:
        commands = self.commands()
        self.expect(closer, start)
        return commands

    def loop_body(self, start: int) -> Node:
        self.accept(";")
        closer = "}" if self.peek_past_lines() == "{" else "done"
        self.expect("{" if closer == "}" else "do", start)
        return self.body(closer, start)

    def case(self, start: int) -> Node:
        subject, parts, ends = self.required_word(), [], [";;"]
        self.peek_past_lines()
        self.expect("in", start)
        while ends[-1] and self.peek_past_lines() != "esac" and self.at < self.end:
            self.accept("(")
            words = [subject, self.required_word()]
            while self.accept("|"):
                words.append(self.required_word())
            self.expect(")", start)
            parts += [self.node("match", words[1].start, words), self.commands(may_be_empty=True)]
            ends.append(self.accept(";;", ";&", ";;&"))
        self.expect("esac", start)
        if not any("&" in each for each in ends):
            return self.node("if", start, parts)
        doubt = self.node("test", self.at)  # where one falls into the next, any of them may run
        return self.node("list", start, [self.node("if", start, [doubt, b]) for b in parts[1::2]])

    def tests(self, closer: str, start: int) -> Node:
        either = self.chain(lambda: self.chain(lambda: self.nested(self.test), "&&"), "||")
        self.expect(closer, start)
        return either

    def test(self) -> Node:
        self.peek_past_lines()
        start, words = self.at, list[Node]()
        if self.accept("!"):
            return self.node("!", start, [self.nested(self.test)])
        if self.accept("("):
            test = self.tests(")", start)
        else:
            while len(words) < 3 and self.peek() not in ("]]", "&&", "||", ")", "\n"):
                if (words and self.spelling(words[-1]) == "=~") or self.take("[<>]"):
                    words.append(self.expression())
                else:
                    words.append(self.required_word())
            if not words:
                raise self.unexpected()
            test = self.node("test", start, words)
        self.peek_past_lines()
        return test

    def expression(self) -> Node:
        """A regular one, in which brackets and bars are letters."""
        start = self.at
        while self.part(_BARE) or self.take(r"\|") or self.brackets():
            pass
        return self.node("word", start, [self.node("opaque", start)])

    def simple(self) -> Node:
        parts, program = [], ""
        while part := (
            self.redirection() or (program in ("", *DECLARING) and self.assignment()) or self.word()
        ):
            parts.append(part)
            program = program or (self.spelling(part) if part.kind == "word" else "")
        if not parts:
            raise self.unexpected()
        return Node("simple", parts[0].start, parts[-1].end, parts)

    def assignment(self) -> Node | None:
        if not (left := self.take(r"([A-Za-z_]\w*(?:\[[^=\n]{1,200}\])?)(\+?=)")):
            return None
        start, words = self.at, []
        if self.take(r"\("):
            while self.peek_past_lines() != ")" and self.at < self.end:
                words.append(self.required_word())
            self.expect(")", start)
        value = self.node("array", start, words) if self.at > start else self.joined(_BARE)
        return self.node("assignment", left.start(), [value], left[1], left[2])

    def redirection(self) -> Node | None:
        self.peek()
        if not (found := self.take(_REDIRECTION)):
            return None
        parts = [self.required_word()]
        node = self.node("redirection", found.start(), parts, found[1], found[2])
        if node.operator in ("<<", "<<-"):
            self.awaited.append((node, parts))
        return node

    def documents(self) -> None:
        for redirection, parts in self.awaited:
            name, quotes = re.subn(r"""['"\\]""", "", self.spelling(parts[0]))
            tabs = r"\t*" if redirection.operator == "<<-" else ""
            after = r"\n|\Z|(?=\))" if self.is_substitution else r"\n|\Z"
            last_line = re.compile(rf"(?m)^{tabs}{re.escape(name)}(?:{after})")
            if not (last := last_line.search(self.text, self.at, self.end)):
                raise _Invalid(redirection.start, "no line ends its here-document")
            span = self.at, last.start()
            body = [Node("text" if quotes else "opaque", *span, (), self.text[slice(*span)])]
            if not quotes:
                with suppress(_Invalid):  # bash looks into it only when it is used
                    body = [*_Parser(self.text, *span, self.depth).joined(_DOCUMENT).parts]
            parts.append(Node("document", *span, body))
            self.at = last.end()
        self.awaited.clear()

    # Words

    def word(self) -> Node | None:
        self.peek()
        word = self.joined(_BARE)
        return word if word.parts else None

    def required_word(self) -> Node:
        if not (word := self.word()):
            raise self.unexpected()
        return word

    def joined(self, quoting: _Quoting, closer: str = "") -> Node:
        start, parts = self.at, list(iter(lambda: self.part(quoting), None))
        if not closer:  # a line break that follows with no space is not the word's
            self.at = parts[-1].end if parts else start
        elif not self.take(closer):
            raise _Invalid(start) if closer == '"' else self.unclosed(closer, start)
        return self.node("word", start, parts)

    def part(self, quoting: _Quoting) -> Node | None:
        self.take(r"(?:\\\n)+")
        start = self.at
        if found := self.take(rf"\\({quoting.escapes})"):
            return self.node("escaped", start, value=found[1])
        if found := self.take(rf"{quoting.text}|\\.?"):
            return self.node("text", start, value=found[0])
        if quoting.has_quotes and (quoted := self.quoted()):
            return quoted
        if quoting is _BARE and self.take(r"[<>]\("):
            return self.substitution(start)._replace(kind="opaque")
        if quoting is _BARE and self.take(r"(?<=[?*+@!])") and self.brackets():
            return self.node("opaque", start)  # as in @(a|b)
        return self.expansion(quoting)

    def quoted(self) -> Node | None:
        start = self.at
        if self.take(r"'[^']*'"):
            return self.node("'", start)
        if found := self.take(r"\$'((?:[^'\\]|\\.)*)'"):
            return self.node("opaque" if "\\" in found[1] else "escaped", start, value=found[1])
        if self.take(r"\$?'"):
            raise _Invalid(start)
        if self.take(r'\$?"'):
            return self.node('"', start, self.nested(lambda: self.joined(_QUOTED, '"')).parts)
        return None

    def expansion(self, quoting: _Quoting) -> Node | None:
        start = self.at
        if name := self.take(r"\$([A-Za-z_](?:(?:\\\n)*\w)*|[\d@*#?$!-])"):
            return self.node("parameter", start, value=name[1].replace("\\\n", ""))
        if self.take(r"\$\{"):
            head = self.take(r"(\w+(?:\[(?:[@*]|\d+)\])?|[@*#?$!-])(:?[-=+?]|(?=\}))")
            within = _BRACED if quoting in (_BARE, _BRACED) else _BRACED_IN_QUOTES
            word = self.nested(lambda: self.joined(within, "}"))
            kind, name_and_operator = ("parameter", head.groups()) if head else ("opaque", ())
            return self.node(kind, start, [word], *name_and_operator)
        if (self.take(r"\$(?=\(\()") and self.brackets()) or self.take(r"\$\[[^]]*\]?"):
            return self.node("arithmetic", start)
        if self.take(r"\$\("):
            return self.substitution(start)
        if found := self.take(r"`((?:[^`\\]|\\.)*)`"):
            if not re.search(r'\\[$`"\\]', found[1]):
                with suppress(_Invalid):  # bash looks into it only when it is used
                    commands = _Parser(self.text, *found.span(1), self.depth).whole()
                    return self.node("substitution", start, [commands])
            return self.node("opaque", start)
        if self.take("`"):
            raise _Invalid(start)
        return self.node("text", start, value="$") if self.take(r"\$") else None

    def substitution(self, start: int) -> Node:
        inner = _Parser(self.text, self.at, self.end, self.depth, is_substitution=True)
        commands = inner.commands(may_be_empty=True)
        inner.expect(")", start)
        self.at, self.awaited = inner.at, self.awaited + inner.awaited
        return self.node("substitution", start, [commands])

    def arithmetic(self) -> Node | None:
        self.peek()
        start = self.at
        is_one = self.text.startswith("((", start) and self.brackets()
        return self.node("arithmetic", start) if is_one else None

    def brackets(self) -> bool:
        """Passes over a pair of round ones and all within, if one opens here."""
        start, depth = self.at, int(bool(self.take(r"\(")))
        while depth:
            if not (found := self.take(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*"|[^'"]""")):
                raise self.unclosed(")", start)
            depth += {"(": 1, ")": -1}.get(found[0], 0)
        return self.at > start

    # Tokens

    def take(self, pattern: str) -> re.Match[str] | None:
        found = _compiled(pattern).match(self.text, self.at, self.end)
        self.at = found.end() if found else self.at
        return found

    def peek(self) -> str:
        """The operator, or what may be a keyword, that comes after any spaces and comment."""
        self.take(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
        found = _TOKEN.match(self.text, self.at, self.end)
        return found[0] if found else ""

    def peek_past_lines(self) -> str:
        while self.accept("\n"):
            pass
        return self.peek()

    def accept(self, *tokens: str) -> str:
        if (token := self.peek()) not in tokens:
            return ""
        self.at += len(token)
        if token == "\n":
            self.documents()
        return token

    def expect(self, token: str, start: int) -> None:
        if not self.accept(token):
            raise self.unexpected() if self.at < self.end else self.unclosed(token, start)

    def nested(self, read: Callable[[], Node]) -> Node:
        self.depth += 1
        if self.depth > _DEEPEST:
            raise files.past_limit(f"The script is nested over {_DEEPEST} deep.")
        node = read()
        self.depth -= 1
        return node

    def node(
        self, kind: str, start: int, parts: Sequence[Node] = (), value: str = "", operator: str = ""
    ) -> Node:
        return Node(kind, start, self.at, parts, value, operator)

    def spelling(self, node: Node) -> str:
        return self.text[node.start : node.end]

    def unexpected(self) -> _Invalid:
        """Any other word is not quoted, since it may be a key."""
        if (token := self.peek()) == "\n" or self.at == self.end:
            return _Invalid(self.at, "the line ends too soon")
        what = f"`{token}`" if token in _CLOSERS or re.match(r"\W", token) else "a word"
        return _Invalid(self.at, f"{what} is out of place")

    def unclosed(self, closer: str, start: int) -> _Invalid:
        return _Invalid(start, f"what begins there lacks its `{closer}`")
