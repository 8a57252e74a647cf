"""mlx-vlm, for Apple silicon"""

from dflash_forge.engines.engine import Engine
from dflash_forge.engines.mlx_vlm.config import VARIANTS, read
from dflash_forge.engines.mlx_vlm.serving import KNOWN_FAULTS, SERVING

ENGINE = Engine(
    name="mlx-vlm",
    title="mlx-vlm",
    version="0.8.6",
    read=read,
    variants=VARIANTS,
    serving=SERVING,
    known_faults=KNOWN_FAULTS,
    order=111,
    casts=frozenset({"mask_token_id"}),
    strictly_typed=False,
)
