"""Quantize a model with the libraries that users' targets come from. Install those separately.

    python -m benchmarks.formats.make MODEL_FOLDER OUT FORMAT...

Calibration is a few short texts, so the methods that need it do less well than they could.
"""

import argparse
import shutil
from functools import partial
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

GROUP = 64  # SmolLM2's width, 576, is no multiple of the usual 128
TEXTS = [
    "Write a Python function that returns the sum of the even numbers in a list, and explain it.",
    "A train covers 240 km in three hours. How long does it need for 400 km at the same speed?",
    "The kettle had just boiled when the lights went out, so we drank our tea in the dark.",
    "Give three tips for sleeping well, and say briefly why each of them helps most people.",
]


def load(source):
    (name,) = transformers.AutoConfig.from_pretrained(source).architectures
    return getattr(transformers, name).from_pretrained(source, dtype=torch.bfloat16)


def calibration(source):
    tokenizer = AutoTokenizer.from_pretrained(source)
    ids = tokenizer("\n".join(TEXTS * 2), return_tensors="pt").input_ids
    return ids[:, :128]


def transformers_fp8(source, out):
    """The layout of Qwen's and DeepSeek's FP8 releases, from transformers' own quantizing step."""
    from types import SimpleNamespace

    from safetensors.torch import save_file
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    model, config = load(source), FineGrainedFP8Config(weight_block_size=(GROUP, GROUP))
    step, tensors = Fp8Quantize(SimpleNamespace(quantization_config=config)), {}
    for name, weight in model.named_parameters():
        tensors |= step.convert({name: [weight]}) if "_proj" in name else {name: weight}
    model.config.quantization_config = config
    model.config.save_pretrained(out)
    save_file(tensors, out / "model.safetensors")


def llm_compressor(scheme, source, out, **weights):
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from torch.utils.data import DataLoader

    model, group = load(source), preset_name_to_scheme(scheme, ["Linear"])
    ignore = ["lm_head", "re:.*visual.*", "re:.*mlp.gate$", "re:.*shared_expert_gate$"]
    group.weights = group.weights.model_copy(update=weights)
    recipe = QuantizationModifier(config_groups={"group_0": group}, ignore=ignore)
    data = DataLoader([{"input_ids": calibration(source)[0]}]) if scheme == "NVFP4" else None
    oneshot(
        model=model, processor=AutoTokenizer.from_pretrained(source), recipe=recipe, dataset=data
    )
    model.save_pretrained(out, save_compressed=True)


def modelopt(recipe, source, out):
    import modelopt.torch.quantization as quantization
    from modelopt.recipe import load_recipe
    from modelopt.torch.export import export_hf_checkpoint

    if "/" in recipe:
        settings = load_recipe(recipe).quantize.model_dump() | {"algorithm": None}
    else:
        settings = getattr(quantization, recipe)
    model = quantization.quantize(load(source), settings, lambda model: model(calibration(source)))
    export_hf_checkpoint(model, export_dir=out)


def auto_round(layout, source, out, **options):
    """Rounds to nearest, and packs for AutoAWQ, AutoGPTQ or itself."""
    from auto_round import AutoRound

    options = options if "scheme" in options else {"group_size": GROUP} | options
    if options.get("scheme") == "NVFP4":  # its inputs have scales too
        options |= {"dataset": [calibration(source)], "nsamples": 1, "seqlen": 128, "batch_size": 1}
    job = AutoRound(str(source), iters=0, disable_opt_rtn=True, **options)
    _, folder = job.quantize_and_save(str(out.with_suffix(".work")), format=layout)
    shutil.move(folder, out)
    shutil.rmtree(out.with_suffix(".work"), ignore_errors=True)


def gptqmodel(source, out, **options):
    from gptqmodel import GPTQModel, QuantizeConfig

    config = QuantizeConfig(group_size=GROUP, device="cpu", offload_to_disk=False, **options)
    model, ids = GPTQModel.load(str(source), config), calibration(source)
    model.quantize([{"input_ids": ids[0], "attention_mask": torch.ones_like(ids[0])}])
    model.save(str(out))


def bitsandbytes(source, out, **options):
    from transformers import BitsAndBytesConfig

    AutoModelForCausalLM.from_pretrained(
        source, quantization_config=BitsAndBytesConfig(**options), device_map="cpu"
    ).save_pretrained(out)


def lora(source, out, **options):
    """A small random update, in place of a fine-tune."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    model = get_peft_model(load(source), LoraConfig(target_modules="all-linear", **options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.02)
    model.save_pretrained(out)


MAKERS = {
    "fp8-blocks": transformers_fp8,
    "ct-fp8": partial(llm_compressor, "FP8_DYNAMIC"),
    "ct-w8a8": partial(llm_compressor, "W8A8"),
    "ct-w4a16": partial(llm_compressor, "W4A16", group_size=GROUP),
    "ct-w4a16-asym": partial(llm_compressor, "W4A16_ASYM", group_size=GROUP),
    "ct-nvfp4": partial(llm_compressor, "NVFP4"),
    "ct-mxfp4": partial(llm_compressor, "MXFP4A16"),
    "modelopt-fp8": partial(modelopt, "FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": partial(modelopt, "W4A16_NVFP4_CFG"),
    "modelopt-fp8-blocks": partial(modelopt, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    "modelopt-q8": partial(modelopt, "general/ptq/q8_0"),
    "awq": partial(gptqmodel, bits=4, sym=False, method="awq", format="gemm"),
    "gptq": partial(gptqmodel, bits=4, desc_act=True),
    "auto-round-awq": partial(auto_round, "auto_awq", sym=False),
    "auto-round-gptq-3bit": partial(auto_round, "auto_gptq", bits=3),
    "auto-round": partial(auto_round, "auto_round"),
    "auto-round-asym": partial(auto_round, "auto_round", sym=False),
    "auto-round-padded": partial(auto_round, "auto_round", group_size=48),
    "auto-round-mxfp4": partial(auto_round, "auto_round", scheme="MXFP4", disable_model_free=True),
    "auto-round-nvfp4": partial(auto_round, "auto_round", scheme="NVFP4"),
    "bnb-nf4": partial(
        bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "bnb-int8": partial(bitsandbytes, load_in_8bit=True),
    "lora": lora,
    "dora": partial(lora, use_dora=True, use_rslora=True, rank_pattern={"v_proj": 4}),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("formats", nargs="+", choices=MAKERS)
    given = parser.parse_args()
    for name in given.formats:
        MAKERS[name](given.source, given.out / name)
        AutoTokenizer.from_pretrained(given.source).save_pretrained(given.out / name)
