"""vLLM"""

from dflash_forge.drafters.dflash2 import DFLASH2_KEYS
from dflash_forge.engines.classes import ModelClasses
from dflash_forge.engines.engine import Engine
from dflash_forge.engines.vllm.config import VARIANTS, read
from dflash_forge.engines.vllm.dspark import HEAD_FAULTS
from dflash_forge.engines.vllm.faults import CONFIG_FAULTS, LAUNCH_FAULTS
from dflash_forge.engines.vllm.launch_line import FLAG_FAULTS, SYNTAX
from dflash_forge.engines.vllm.loader import LOADER_FAULTS
from dflash_forge.engines.vllm.serving import SERVING
from dflash_forge.engines.vllm.target_faults import TARGET_FAULTS

ENGINE = Engine(
    name="vllm",
    title="vLLM",
    version="0.35.0",
    read=read,
    variants=VARIANTS,
    serving=SERVING,
    known_faults=(
        *CONFIG_FAULTS,
        *LOADER_FAULTS,
        *TARGET_FAULTS,
        *LAUNCH_FAULTS,
        *FLAG_FAULTS,
        *HEAD_FAULTS,
    ),
    launch_syntax=SYNTAX,
    classes=ModelClasses(
        __name__,
        "model_executor/models/registry.py",
        "v1/worker/gpu/spec_decode/eagle/eagle3_utils.py",
    ),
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
)
