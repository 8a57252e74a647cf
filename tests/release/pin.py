"""Pin a release: `python -m tests.release.pin`, once, in a checkout of it. Needs torch.

Writes tests/release/vVERSION, which the tests then pick up. Never regenerate an older folder.
Then raise `__version__`, and give the new one a section in CHANGELOG.md.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import torch
import transformers as hf
from huggingface_hub import constants
from safetensors.torch import save_file

import dflash_forge as api
from dflash_forge.measure.trace import Trace
from tests.release import surface
from tests.support import targets
from tests.support.models import DEPTH, VOCABULARY

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
}
PROMPTS = ("Name a river.", "Count to ten.", "Write a poem.", "Sort a list!!")


def succeed(line):
    outcome = surface.run(f"{line} --json")
    assert outcome.status in (0, 1), outcome.stdout
    return outcome.stdout


def write_models():
    torch.manual_seed(0)
    config = hf.Qwen3Config(
        **SIZES, vocab_size=VOCABULARY, num_hidden_layers=DEPTH, initializer_range=0.3
    )
    model = hf.Qwen3ForCausalLM(config).eval().requires_grad_(False).bfloat16()
    targets.save_target(model, "target")
    model.float()
    prompts = [[ord(letter) - 32 for letter in f"{prompt} >"] for prompt in PROMPTS]
    texts = [targets.plain_text(model, prompt, 24) for prompt in prompts]
    layers = {"num_hidden_layers": 1, "layer_types": ("full_attention",)}
    drafter = targets.fitted_drafter(model, texts, 150, **SIZES, **layers).bfloat16()
    targets.save_drafter(drafter, Path("drafter"))
    targets.save_drafter(drafter, Path("other"), **{"norm.weight": 2 * drafter.norm.weight})
    targets.save_config(drafter.config, Path("other/config.json"), mask_token_id=9)


def write_files():
    write_models()
    surface.cache_as(surface.TARGET, "target")
    surface.plant()
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": p}) + "\n" for p in PROMPTS))
    options = f"-t {surface.TARGET} --prompts prompts.jsonl --device cpu --dtype float32"
    smoke = f"smoke drafter {options} --max-new-tokens 24 --save-trace smoke.trace"
    Path("smoke.json").write_text(succeed(smoke))
    Path("recover.json").write_text(succeed(surface.COMMANDS["recover"]))
    Path("planted/drafter/config.json").unlink()
    Path("probe.json").write_text(succeed(surface.COMMANDS["probe"]))
    succeed(f"export drafter -t {surface.TARGET} --for llama.cpp -o gguf")
    Path("inferred").mkdir()
    succeed(f"infer-config drafter/model.safetensors -t {surface.TARGET} -o inferred/config.json")
    for name in ("compare", "tune"):
        line = surface.COMMANDS[name].replace("-t target", f"-t {surface.TARGET}")
        Path(f"{name}.json").write_text(succeed(line).replace(str(Path.cwd()), "/models"))
    succeed(f"trace {options} --max-new-tokens 24 --layers 0,2 --states states -o states.trace")
    write_states()


def write_states():
    """The files that vLLM would put beside the manifest."""
    trace, layers = Trace.open(Path("smoke.trace")), surface.load("states/manifest.json")["layers"]
    for index, text in enumerate(trace.texts):
        states = torch.stack([trace.hidden(index, layer) for layer in layers], dim=1)
        tensors = {"hidden_states": states, "token_ids": torch.tensor(text.tokens[:-1])}
        save_file(tensors, f"states/{index}.safetensors")


def schema_rules(schema, root, path=""):
    if "$ref" in schema:
        target = root
        for step in schema["$ref"].split("/")[1:]:
            target = target[step]
        schema = {**target, **schema}
    types = schema.get("type") or sorted(
        {surface.json_type(v) for v in schema.get("enum", [schema.get("const")])}
        if {"enum", "const"} & set(schema)
        else ()
    )
    types = types if isinstance(types, str) else " ".join(types)
    rules = {path: [types, " ".join(schema.get("required", ()))]}
    others = {"[]": schema.get("items"), "*": schema.get("additionalProperties")}
    for key, child in {**schema.get("properties", {}), **others}.items():
        if isinstance(child, dict):
            rules |= schema_rules(child, root, f"{path}/{key}")
    return rules


def describe_run(name):
    outcome = surface.run(f"{surface.COMMANDS[name]} --json")
    assert (outcome.status == 2) == (name == "failure"), outcome.stdout
    schema = surface.load(surface.ROOT / f"schemas/{name}.schema.json")
    paths = surface.attribute_paths(surface.call(name)) if name in surface.CALLS else ()
    return {
        "status": outcome.status,
        "keys": surface.key_paths(outcome.json),
        "schema": schema_rules(schema, schema),
        "attributes": sorted(paths),
    }


def readings():
    """What the release itself makes of the files that it wrote."""
    replay = json.loads(succeed(surface.COMMANDS["smoke"]))
    return {
        "replay": surface.figures(replay),
        "against": surface.figures(replay["against"]),
        "pages": {
            name: surface.figure_rows(api.markdown_report(name, surface.load(f"{name}.json")))
            for name in ("smoke", "recover", "probe")
        },
    }


def save(path, sections):
    """One line for each entry of each section."""
    blocks = (
        f"{json.dumps(name)}: {{\n"
        + ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        + "\n}"
        for name, entries in sections.items()
    )
    path.write_text("{\n" + ",\n".join(blocks) + "\n}\n")


def main():
    release = surface.HERE / f"v{api.__version__}"
    release.mkdir()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        constants.HF_HUB_OFFLINE, constants.HF_HUB_CACHE = True, str(Path("cache").resolve())
        write_files()
        shutil.copytree(".", release / "files", ignore=shutil.ignore_patterns("cache", "planted"))
        save(release / "readings.json", readings())
        save(release / "runs.json", {name: describe_run(name) for name in surface.COMMANDS})
        os.chdir(release)
    interface = {
        "library": {name: surface.public(name) for name in api.__all__},
        "commands": surface.command_line(),
        "findings": {"codes": surface.finding_codes()},
    }
    save(release / "interface.json", interface)


if __name__ == "__main__":
    main()
