from importlib.util import find_spec

import pytest

# These tests need the `run` extra.
collect_ignore_glob = [] if find_spec("torch") else ["test_*.py"]


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    from tests.support.recover import plant

    return plant(tmp_path_factory.mktemp("planted"))
