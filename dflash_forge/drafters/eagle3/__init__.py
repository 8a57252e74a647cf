"""EAGLE-3: one layer that drafts a token at a time."""

from dflash_forge.drafters.variant import Variant

VARIANT = Variant(
    name="eagle3",
    title="an EAGLE-3 drafter",
    signature=r"^midlayer\.|^layers\.0\.hidden_norm\.",
    unless=r"^hidden_norm\.",
    order=-1,
    runs_as_given=True,
    architecture_part="Eagle3",
    misplaced_config_code="config-is-eagle3",
)
