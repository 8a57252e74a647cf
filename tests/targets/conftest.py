from importlib.util import find_spec
from pathlib import Path

_HEADER_TESTS = ("test_default_configs.py", "test_forms.py", "test_load.py")
# The others need the `run` extra.
collect_ignore = [
    path.name
    for path in Path(__file__).parent.glob("test_*.py")
    if path.name not in _HEADER_TESTS and not find_spec("torch")
]
