"""Values that the user gives, or that a trainer saved, checked against shapes and target."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy, Geometry
from dflash_forge.config.dialects import LAYERS, TAPS, read_stated
from dflash_forge.config.fields import NESTED
from dflash_forge.config.kinds import IDS, TEXTS
from dflash_forge.config.model import FULL, SLIDING
from dflash_forge.config.provenance import Sourced
from dflash_forge.config.rope import ROPE_KEYS, read_rope, scaling_fault
from dflash_forge.core import jsontext
from dflash_forge.core.findings import Finding, ForgeError, warning
from dflash_forge.drafters.registry import FIELDS, TABLE, variant_named
from dflash_forge.targets.facts import TargetFacts, lacks_only_padding
from dflash_forge.targets.tokens import mask_objection

_LAYER_WORDS = {"s": SLIDING, "sliding": SLIDING, "f": FULL, "full": FULL}


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """KEY=VALUE, where the value is JSON, a bare word, or a list with commas."""
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not text:
            raise _refusal(f"--set {assignment} gives no value.", "Write it as KEY=VALUE.")
        name = _field_name(key)
        if text.lower() in ("none", "null"):
            value: Any = None
        elif FIELDS[name].kind in (IDS, TEXTS):
            value = [item.strip("\"'") for item in text.strip("[]()").replace(",", " ").split()]
        elif text.startswith(("{", "[", '"')):
            value = jsontext.parse_json(text, f"--set {key}").value
        else:
            value = text
        if overrides.get(name, value) != value:
            raise _refusal(f"--set gives {name} two different values.", "Keep one of them.")
        overrides[name] = value
    return overrides


def assignment(name: str, value: Any) -> str:
    """What `parse_assignments` turns back into this value."""
    is_list = isinstance(value, tuple | list)
    return f"{name}={','.join(map(str, value)) if is_list else json.dumps(value)}"


def apply_overrides(
    fields: dict[str, Sourced],
    overrides: Mapping[str, Any],
    anatomy: Anatomy,
    target: TargetFacts,
) -> list[Finding]:
    """Write the overrides into `fields`. What cannot work is refused; what is odd is reported."""
    findings: list[Finding] = []
    geometry = anatomy.geometry
    assert geometry
    for key, given in overrides.items():
        name = _field_name(key)
        value = _typed(name, given)
        before, said = fields.get(name), f"--set {name}={json.dumps(value)}"
        if shown := _contradicted(name, value, fields, geometry):
            fix = "Drop it: the tensor shapes fix this field."
            raise _refusal(f"{said} contradicts the weights, which have {shown}.", fix)
        if name == "quantization_config" and bool(value) != bool(anatomy.quantization):
            stored = anatomy.quantization or "not quantized"
            raise _refusal(f"--set {name} contradicts the weights, which are {stored}.", "Drop it.")
        if problem := _objection(name, value, geometry, target):
            raise _refusal(f"{said} {problem}.", "Correct or drop it.")
        if doubt := _doubt(name, value, before, target):
            fix = "Keep it only if trained so."
            findings.append(warning("override-unusual", f"{said} {doubt}.", fix))
        replaced = (before.value,) if before and before.value != value else ()
        fields[name] = Sourced(value, "user", "given with --set", replaced)
    return findings


def _field_name(key: str) -> str:
    name = str(key).removeprefix(f"{NESTED}.").removeprefix("rope_parameters.").replace("-", "_")
    if name in FIELDS:
        return name
    if any(f"{NESTED}.{name}" in variant.anchor_keys for variant in TABLE.variants):
        return "sample_from_anchor"
    from difflib import get_close_matches  # only a mistake pays for it

    close = get_close_matches(name, FIELDS, n=1)
    raise _refusal(
        f"--set names {key}, which is not a field of a drafter config.",
        f"Did you mean {close[0]}?" if close else f"The fields are: {', '.join(FIELDS)}.",
    )


def _typed(name: str, given: Any) -> Any:
    if given is None:
        return None
    given = json.loads(json.dumps(given, default=_plain))
    value = FIELDS[name].kind.read(given, name, "--set")
    if name == "layer_types":
        return tuple(_LAYER_WORDS.get(word.lower(), word) for word in value)
    if name == "rope_scaling":
        rope = read_rope({name: value}, "--set")
        if rope.theta or rope.other or rope.partial_rotary_factor:
            raise _refusal(
                "--set rope_scaling takes a rope_type and that type's parameters, nothing else.",
                'Example: rope_scaling=\'{"rope_type": "yarn", "factor": 4}\'.',
            )
        return rope.scaling
    return value


def _plain(value: Any) -> Any:
    """numpy's and torch's numbers and arrays as Python's."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _contradicted(
    name: str, value: Any, fields: dict[str, Sourced], geometry: Geometry
) -> str | None:
    """What the weights have, if they rule this value out."""
    before = fields.get(name)
    if before and before.source == "shape" and name != "dtype":
        allowed, reason = [before.value], f"{before.value} ({before.reason})"
    elif name == "target_hidden_size":
        allowed, reason = [None, geometry.hidden_size], str(geometry.hidden_size)
    elif before is None and (FIELDS[name].fixed_by == "shape" or name in TABLE.variant_fields):
        whole = [fields["vocab_size"].value] if name == "draft_vocab_size" else [False]
        allowed, reason = [None, *whole], "no tensor that it would describe"
    else:
        return None
    return None if value in allowed else reason


