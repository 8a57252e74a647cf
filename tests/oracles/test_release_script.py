"""scripts/add_engine_release.py on real releases."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from dflash_forge.engines.engine import all_engines, engine_named
from scripts.add_engine_release import REPOSITORY, Source
from scripts.upkeep.citations import Record, rows_citations
from tests.oracles.install import release, unpacked

pytestmark = pytest.mark.oracle


def test_the_mending_of_float16_in_vllm_puts_its_row_on_the_list():
    vllm = engine_named("vllm")
    old, new = (Source.open(vllm, version).record() for version in ("0.35.0", "0.36.0"))
    listed = old.changes(new, rows_citations(vllm))
    assert "changed" in listed["vllm/float16-overflow"].values()  # not only its new function
    assert len(listed) < len(vllm.known_faults) / 2


@pytest.mark.parametrize("name", [e.name for e in all_engines() if e.name != "llama.cpp"])
def test_the_recorded_hashes_are_those_of_the_wheel(name):
    engine = engine_named(name)
    assert Source.open(engine, engine.version).record() == Record.read(engine)


def test_a_release_that_reads_a_config_otherwise_is_caught_by_running_it(tmp_path):
    version = engine_named("lmdeploy").version
    folder = shutil.copytree(unpacked("lmdeploy", version), tmp_path / "release")
    parser = folder / "lmdeploy/pytorch/spec_decode/dflash_utils.py"
    parser.write_text(parser.read_text().replace("mask_token_id", "mask_id"))
    command = ["-m", "scripts.add_engine_release", "lmdeploy", version, "--source", folder]
    run = subprocess.run([sys.executable, *command], cwd=REPOSITORY, capture_output=True, text=True)
    assert run.returncode == 1
    assert "test_configs[lmdeploy-dflash-as trained]" in run.stdout
    assert "[fields.parser]" in run.stdout


def test_the_class_list_is_vllms_own_registry():
    from vllm.model_executor.models import registry

    classes = engine_named("vllm").classes
    known = {
        *classes.drafters,
        *(n for n, row in classes.lists["targets"].items() if row[-1] != "."),
    }
    assert known <= set(registry.ModelRegistry.get_supported_archs())
    assert known >= {*registry._TEXT_GENERATION_MODELS, *registry._MULTIMODAL_MODELS}


SGLANG_CLASSES = """
import json, sys
from tests.oracles.in_release import HOME, Sglang
sys.path += [str(HOME / "engines"), str(HOME / "libraries")]
Sglang()
from sglang.srt.models.registry import ModelRegistry
asks = ("set_dflash_layers_to_capture", "set_dspark_layers_to_capture")
print(json.dumps({n: [hasattr(c, a) for a in asks] for n, c in ModelRegistry.models.items()}))
"""


def test_the_class_list_holds_all_that_sglangs_registry_can_import(tmp_path):
    sglang = engine_named("sglang")
    paths = os.pathsep.join(map(str, [REPOSITORY, *release("sglang", sglang.version)]))
    variables = {"PATH": os.environ["PATH"], "PYTHONPATH": paths, "HOME": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", SGLANG_CLASSES], env=variables)
    theirs = json.loads(output.splitlines()[-1])
    assert len(theirs) > 200
    for name in theirs.keys() - set(sglang.classes.drafters):
        mark = sglang.classes.target_marks([name])[sglang.version]
        by_dflash, by_dspark = theirs[name]
        assert mark in ("Ho" if by_dflash else "So" if by_dspark else "o"), name
