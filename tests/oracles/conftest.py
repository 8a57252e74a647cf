"""Makes the engines that `python -m tests.oracles.install` fetched importable."""

import os
import sys

import pytest

from tests.oracles.install import HOME, PARTS


@pytest.fixture(scope="session", autouse=True)
def oracles():
    """The folder of engines. Import them inside a test: collection must work without them."""
    if not all((HOME / f"{name}.txt").exists() for name in PARTS):
        pytest.fail("The engines are not installed; run `make oracles`.", pytrace=False)
    # Appended, so that the project's own torch, transformers and numpy win.
    sys.path += [str(HOME / name) for name in ("engines", "libraries", "vllm")]
    return HOME


@pytest.fixture(scope="session")
def oracle_environment(oracles):
    """Environment variables for a subprocess that imports what this process can."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
