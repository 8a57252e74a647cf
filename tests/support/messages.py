"""Every sentence in the package, and the commands whose code can reach it."""

import ast
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import dflash_forge

PACKAGE = Path(dflash_forge.__file__).parent
HOLE = "\N{HORIZONTAL ELLIPSIS}"  # stands for a value that is formatted in


@dataclass(frozen=True)
class Message:
    module: str
    owner: str  # the function, class or constant that holds it
    text: str


@cache
def _modules():
    paths = {path.relative_to(PACKAGE.parent): path for path in PACKAGE.rglob("*.py")}
    return {
        ".".join(name.with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_bytes())
        for name, path in paths.items()
    }


@cache
def _definitions(module):
    found = {}
    for node in _modules().get(module, ast.Module([], [])).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                found |= {n.id: node for n in ast.walk(target) if isinstance(n, ast.Name)}
    return found


@cache
def _imports(module):
    nodes = (node for node in ast.walk(_modules()[module]) if isinstance(node, ast.ImportFrom))
    return {a.asname or a.name: (node.module, a.name) for node in nodes for a in node.names}


def _children(node):
    """Without annotations and docstrings, which neither run nor print."""
    for field, value in ast.iter_fields(node):
        if field not in ("annotation", "returns"):
            for child in value if isinstance(value, list) else [value]:
                is_docstring = isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant)
                if isinstance(child, ast.AST) and not is_docstring:
                    yield child


def _walk(node):
    yield node
    for child in _children(node):
        yield from _walk(child)


def _texts(node):
    if isinstance(node, ast.JoinedStr):
        yield "".join(p.value if isinstance(p, ast.Constant) else HOLE for p in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    else:
        for child in _children(node):
            yield from _texts(child)


def _messages_in(module, name):
    return {
        Message(module, name, text) for text in _texts(_definitions(module)[name]) if " " in text
    }


def _used_by(module, name):
    imports = _imports(module)
    for node in _walk(_definitions(module)[name]):
        if isinstance(node, ast.Name):
            yield imports.get(node.id, (module, node.id))
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in imports:
            yield ".".join(imports[node.value.id]), node.attr


@cache
def all_messages():
    names = ((module, name) for module in _modules() for name in _definitions(module))
    return frozenset().union(*(_messages_in(*each) for each in names))


@cache
def messages_of(command):
    """Those in every function, class and constant that the command refers to, however remotely."""
    seen, pending = set(), [(f"dflash_forge.cli.{command.replace('-', '_')}", "command")]
    while pending:
        module, name = pending.pop()
        if (module, name) not in seen and name in _definitions(module):
            seen.add((module, name))
            pending += _used_by(module, name)
    return frozenset().union(*(_messages_in(*each) for each in seen))
