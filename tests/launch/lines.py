# forwarder
# ruff: noqa
# mypy: ignore-errors
from tests.support.launch_lines import TARGET as TARGET
from tests.support.launch_lines import DRAFTER as DRAFTER
from tests.support.launch_lines import Line as Line
from tests.support.launch_lines import JSON as JSON
from tests.support.launch_lines import ESCAPED as ESCAPED
from tests.support.launch_lines import SGLANG as SGLANG
from tests.support.launch_lines import LLAMA as LLAMA
from tests.support.launch_lines import LINES as LINES
__all__ = ['TARGET', 'DRAFTER', 'Line', 'JSON', 'ESCAPED', 'SGLANG', 'LLAMA', 'LINES']
