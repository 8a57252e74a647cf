import gc
import os
import signal
from pathlib import Path

import pytest
from huggingface_hub import constants
from hypothesis import settings

from dflash_forge.exports import folder
from tests.support.checkpoints import QWEN36_27B, drafter_shapes, write_sparse
from tests.support.hub_server import running_hub

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell starts background jobs with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # torch's threads would spin on the other worker's core


def pytest_collection_finish():
    # Each freed target starts a collection, which need not walk all of transformers again.
    gc.freeze()


@pytest.fixture(autouse=True)
def offline(request, monkeypatch):
    """Only tests marked `model` or `oracle` may reach the hub."""
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    if not any(request.node.get_closest_marker(name) for name in ("model", "oracle")):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(autouse=True)
def hollow_files(monkeypatch):
    """Export clones a full-size file that holds only a header, and hashes only that header."""
    sha256, real_clone = folder._sha256, folder._clone

    def header(number):
        status = os.fstat(number)
        is_hollow = 512 * status.st_blocks < status.st_size - 2**24
        return is_hollow and os.pread(number, 512 * status.st_blocks, 0)

    def clone(reader, writer):
        if not (held := header(reader.fileno())):
            return real_clone(reader, writer)
        writer.write(held)
        return writer.truncate(os.fstat(reader.fileno()).st_size)

    def digest(path):
        with path.open("rb") as stream:
            return str(hash(held)) if (held := header(stream.fileno())) else sha256(path)

    monkeypatch.setattr(folder, "_clone", clone)
    monkeypatch.setattr(folder, "_sha256", digest)


@pytest.fixture(scope="session")
def shared():
    """Other people's configs and a sample drafter, where they lie beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "published").is_dir():
        pytest.skip("no published configs beside the checkout")
    return folder


@pytest.fixture
def qwen36_weights(tmp_path):
    """A sparse file with the header of the published Qwen3.6-27B drafter."""
    path = tmp_path / "drafter" / "model.safetensors"
    return write_sparse(path, drafter_shapes(**QWEN36_27B), metadata={"format": "pt"})


@pytest.fixture
def hub(offline, monkeypatch, tmp_path):
    """A local hub that huggingface_hub is pointed at, with an empty cache and no token."""
    with running_hub() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setattr("dflash_forge.core.hub.RETRY_WAITS", (0, 0, 0))
        yield server
