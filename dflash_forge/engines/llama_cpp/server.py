# forwarder
# ruff: noqa
from dflash_forge.engines.server import SERVERS

SERVER = SERVERS["llama.cpp"]
