"""The engines that a drafter can be exported for."""

from __future__ import annotations

from dflash_forge.engines.serving import llama_cpp, sglang, speculators, vllm, zlab
from dflash_forge.engines.serving.model import Serving

SERVING: dict[str, Serving] = {
    module.SERVING.name: module.SERVING for module in (vllm, sglang, zlab, speculators, llama_cpp)
}
SERVERS = {name: serving.server for name, serving in SERVING.items() if serving.server}
