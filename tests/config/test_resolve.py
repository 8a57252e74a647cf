"""Every command fills a config's gaps with the same values."""

import json
from contextlib import suppress

import pytest

from dflash_forge import ForgeError, diff, export, validate
from dflash_forge.config.dialects import dialect_of, write_zlab
from dflash_forge.config.model import comparable, resolve, same
from dflash_forge.drafters.drafter import require_config
from dflash_forge.drafters.registry import FIELDS, TABLE, variant_named
from dflash_forge.rules.case import Case
from dflash_forge.targets.load import load_target
from tests.support.checkpoints import drafter_shapes, reduced_vocabulary, write_sparse, write_target
from tests.support.fixtures import BLOCK_DRAFTERS, DRAFTERS
from tests.support.validate import GONE, changed, write_config

SECTIONS = ("dflash_config", "transformer_layer_config", "rope_parameters")


def keys_of(config, prefix=""):
    for key, value in config.items():
        if key in SECTIONS and value:
            yield from keys_of(value, f"{prefix}{key}.")
        else:
            yield prefix + key


def lay_out(path, folder):
    """Sparse weights and a target that fit the whole config."""
    spec = Case.open(path).resolved
    taps = spec.target_layer_ids
    shapes = drafter_shapes(
        spec.hidden_size, spec.num_hidden_layers, spec.num_attention_heads,
        spec.num_key_value_heads, spec.head_dim, spec.intermediate_size, len(taps),
        bias=spec.attention_bias, dflash2=bool(spec.get("selector_rank")), vocab=spec.vocab_size,
        kernel=spec.get("conv_kernel_size"), group=spec.get("conv_group_size"),
        rank=spec.get("selector_rank"),
    )  # fmt: skip
    if spec.draft_vocab_size:
        shapes |= reduced_vocabulary(spec.hidden_size, spec.vocab_size, spec.draft_vocab_size)
    write_sparse(folder / "drafter/model.safetensors", shapes)
    depth = max(spec.get("num_target_layers") or 0, max(taps) + 2)
    return write_target(folder / "target", spec.hidden_size, depth, spec.vocab_size)


def disagreements(path, folder):
    """Over each key removed in turn. Also counts the runs that were not refused."""
    whole = require_config(path)
    target, drafter, found, compared = lay_out(path, folder), folder / "drafter", [], 0
    for index, key in enumerate(keys_of(whole.raw)):
        write_config(drafter / "config.json", raw := changed({key: GONE}, whole.raw))
        try:
            ran = Case.open(drafter, target).reading().config
        except ForgeError:
            continue
        compared += 1
        meant, others = comparable(ran), {}
        spelled_out = write_config(folder / "whole.json", write_zlab(ran.as_stated()))
        others["diff"] = {row.field: row.a for row in diff(drafter, spelled_out).differences}
        for view in validate(drafter, target=target, engine=dialect_of(raw)).engines:
            rows = view.effective.items()
            others["validate"] = {n: row.value for n, row in rows if row.status == "default"}
        with suppress(ForgeError):
            export(drafter, folder / f"out{index}", engine="vllm", target=target)
            others["export"] = comparable(require_config(folder / f"out{index}").stated)
        # An engine looks at neither weights nor target, and diff is given no target.
        open_fields = [name for name in ran.defaulted if name in FIELDS]
        found += [
            (key, command, name, values[name], meant[name])
            for command, values in others.items()
            for name in (FIELDS if command == "export" else open_fields)
            if name in values and not same(values[name], meant[name])
        ]
    return found, compared


def is_runnable(path):
    return variant_named(require_config(path).stated.variant).is_supported


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("nested", "speculators") else pytest.mark.slow)
        for name in BLOCK_DRAFTERS
        if is_runnable(DRAFTERS[name])
    ],
)
def test_commands_agree_whichever_key_is_removed(name, tmp_path):
    found, compared = disagreements(DRAFTERS[name], tmp_path)
    assert (found, compared > 10) == ([], True)


@pytest.mark.slow
def test_commands_agree_on_every_published_config(shared, tmp_path):
    paths = list(filter(is_runnable, sorted(shared.glob("published/drafters/*/config.json"))))
    assert len(paths) > 10
    for path in paths:
        assert disagreements(path, tmp_path / path.parent.name)[0] == [], path


def test_the_speculators_layout_has_its_own_default_block(tmp_path):
    path = next(
        path for path in DRAFTERS.values() if "transformer_layer_config" in path.read_text()
    )
    config = json.loads(path.read_text())
    silent = write_config(tmp_path / "silent.json", changed({"block_size": GONE}, config))
    assert Case.open(silent).resolved.block_size == 8
    (row,) = diff(silent, write_config(tmp_path / "b.json", config | {"block_size": 5})).differences
    assert (row.field, row.a) == ("block_size", 8)


def test_each_value_has_its_origin_and_a_gap_raises(tmp_path):
    target = load_target(write_target(tmp_path))
    stated = TABLE.stated("dflash", block_size=4)
    spec = resolve(stated, target=target, defaults={"block_size": 16, "rope_theta": 1e4})
    names = ("block_size", "vocab_size", "rope_theta", "output_multiplier")
    assert [(spec[name], spec.origins[name]) for name in names] == [
        (4, "stated"), (200, "target"), (1e4, "default"), (1.0, "off"),
    ]  # fmt: skip
    assert "mask_token_id" in spec.missing
    with pytest.raises(ForgeError, match="mask_token_id"):
        spec["mask_token_id"]
