"""A file as a stream of rows: JSON, JSON Lines, CSV, Parquet or text, gzipped or not."""

from __future__ import annotations

import csv
import gzip
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from io import StringIO, TextIOWrapper
from itertools import chain, islice
from typing import Any

from dflash_forge.core import files, jsontext, limits
from dflash_forge.core.findings import Finding, ForgeError, warning
from dflash_forge.measure.entry import PROMPT_KEYS, column_name, invalid

# Its place, as messages name it, and what parses it: a sample leaves most rows unparsed.
Row = tuple[str, Callable[[], Any]]

_SIGNATURES = {
    b"{\\rtf": "an RTF document",
    b"%PDF-": "a PDF document",
    b"PK\x03\x04": "a spreadsheet, a Word document or a zip archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
}
_WHOLE = 2**22  # characters; a shorter file is held at once, and may be JSON as people type it
_OPENING = 2**16  # characters in which a format shows itself
_COMMENTS = r"(?:(?://|#)[^\n]*\n\s*)*"
_JSON = re.compile(_COMMENTS + r'(?:\[\s*(?:["{\]#]|/[/*])|\{\s*["}])')
_PYTHON = re.compile(
    _COMMENTS + rf"""(?:\w+(?:: [\w\[\], ]+)? ?= ?[\[(]\s*{_COMMENTS}["'{{]|[\[{{][\s{{]*')"""
)
_YAML = re.compile(_COMMENTS + r"(?:---\n\s*)?(?:\w+:\s+- |- (?:prompt|messages|role|turns): ?)")
_JSON_LINE = re.compile(r'\s*\{.*\},?|".*",?|\[.*\]')
_PLAINLY_QUOTED = re.compile(r'"[^"\\]*",?')
_LIST_KEYS = ("prompts", "data", "requests", "logs")  # under which a document holds its rows
_LIST = re.compile(rf'\s*(?:\{{[^[{{]*"(?:{"|".join(_LIST_KEYS)})"\s*:\s*)?\[')
_LIST_END = re.compile(r"\]\s*(?:[,}]|\Z)")
_ITEM = re.compile(r"[^\s,]")
_NOT_UTF8 = re.compile("[\udc80-\udcff]+")  # as surrogateescape keeps such bytes
_TITLE_LINES = 10  # the most that may stand above a CSV header
_QUOTING = "Put each cell in double quotes, and write a quote inside it twice."


def rows(source: files.PathLike) -> Iterator[Any]:
    """The value of each row, in order. A bad one raises."""
    return (load() for _, load in RowFile(source))


