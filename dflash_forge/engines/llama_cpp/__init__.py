"""llama.cpp"""

from dflash_forge.drafters.dflash2 import DFLASH2_KEYS
from dflash_forge.engines.classes import ModelClasses
from dflash_forge.engines.engine import Engine
from dflash_forge.engines.llama_cpp.config import VARIANTS, read
from dflash_forge.engines.llama_cpp.dspark import HEAD_FAULTS
from dflash_forge.engines.llama_cpp.faults import KNOWN_FAULTS
from dflash_forge.engines.llama_cpp.launch_line import SYNTAX
from dflash_forge.engines.llama_cpp.serving import SERVING

ENGINE = Engine(
    name="llama.cpp",
    title="llama.cpp",
    version="f5e6915c2",
    read=read,
    variants=VARIANTS,
    serving=SERVING,
    known_faults=(*KNOWN_FAULTS, *HEAD_FAULTS),
    classes=ModelClasses(__name__, "src/llama-arch.cpp", "src/llama-graph.cpp"),
    launch_syntax=SYNTAX,
    order=3,
    strictly_typed=False,
    reads_gguf=True,
    casts=frozenset(
        {
            *DFLASH2_KEYS,
            "attention_value_scale",
            "final_logit_softcapping",
            "input_embedding_scale",
            "output_multiplier",
        }
    ),
)
