"""Rules on the mask token id."""

from __future__ import annotations

from dflash_forge.core.findings import Finding, warning
from dflash_forge.rules.inputs import CheckInputs, Outcomes, error_if
from dflash_forge.rules.published import published_values
from dflash_forge.targets.tokens import mask_objection, token_roles


def mask(inputs: CheckInputs) -> Outcomes:
    token, target = inputs.spec.mask_token_id, inputs.target
    rows = target.vocab_size if target else inputs.spec.vocab_size
    if token is None:
        if inputs.omits("mask_token_id"):
            yield warning("mask-missing", "mask_token_id is missing.", _fix(inputs))
    elif token < 0 or (rows and token >= rows):
        yield Finding(
            "mask-out-of-range",
            error_if(target),
            f"mask_token_id {token} is outside the vocabulary{f' of {rows}' if rows else ''}.",
            _fix(inputs),
        )
    elif inputs.is_measured("mask_token_id"):
        return
    elif roles := _roles(inputs, token):
        yield warning(
            "mask-is-pad-or-eos",
            f"mask_token_id {token} is the {' and '.join(roles)} token. Drafters are nearly "
            "always trained with an id that text never uses.",
            _fix(inputs),
        )
    elif target and (objection := mask_objection(target, token)):
        yield warning("mask-ordinary-token", f"mask_token_id {token} {objection}.", _fix(inputs))


def _roles(inputs: CheckInputs, token: int) -> list[str]:
    spec = inputs.spec
    eos = spec.eos_token_id if isinstance(spec.eos_token_id, tuple) else (spec.eos_token_id,)
    own = [role for role, ids in (("pad", (spec.pad_token_id,)), ("eos", eos)) if token in ids]
    return (token_roles(inputs.target, token) if inputs.target else []) or own


def _fix(inputs: CheckInputs) -> str:
    published = published_values(inputs, "mask_token_id").items()
    others = "".join(f"; {token} in {names}" for names, token in published if token is not None)
    return f"Use the id from training{others}. {inputs.how_to_tell('mask_token_id')}"


RULES = (mask,)
