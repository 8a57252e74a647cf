"""The watch on the code that our tables cite, on source trees made for the test."""

from dataclasses import replace

import pytest

from dflash_forge.engines.engine import all_engines, engine_named
from scripts import add_engine_release as script
from scripts.upkeep import citations
from scripts.upkeep.citations import Record, all_citations, diff, rows_citations, rules_citations
from scripts.upkeep.cited_code import cited_code
from tests.support.source_trees import tree

PYTHON = '''
LIMIT = 3
class Loader:
    """Loads."""
    @cached
    def load(self, name: str, *, strict=None):
        """Reads one file."""
        if name == "a b":  # why
            return read(f"{name!r:>{LIMIT}} is {strict}", 1)
        self.count += 1
    def other(self): return 1
'''
CPP = """
void model::load(int n);
void model::load_more() {
    other();
}
// Loads.
void model::load(
        int n) {
    if (n) {
        read("a // b", 1);  // why
    }
}
"""
CITED = {"a.py::Loader.load": PYTHON, "a.cpp::model::load": CPP}


def hash_of(folder, citation, text):
    return cited_code(tree(folder, {citation.partition("::")[0]: text}), citation).hash


@pytest.mark.parametrize(
    ("citation", "old", "new", "moves"),
    [
        *((each, "why", "because", False) for each in CITED),
        *((each, "Loads.", "Opens.", False) for each in CITED),
        *((each, ", 1)", ",\n  1)", False) for each in CITED),
        *((each, "other(", "another(", False) for each in CITED),
        *((each, ", 1)", ", 2)", True) for each in CITED),
        ("a.py::Loader.load", '"""Reads one file."""', "", False),
        ("a.py::Loader.load", '"a b"', "('a ' u'b')", False),
        ("a.py::Loader.load", '"a b"', '"a  b"', True),
        ("a.py::Loader.load", ", 1)", ", True)", True),
        ("a.py::Loader.load", "strict=None", "strict", True),
        ("a.py::Loader.load", "@cached", "", True),
        ("a.py::Loader.load", "self.count", "    self.count", True),
        ("a.py::Loader", "return 1", "return 2", True),
        ("a.py::LIMIT", "3", "4", True),
        ("a.py::", "Reads one", "Reads a", False),
        ("a.py::", "3", "4", True),
        ("a.cpp::model::load", "a // b", "a // c", True),
    ],
)
def test_a_hash_moves_only_with_the_cited_code(tmp_path, citation, old, new, moves):
    text = PYTHON if ".py" in citation else CPP
    assert old in text
    before = hash_of(tmp_path / "old", citation, text)
    assert (hash_of(tmp_path / "new", citation, text.replace(old, new)) != before) == moves


def test_a_hash_is_the_same_under_every_python(tmp_path):
    """Python 3.10, 3.11 and 3.14 gave this one."""
    assert hash_of(tmp_path, "a.py::", PYTHON) == "837a031df876"


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """z-lab's loader, with three made-up rows, and hashes of its own."""
    real = engine_named("z-lab")
    cites = {"kept": ["LIMIT"], "edited": ["Loader.load"], "gone": ["LIMIT", "b.py::find"]}
    row = replace(real.known_faults[0], source="a.py")
    made_up = replace(real, known_faults=[replace(row, id=k, cites=v) for k, v in cites.items()])
    monkeypatch.setattr(citations, "HASHES", tmp_path)
    monkeypatch.setattr(script, "engine_named", lambda _: made_up)
    return made_up


@pytest.fixture
def releases(tmp_path, engine):
    files = {each.removesuffix("::"): "" for each in all_citations(engine) if each.endswith("::")}
    files |= {"a.py": PYTHON, "b.py": "def find(): ..."}
    edits = {"a.py": PYTHON.replace(", 1)", ", 2)"), "b.py": "", "dflash/model.py": "X = 1"}
    return tree(tmp_path / "old", files), tree(tmp_path / "new", files | edits)


def review(version, folder):
    return script.main(["z-lab", version, "--source", str(folder), "--reviewed"])


def test_rows_and_rules_are_listed_with_what_became_of_their_code(engine, releases):
    old, new = (Record.of("1", each, all_citations(engine)) for each in releases)
    rows, rules = rows_citations(engine), rules_citations(engine)
    assert old.changes(old, rows | rules) == {}
    assert old.changes(new, rows | rules) == {
        "edited": {"a.py::Loader.load": "changed"},
        "gone": {"b.py::find": "vanished"},
        "[fields.model]": {"dflash/model.py::": "changed"},
    }
    assert new.changes(old, rows)["gone"] == {"b.py::find": "not recorded"}
    assert rules["zlab.py"] == ["dflash/benchmark.py::"]
    edits = [line for line in diff("a.py::Loader.load", *releases).splitlines() if "read(" in line]
    assert [(line[0], line[-2]) for line in edits] == [("-", "1"), ("+", "2")]


def test_looking_at_a_release_does_not_record_it(engine, releases, monkeypatch):
    monkeypatch.setattr(script, "config_code_agrees", lambda *_: True)
    monkeypatch.setattr(script.install, "unpacked", lambda *_: releases[0])
    monkeypatch.setattr(script, "DIFFS", releases[0].parent)
    assert review(engine.version, releases[0]) == 0
    recorded = Record.read(engine)
    assert script.main(["z-lab", "9", "--source", str(releases[0])]) == 0
    assert script.main(["z-lab", "9", "--source", str(releases[1])]) == 1
    assert Record.read(engine) == recorded
    assert "-def find" in next(releases[0].parent.glob("*.diff")).read_text()
    monkeypatch.setattr(script, "config_code_agrees", lambda *_: False)
    assert script.main(["z-lab", "9", "--source", str(releases[0])]) == 1


def test_a_review_is_refused_unless_the_table_fits_the_source(engine, releases, tmp_path):
    old, new = releases
    with pytest.raises(SystemExit, match="Give a number"):
        review("main", old)
    with pytest.raises(SystemExit, match="set its version"):
        review("9", old)
    with pytest.raises(SystemExit, match=r"has no b\.py::find"):
        review(engine.version, new)
    with pytest.raises(SystemExit, match="none of the code"):
        review(engine.version, tmp_path / "nowhere")
    tree(old, {"dflash-9.dist-info/METADATA": "Name: dflash\nVersion: 9\n"})
    with pytest.raises(SystemExit, match="holds dflash 9"):
        review(engine.version, old)
    assert not list(tmp_path.glob("*.json"))


@pytest.mark.parametrize("real", all_engines(), ids=lambda each: each.name)
def test_every_row_cites_code_that_was_recorded_for_the_newest_release(real):
    assert [row for row, cited in rows_citations(real).items() if not cited] == []
    record, newest = Record.read(real), real.releases[-1]
    cure = f"Review, then run: python -m scripts.add_engine_release {real.name} {newest} --reviewed"
    assert record.release == real.version == newest, cure
    assert sorted(record.hashes) == all_citations(real), cure
