"""vLLM"""

from dflash_forge.engines.engine import Engine
from dflash_forge.engines.vllm.config import VARIANTS, read
from dflash_forge.engines.vllm.faults import KNOWN_FAULTS
from dflash_forge.engines.vllm.serving import SERVING
from dflash_forge.variants.dflash2 import DFLASH2_KEYS

ENGINE = Engine(
    name="vllm",
    title="vLLM",
    version="0.35.0",
    read=read,
    variants=VARIANTS,
    serving=SERVING,
    order=1,
    casts=frozenset(
        {
            *DFLASH2_KEYS,
            "final_logit_softcapping",
            "input_embedding_scale",
            "mask_token_id",
            "output_multiplier",
        }
    ),
    known_faults=KNOWN_FAULTS,
)