def _objection(name: str, value: Any, geometry: Geometry, target: TargetFacts) -> str | None:
    if name == "target_layer_ids" and value and len(set(value)) < len(value):
        return "names a layer twice, and servers capture each only once"
    return impossibility(name, value, geometry, target)


def impossibility(name: str, value: Any, geometry: Geometry, target: TargetFacts) -> str | None:
    """Why no drafter of these shapes can run with this value, as the end of a sentence."""
    if value is None:
        field = FIELDS[name]
        is_needed = not (field.switch or field.optional or field.rating == "none")
        return "leaves each engine to its own default" if is_needed else None
    if bound := FIELDS[name].kind.broken_bound(value):
        return f"must be {bound}"
    depth, rows, layers = target.num_hidden_layers, target.vocab_size, geometry.num_hidden_layers
    if name == "target_layer_ids":
        if len(value) != geometry.num_taps:
            return f"has {len(value)} ids, but fc reads {geometry.num_taps} taps"
        if not all(0 <= tap < depth for tap in value):
            return f"is outside the target's layers, 0 to {depth - 1}"
    if name == "num_target_layers" and value != depth:
        return f"is not the target's depth, {depth}"
    if name == "vocab_size" and value != rows and not lacks_only_padding(value, target):
        return f"is not the target's vocabulary, {rows}"
    if name == "layer_types" and set(value) - {FULL, SLIDING}:
        return "holds a type other than full and sliding"
    if name == "layer_types" and len(value) != layers:
        return f"has {len(value)} entries, but the weights have {layers} layers"
    if name == "mask_token_id" and not 0 <= value < rows:
        return mask_objection(target, value)
    if name == "rope_scaling" and (fault := scaling_fault(value)):
        return f"cannot be built: {fault}"
    if name == "block_size" and value < 2:
        return "leaves no room for a draft after the anchor token"
    return None


def _doubt(name: str, value: Any, before: Sourced | None, target: TargetFacts) -> str | None:
    if value is None:
        return None
    if before and before.source == "target" and before.value != value:
        return f"differs from the target's {before.value}"
    if name == "mask_token_id":
        return mask_objection(target, value)
    if name == "target_layer_ids" and list(value) != sorted(value):
        return "is not in increasing order, as every published drafter's taps are"
    return None


def window_refusal(*, slides: bool) -> ForgeError:
    which = "a layer slides" if slides else "no layer slides"
    message = f"--set sliding_window does not fit layer_types, where {which}."
    return _refusal(message, "Set both, for example --set layer_types=sliding,sliding,full.")


def _refusal(message: str, fix: str) -> ForgeError:
    return ForgeError("override-invalid", message, fix)


