from importlib.util import find_spec

import pytest

# These tests need the `run` extra.
collect_ignore_glob = [] if find_spec("torch") else ["test_*.py"]


@pytest.fixture(scope="package")
def pair(tmp_path_factory):
    from tests.support.traces import Pair

    return Pair(tmp_path_factory.mktemp("a [b] é"))