class RowFile:
    """Read once from start to end, so it may be a pipe."""

    def __init__(self, source: files.PathLike) -> None:
        self.path = files.as_path(source)
        self.findings: list[Finding] = []

    def __iter__(self) -> Iterator[Row]:
        with ExitStack() as stack:
            stream: Any = stack.enter_context(files.open_binary(self.path))
            can_seek = stream.seekable()
            try:
                if stream.peek(2).startswith(b"\x1f\x8b"):
                    stream, can_seek = gzip.GzipFile(fileobj=stream), False
                start = stream.peek(8)[:8]
                for signature, name in _SIGNATURES.items():
                    if start.startswith(signature):
                        raise invalid(f"{self.path} is {name}.")
                if not start.startswith(b"PAR1\x15"):
                    text = TextIOWrapper(stream, json.detect_encoding(start), "surrogateescape")
                    yield from self._text(stack.enter_context(text))
                elif can_seek:
                    yield from self._parquet(stream)
                else:  # its index comes last
                    shutil.copyfileobj(
                        stream, copy := stack.enter_context(tempfile.TemporaryFile())
                    )
                    yield from self._parquet(copy)
            except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as failure:
                raise self._damaged(failure) from None

    def _damaged(self, failure: Exception) -> ForgeError:
        cause = str(failure).strip().partition("\n")[0].rstrip(".")
        return invalid(f"{self.path} is cut short or damaged: {cause}.", "Copy or save it again.")

    def _parquet(self, stream: Any) -> Iterator[Row]:
        import pyarrow
        import pyarrow.parquet

        def load(batch: Any, index: int) -> Any:
            row = {}
            for name, column in zip(batch.schema.names, batch.columns, strict=True):
                cell = column[index]
                if pyarrow.types.is_temporal(cell.type):  # Python has no nanoseconds
                    cell = cell.cast("string")
                row[name] = cell.as_py(maps_as_pydicts="strict")
            return _without_nulls(row)

        try:
            # With a buffer, a row group is read page by page, and not whole.
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            batches = table.iter_batches(batch_size=64, use_threads=False)
            found = (partial(load, batch, at) for batch in batches for at in range(len(batch)))
            yield from ((f"{self.path}, row {n},", row) for n, row in enumerate(found, 1))
        except (pyarrow.ArrowException, OSError) as failure:
            raise self._damaged(failure) from None

    def _text(self, stream: TextIOWrapper) -> Iterator[Row]:
        path, head = self.path, stream.read(_WHOLE)
        opening = head.lstrip()[:_OPENING]
        suffix = path.with_name(path.name.lower().removesuffix(".gz") or "_").suffix
        if problem := files.impostor(opening[:512].encode(errors="replace"), str(path)):
            raise problem
        if "\0" in opening:
            raise invalid(f"{path} is a binary file.")
        if opening.startswith("```") and suffix in (".csv", ".tsv", ".json", ".jsonl"):
            raise invalid(f"{path} is inside a Markdown code fence.", "Remove the two ``` lines.")
        lines = self._lines(head, stream)
        if suffix in (".csv", ".tsv"):
            return self._csv(lines)
        if suffix == ".py" or (_PYTHON.match(opening) and head.rstrip().endswith(tuple("])}"))):
            raise invalid(f"{path} is Python, not JSON.")
        if suffix in (".json", ".jsonl", ".ndjson") or _JSON.match(opening):
            if _is_json_lines(head):
                return self._each(lines, self._json_line, comments=("//", "#"))
            return self._json(head, stream)
        if suffix in (".yaml", ".yml") or _YAML.match(opening):
            raise invalid(f"{path} is YAML.")
        first = re.sub(r"\Asep=.\n", "", opening).partition("\n")[0]
        if (header := _csv_header(first)) and len(header[1]) > 1:
            return self._csv(lines)
        if _is_json_lines(head) and '\n{"' in head:  # a log that starts in the middle of a line
            return self._each(lines, self._json_line)
        # Strings as JSON Lines. Where nothing is escaped, reading them so changes no word.
        if all(map(_PLAINLY_QUOTED.fullmatch, filter(None, map(str.strip, StringIO(head))))):
            lines = (re.sub(r'^\s*"(.*)",?\s*$', r"\1", line) for line in lines)
        return self._each(lines, self._decoded)

    def _lines(self, head: str, stream: TextIOWrapper) -> Iterator[str]:
        read_line = partial(stream.readline, limits.ROW_CHARACTERS)
        for line in chain(StringIO(head + read_line()), iter(read_line, "")):
            if len(line) >= limits.ROW_CHARACTERS:
                most = limits.ROW_CHARACTERS
                raise files.past_limit(f"{self.path} has a line of more than {most:,} characters.")
            yield line

    def _each(
        self, lines: Iterable[str], load: Callable[[str, str], Any], comments: tuple[str, ...] = ()
    ) -> Iterator[Row]:
        name = str(self.path)
        for number, line in enumerate(map(str.strip, lines), 1):
            if line and not line.startswith(comments):
                place = f"{name}, line {number},"
                yield place, partial(load, line, place)

    def _decoded(self, text: str, place: str) -> str:
        """Excel saves CSV in its machine's code page, and the file does not say which that is."""
        if not (runs := _NOT_UTF8.findall(text)):
            return text
        # Western text has few such bytes in a row; Chinese, Russian and the like have many.
        decoded = text.encode(errors="surrogateescape").decode("cp1252", "replace")
        fix = 'save it as UTF-8 (in Excel, "CSV UTF-8").'
        if max(map(len, runs)) > 3 or "\ufffd" in decoded:
            message = f"{place} is not UTF-8, UTF-16 or Windows-1252 text."
            raise ForgeError("text-encoding", message, f"If it is the file you meant, {fix}")
        if not self.findings:
            signs = " ".join(islice((x for x in dict.fromkeys(decoded) if not x.isascii()), 8))
            message = f"{place} is not UTF-8. Windows-1252 was assumed, which gives: {signs}"
            self.findings.append(warning("text-encoding", message, f"If that is wrong, {fix}"))
        return decoded

    def _json_line(self, line: str, place: str) -> Any:
        return _parsed(self._decoded(line.removesuffix(","), place), place)

    def _json(self, head: str, stream: TextIOWrapper) -> Iterator[Row]:
        if len(head) == _WHOLE or re.search(r"\n\}\s*\{", head):
            return self._streamed_json(head, stream)
        whole = self._json_line(head.rstrip(), str(self.path))
        lists = [whole.get(key) for key in _LIST_KEYS] if isinstance(whole, dict) else [whole]
        items = next((found for found in lists if isinstance(found, list)), [whole])
        return loaded((f"{self.path}, item {n},", item) for n, item in enumerate(items, 1))

    def _streamed_json(self, text: str, stream: TextIOWrapper) -> Iterator[Row]:
        """The items of one list, or one object after another."""
        decode, name, number = json.JSONDecoder().raw_decode, str(self.path), 1
        at = opening.end() if (opening := _LIST.match(text)) else 0
        while True:
            place = f"{name}, item {number},"
            at = item.start() if (item := _ITEM.search(text, at)) else len(text)
            if opening and _LIST_END.match(text, at):
                return
            try:
                end = decode(text, at)[1]
            except (ValueError, RecursionError):  # perhaps it goes on
                more = stream.read(_WHOLE) if len(text) - at < limits.ROW_CHARACTERS else ""
                if not (more or item or opening):
                    return
                if not more:
                    message = f"{place} is cut short, too long or not valid JSON."
                    raise invalid(message, "Correct it, or save the file again.") from None
                text, at = text[at:] + more, 0
                jsontext.check_value_count(text, place)
            else:
                yield place, partial(self._json_line, text[at:end], place)
                at, number = end, number + 1

    def _csv(self, lines: Iterator[str]) -> Iterator[Row]:
        headers = enumerate(map(_csv_header, islice(lines, _TITLE_LINES)), 1)
        above, header = next(((n, header) for n, header in headers if header), (0, None))
        if header is None:
            message = f"{self.path} is CSV, and no header names a `prompt` column."
            fix = "Write `prompt` at the top of the column that holds the prompts."
            raise invalid(message, fix)
        delimiter, names = header
        if repeated := [key for key in PROMPT_KEYS if names.count(key) > 1]:
            raise invalid(f"{self.path} has several `{repeated[0]}` columns.", "Keep one.")
        if len(names) == 1:  # a comma is then part of the prompt
            delimiter = "\x1f"

        def load(cells: list[str] | csv.Error, place: str) -> dict[str, str]:
            if isinstance(cells, csv.Error):
                raise invalid(f"{place} is not valid CSV: {cells}.", _QUOTING)
            if any(cell.strip() for cell in cells[len(names) :]):
                raise invalid(
                    f"{place} has {len(cells)} cells under {len(names)} columns.", _QUOTING
                )
            named = zip(names, map(str.strip, cells), strict=False)
            return {name: self._decoded(cell, place) for name, cell in named if cell}

        field_limit = csv.field_size_limit(limits.ROW_CHARACTERS)
        try:
            for line in lines:
                place = f"{self.path}, line {above + 1},"
                reader = csv.reader(
                    chain([line], lines), delimiter=delimiter, skipinitialspace=True, strict=True
                )
                try:
                    cells: list[str] | csv.Error = next(reader)
                except csv.Error as failure:
                    if reader.line_num > 1:  # nothing tells where the next row starts
                        load(failure, place)
                    # Only Excel quotes the cells between tabs; others leave a quote as it is.
                    cells = line.split(delimiter) if delimiter in "\t\x1f" else failure
                above += reader.line_num
                if isinstance(cells, csv.Error) or any(map(str.strip, cells)):
                    yield place, partial(load, cells, place)
        finally:
            csv.field_size_limit(field_limit)


