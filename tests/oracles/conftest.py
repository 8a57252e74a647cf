"""Makes the engines that `python -m tests.oracles.install` fetched importable."""

import json
import os
import subprocess
import sys

import pytest

from tests.oracles.install import HOME, PARTS, VLLM, release


@pytest.fixture(scope="session", autouse=True)
def oracles():
    """The folder of engines. Import them inside a test: collection must work without them."""
    if not all((HOME / f"{name}.txt").exists() for name in PARTS):
        pytest.fail("The engines are not installed; run `make oracles`.", pytrace=False)
    # Appended, so that the project's own torch, transformers and numpy win.
    sys.path += [str(HOME / name) for name in ("engines", "libraries", VLLM)]
    return HOME


@pytest.fixture(scope="session")
def oracle_environment(oracles):
    """Environment variables for a subprocess that imports what this process can."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}


@pytest.fixture(scope="session")
def in_release(tmp_path_factory):
    """Run launch lines through one release, which is fetched the first time that it is needed."""

    def run(engine, version, lines, load=False):
        folders = [HOME.parents[1], *release(engine, version)]
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(tmp_path_factory.mktemp("home")),
            "PYTHONPATH": os.pathsep.join(map(str, folders)),
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "VLLM_NO_USAGE_STATS": "1",
        }
        requests = json.dumps([{"arguments": line, "load": load} for line in lines])
        command = [sys.executable, "-m", "tests.oracles.in_release", engine]
        output = subprocess.check_output(
            command, input=requests, env=environment, text=True, timeout=900
        )
        return json.loads(output.splitlines()[-1])

    return run
