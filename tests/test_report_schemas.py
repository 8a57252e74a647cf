from dataclasses import dataclass, field
from pathlib import Path

import jsonschema
import pytest

from dflash_forge import Acceptance
from dflash_forge.commands.report import Report
from dflash_forge.core.typed_json import HIDDEN, INLINE, OPTIONAL, json_property
from scripts import build_report_schemas as build


def test_the_committed_schemas_are_current():
    built = build.report_schemas()
    assert len(built) > 8
    stale = [path.name for path, text in built.items() if path.read_text() != text]
    assert stale == [], "run python -m scripts.build_report_schemas"


@dataclass(frozen=True)
class Example(Report):
    output: Path | None  # None if nothing was written
    acceptance: Acceptance = field(metadata=INLINE)
    secret: str = field(metadata=HIDDEN)
    sizes: tuple[int, ...] | None = field(default=None, metadata=OPTIONAL)

    @json_property
    def _doubled(self) -> int:
        return 2 * self.acceptance.steps


def test_one_declaration_gives_a_key_and_its_schema():
    written = Example(Path("out"), Acceptance(1, (1,)), "hidden").to_json()
    assert written == {
        "output": "out",
        "steps": 1,
        "acceptance_length": 2.0,
        "acceptance_interval": [1.0, 2.0],
        "per_position": [1.0],
        "doubled": 2,
        "findings": [],
    }
    schema = build._schema(Example, "example")
    assert set(schema["required"]) == set(written)
    assert schema["properties"]["output"]["description"] == "null if nothing was written"
    jsonschema.validate(written | {"sizes": [1]}, schema)
    for wrong in ({"sizes": None}, {"doubled": "2"}, {"acceptance_interval": [1.0]}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(written | wrong, schema)
