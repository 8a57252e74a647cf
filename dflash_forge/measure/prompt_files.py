"""Prompts and conversations as users give them: in a list, or in JSON, JSON Lines, CSV or text."""

from __future__ import annotations

import csv
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any

from dflash_forge.core import files, jsontext, limits
from dflash_forge.core.findings import ForgeError
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS, Prompt, Traffic, WrittenReply

FORMATS = (
    "Use plain text with one prompt a line, CSV with a `prompt` column, or JSON or JSON Lines of "
    "strings or of objects with `prompt`, `messages` or `turns`."
)
_CONVERSATIONS = (
    "Use a JSON list or JSON Lines of objects with `messages`, each ending in the assistant's "
    "reply. For prompts alone, use --prompts."
)
Prompts = files.PathLike | Sequence[str | Mapping[str, Any]]
Conversations = files.PathLike | Sequence[Mapping[str, Any]]
Entry = tuple[str, Any]  # its place, as messages name it, and its value
_SIGNATURES = {
    b"{\\rtf": "an RTF document",
    b"%PDF-": "a PDF document",
    b"PK\x03\x04": "a spreadsheet, a Word document or a zip archive",
    b"PAR1\x15": "a Parquet file",
    b"\x1f\x8b": "a gzip archive",
}
_OPENING = 2**16  # characters in which a format shows itself
_COMMENTS = r"(?:(?://|#)[^\n]*\n\s*)*"
_JSON = re.compile(_COMMENTS + r'(?:\[\s*(?:["{\]#]|/[/*])|\{\s*["}])')
_PYTHON = re.compile(
    _COMMENTS + rf"""(?:\w+(?:: [\w\[\], ]+)? ?= ?[\[(]\s*{_COMMENTS}["'{{]|[\[{{][\s{{]*')"""
)
_YAML = re.compile(_COMMENTS + r"(?:---\n\s*)?(?:\w+:\s+- |- (?:prompt|messages|role|turns): ?)")
_PLAINLY_QUOTED = re.compile(r'"[^"\\]*",?')
_PROMPT_COLUMNS = ("prompt", "prompts", "question")
_TITLE_LINES = 10  # the most that may stand above a CSV header


def read_prompts(
    given: Prompts | None, limit: int | None = None, seed: int = 0, by: str | None = None
) -> Traffic:
    """The built-in ones if none are given."""
    if given is None:
        return Traffic(BUILT_IN_PROMPTS)
    return Traffic(tuple(_prompt(row, place) for place, row in _given_entries(given, "prompts")))


def read_conversations(
    given: Conversations, limit: int | None = None, seed: int = 0, by: str | None = None
) -> Traffic:
    """Prompts that hold their replies, such as a server's logs."""
    return Traffic(tuple(_conversation(row, place) for place, row in _given_entries(given, "text")))


def rows(source: files.PathLike) -> Iterator[Any]:
    """The value of each row of a file, in order."""
    return (value for _, value in _file_entries(source))


def _given_entries(given: Prompts, argument: str) -> list[Entry]:
    if isinstance(given, str | os.PathLike):
        return _file_entries(given)
    code = f"{argument}-invalid"
    if isinstance(given, Mapping) or not isinstance(given, Iterable):
        raise ForgeError(code, f"{argument}= is neither a path nor a list.", "Give a list.")
    if not (entries := [(f"{argument}[{n}]", entry) for n, entry in enumerate(given)]):
        raise ForgeError(code, f"The list given as {argument}= is empty.", "Give some text.")
    return entries


