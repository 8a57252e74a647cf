"""Write docs/engine-faults.md from the engines' tables: python -m scripts.build_faults_page"""

from __future__ import annotations

from pathlib import Path

from dflash_forge.engines.engine import Engine, all_engines
from dflash_forge.engines.faults import KnownFault

PAGE = Path(__file__).parents[1] / "docs" / "engine-faults.md"

_INTRODUCTION = """\
# Known faults by release

`validate`, `export` and `probe` read these tables; [engines](engines.md#known-faults) says how.
Each row is an entry in `dflash_forge/engines/catalog/NAME.toml`, whose format `common.toml` beside
it describes. `python -m scripts.build_faults_page` writes this page from them. Which drafter
classes a release has, and which targets it can tap, is in `NAME_classes.json`.

| Effect | Meaning |
|---|---|
| stops | the engine raises |
| ruins | it runs, and next to nothing is accepted |
| weakens | it runs, and fewer drafts may be accepted |
| risks | it fails in cases that the files cannot show |

A row marked "run" was shown by [a real server](engines.md#real-servers) of the last release that
has it. The other rows, and the first release of every row, were only read in the source.
"""


def _releases(engine: Engine, fault: KnownFault) -> str:
    faulty = [release for release in engine.releases if fault.is_in(release)]
    if not faulty:
        return f"before {fault.fixed}"
    if faulty[-1] == engine.version:
        return "all" if len(faulty) == len(engine.releases) else f"from {faulty[0]}"
    return " to ".join(dict.fromkeys([faulty[0], faulty[-1]]))


def faults_page() -> str:
    lines = [_INTRODUCTION]
    for engine in all_engines():
        lines += [
            f"## {engine.title}\n",
            "| Id | Releases | Effect | It | Known | Source |\n|---|---|---|---|---|---|",
        ]
        for fault in engine.known_faults:
            does = fault.does.replace("*", r"\*")
            known = "run" if fault.shown else "read"
            cells = (_releases(engine, fault), fault.effect, does, known)
            lines.append(f"| `{fault.id}` | {' | '.join(cells)} | `{fault.source}` |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(faults_page())
