"""LMDeploy's PyTorch engine"""

from dflash_forge.engines.engine import Engine
from dflash_forge.engines.lmdeploy.config import VARIANTS, read
from dflash_forge.engines.lmdeploy.serving import KNOWN_FAULTS, SERVING

ENGINE = Engine(
    name="lmdeploy",
    title="LMDeploy",
    version="0.18.0",
    read=read,
    variants=VARIANTS,
    serving=SERVING,
    known_faults=KNOWN_FAULTS,
    order=112,
    casts=frozenset({"target_hidden_size"}),
)