_OTHERS_SECTION = re.compile(r"target|verifier|teacher|base_model|data(set|loader|$)|tokenizer")
_PARTS_OF_A_CONFIG = (NESTED, LAYERS, "rope_parameters", "rope_scaling", "speculators_config")
_CONFIG_KEYS = {
    *(place for field in FIELDS.values() for place in field.read),
    *(*_PARTS_OF_A_CONFIG, TAPS, f"eagle_{TAPS}"),
}
# SpecForge, TorchSpec and ModelOpt put the method's name before a setting's.
_METHOD = re.compile(r"^(dflash2?|dspark|domino)_(?!config$)")
_SIZES = ("hidden_size", "num_hidden_layers", "intermediate_size")
# Many training scripts call their sequence length block_size.
_LONGEST_BLOCK = 127


def recorded_fields(
    anatomy: Anatomy, geometry: Geometry, target: TargetFacts
) -> tuple[dict[str, Sourced], list[Finding]]:
    """A value that cannot be right, or that two places disagree on, is reported and not used."""
    claims: dict[str, list[Sourced]] = {}
    objections = []
    own = {field.name for field in variant_named(anatomy.variant).fields}
    wanted = [n for n in TABLE.fixed_by("training") if n in own or n not in TABLE.variant_fields]
    for where, section in _sections(anatomy.settings):
        usual = _with_usual_keys(section, geometry)
        if not usual.keys() & _CONFIG_KEYS:
            continue
        # Training arguments use some of a config's keys in their own way, as in dtype="bf16".
        faults = {k: f for k in usual if k in _CONFIG_KEYS and (f := _fault(k, usual[k], where))}
        objections += [fault for key, fault in faults.items() if key in wanted or key == NESTED]
        try:
            stated = read_stated({k: v for k, v in usual.items() if k not in faults}, where, TABLE)
        except ForgeError as failure:
            objections.append(failure.finding.message)
            continue
        if others := [n for n in _SIZES if stated.get(n) not in (None, getattr(geometry, n))]:
            objections.append(f"{where} describes a model with another {others[0]}.")
            continue
        for name in wanted:
            if (value := stated.get(name)) is None:
                continue
            problem = _objection(name, value, geometry, target)
            if name == "block_size" and value > _LONGEST_BLOCK:
                problem = "is more likely the length of a training sequence"
            if problem:
                objections.append(f"In {where}, {name} {json.dumps(value)} {problem}.")
            else:
                claims.setdefault(name, []).append(Sourced(value, "trainer", f"saved in {where}"))
    fields = {}
    for name, (first, *rest) in claims.items():
        if rival := next((each for each in rest if each.value != first.value), None):
            both = (f"{json.dumps(each.value)} as {each.reason}" for each in (first, rival))
            objections.append(f"{name} is {', but '.join(both)}.")
        else:
            fields[name] = first
    fix = "That was not used. Give it with `infer-config --set`, or let `recover` measure it."
    return fields, [warning("trainer-setting-unused", each, fix) for each in objections]


def _sections(settings: dict[str, Any], above: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each dict that may hold the drafter's values, with a name that starts with its file's."""
    for key, section in settings.items():
        is_skipped = above and (key in _PARTS_OF_A_CONFIG or _OTHERS_SECTION.search(key))
        if isinstance(section, dict) and not is_skipped:
            where = f"{above}[{key}]" if above else key
            # ModelOpt overrides a RoPE base that is given there with the target's.
            unused = ROPE_KEYS if key == "dflash_architecture_config" else ()
            yield where, {name: value for name, value in section.items() if name not in unused}
            yield from _sections(section, where)


def _with_usual_keys(section: dict[str, Any], geometry: Geometry) -> dict[str, Any]:
    named = {_METHOD.sub("", key): value for key, value in section.items() if _METHOD.match(key)}
    if "draft_attention" in named:  # ModelOpt's words; its window holds for every layer
        window = named.get("swa_window_size")
        named["is_causal"] = named["draft_attention"] == "causal"
        named["layer_types"] = [SLIDING if window else FULL] * geometry.num_hidden_layers
        named["sliding_window"] = window
    if section.get("strategy") == "dspark":  # SpecForge trains no other way, whatever the head
        named["sample_from_anchor"] = True
    return section | named


def _fault(key: str, value: Any, where: str) -> str | None:
    try:
        read_stated({key: value}, where, TABLE)
    except ForgeError as failure:
        return failure.finding.message
    return None
