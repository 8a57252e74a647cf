"""The commands of a batch file, or of a line for Windows' cmd."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from subprocess import list2cmdline

from dflash_forge.engines.launch.shell import (
    Command,
    Dialect,
    Script,
    Text,
    Word,
    as_environment,
    inherited,
    unclosed_quote,
    unreadable,
)

_LINE = re.compile(r"(?:\^\n|.)+")
_WORD = re.compile(r'\d?[<>]+(?:&\d)?|(?:\\"|"(?:\\"(?!\s|$)|[^"\n])*"|\^.|[^\s"^&|<>])+|[&|]+')
_SET = re.compile(r'(?i)(.*?)\bset +(/\w +)?("?)(\w+)=(.*)')
_VARIABLE = re.compile(r"(%%|%~\w*\d|%[\d*]|%\w[^%\s]*%|!\w+!)")


def _quote(value: str) -> str:
    if re.search(r"[&|<>^%!\n]", value):  # what these do depends on where the line is run
        raise unreadable(
            "is for cmd, which would act on a character of the new value",
            "Export to a folder whose path has none of & | < > ^ % and !.",
        )
    return f'"{list2cmdline([value + " "])[1:-2]}"' if '"' in value else list2cmdline([value])


CMD = Dialect("cmd", _quote, "^\n", is_windows=True)


def parse_batch(text: str, environment: Mapping[str, str], path: Path | None) -> Script:
    script = Script.continued(re.sub(r"(?m)^[A-Z]:\\[^>\n]*>", "", text), CMD)  # less its prompts
    variables = inherited({name.upper(): value for name, value in environment.items()})
    variables["~DP0"] = Text.typed(f"{path.absolute().parent}/") if path else None
    own, depth, folder, has_jumps = set[str](), 0, Path(), re.search(r"(?i)\bgoto\b", text)
    for line in _LINE.finditer(script.text):
        if re.match(r"(?i)\s*(@?rem\b|::|@?echo\b)", line[0]):
            continue
        if found := _SET.fullmatch(line[0].replace("^\n", "")):
            before, option, quote, name, value = found.groups()
            name, value = name.upper(), value.rpartition('"')[0] if quote else value
            is_sure = not (before.strip(" \t@") or option or depth or (has_jumps and name in own))
            variables[name] = _expanded(value, variables) if is_sure else None
            own.add(name)
        elif line[0].replace('\\"', "").count('"') % 2 and '\\" ' not in f"{line[0]} ":
            raise unclosed_quote(script.text, line.start() + line[0].rindex('"'))
        else:
            exported = as_environment(variables, own)
            for words in filter(None, _commands(line, variables, script)):
                if words[0].value.lower() in ("cd", "pushd"):
                    folder /= words[-1].value.replace("\\", "/")
                script.commands.append(Command(words, words[-1].end, exported, folder))
        depth += line[0].rstrip().endswith("(") - line[0].lstrip().startswith(")")
    return script


def _commands(
    line: re.Match[str], variables: Mapping[str, Text | None], script: Script
) -> Iterator[tuple[Word, ...]]:
    words, is_redirected = list[Word](), False
    for token in _WORD.finditer(line.string, *line.span()):
        if token[0][0] in "&|":
            yield tuple(words)
            words = []
        elif not is_redirected and not re.match(r"\d?[<>]", token[0]):
            whole = _expanded(token[0], variables)
            words += script.split(token, whole, list(map(_unquoted, _WORD.findall(whole.value))))
        is_redirected = token[0].endswith(("<", ">"))
    yield tuple(words)


def _unquoted(word: str) -> str:
    """As a Windows program splits its command line."""
    word = word if '"' in word else re.sub(r"\^(.)", r"\1", word)
    return re.sub(r'(\\*)"', lambda m: "\\" * (len(m[1]) // 2) + '"' * (len(m[1]) % 2), word)


def _expanded(value: str, variables: Mapping[str, Text | None]) -> Text:
    def meaning(typed: str) -> Text:
        if not (name := typed.strip("%!")):
            return Text.typed("%")
        return variables.get(name.upper()) or Text.unknown(f"${{{name}}}")

    return Text.filled(value, _VARIABLE, meaning)
