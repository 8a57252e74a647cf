"""speculators"""

from dflash_forge.drafters.dflash2 import DFLASH2_KEYS
from dflash_forge.engines.engine import Engine
from dflash_forge.engines.speculators.config import VARIANTS, read
from dflash_forge.engines.speculators.faults import KNOWN_FAULTS
from dflash_forge.engines.speculators.serving import SERVING

ENGINE = Engine(
    name="speculators",
    title="speculators",
    version="0.9.0",
    read=read,
    variants=VARIANTS,
    serving=SERVING,
    known_faults=KNOWN_FAULTS,
    order=4,
    casts=frozenset({*DFLASH2_KEYS, "draft_vocab_size", "mask_token_id", "target_hidden_size"}),
)
