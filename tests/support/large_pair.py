"""The sizes of a 27B target and its drafter, to plan with."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import torch
import transformers as hf
from accelerate.utils import compute_module_sizes

from benchmarks.random_pair import QWEN36_27B_TEXT
from dflash_forge.targets.size import TargetSize, footprint

DRAFTER = 1_730_000_000  # elements: 3.2 GiB in bfloat16


@cache
def meta_model(dtype=torch.bfloat16):
    """Qwen3.6-27B: 50.1 GiB in bfloat16, of which the embedding and the head are 2.4 each."""
    with torch.device("meta"):
        config = hf.Qwen3_5TextConfig(**QWEN36_27B_TEXT)
        return hf.AutoModelForCausalLM.from_config(config, dtype=dtype)


@cache
def sized(dtype, packed):
    whole = footprint(meta_model(dtype), dtype.itemsize)
    quarters = [replace(part, weights=part.weights // 4) for part in whole.body]
    return replace(whole, body=tuple(quarters)) if packed else whole


@cache
def module_bytes():
    return compute_module_sizes(meta_model())


LARGE = TargetSize(
    sized,
    torch.bfloat16,
    quantized=False,
    stored_bytes=54 * 10**9,
    hidden=5120,
    whole=27 * 10**9,
    layer=383 * 10**6,
    per_token=24 * 10**9,
    head=248_320 * 5120,
)
DRAFTERS = [SimpleNamespace(tensors={"all": SimpleNamespace(elements=DRAFTER)})]
