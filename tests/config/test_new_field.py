"""A new field is one entry, as docs/architecture.md says. This adds one to a copy."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import drafter_shapes, write_sparse, write_target

ROOT = Path(__file__).parents[2]
ENTRY = (
    '    gate = Field[float](NUMBER, "training", "it gates", off=1.0, nested=True, gguf="gate")\n'
)
SCRIPT = """
import json, dflash_forge as forge

def written(folder, **overrides):
    return forge.infer_config("d", "t", overrides=overrides, output=folder + "/").config

plain, gated = written("plain"), written("d", gate="0.5")
found = {"set": gated["dflash_config"]["gate"]}
found["diff"] = [[d.field, d.a, d.b, d.impact] for d in forge.diff("plain", "d").differences]
found["engine"] = forge.validate("d", engine="vllm").engines[0].effective["gate"].status
for engine, result in (("speculators", "out"), ("llama.cpp", "out/drafter.gguf")):
    forge.export("d", "out", engine=engine, force=True)
    found[engine] = [d.b for d in forge.diff("plain", result).differences if d.field == "gate"]
json.dump({**plain, "gate": "wide"}, open("bad.json", "w"))
found["type"] = [f.code for f in forge.validate("bad.json").findings if "gate" in f.message]
print(json.dumps(found))
"""


@pytest.mark.slow
def test_one_entry_reaches_set_diff_validate_and_every_dialect(tmp_path):
    for folder in ("dflash_forge", "schemas", "reference_configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    table = tmp_path / "dflash_forge/config/fields.py"
    table.write_text(table.read_text().replace("    bos_token_id =", ENTRY + "    bos_token_id ="))
    write_sparse(tmp_path / "d/model.safetensors", drafter_shapes())
    write_target(tmp_path / "t")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment)
    assert json.loads(printed) == {
        "set": 0.5,
        "diff": [["gate", 1.0, 0.5, "acceptance"]],
        "engine": "differs",
        "speculators": [0.5],
        "llama.cpp": [0.5],
        "type": ["config-value-invalid"],
    }