def _prompt(entry: Any, place: str) -> Prompt:
    match entry:
        # MT-Bench's later turns follow replies that the file does not hold.
        case str(text) | {"prompt": str(text)} | {"turns": [str(text), *_]}:
            turns = [{"role": "user", "content": text}]
        case {"messages": [*messages]} | {"prompt": [*messages]} | [*messages]:
            turns = [_message(message, place) for message in messages]
        case _:
            raise invalid(f"{place} is not a prompt.")
    # Chat data sets end with the reference answer, which the target is to write itself.
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    if not any(turn["content"].strip() for turn in turns):
        raise invalid(f"{place} is an empty prompt.", "Remove it.")
    if isinstance(entry, Mapping) and entry.get("system"):
        system = _message({"role": "system", "content": entry["system"]}, place)
        if turns[0]["role"] != "system":
            turns.insert(0, system)
        elif turns[0] != system:
            raise invalid(f"{place} has a `system` key and another system message.", "Keep one.")
    text = "".join(turn["content"] for turn in turns)
    if len(text) > limits.PROMPT_CHARACTERS:
        raise ForgeError(
            "limit-exceeded",
            f"{place} is longer than {limits.PROMPT_CHARACTERS:,} characters.",
            "Shorten it.",
        )
    if re.search("[\ud800-\udfff]", text):
        raise invalid(f"{place} holds half of a \\u surrogate pair.", "Remove it.")
    return Prompt(tuple(turns))


def _message(message: Any, place: str) -> dict[str, str]:
    match message:
        case {"role": str(role), "content": str(content)}:
            return {"role": role, "content": content}
        case {"role": str(role), "content": [{"type": "text", "text": str(content)}]}:
            return {"role": role, "content": content}
    raise invalid(
        f"{place} has a message without a `role` and a text `content`.",
        'Write each message as {"role": "user", "content": "..."}.',
    )


def _conversation(entry: Any, place: str) -> Prompt:
    match entry:
        case {"messages": [*turns]} if entry.get("tools") or any(
            isinstance(turn, Mapping) and turn.get("tool_calls") for turn in turns
        ):
            raise ForgeError(
                "text-invalid",
                f"{place} uses tools, whose definitions and calls are not rendered here, "
                "so its tokens would not be those that the target saw.",
                "Keep the conversations without tools.",
            )
        case {"messages": [*turns, {"role": "assistant"} as last]} if turns:
            content = last.get("content") or ""  # null where the reply ended while reasoning
            text = _message({**last, "content": content}, place)["content"]
            thought = last.get("reasoning_content") or last.get("reasoning")
            reasoning = thought if isinstance(thought, str) else ""
            if not (text or reasoning):
                raise ForgeError("text-invalid", f"{place} has a reply without text.", "Remove it.")
            prompt = _prompt({**entry, "messages": turns}, place)
            return replace(prompt, reply=WrittenReply(text, reasoning))
    message = f"{place} is not a conversation that ends in the assistant's reply."
    raise ForgeError("text-invalid", message, _CONVERSATIONS)


def _file_entries(source: files.PathLike) -> list[Entry]:
    path = files.as_path(source)
    start = b""
    if os.path.isfile(path):  # noqa: PTH113  a pipe can be read only once
        with files.open_binary(path) as stream:
            start = stream.read(8)
    for signature, name in _SIGNATURES.items():
        if start.startswith(signature):
            raise invalid(f"{path} is {name}.")
    text = files.read_text(path, limits.PROMPT_FILE_BYTES)
    if "\0" in text:
        raise invalid(f"{path} is a binary file.")
    if not (entries := _entries(text, path)):
        raise invalid(f"{path} holds no prompt.")
    return entries


def _entries(text: str, path: Path) -> list[Entry]:
    suffix, opening = path.suffix.lower(), text.lstrip()[:_OPENING]
    if opening.startswith("```") and suffix in (".csv", ".tsv", ".json", ".jsonl"):
        raise invalid(f"{path} is inside a Markdown code fence.", "Remove the two ``` lines.")
    if suffix in (".csv", ".tsv"):
        return _csv_entries(text, path)
    if suffix == ".py" or (_PYTHON.match(opening) and text.rstrip().endswith(tuple("])}"))):
        raise invalid(f"{path} is Python, not JSON.")
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON.match(opening):
        return _json_entries(text, path)
    if suffix in (".yaml", ".yml") or _YAML.match(opening):
        raise invalid(f"{path} is YAML.")
    if (header := _csv_header(opening.partition("\n")[0])) and len(header[1]) > 1:
        return _csv_entries(text, path)
    lines = _limited(_lines(text, path), path)
    # Strings as JSON Lines. Where nothing is escaped, reading them so changes no word.
    if all(_PLAINLY_QUOTED.fullmatch(line) for _, line in lines):
        return [(place, line.removesuffix(",")[1:-1]) for place, line in lines]
    return lines


