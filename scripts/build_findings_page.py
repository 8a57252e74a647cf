"""Write docs/findings.md from the codes and the rules: python -m scripts.build_findings_page"""

from __future__ import annotations

import json
from inspect import getdoc
from pathlib import Path

from dflash_forge.rules.check import RULES

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "findings.md"
# Topic, then code, then its `severity` and `meaning`.
CODES = json.loads((ROOT / "dflash_forge" / "core" / "codes.json").read_bytes())
INTRODUCTION = """\
# Finding codes

Every finding has a code, a severity, a message and a fix. Codes are stable; the wording is not.
An `error` gives exit status 1, or 2 where the input could not be used at all. A config fault is
an error only where the weights or the target contradict it, or it stops the engine that was
named; see [severity](configs.md#severity).
"""
ON_RULES = """\
## Rules

A command runs every rule that its evidence allows. `validate --json` lists those under `checked`,
and the others under `unchecked_rules`, each with the evidence that it lacks. Ids are stable.

| Rule | Needs | Checks |
| --- | --- | --- |"""


def findings_page() -> str:
    lines = [INTRODUCTION]
    for title, codes in CODES.items():
        lines += [f"## {title}", "", "| Code | Severity | Meaning |", "| --- | --- | --- |"]
        lines += [
            f"| `{code}` | {entry['severity']} | {entry['meaning']} |"
            for code, entry in sorted(codes.items())
        ]
        lines.append("")
    lines.append(ON_RULES)
    for rule in RULES:
        needs = ", ".join(rule.lacks({})) or "nothing"
        lines.append(f"| {rule.id} | {needs} | {getdoc(rule.check)} |")
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    PAGE.write_text(findings_page(), encoding="utf-8")
