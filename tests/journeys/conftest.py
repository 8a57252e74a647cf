from importlib.util import find_spec

# These tests need the `run` extra.
collect_ignore_glob = [] if find_spec("torch") else ["test_*.py"]
