"""SGLang"""

from dflash_forge.drafters.dflash2 import DFLASH2_KEYS
from dflash_forge.engines.classes import ModelClasses
from dflash_forge.engines.engine import Engine
from dflash_forge.engines.sglang.config import VARIANTS, read
from dflash_forge.engines.sglang.domino import DOMINO_FAULTS
from dflash_forge.engines.sglang.dspark import DSPARK_FAULTS
from dflash_forge.engines.sglang.faults import CONFIG_FAULTS, LAUNCH_FAULTS
from dflash_forge.engines.sglang.launch_line import FLAG_FAULTS, SYNTAX
from dflash_forge.engines.sglang.loader import LOADER_FAULTS
from dflash_forge.engines.sglang.serving import SERVING
from dflash_forge.engines.sglang.target_faults import TARGET_FAULTS

ENGINE = Engine(
    name="sglang",
    title="SGLang",
    version="1.0.1",
    read=read,
    variants=VARIANTS,
    serving=SERVING,
    known_faults=(
        *CONFIG_FAULTS,
        *LOADER_FAULTS,
        *TARGET_FAULTS,
        *LAUNCH_FAULTS,
        *FLAG_FAULTS,
        *DSPARK_FAULTS,
        *DOMINO_FAULTS,
    ),
    launch_syntax=SYNTAX,
    classes=ModelClasses(
        __name__,
        "srt/models/registry.py",
        "srt/model_executor/model_runner_components/attention_backend_setup.py",
    ),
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
