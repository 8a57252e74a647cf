import pytest

from tests.support.checkpoints import write_target
from tests.support.cli import assert_fits_schema, forge


@pytest.fixture
def target(tmp_path):
    return write_target(tmp_path / "target", architectures=["Qwen3ForCausalLM"])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def export(target, out):
    def export(drafter, engine, *arguments, to=out):
        options = ("--target", target, "--for", engine, "-o", to, *arguments, "--json")
        outcome = forge("export", drafter, *options)
        assert_fits_schema(outcome.json, "export" if outcome.status == 0 else "failure")
        return outcome

    return export
