"""The code that a citation names, and a hash of it that only a change of the code itself moves."""

from __future__ import annotations

import ast
import hashlib
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from scripts.upkeep.python_source import defined_name, flat

_CPP_TOKEN = re.compile(r"""//.*|/\*[\s\S]*?\*/|("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\w+|\S)""")


@dataclass(frozen=True)
class Code:
    text: str  # for a person to compare
    hash: str


def cited_code(root: Path, citation: str) -> Code | None:
    """For "FILE::name", or "FILE::" for all of a file. None if it is not there."""
    file, _, name = citation.partition("::")
    if not (root / file).is_file():
        return None
    text, essence = (_python if file.endswith(".py") else _cpp)(root / file, name)
    if name and not text:
        return None
    return Code(text, hashlib.sha256(ascii(essence).encode()).hexdigest()[:12])


def _python(path: Path, name: str) -> tuple[str, object]:
    nodes: list[ast.AST] = [_parsed(path)]
    for part in name.split(".") if name else ():
        inside = (node for holder in nodes for node in flat(getattr(holder, "body", [])))
        nodes = [node for node in inside if defined_name(node) == part]
    return "\n".join(map(ast.unparse, nodes)), _essence(nodes)


@cache
def _parsed(path: Path) -> ast.Module:
    """Without docstrings."""
    tree = ast.parse(path.read_bytes(), str(path))
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            node.body = [each for each in node.body if not _does_nothing(each)] or [ast.Pass()]
    return tree


def _does_nothing(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _essence(node: object) -> object:
    """Not `ast.dump`: each Python adds fields, and some leave empty strings in an f-string."""
    match node:
        case list():
            return [_essence(each) for each in node]
        case ast.Constant(value=value):
            return [value]
        case ast.JoinedStr(values=parts):
            return "f", [_essence(part) for part in parts if getattr(part, "value", None) != ""]
        case ast.AST():
            fields = {
                name: value for name, value in ast.iter_fields(node) if value not in ([], None)
            }
            return type(node).__name__, [(name, _essence(fields[name])) for name in sorted(fields)]
    return node


def _cpp(path: Path, name: str) -> tuple[str, object]:
    """A definition starts in the first column, and ends at the next brace that stands there."""
    text = path.read_text(encoding="utf-8")
    if name:
        head = rf"^(?=\w)[^\n(]*\b{re.escape(name)}\b[^;{{]*\{{$"
        text = "\n".join(re.findall(rf"{head}[\s\S]*?^\}}", text, re.M))
    return text, [token for token in _CPP_TOKEN.findall(text) if token]
