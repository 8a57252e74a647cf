"""The registry of finding codes: a JSON file for each topic. docs/findings.md is built from it."""

from __future__ import annotations

import json
from pathlib import Path


def code_groups() -> dict[str, dict[str, dict[str, str]]]:
    """Topic, then code, then its `severity` and `meaning`."""
    groups = (
        json.loads(path.read_bytes()) for path in sorted(Path(__file__).parent.glob("*.json"))
    )
    return {group["title"]: group["codes"] for group in groups}
