"""Classes and methods of a Python package, found by parsing it. Nothing is imported."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path


@cache
def statements(root: Path, module: str) -> list[ast.stmt]:
    """A module's top level, with that of its `if` and `try` blocks."""
    path = root.joinpath(*module.split("."))
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    found = list(flat(ast.parse(path.read_bytes(), path).body)) if path.exists() else []
    for node in found:
        if isinstance(node, ast.ImportFrom) and node.level:
            parent = package.rsplit(".", node.level - 1)[0]
            node.module = ".".join(filter(None, (parent, node.module)))
    return found


def flat(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        if isinstance(node, ast.If | ast.Try):
            yield from flat(node.body + node.orelse)
        else:
            yield node


def defined_name(node: ast.AST) -> str | None:
    match node:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return node.name
    return None


@cache
def find_class(root: Path, module: str, name: str) -> Class | None:
    """What a module means by a name, through imports and aliases; on NVIDIA, if that matters."""
    nodes = statements(root, module)
    for node in sorted(nodes, key=lambda each: "nvidia" not in str(getattr(each, "module", ""))):
        match node:
            case ast.ClassDef() if node.name == name:
                return Class(root, module, node)
            case ast.Assign(value=ast.Name(id=original)) if defined_name(node) == name != original:
                return find_class(root, module, original)
            case ast.ImportFrom(module=str(origin)):
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        return find_class(root, origin, alias.name)
    return None


@dataclass(frozen=True)
class Class:
    root: Path
    module: str
    node: ast.ClassDef

    @property
    def name(self) -> str:
        return self.node.name

    def neighbour(self, expression: ast.expr) -> Class | None:
        """The class that an expression in this one's module names."""
        plain = expression.value if isinstance(expression, ast.Subscript) else expression
        found = find_class(self.root, self.module, ast.unparse(plain))
        return None if found == self else found

    @cached_property
    def lineage(self) -> list[Class]:
        """Itself and its ancestors in the package. A shared base comes after all of its heirs."""
        bases = filter(None, map(self.neighbour, self.node.bases))
        found = [self, *(ancestor for base in bases for ancestor in base.lineage)]
        return [*dict.fromkeys(reversed(found))][::-1]

    def members(self, name: str) -> Iterator[tuple[Class, ast.stmt]]:
        """The definitions of an attribute, each with its owner. The first is the one in force."""
        for owner in self.lineage:
            yield from ((owner, node) for node in owner.node.body if defined_name(node) == name)

    def has(self, name: str) -> bool:
        return any(self.members(name))

    def code_run_by(self, method: str) -> list[tuple[Class, ast.stmt]]:
        """A method, and the members that it reaches through `self`, `super()` or a base's name."""
        found = [*self.members(method)][:1]
        for owner, member in found:  # it grows
            for node in ast.walk(member):
                if not isinstance(node, ast.Attribute):
                    continue
                holder = ast.unparse(node.value)
                later = self.lineage[self.lineage.index(owner) + 1 :]
                if holder.startswith("super("):
                    options = [each for each in self.members(node.attr) if each[0] in later]
                else:
                    reached = self if holder == "self" else owner.neighbour(node.value)
                    options = [*reached.members(node.attr)] if reached in self.lineage else []
                found += [each for each in options[:1] if each not in found]
        return found

    def held(self, attribute: str) -> list[Class | None]:
        """The classes that its constructor may put into an attribute; None for one not known."""
        for owner, member in self.code_run_by("__init__"):
            values = [
                node.value
                for node in ast.walk(member)
                if isinstance(node, ast.Assign)
                and ast.unparse(node.targets[0]) == f"self.{attribute}"
                and not isinstance(node.value, ast.Constant)
            ]
            if values:
                return [*dict.fromkeys(self._built_by(owner, value) for value in values)]
        return []

    def _built_by(self, owner: Class, value: ast.expr | None) -> Class | None:
        match value:
            case ast.Call(func=ast.Attribute(value=ast.Name(id="self"), attr=name)):
                match next(self.members(name), None):
                    case definer, ast.FunctionDef(body=[ast.Return(value=returned)]):
                        return self._built_by(definer, returned)
                    case definer, ast.Assign(value=named) | ast.AnnAssign(
                        value=ast.Name() as named
                    ):
                        return definer.neighbour(named)
            case ast.Call(func=ast.Name(id=name) as named):
                return owner.neighbour(named) or self._passed_as(name)
        return None

    def _passed_as(self, parameter: str) -> Class | None:
        """The class that the constructors hand up to a base. The last heir has the say."""
        for owner, member in self.code_run_by("__init__"):
            if not isinstance(member, ast.FunctionDef):
                continue
            calls = [node for node in ast.walk(member) if isinstance(node, ast.Call)]
            calls = [call for call in calls if getattr(call.func, "attr", "") == "__init__"]
            if any(owner.neighbour(value) for call in calls for value in call.args):
                return None  # by position
            given = member.args
            options = [
                *((keyword.arg, keyword.value) for call in calls for keyword in call.keywords),
                *zip((each.arg for each in given.args[::-1]), given.defaults[::-1], strict=False),
                *zip((each.arg for each in given.kwonlyargs), given.kw_defaults, strict=True),
            ]
            for name, value in options:
                if name == parameter and value and ast.unparse(value) != parameter:
                    return owner.neighbour(value)
        return None
