"""A file as a stream of rows: JSON, JSON Lines, a log, CSV, Parquet or text, gzipped or not."""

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
from copy import copy
from functools import partial
from io import StringIO, TextIOWrapper
from itertools import chain, islice
from typing import Any

from dflash_forge.core import files, jsontext, limits
from dflash_forge.core.findings import Finding, ForgeError, warning
from dflash_forge.measure.entry import PROMPT_KEYS
from dflash_forge.measure.messages import invalid, key_name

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
_LOG_LINE = re.compile(  # it starts with a level or a time, or has a chat request after its start
    r"(\(.*?\) )?\[?((INFO|DEBUG|WARNING)\b|(\d{4}-|\w{3} +)[\d-]+[ T]\d\d:\d\d:|\d{10}.*\{)"
    r'|[^{]+\{.*"messages": ?\[\{'
)
_LOGGED_REQUEST = re.compile(r'"(?:messages|conversations|prompt|question|input)\\?": ?')
_JSON_LINE = re.compile(r'\{.*\},?|".*",?|\[.*\]')
_LIST_KEYS = ("prompts", "data", "requests", "logs")  # under which a document holds its rows
_LIST = re.compile(rf'\s*(?:\{{[^[{{]*"(?:{"|".join(_LIST_KEYS)})"\s*:\s*)?\[')
_LIST_END = re.compile(r"\]\s*(?:[,}]|\Z)")
_ITEM = re.compile(r"[^\s,]")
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
            file = stack.enter_context(files.open_binary(self.path))
            stream: Any = file
            try:
                if stream.peek(2).startswith(b"\x1f\x8b"):
                    stream = gzip.GzipFile(fileobj=file)
                start = stream.peek(8)[:8]
                for signature, name in _SIGNATURES.items():
                    if start.startswith(signature):
                        raise invalid(f"{self.path} is {name}.")
                if not start.startswith(b"PAR1\x15"):
                    text = TextIOWrapper(stream, json.detect_encoding(start), "surrogateescape")
                    yield from self._text(stack.enter_context(text))
                    return
                if stream is not file or not file.seekable():  # Parquet's index comes last
                    file = stack.enter_context(tempfile.TemporaryFile())
                    shutil.copyfileobj(stream, file)
                yield from self._parquet(file)
            except (EOFError, OSError, UnicodeError, zlib.error) as failure:
                cause = str(failure).strip().partition("\n")[0].rstrip(".")
                message = f"{self.path} is cut short or damaged: {cause}."
                raise invalid(message, "Copy or save it again.") from None

    def _parquet(self, file: Any) -> Iterator[Row]:
        import pyarrow.parquet

        def load(batch: Any, at: int) -> Any:
            is_time = pyarrow.types.is_temporal  # read as text, since Python has no nanoseconds
            cells = (x[at].cast("string") if is_time(x.type) else x[at] for x in batch.columns)
            values = (cell.as_py(maps_as_pydicts="strict") for cell in cells)
            return _without_nulls(dict(zip(batch.schema.names, values, strict=True)))

        try:
            # With a buffer, a row group is read page by page, and not whole.
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            batches = table.iter_batches(batch_size=64, use_threads=False)
            found = (partial(load, batch, at) for batch in batches for at in range(len(batch)))
            yield from ((f"{self.path}, row {n},", row) for n, row in enumerate(found, 1))
        except pyarrow.ArrowException as failure:
            raise OSError(failure) from None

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
        lines, first = self._lines(head, stream), re.sub(r"\Asep=.\n", "", opening).split("\n")[0]
        shown = list(islice(filter(None, map(str.strip, StringIO(head))), 1000))
        is_json, names = _JSON.match(opening), _csv_header(first)[1]
        # "Rest your mind, body, and soul" is no header.
        is_header = names[1:] and (", " not in first or {*names} & {"prompt", "question"})
        if suffix in (".csv", ".tsv") or (is_header and not is_json):
            return self._csv(lines)
        if suffix == ".py" or (_PYTHON.match(opening) and head.rstrip().endswith(tuple("])}"))):
            raise invalid(f"{path} is Python, not JSON.")
        if not is_json and _mostly(_LOG_LINE.match, shown):
            if not _LOGGED_REQUEST.search(head):
                raise invalid(f"{path} is a log, but not of requests in JSON.")
            requests = (x[x.find('{"') :] if _LOGGED_REQUEST.search(x) else "" for x in lines)
            return self._each(requests, self._json)
        is_lines = _mostly(re.compile(r'\{".*\}').fullmatch, shown) and len(shown) > 2
        if suffix in (".json", ".jsonl", ".ndjson") or is_json or is_lines:
            start, *others = [x for x in shown if not x.startswith(("//", "#"))] or [""]
            if others and (_JSON_LINE.fullmatch(start) or (is_lines and start[0] != "[")):
                return self._each(lines, self._json, "//", "#")
            is_whole = len(head) < _WHOLE and not re.search(r"\n\}\s*\{", head)
            return self._document(head) if is_whole else self._streamed(head, stream)
        if suffix in (".yaml", ".yml") or _YAML.match(opening):
            raise invalid(f"{path} is YAML.")
        # Strings as JSON Lines. Where nothing is escaped, reading them so changes no word.
        if all(re.fullmatch(r'"[^"\\]*",?', line) for line in shown):
            lines = (re.sub(r'^\s*"([^"\\]*)",?\s*$', r"\1", line) for line in lines)
        return self._each(lines, self._decoded)

    def _lines(self, head: str, stream: TextIOWrapper) -> Iterator[str]:
        read_line = partial(stream.readline, most := limits.ROW_CHARACTERS)
        for line in chain(StringIO(head + read_line()), iter(read_line, "")):
            if len(line) >= most:
                raise files.past_limit(f"{self.path} has a line of more than {most:,} characters.")
            yield line

    def _each(self, lines: Iterable[str], load: Callable[..., Any], *skipped: str) -> Iterator[Row]:
        for number, line in enumerate(map(str.strip, lines), 1):
            if line and not line.startswith(skipped):
                yield (place := f"{self.path}, line {number},"), partial(load, line, place)

    def _decoded(self, text: str, place: str) -> str:
        """Excel saves CSV in its machine's code page, and the file does not say which that is."""
        if not re.search("[\udc80-\udcff]", text):
            return text
        text = text.encode(errors="surrogateescape").decode("cp1252", "replace")
        fix = 'Save it as UTF-8 (in Excel, "CSV UTF-8").'
        if re.search("[^\0-\x7f]{4}|\ufffd", text):  # as Chinese or Russian would come out
            raise ForgeError("text-encoding", f"{place} is not UTF-8 or Windows-1252 text.", fix)
        assumed = warning("text-encoding", f"{place} is not UTF-8: Windows-1252 was assumed.", fix)
        self.findings[:] = self.findings or [assumed]
        return text

    def _json(self, text: str, place: str) -> Any:
        jsontext.check_value_count(text := self._decoded(text.removesuffix(","), place), place)
        try:
            return json.loads(text)  # which takes the NaN that Python's loggers write
        except (ValueError, RecursionError):
            return jsontext.parse_json(text, place).value

    def _document(self, text: str) -> Iterator[Row]:
        whole = self._json(text.rstrip(), str(self.path))
        keyed = whole if isinstance(whole, dict) else {}
        items = next((x for x in (whole, *map(keyed.get, _LIST_KEYS)) if type(x) is list), [whole])
        if keyed and all(type(x) is dict and "".join(x).isdecimal() for x in keyed.values()):
            # pandas saves each column by its rows' numbers.
            items = [{key: x.get(n) for key, x in keyed.items()} for n in keyed[min(keyed)]]
        return ((f"{self.path}, item {n},", partial(copy, x)) for n, x in enumerate(items, 1))

    def _streamed(self, text: str, stream: TextIOWrapper) -> Iterator[Row]:
        """The items of one list, or one object after another."""
        decode, number = json.JSONDecoder().raw_decode, 1
        at = opening.end() if (opening := _LIST.match(text)) else 0
        while True:
            place = f"{self.path}, item {number},"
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
                yield place, partial(self._json, text[at:end], place)
                at, number = end, number + 1

    def _csv(self, lines: Iterator[str]) -> Iterator[Row]:
        headers = enumerate(map(_csv_header, islice(lines, _TITLE_LINES)), 1)
        above, (delimiter, names) = next((x for x in headers if x[1][1]), (0, ("", [])))
        if not names:
            message = f"{self.path} is CSV, and no header names a `prompt` column."
            raise invalid(message, "Write `prompt` above the column that holds the prompts.")
        if repeated := [key for key in PROMPT_KEYS if names.count(key) > 1]:
            raise invalid(f"{self.path} has several `{repeated[0]}` columns.", "Keep one.")
        parse = partial(csv.reader, delimiter=delimiter, skipinitialspace=True, strict=True)

        def load(cells: list[str] | csv.Error, place: str) -> dict[str, str]:
            if isinstance(cells, csv.Error):
                raise invalid(f"{place} is not valid CSV: {cells}.", _QUOTING)
            if "".join(cells[len(names) :]).strip():
                raise invalid(f"{place} has {len(cells)} cells, not {len(names)}.", _QUOTING)
            # Only a quoted cell spans lines, and its spaces are meant.
            texts = (self._decoded(x if "\n" in x else x.strip(), place) for x in cells)
            return dict(zip(names, texts, strict=False))

        field_limit = csv.field_size_limit(limits.ROW_CHARACTERS)
        try:
            for line in lines:
                place, reader = f"{self.path}, line {above + 1},", parse(chain([line], lines))
                try:
                    cells: list[str] | csv.Error = next(reader)
                except csv.Error as failure:
                    if reader.line_num > 1:  # nothing tells where the next row starts
                        load(failure, place)
                    # Only Excel quotes the cells between tabs; others leave a quote as it is.
                    cells = line.rstrip().split(delimiter) if delimiter in "\t\x1f" else failure
                above += reader.line_num
                if isinstance(cells, csv.Error) or any(map(str.strip, cells)):
                    yield place, partial(load, cells, place)
        finally:
            csv.field_size_limit(field_limit)


def _mostly(matches: Callable[[str], Any], lines: list[str]) -> bool:
    return 2 * sum(map(bool, map(matches, lines))) >= len(lines)


def _csv_header(line: str) -> tuple[str, list[str]]:
    """The delimiter and the column names, of which there are none unless one is a prompt's."""
    for delimiter in ",;\t|":
        names = [key_name(name.strip().strip('"')) for name in line[:_OPENING].split(delimiter)]
        if any(key in names for key in PROMPT_KEYS):
            return delimiter if names[1:] else "\x1f", names  # a lone column may hold commas
    return "", []


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object every key that any other in its column has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
