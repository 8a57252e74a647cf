"""What our tables cite in an engine's source, and which of it another release has changed.

hashes/NAME.json holds the hashes of the last release that a person reviewed.
"""

from __future__ import annotations

import ast
import difflib
import inspect
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from dflash_forge.engines.engine import Engine
from scripts.upkeep.cited_code import cited_code

HASHES = Path(__file__).with_name("hashes")
_SOURCE_FILE = re.compile(r"[\w/]+\.(py|cpp)\b")


def rows_citations(engine: Engine) -> dict[str, list[str]]:
    """By the row's id, each as "FILE::name"."""
    return {
        row.id: [each if _names_a_file(each) else f"{row.source}::{each}" for each in row.cites]
        for row in engine.known_faults
    }


def _names_a_file(cite: str) -> bool:
    """C++ has the same two colons in its names."""
    return "::" in cite and bool(_SOURCE_FILE.fullmatch(cite.partition("::")[0]))


def rules_citations(engine: Engine) -> dict[str, list[str]]:
    """The rules that are no rows name only files, so they cite those whole."""
    nodes = ast.walk(ast.parse(inspect.getsource(engine.code)))
    texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
    texts = [text for text in texts if not text.startswith(engine.title)]  # "llama.cpp" is no file
    files = {
        Path(inspect.getfile(engine.code)).name: texts,
        **{f"[fields.{name}]": [table["source"]] for name, table in engine.fields.items()},
        **({"[classes]": [engine.classes.capture_source]} if engine.classes else {}),
    }
    return {
        rule: sorted({f"{found[0]}::" for text in named if (found := _SOURCE_FILE.match(text))})
        for rule, named in files.items()
    }


def all_citations(engine: Engine) -> list[str]:
    groups = (*rows_citations(engine).values(), *rules_citations(engine).values())
    return sorted({citation for group in groups for citation in group})


@dataclass(frozen=True)
class Record:
    """The hashes of cited code in one release. What is not there has none."""

    release: str
    hashes: Mapping[str, str]

    @classmethod
    def of(cls, release: str, root: Path, citations: Iterable[str]) -> Record:
        found = {citation: cited_code(root, citation) for citation in citations}
        return cls(release, {citation: code.hash for citation, code in found.items() if code})

    @classmethod
    def read(cls, engine: Engine) -> Record:
        return cls(**json.loads(_path(engine).read_bytes()))

    def write(self, engine: Engine) -> None:
        _path(engine).write_text(json.dumps(vars(self), indent=1) + "\n")

    def changes(self, later: Record, citers: Mapping[str, list[str]]) -> dict[str, dict[str, str]]:
        """Each row or rule whose cited code is not the same in `later`, with what became of it."""
        fates = {
            citer: {each: fate for each in citations if (fate := self._fate(each, later))}
            for citer, citations in citers.items()
        }
        return {citer: found for citer, found in fates.items() if found}

    def _fate(self, citation: str, later: Record) -> str | None:
        if citation not in later.hashes:
            return "vanished"
        if citation not in self.hashes:
            return "not recorded"
        return "changed" if self.hashes[citation] != later.hashes[citation] else None


def _path(engine: Engine) -> Path:
    return HASHES / f"{engine.name}.json"


def diff(citation: str, old: Path, new: Path) -> str:
    codes = (cited_code(root, citation) for root in (old, new))
    before, after = (code.text.splitlines() if code else [] for code in codes)
    lines = difflib.unified_diff(before, after, citation, citation, lineterm="")
    return "".join(f"{line}\n" for line in lines)