def loaded(values: Iterable[tuple[str, Any]]) -> Iterator[Row]:
    """Rows that are parsed already."""
    return ((place, partial(lambda same: same, value)) for place, value in values)


def _parsed(text: str, place: str) -> Any:
    jsontext.check_value_count(text, place)
    try:
        return json.loads(text)  # which takes the NaN that Python's loggers write
    except (ValueError, RecursionError):
        return jsontext.parse_json(text, place).value


def _is_json_lines(head: str) -> bool:
    lines = (line for line in map(str.rstrip, StringIO(head)) if line)
    first = list(islice((x for x in lines if not x.lstrip().startswith(("//", "#"))), 20))
    if len(first) > 1 and _JSON_LINE.fullmatch(first[0]):
        return True
    objects = sum(line[0] + line[-1] == "{}" for line in first)  # the first line may be a bad one
    return 1 < len(first) <= 2 * objects and not first[0].lstrip().startswith("[")


def _csv_header(line: str) -> tuple[str, list[str]] | None:
    """The delimiter and the column names, if the line names a prompt column."""
    for delimiter in ",;\t|":
        names = [column_name(name.strip().strip('"')) for name in line[:_OPENING].split(delimiter)]
        if any(key in names for key in PROMPT_KEYS):
            return delimiter, names
    return None


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object every key that any other in its column has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
