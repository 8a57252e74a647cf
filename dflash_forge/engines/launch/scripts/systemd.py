"""The commands of a systemd unit, as systemd.service(5) and systemd.syntax(7) give them.

configparser keeps only the last of a repeated key, and no places.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from dflash_forge.engines.launch.shell import (
    Command,
    Dialect,
    Script,
    Text,
    Word,
    as_environment,
    included_text,
    inherited,
    unclosed_quote,
    unreadable,
)

_BREAK = r"\\\n(?:[ \t]*[#;].*\n)*"  # a comment does not end a continued line
_SETTING = re.compile(rf"(?m)^[ \t]*(\w+)[ \t]*=[ \t]*((?:{_BREAK}|\\.|.)*)")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_WORD = re.compile(
    rf"(?:\\\n(?:[ \t]*[#;][^\n]*\n)*|\s)+|((?:{_QUOTED}|\\[^\n]|[^\s'\"\\])+)", re.S
)
_VARIABLE = re.compile(r"(\$\$|%%|\$\{\w+\}|%[A-Za-z])")
_FILE_LINE = re.compile(rf"(?m)^[ \t]*(\w+)[ \t]*=[ \t]*((?s:{_QUOTED})|(?:\\\n|.)*)")
_ESCAPES = {"n": "\n", "t": "\t", "s": " ", "\\": "\\", '"': '"', "'": "'"}


def _quote(value: str) -> str:
    value = value.replace("$", "$$").replace("%", "%%")
    escaped = value.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n")
    return value if re.fullmatch(r"[\w./:=,@+-]+", value) else f"'{escaped}'"


SYSTEMD = Dialect("systemd", _quote)


def parse_unit(text: str) -> Script:
    """A service gets none of our own environment."""
    if "\\\\\n" in text:
        raise unreadable("is a unit with doubled backslashes", "Give the unit's own file.")
    script = Script.continued(text, SYSTEMD)
    # %h is the home of whoever runs systemd, which is we for a unit of our own.
    home = str(Path.home()) if "default.target" in text else None
    variables: dict[str, Text | None] = {"%h": Text.typed(home) if home else None}
    folder, starts, listed = Path(home or "/"), list[re.Match[str]](), []
    for setting in _SETTING.finditer(script.text):
        key, value = setting[1], _expanded(setting[2].strip(), variables)
        if key == "Environment":
            for word in _words(setting):
                name, _, given = _unquoted(word[1]).partition("=")
                variables[name] = _expanded(given.replace("$", "$$"), variables)
        elif key == "EnvironmentFile":
            listed.append(value.value)
        elif key == "WorkingDirectory":
            folder = Path(value.value.lstrip("-"))
        elif key == "ExecStart":
            starts = [*starts, setting] if value.value else []  # an empty one resets them
    for name in listed:  # these win over Environment=
        if (content := included_text(Path(name.lstrip("-")))) is None:
            script.unread.append(name.lstrip("-"))
            variables |= {} if name.startswith("-") else dict.fromkeys(variables.keys() - {"%h"})
        else:
            variables |= inherited({n: _file_value(v) for n, v in _FILE_LINE.findall(content)})
    exported = as_environment(variables, variables.keys() - {"%h"})
    for start in starts:
        if words := tuple(_command(start, variables, script)):
            end = max(word.end for word in words)
            script.commands.append(Command(words, end, exported, folder, variables))
    return script


def _words(setting: re.Match[str]) -> Iterator[re.Match[str]]:
    text, (at, end) = setting.string, setting.span(2)
    while at < end and text[at:end] != "\\":
        if not (token := _WORD.match(text, at, end)):
            raise unclosed_quote(text, at)
        at = token.end()
        if token[1]:
            yield token


def _command(
    setting: re.Match[str], variables: dict[str, Text | None], script: Script
) -> Iterator[Word]:
    prefixes = ""
    for at, token in enumerate(_words(setting)):
        value = _unquoted(token[0])
        if at == 0:
            prefixes = value[: len(value) - len(value.lstrip("-@:+!"))]
            value = value[len(prefixes) :]
        if at == 1 and "@" in prefixes:  # the name that the program is to see
            continue
        if not re.fullmatch(r"\$\w+", value) or ":" in prefixes:
            value = value.replace("$", "$$") if ":" in prefixes else value
            yield Word.of(token, _expanded(value, variables))
        elif whole := variables.get(value[1:]):  # it is split into words, by its own quotes
            values = [_unquoted(each) for each in _WORD.findall(whole.value) if each]
            yield from script.split(token, whole, values)
        else:
            yield Word.of(token, Text.unknown(value))


def _unquoted(word: str) -> str:
    def plain(piece: re.Match[str]) -> str:
        inner = piece[0] if piece[0].startswith("\\") else re.sub(_BREAK, " ", piece[0][1:-1])
        return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[0]), inner)

    return re.sub(rf"{_QUOTED}|\\.", plain, word, flags=re.S)


def _expanded(value: str, variables: dict[str, Text | None]) -> Text:
    def meaning(typed: str) -> Text:
        if typed in ("$$", "%%"):
            return Text.typed(typed[0])
        name = typed.strip("${}")
        return variables.get(name) or Text.unknown(f"${{{name}}}")

    return Text.filled(value, _VARIABLE, meaning)


def _file_value(typed: str) -> str:
    if re.fullmatch(_QUOTED, typed, re.S) and typed.startswith("'"):
        return typed[1:-1]
    if re.fullmatch(_QUOTED, typed, re.S):
        return "".join(shlex.split(typed.replace("\\\n", "")))
    return re.sub(r"\\(.)", r"\1", typed.replace("\\\n", "")).strip()
