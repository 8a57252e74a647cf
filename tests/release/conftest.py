import shutil

import pytest
from huggingface_hub import constants

from tests.release import surface


@pytest.fixture(scope="session", params=surface.RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def files(release, tmp_path, monkeypatch):
    """Work in a copy of the files that the release wrote."""
    shutil.copytree(release / "files", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    surface.cache_as(surface.TARGET, "target")


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        surface.plant()
    return folder


@pytest.fixture
def pinned(name, release, files, request):
    """What the release gave for the run `name`, whose inputs are now in place."""
    runs = surface.load(release / "runs.json")
    if name not in runs:
        pytest.skip(f"{release.name} has no {name}")
    if name in surface.NEED_TORCH:
        pytest.importorskip("torch")
    if name == "recover":
        shutil.copytree(request.getfixturevalue("planted"), ".", dirs_exist_ok=True)
    return runs[name]
