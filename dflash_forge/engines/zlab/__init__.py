"""z-lab's loader"""

from dflash_forge.drafters.dflash2 import DFLASH2_KEYS
from dflash_forge.engines.engine import Engine
from dflash_forge.engines.zlab.config import VARIANTS, read
from dflash_forge.engines.zlab.faults import KNOWN_FAULTS
from dflash_forge.engines.zlab.serving import SERVING

ENGINE = Engine(
    name="z-lab",
    title="z-lab's loader",
    version="0.1.0",
    read=read,
    variants=VARIANTS,
    serving=SERVING,
    known_faults=KNOWN_FAULTS,
    order=0,
    casts=frozenset(
        {
            *DFLASH2_KEYS,
            "block_size",
            "final_logit_softcapping",
            "input_embedding_scale",
            "output_multiplier",
        }
    ),
)