def _lines(text: str, path: Path) -> Iterator[Entry]:
    number, counted = 1, 0
    for line in re.finditer(r"\S[^\n]*", text):
        number, counted = number + text.count("\n", counted, line.start()), line.start()
        yield f"{path}, line {number},", line[0].rstrip()


def _limited(entries: Iterable[Entry], path: Path) -> list[Entry]:
    taken = list(islice(entries, limits.PROMPTS + 1))
    if len(taken) > limits.PROMPTS:
        raise ForgeError(
            "limit-exceeded",
            f"{path} holds more than {limits.PROMPTS:,} prompts.",
            "Use a sample of them; a few dozen are enough.",
        )
    return taken


def _json_entries(text: str, path: Path) -> list[Entry]:
    def without_comments(lines: Iterable[Entry]) -> list[Entry]:
        return [(place, line) for place, line in lines if not line.startswith(("//", "#"))]

    first = without_comments(islice(_lines(text, path), 1000))[:2]
    if first and re.fullmatch(r'(\{.*\}|".*"),?', first[0][1]):
        entries = [
            (place, jsontext.parse_json(line.removesuffix(","), place).value)
            for place, line in without_comments(_limited(_lines(text, path), path))
        ]
    else:
        entries = [(str(path), jsontext.parse_json(text, str(path)).value)]
    match entries:
        case [(_, list(items) | {"prompts": list(items)})]:
            return _limited(((f"{path}, item {n},", item) for n, item in enumerate(items, 1)), path)
    return entries


def _csv_header(line: str) -> tuple[str, list[str]] | None:
    """The delimiter and the column names, if the line names a prompt column."""
    for delimiter in ",;\t":
        names = [name.strip().strip('"').strip().lower() for name in line.split(delimiter)]
        if any(name in names for name in _PROMPT_COLUMNS):
            return delimiter, names
    return None


def _csv_entries(text: str, path: Path) -> list[Entry]:
    stream = StringIO(text)
    headers = ((n + 1, _csv_header(stream.readline(_OPENING))) for n in range(_TITLE_LINES))
    above, header = next(((n, header) for n, header in headers if header), (0, None))
    if header is None:
        message = f"{path} is CSV, and no header names a `prompt` column."
        raise invalid(message, "Write `prompt` at the top of the column that holds the prompts.")
    delimiter, names = header
    column = next(name for name in _PROMPT_COLUMNS if name in names)
    if names.count(column) > 1:
        raise invalid(f"{path} has several `{column}` columns.", "Keep one.")
    # With one column, a comma is part of the prompt.
    reader = csv.reader(stream, delimiter=delimiter if len(names) > 1 else "\x1f", strict=True)
    rows = ((f"{path}, line {above + reader.line_num},", row) for row in filter(any, reader))
    quoting = "Put each cell in double quotes, and write a quote inside it twice."
    field_limit = csv.field_size_limit(limits.PROMPT_FILE_BYTES)
    try:
        taken = _limited(rows, path)
    except csv.Error as failure:
        message = f"{path}, line {above + reader.line_num}, is not valid CSV: {failure}."
        raise invalid(message, quoting) from None
    finally:
        csv.field_size_limit(field_limit)
    entries = []
    for place, row in taken:
        if any(cell.strip() for cell in row[len(names) :]):
            raise invalid(f"{place} has {len(row)} cells under {len(names)} columns.", quoting)
        cells = dict(zip(names, map(str.strip, row), strict=False))
        if any(cells.values()):
            entries.append(
                (place, {"prompt": cells.get(column, ""), "system": cells.get("system")})
            )
    return entries


def invalid(message: str, fix: str = FORMATS) -> ForgeError:
    return ForgeError("prompts-invalid", message, fix)
