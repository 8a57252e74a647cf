"""Raw configs under tests/fixtures: one invented drafter in each dialect, and targets it fits."""

from pathlib import Path

_HOME = Path(__file__).parents[1] / "fixtures"
DRAFTERS = {path.stem: path for path in sorted((_HOME / "drafters").glob("*.json"))}
TARGETS = {path.stem: path for path in sorted((_HOME / "targets").glob("*.json"))}
BLOCK_DRAFTERS = [name for name in DRAFTERS if name != "eagle3"]
