# forwarder
# ruff: noqa
from tests.support.fixtures import WEIGHTS
