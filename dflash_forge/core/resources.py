"""The data folders that ship with the package."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any


def data_folder(name: str) -> Path:
    """A wheel holds these inside the package; a checkout holds them beside it."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def bundled_records(kind: str) -> list[dict[str, Any]]:
    paths = sorted((data_folder("reference_configs") / kind).glob("*.json"))
    return [json.loads(path.read_bytes()) for path in paths]
