"""The commands of a PowerShell script. A variable that is set in a branch is not followed."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dflash_forge.engines.launch.shell import (
    Command,
    Dialect,
    Script,
    Text,
    Value,
    Word,
    as_environment,
    expands_too_far,
    inherited,
    unclosed_quote,
)

_STRING = r"""@'\n.*?\n'@|@"\n.*?\n"@|'[^']*'(?:'[^']*')*(?!')|"(?:[^"`]|`.|"")*"(?!")"""
_TOKEN = re.compile(
    r"(?P<gap>(?:[^\S\n]|`\n|<#.*?#>|#[^\n]*)+)|(?P<redirection>[\d*]?>>?(?:&\d)?)"
    rf"|(?P<mark>&&|[\n;|{{}}),])|(?P<group>[@$]?\()|(?P<word>{_STRING}|"
    rf"(?:{_STRING}|`[^\n]|\$\{{[^}}]*\}}|\$\([^()]*\)|[^\s'\"`;|(){{}},])+)",
    re.DOTALL,
)
_TARGET = re.compile(r"(?i)(?:\[[\w.\[\]]+\] *)*\$(env:)?(\w+)\s*(\+?)=[ \t]*")
_EXPANSION = re.compile(r"(?is)(`.|\$\{[\w:]+\}|\$\([^()]*\)|\$(?:env:|script:)?\w+)")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
_ALWAYS_RUN = ("try", "function")
_MOST_WORDS = 2000  # in a list
_Item = Word | tuple[Word, ...]  # a word, a comma, or a list


def _quote(value: str) -> str:
    if re.fullmatch(r"--[\w-]+", value):
        return value
    if re.fullmatch(r"[\w ./:,=\\-]*[\w.]", value):  # a lone line may as well be meant for cmd
        return f'"{value}"'
    return "'" + re.sub("(['\u2018-\u201b])", r"\1\1", value) + "'"


POWERSHELL = Dialect("PowerShell", _quote, "`\n", is_windows=True)
# Before 7.3, a program gets a quote within an argument only if a backslash is before it.
_OLD_POWERSHELL = POWERSHELL._replace(quote=lambda value: _quote(value.replace('"', '\\"')))


def parse_powershell(text: str, environment: Mapping[str, str], path: Path | None) -> Script:
    text = re.sub(r"(?m)^(\(\w+\) )?PS [^>\n]*> ?|^>> ", "", text)  # prompts
    text = text.rstrip().removesuffix(" `")
    broken = re.compile(
        r"(?<=\s)`(?:[ \t]+(?:#.*)?\n|\n(?=[ \t]*#))(?:[ \t]*#.*\n)*(?=\s*([^\s=]+))"
    )
    script = Script(broken.sub("`\n", text), dialect=POWERSHELL, rejoined=broken.findall(text))
    given = inherited(environment).items()
    reader = _Reader(script, {f"env:{name.lower()}": value for name, value in given})
    reader.variables["home"] = Text.typed(str(Path.home()))
    reader.variables["pwd"] = Text.typed(str(Path.cwd()))
    reader.variables["psscriptroot"] = Text.typed(str(path.absolute().parent)) if path else None
    while reader.at < len(script.text):
        reader.statement()
    return script


@dataclass
class _Reader:
    script: Script
    variables: dict[str, Value]  # by their names in small letters
    exported: dict[str, Value] = field(default_factory=dict)  # by their names as typed
    folder: Path = Path()
    at: int = 0
    end: int = 0  # of the last item
    blocks: list[bool] = field(default_factory=list)  # for each open brace, whether it always runs

    def statement(self, ends: str = "") -> None:
        text = self.script.text
        while (token := _TOKEN.match(text, self.at)) and token["gap"]:
            self.at = token.end()
        opening = re.compile(r"(?i)param\s*\(").match(text, self.at)
        if opening and not self.blocks:  # the script's own, whose defaults hold
            self.at = opening.end()
            while self.at < len(text) and text[self.at - 1] != ")":
                self.statement(ends=",")
        elif target := _TARGET.match(text, self.at):
            self.at, is_new = target.end(), target[2].lower() not in self.variables
            is_sure = not self.blocks or (all(self.blocks) and (is_new or bool(target[3])))
            items = self._items(ends)
            goes_on = text[self.at - 1] in "|{"  # into a pipeline, or a table
            self._assign(target, items, is_sure=is_sure and not goes_on)
        elif items := self._items(ends):
            self._command(items)

    def _items(self, ends: str = "", *, is_group: bool = False) -> list[_Item]:
        """Words, lists and commas, up to the end of a statement or of a group."""
        items, text, is_redirected = list[_Item](), self.script.text, False
        while self.at < len(text):
            if not (token := _TOKEN.match(text, self.at)):
                raise unclosed_quote(text, self.at)
            self.at, mark = token.end(), token["mark"]
            if mark == "{":
                self.blocks.append(bool(items) and _spelling(items[0]).lower() in _ALWAYS_RUN)
            elif mark == "}":
                del self.blocks[-1:]
            goes_on = is_group or (mark == "\n" and items and _spelling(items[-1]) in (",", "+"))
            if mark == ")" or (mark and not goes_on and (mark != "," or mark in ends)):
                break
            if token["group"]:
                items.append(self._group(token))
                self.end = self.at
            elif (token["word"] or mark == ",") and not is_redirected:
                items.append(self._word(token))
                self.end = self.at
            if not token["gap"]:
                is_redirected = bool(token["redirection"]) and "&" not in token[0]
        return items

    def _group(self, opening: re.Match[str]) -> _Item:
        value = self._value(self._items(is_group=True), is_list=opening[0] == "@(")
        if member := re.compile(r"(\.\w+)+").match(self.script.text, self.at):
            self.at, value = member.end(), value if member[0] == ".Path" else None
        if not isinstance(value, Text | None):
            return value
        typed = self.script.text[opening.start() : self.at]
        text = value or Text.unknown(f"${typed.lstrip('@$')}")
        return Word(opening.start(), self.at, typed, *text)

    def _word(self, token: re.Match[str]) -> _Item:
        typed = token[0]
        if re.fullmatch(r"[$@]\w+", typed):
            whole = self.variables.get(typed[1:].lower())
            if not isinstance(whole, Text | None):
                return whole
            if typed.startswith("@"):
                return Word.of(token, Word.unknown_rest(typed[1:]).content)
        if re.match(r"\$\w+[.\[]", typed):  # a property or an element
            return Word.of(token, Text.unknown(typed))
        texts: list[Text] = []
        for at, part in enumerate(re.split(f"({_STRING})", typed, flags=re.DOTALL)):
            if at % 2 and part.startswith("@"):
                body = part[3:-3]
                texts.append(Text.typed(body) if part[1] == "'" else self._expanded(body))
            elif at % 2 and part.startswith("'"):
                texts.append(Text.typed(part[1:-1].replace("''", "'")))
            else:
                inner = re.sub(r'(`.)|""', lambda found: found[1] or '"', part[1:-1])
                texts.append(self._expanded(inner if at % 2 else part))
        text = Text.joined(texts)
        if re.search(r'[{,:] *\\"', text.value):
            self.script.dialect = _OLD_POWERSHELL
            text = text.changed(lambda each: each.replace('\\"', '"'))
        return Word.of(token, text)

    def _expanded(self, text: str) -> Text:
        def meaning(typed: str) -> Text:
            if typed.startswith("`"):
                return Text.typed(_ESCAPES.get(typed[1], typed[1]))
            value = self.variables.get(typed.strip("${}()").lower().removeprefix("script:"))
            return value if isinstance(value, Text) else Text.unknown(typed)

        return Text.filled(text, _EXPANSION, meaning)

    def _value(self, items: Sequence[_Item], *, is_list: bool = False) -> Value:
        """Of an expression: a string, a list, a sum of either, or Join-Path."""
        spellings = [_spelling(item) for item in items]
        words = _flattened(item for item in items if _spelling(item) not in (",", "+"))
        if len(words) > _MOST_WORDS:
            raise expands_too_far()
        has_options = any(each.startswith("-") for each in spellings)
        if spellings[:1] in (["Join-Path"], ["Resolve-Path"]) and not has_options:
            return Text.joined([word.content for word in words[1:]], "/")
        if not all(re.match(r"""["'$@(]|-?[\d.]+$""", word.text) for word in words):
            return None
        if is_list or "," in spellings or "" in spellings:
            is_mixed = "+" in spellings and spellings[0] != ""
            return None if is_mixed else words
        return Text.joined([word.content for word in words]) if words else None

    def _assign(self, target: re.Match[str], items: list[_Item], *, is_sure: bool) -> None:
        scope, name, adds = target.groups()
        key, new = f"{scope or ''}{name}".lower(), self._value(items)
        old = self.variables.get(key)
        if adds and not isinstance(old, Text | None):
            added = self._value(items, is_list=True) if is_sure else None
            new = (*old, *([Word.unknown_rest(name)] if isinstance(added, Text | None) else added))
            if len(new) > _MOST_WORDS:
                raise expands_too_far()
        elif adds and is_sure and isinstance(old, Text) and isinstance(new, Text):
            new = Text.joined([old, new])
        elif adds or not is_sure:
            new = None
        self.variables[key] = new
        if scope:
            self.exported[name] = new
        if new is None and items:
            self._command(items)

    def _command(self, items: Sequence[_Item]) -> None:
        words: list[Word] = []
        for item in items:
            if not isinstance(item, Word):
                words += item
            elif words and words[-1].end == item.start and "," in (words[-1].text[-1], item.text):
                text = Text.joined([words[-1].content, item.content])  # as in -ts 1,1
                words[-1] = Word(words[-1].start, item.end, words[-1].text + item.text, *text)
            elif item.text != "&":
                words.append(item)
        name, end = words[0].value.lower() if words else "", self.end
        if name in ("cd", "set-location", "push-location"):
            self.folder /= words[-1].value.replace("\\", "/")
        elif name == "." and words[1:] and "activate" not in words[1].value.lower():
            self.script.unread.append(words[1].text)
            self.variables = dict.fromkeys(self.variables)
        elif name == "start-process":
            words, end = self._started(items), end - 1
            self.script.bundles |= {(end - 1, end + 1), *(word[:2] for word in words)}
        if words:
            exported = as_environment(self.exported, self.exported)
            self.script.commands.append(Command(tuple(words), end, exported, self.folder))

    def _started(self, items: Sequence[_Item]) -> list[Word]:
        """Start-Process joins its arguments with spaces, and the program splits them again."""
        words, is_wanted = list[Word](), True
        for item in items[1:]:
            if (typed := _spelling(item).lower()).startswith("-"):
                is_wanted = typed in ("-filepath", "-argumentlist", "-args")
            elif is_wanted and typed != ",":
                words += _flattened([item])
        return words[:1] + [
            Word(word.start, word.end, word.text, *word.content.part(value))
            for word in words[1:]
            for value in (part.strip('"') for part in re.findall(r'(?:"[^"]*"|\S)+', word.value))
        ]


def _flattened(items: Iterable[_Item]) -> tuple[Word, ...]:
    return tuple(word for item in items for word in ([item] if isinstance(item, Word) else item))


def _spelling(item: _Item) -> str:
    """Empty for a list."""
    return item.text if isinstance(item, Word) else ""
