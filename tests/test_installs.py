"""The package as a stranger gets it, in empty environments. Run with `make installs`.

The git URL installs the last commit. Environments for a Python that is not on PATH are skipped.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.install, pytest.mark.model]

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples/smollm2-135m"
TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
OLDEST, NEWEST = "python3.10", "python3.13"


def lowest_versions(group):
    """A list in pyproject.toml, with each package pinned to the lowest version allowed."""
    listed = re.search(rf"^{group} = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.M | re.S)
    return [f"{n}=={v}" for n, v in re.findall(r'"([\w-]+)>=([\d.]+)', listed[1])]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    command = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT]
    subprocess.run(command, check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture
def install(tmp_path):
    def make(python, *requirements):
        if not shutil.which(python):
            pytest.skip(f"{python} is not on PATH")
        subprocess.run([python, "-m", "venv", tmp_path / "env"], check=True)
        scripts = tmp_path / "env/bin"
        subprocess.run(
            [scripts / "pip", "install", "-q", "--no-compile", *requirements], check=True
        )

        def forge(*arguments):
            command = [scripts / "dflash-forge", *arguments]
            done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
            assert "Traceback" not in done.stderr
            return done

        return forge

    yield make
    shutil.rmtree(tmp_path / "env", ignore_errors=True)


@pytest.mark.parametrize("way", ["oldest from a wheel", "newest from a git URL"])
def test_without_the_run_extra(install, wheel, qwen36_weights, tmp_path, way):
    if way.startswith("oldest"):
        forge = install(OLDEST, wheel, *lowest_versions("dependencies"))
    else:
        forge = install(NEWEST, f"git+{ROOT.as_uri()}")
    written = forge("infer-config", qwen36_weights, "--target", "Qwen/Qwen3.6-27B", "--json")
    assert json.loads(written.stdout)["config"]["dflash_config"]["mask_token_id"] == 248070
    export = ["export", EXAMPLE, "--target", TARGET, "--for"]
    for arguments in (
        ["--help"],
        ["inspect", TARGET],
        ["inspect", EXAMPLE, "--scan", "--tensors"],
        ["validate", qwen36_weights.parent, "--engine", "vllm"],
        ["diff", qwen36_weights.parent],
        [*export, "vllm", "-o", tmp_path / "vllm"],
        [*export, "llama.cpp", "-o", tmp_path / "gguf"],
    ):
        done = forge(*arguments)
        assert done.returncode == 0, done.stderr
    assert json.loads(forge("inspect", "--json").stdout)["findings"][0]["code"] == "usage"
    refused = forge("smoke", EXAMPLE, "--target", TARGET)
    assert refused.returncode == 2
    assert "pip install" in refused.stderr


@pytest.mark.parametrize("way", ["oldest", "newest"])
def test_with_the_run_extra(install, wheel, way):
    if way == "oldest":
        # transformers raises some of the base floors, so only the extra's own are pinned.
        forge = install(OLDEST, f"{wheel}[run]", *lowest_versions("run"))
    else:
        forge = install(NEWEST, f"{wheel}[run]")
    report = json.loads(forge("smoke", EXAMPLE, "--target", TARGET, "--json").stdout)
    assert (report["verdict"], report["lossless"]) == ("healthy", True)
