"""z-lab's MLX loader, for Apple silicon"""

from dflash_forge.drafters.dflash2 import DFLASH2_KEYS
from dflash_forge.engines.engine import Engine
from dflash_forge.engines.mlx.config import VARIANTS, read
from dflash_forge.engines.mlx.serving import KNOWN_FAULTS, SERVING

ENGINE = Engine(
    name="mlx",
    title="z-lab's MLX loader",
    version="0.1.0",
    read=read,
    variants=VARIANTS,
    serving=SERVING,
    known_faults=KNOWN_FAULTS,
    order=110,
    casts=frozenset({*DFLASH2_KEYS, "block_size", "input_embedding_scale", "output_multiplier"}),
    strictly_typed=False,
)
