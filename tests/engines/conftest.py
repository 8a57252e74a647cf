import pytest

from dflash_forge import doctor


@pytest.fixture
def diagnose(tmp_path):
    """doctor's report on a log of these lines."""

    def run(*lines, **options):
        (log := tmp_path / "server.log").write_text("\n".join(lines) + "\n")
        return doctor(log, **options)

    return run
