"""Models that are recognised, so that they can be named, but that have no folder of their own."""

from dflash_forge.drafters.dflash.shapes import read_dflash1
from dflash_forge.drafters.unfamiliar import UNFAMILIAR
from dflash_forge.drafters.variant import Variant

LANGUAGE_MODEL = Variant(
    name="llm",
    title="an ordinary language model",
    signature=r"(^|\.)(embed_tokens|wte|(tok|word)_embeddings|token_embd|embed_in|lm_head)\.",
    order=30,
    is_last_resort=True,
    advice="Give the drafter's weights here; this model may be its target.",
)
OTHER_MODELS = (
    # The relatives of DFlash in the model registries of vLLM and SGLang.
    Variant(
        name="lilicorr",
        title="a LiLiCorr drafter",
        signature=r"^lilicorr\.",
        read_shapes=read_dflash1,
        architecture_part="LiLiCorr",
        projector_type="lilicorr",
        own_keys=("lilicorr_",),
    ),
    Variant(
        name="dspine",
        title="a DSpine drafter",
        signature=r"^(injection\.|transfer_codebook)",
        read_shapes=read_dflash1,
        architecture_part="DSpine",
        own_keys=("message_dim", "transfer_", "transition_top_k"),
    ),
    Variant(
        name="xpress",
        title="an XPress drafter",
        signature=r"^xpress_head\.",
        read_shapes=read_dflash1,
        architecture_part="XPress",
        own_keys=("xpress_", "num_speculative_steps"),
    ),
    Variant(
        name="dfly",
        title="a DFly drafter",
        signature=r"(^|\.)hidden_correction\.",
        order=-3,  # it has an MTP head's tensors too
        read_shapes=read_dflash1,
        architecture_part="DFly",
        own_keys=("dfly_",),
    ),
    # EAGLE-1 and -2 have fc too, but no final norm.
    Variant(
        name="eagle",
        title="an EAGLE drafter",
        signature=r"^fc\.",
        unless=r"^(hidden_)?norm\.|\.q_norm\.",
        order=10,
    ),
    UNFAMILIAR,
    LANGUAGE_MODEL,
    Variant(
        name="unknown",
        title="not a model that dflash-forge knows",
        signature="",
        order=40,
        is_last_resort=True,
    ),
)
