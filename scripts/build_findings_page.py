"""Write docs/findings.md from the registry of codes: python -m scripts.build_findings_page"""

from __future__ import annotations

from pathlib import Path

from dflash_forge.core.codes import code_groups

PAGE = Path(__file__).parents[1] / "docs" / "findings.md"
INTRODUCTION = """\
# Finding codes

Every finding has a code, a severity, a message and a fix. Codes are stable; the wording is not.
An `error` gives exit status 1, or 2 where the input could not be used at all. A config fault is
an error only where the weights or the target contradict it, or it stops the engine that was
named; see [validate](validate.md#severity).
"""


def findings_page() -> str:
    lines = [INTRODUCTION]
    for title, codes in code_groups().items():
        lines += [f"## {title}", "", "| Code | Severity | Meaning |", "| --- | --- | --- |"]
        lines += [
            f"| `{code}` | {entry['severity']} | {entry['meaning']} |"
            for code, entry in sorted(codes.items())
        ]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(findings_page(), encoding="utf-8")
