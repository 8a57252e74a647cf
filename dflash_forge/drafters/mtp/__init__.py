"""A target's own multi-token prediction head."""

from dflash_forge.drafters.variant import Variant

VARIANT = Variant(
    name="mtp",
    title="a multi-token prediction (MTP) head",
    signature=r"^mtp\.|pre_fc_norm_(hidden|embedding)|(^|\.)eh_proj\.",
    # A whole model may carry an MTP head along; its own layers give it away.
    unless=r"^(language_model\.)?(model\.)?layers\.1\.(?!eh_proj|enorm|hnorm)",
    order=-2,
    runs_as_given=True,
)
