"""Every sentence in the package, and the commands whose code can reach it."""

import ast
import re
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


@cache
def _messages_in(module, name):
    return {
        Message(module, name, text) for text in _texts(_definitions(module)[name]) if " " in text
    }


@cache
def _uses(module, name):
    return tuple(_used_by(module, name))


def _used_by(module, name):
    imports, qualifiers = _imports(module), set()
    for node in _walk(_definitions(module)[name]):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in imports:
            qualifiers.add(node.value)
            yield ".".join(imports[node.value.id]), node.attr
        elif isinstance(node, ast.Name):
            yield imports.get(node.id, (module, node.id))
            if node.id in imports and node not in qualifiers:  # a module, handed on whole
                yield from _everything_in(".".join(imports[node.id]))
            if node.id == "import_module":  # of an engine's or a variant's folder
                folders = re.compile(rf"{module.rpartition('.')[0]}\.\w+")
                for other in _modules():
                    if (folder := folders.match(other)) and _is_package(folder[0]):
                        yield from _everything_in(other)


def _everything_in(module):
    return [(module, name) for name in _definitions(module)]


def _is_package(module):
    return PACKAGE.parent.joinpath(*module.split(".")).is_dir()


def built_commands():
    """Commands that are put together word by word, with a hole for each word that is not fixed."""
    for module, tree in _modules().items():
        for node in ast.walk(tree):
            match node:
                case ast.Call(ast.Name("forge_command"), [ast.Constant(), *_] as words) | (
                    ast.List([ast.Constant("dflash-forge"), *words])
                ):
                    fixed = (w.value if isinstance(w, ast.Constant) else HOLE for w in words)
                    yield Message(module, f"line {node.lineno}", " ".join(["dflash-forge", *fixed]))


@cache
def all_messages():
    """With the sentences in the engines' data files."""
    names = ((module, name) for module in _modules() for name in _definitions(module))
    stored = (
        Message(str(path), "", text)
        for path in PACKAGE.rglob("*.toml")
        for text in re.findall(r'"(.* .*)"$', path.read_text(), re.MULTILINE)
    )
    return frozenset(stored).union(*(_messages_in(*each) for each in names))


@cache
def messages_of(command):
    """Those in every function, class and constant that the command refers to, however remotely."""
    function = getattr(dflash_forge, command.replace("-", "_"))
    seen, pending = set(), [(function.__module__, function.__name__)]
    while pending:
        module, name = pending.pop()
        if (module, name) not in seen and name in _definitions(module):
            seen.add((module, name))
            pending += _uses(module, name)
    return frozenset().union(*(_messages_in(*each) for each in seen))
