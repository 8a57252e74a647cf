"""The code, the registry of finding codes and the manual agree."""

import ast
import re
from collections import Counter

from scripts.build_findings_page import CODES, PAGE, ROOT, findings_page

MAKERS = ("error", "warning", "info", "Finding", "ForgeError", "EngineIssue")
REGISTERED = Counter(code for codes in CODES.values() for code in codes)
NODES = [
    node
    for path in (ROOT / "dflash_forge").rglob("*.py")
    for node in ast.walk(ast.parse(path.read_text()))
]
IN_ENGINE_FILES = {
    code
    for path in (ROOT / "dflash_forge").rglob("*.toml")
    for code in re.findall(r'\b(?:code|required) = "([^"]+)"', path.read_text())
}


def literals(node):
    match node:
        case ast.Constant(str(text)):
            return {text}
        case ast.IfExp(body=first, orelse=second):
            return literals(first) | literals(second)
    return set()


def codes_made(node):
    match node:
        case ast.keyword("code", value):
            return literals(value)
        case ast.Call(ast.Name(name), [value, *_]) if name in MAKERS:
            return literals(value)
    return set()


def test_codes_are_found_by_position_by_keyword_and_in_a_choice():
    source = "error('a', m, f); engine.stop(code='b' if x else 'c')"
    assert set().union(*map(codes_made, ast.walk(ast.parse(source)))) == {"a", "b", "c"}


def test_every_code_in_the_source_is_registered_once():
    assert IN_ENGINE_FILES.union(*map(codes_made, NODES)) - REGISTERED.keys() == set()
    assert [code for code, count in REGISTERED.items() if count > 1] == []


def test_every_registered_code_is_in_the_source():
    assert REGISTERED.keys() - IN_ENGINE_FILES.union(*map(literals, NODES)) == set()


def test_nothing_branches_on_a_part_of_a_code():
    partial = [
        ast.unparse(node)
        for node in NODES
        if isinstance(node, ast.Attribute)
        and node.attr in ("startswith", "endswith")
        and ast.unparse(node.value).endswith("code")
    ]
    assert partial == []


def test_the_manual_lists_the_registry():
    assert PAGE.read_text() == findings_page(), "run python -m scripts.build_findings_page"
