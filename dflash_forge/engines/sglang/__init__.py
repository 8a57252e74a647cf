"""SGLang"""

from dflash_forge.engines.engine import Engine
from dflash_forge.engines.sglang.config import VARIANTS, read
from dflash_forge.engines.sglang.serving import SERVING
from dflash_forge.variants.dflash2 import DFLASH2_KEYS

ENGINE = Engine(
    name="sglang",
    title="SGLang",
    version="1.0.1",
    read=read,
    variants=VARIANTS,
    serving=SERVING,
    order=2,
    casts=frozenset(
        {
            *DFLASH2_KEYS,
            "block_size",
            "final_logit_softcapping",
            "num_target_layers",
            "output_multiplier",
            "partial_rotary_factor",
            "target_layer_ids",
        }
    ),
)
