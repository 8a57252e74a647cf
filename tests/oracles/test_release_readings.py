"""The attention of each layer as we read it for a release, against that release's own functions."""

import ast
import json
from collections.abc import Sequence
from itertools import product
from types import SimpleNamespace
from unittest import mock

import pytest

from dflash_forge.config.dialects import write_speculators
from dflash_forge.config.provenance import UNNAMED_TARGET
from dflash_forge.engines.release import Release
from dflash_forge.rules.case import Case
from dflash_forge.rules.release_readings import as_read_by
from tests.oracles.install import release
from tests.support.models import random_drafter
from tests.support.targets import random_target, save_drafter, save_target
from tests.support.validate import GONE, F, S, changed

pytestmark = pytest.mark.oracle

WINDOW = 12
LAYERS = ([F, F], [S, F], [S, S])


def functions_of(folder, *files, **names):
    """A release's top-level functions, without the imports that would need its kernels."""
    for file in files:
        body = [
            x for x in ast.parse((folder / file).read_bytes()).body if type(x) is ast.FunctionDef
        ]
        for function in body:
            function.decorator_list = []
        source = "from __future__ import annotations\n" + "\n".join(map(ast.unparse, body))
        exec(source, names)
    return SimpleNamespace(**names)


def vllm_layers(folder):
    files = (
        "model_executor/models/qwen3_dflash.py",
        "transformers_utils/configs/speculators/algos.py",
    )
    names = {"get_current_vllm_config": mock.Mock(), "_SLIDING_ATTENTION": S}
    code = functions_of(folder / "vllm", *files, **names)

    def layers(config):
        if inner := config.get("transformer_layer_config"):
            code.update_dflash(config, inner)
        return [
            code._resolve_layer_attention(SimpleNamespace(**inner or config), n) for n in (0, 1)
        ]

    return layers


def sglang_layers(folder):
    kinds = SimpleNamespace(DECODER=True, ENCODER_ONLY=False)
    files = "speculative/dflash_utils.py", "models/dflash.py"
    code = functions_of(folder / "sglang/srt", *files, AttentionType=kinds, Sequence=Sequence)

    def layers(config):
        config = SimpleNamespace(**config)
        config.get_text_config = lambda: config
        found = (code._get_dflash_layer_attention_params(config, n) for n in (0, 1))
        # Its window leaves out the token itself, and -1 is none.
        return [(behind + 1 or None, is_causal) for behind, is_causal in found]

    return layers


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    target = save_target(random_target(), folder / "target")
    return Case.open(save_drafter(random_drafter(), folder / "drafter"), target)


def configs(case, engine):
    flags = (GONE, True, False)
    for kinds, is_causal, nested in product(LAYERS, flags, flags):
        window = {"sliding_window": WINDOW, "use_sliding_window": True}
        keys = {"layer_types": kinds, "is_causal": is_causal, "dflash_config.causal": nested}
        yield changed(keys | window, case.config_used.raw)
    for kinds, non_causal in product(LAYERS if engine == "vllm" else (), flags):
        stated = case.config.stated.replace(layer_types=tuple(kinds), sliding_window=WINDOW)
        config = json.loads(json.dumps(write_speculators(stated, UNNAMED_TARGET)))
        yield changed({"sliding_window_non_causal": non_causal}, config)


@pytest.mark.parametrize(
    "name", ["vllm@0.26.0", "vllm@0.28.0", "vllm@0.33.0", "sglang@0.5.14", "sglang@0.5.19"]
)
def test_each_layer_has_the_window_and_the_causality_that_the_release_gives_it(case, name):
    engine, version = name.split("@")
    layers = {"vllm": vllm_layers, "sglang": sglang_layers}[engine](release(engine, version)[0])
    for config in configs(case, engine):
        given = case.with_config(config)
        read = as_read_by(given, given.reading(), Release.parse(name)).config
        windows = [read.sliding_window if kind == S else None for kind in read.layer_types]
        assert list(zip(windows, read.causal, strict=True)) == layers(config), config
