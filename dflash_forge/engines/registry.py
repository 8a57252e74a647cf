# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.engines.engine import home_engine as home_engine
from dflash_forge.engines.release import Release as Release
__all__ = ['Release', 'home_engine']
# shims
from importlib import import_module
from dflash_forge.engines.engine import all_engines
parse_engine = Release.parse
def __getattr__(name):
    if name == "ENGINES":
        return all_engines()
    if name == "SERVING":
        return {engine.name: engine.serving for engine in all_engines()}
    if name == "SERVERS":
        return {n: import_module(f"{__package__}.{n.replace('.', '_')}.server").SERVER for n in ("vllm", "sglang", "llama.cpp")}
    raise AttributeError(name)
