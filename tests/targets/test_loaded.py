"""A model that the caller has loaded, held against the same model given as a path."""

import json
import shutil
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from accelerate import dispatch_model
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from safetensors.torch import save_file

from dflash_forge import infer_config, validate
from dflash_forge.checkpoint.values import fingerprint
from dflash_forge.core.findings import ForgeError
from dflash_forge.measure.runner import Runner
from dflash_forge.measure.texts import TextOptions
from dflash_forge.measure.trace import every_layer
from dflash_forge.rules.case import Case
from dflash_forge.targets import tensors
from dflash_forge.targets.load import load_target
from dflash_forge.targets.machine import GIB, Machine, PlacementOptions
from dflash_forge.targets.target import Target
from tests.support.models import DEPTH, random_drafter
from tests.support.real_gpu import REAL, exact_float32
from tests.support.simulated_gpus import simulated_gpus
from tests.support.targets import FAMILIES, SIZES, random_target, save_drafter, save_target

ASKED = {"prompts": ["Name a colour.", "Count to 9", "Why so?"], "max_new_tokens": 6}
_TURNS = [{"role": "user", "content": "Why so?"}, {"role": "assistant", "content": "It just is."}]
WRITTEN = {"text": [{"messages": _TURNS}]}
both_sources = pytest.mark.parametrize("text", [ASKED, WRITTEN], ids=["asked", "written"])
LAYERS = every_layer(DEPTH)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("loaded")
    target = save_target(random_target().bfloat16(), root / "target")
    drafter = save_drafter(random_drafter(), root / "drafter")
    tokenizer = hf.AutoTokenizer.from_pretrained(target)
    found = SimpleNamespace(target=target, drafter=drafter, tokenizer=tokenizer)
    found.trace = root / "trace.safetensors"
    run(found, target, **ASKED, save_trace=found.trace)
    return found


def from_files(saved, dtype=torch.float32):
    return hf.AutoModelForCausalLM.from_pretrained(saved.target, dtype=dtype)


def run(saved, target, *, progress=lambda *_: None, device=None, **text):
    case = Case.open(saved.drafter, load_target(target))
    device = device or (None if case.target.model else "cpu")
    options = TextOptions.parse(**text), PlacementOptions(device=device)
    with Runner(case.target, *options, progress) as runner:
        runner.prepare([case.reading()], LAYERS)
        trace = runner.trace
        return SimpleNamespace(
            texts=trace.texts.items,
            steps=runner.score(case.reading()).lengths,
            states=torch.cat([trace.features(at, LAYERS) for at in range(len(trace.texts))]),
            codes={finding.code for finding in runner.findings},
            runner=runner,
        )


def assert_alike(ours, theirs):
    assert (ours.texts, ours.steps) == (theirs.texts, theirs.steps)
    torch.testing.assert_close(ours.states, theirs.states, atol=2e-3, rtol=2e-3)


def refusal(call, *args, **kwargs):
    with pytest.raises(ForgeError) as caught:
        call(*args, **kwargs)
    return caught.value.finding


@pytest.mark.slow
@both_sources
@pytest.mark.parametrize("family", ["qwen3-moe", "qwen3.5-multimodal", "llama", "gemma3"])
def test_a_model_without_files_gives_what_its_files_give(saved, family, text, tmp_path):
    model, trace = random_target(family), tmp_path / "trace.safetensors"
    folder = save_target(deepcopy(model), tmp_path / "target")
    ours = run(saved, (model, hf.AutoTokenizer.from_pretrained(folder)), **text, save_trace=trace)
    assert_alike(ours, run(saved, folder, **text))
    assert not run(saved, folder, trace=trace).codes & {"trace-target-unknown"}


def test_the_weights_in_memory_count_and_not_those_that_its_name_leads_to(saved, tmp_path):
    model = from_files(saved).requires_grad_(False)
    model.model.layers[1].mlp.up_proj.weight.mul_(1.5)
    ours = run(saved, model, **ASKED)
    assert_alike(ours, run(saved, save_target(model, tmp_path), **ASKED))
    assert refusal(run, saved, model, trace=saved.trace).code == "trace-other-target"


def test_a_change_to_the_experts_alone_makes_another_target(saved, tmp_path):
    model, trace = random_target("qwen3-moe"), tmp_path / "trace.safetensors"
    run(saved, save_target(model, tmp_path / "target"), **WRITTEN, save_trace=trace)
    model.model.layers[2].mlp.experts.down_proj.mul_(1.1)
    assert refusal(run, saved, (model, saved.tokenizer), trace=trace).code == "trace-other-target"


def state_of(model, tokenizer):
    modules = {
        name: {key: dict(x) if isinstance(x, dict) else x for key, x in vars(module).items()}
        for name, module in model.named_modules()
    }
    for module in modules.values():  # tensors are compared by identity
        for key in ("_parameters", "_buffers"):
            module[key] = {name: id(each) for name, each in module[key].items()}
    weights = [(x.data_ptr(), x.stride(), x.requires_grad, x._version) for x in model.parameters()]
    configs = deepcopy([vars(model.config), vars(model.generation_config)])
    return modules, weights, configs, tokenizer.backend_tokenizer.to_str(), tokenizer.padding_side


@both_sources
@pytest.mark.parametrize("fails", [False, True])
def test_a_model_in_training_runs_without_dropout_and_is_left_as_it_was(saved, text, fails):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    torch.manual_seed(0)
    config = hf.Qwen3Config(**SIZES, attention_dropout=0.5, rope_parameters=rope)
    model, tokenizer = hf.Qwen3ForCausalLM(config).eval(), deepcopy(saved.tokenizer)
    expected = run(saved, (model, saved.tokenizer), **text)
    model.train().model.layers[0].eval().requires_grad_(False)
    model.gradient_checkpointing_enable()
    model.config.update({"output_hidden_states": True, "return_dict": False, "use_cache": False})
    model.model.rotary_emb.max_seq_len_cached *= 2  # as after a long text; a short one resets it
    tokenizer("abc", truncation=True, max_length=2)
    calls = []

    def count(*_):
        calls.append(None)
        if fails and len(calls) > 1:
            raise KeyboardInterrupt

    model.model.layers[1].mlp.register_forward_hook(count)
    model.model.norm.register_forward_hook(count)
    before = state_of(model, tokenizer)
    if fails:
        with pytest.raises(KeyboardInterrupt):
            run(saved, (model, tokenizer), **text)
    else:
        assert_alike(run(saved, (model, tokenizer), **text), expected)
    assert calls and state_of(model, tokenizer) == before


@both_sources
def test_a_model_that_accelerate_has_offloaded(saved, text, tmp_path):
    expected = run(saved, from_files(saved), **text)
    places = {f"model.layers.{at}": "disk" if at % 2 else "cpu" for at in range(DEPTH)}
    places |= {"model.embed_tokens": "disk", "lm_head": "disk", "model.norm": "cpu"}
    model = dispatch_model(from_files(saved), places, offload_dir=tmp_path)
    for _ in range(2):
        assert_alike(run(saved, model, **text), expected)
    assert "trace-target-unknown" not in run(saved, model, trace=saved.trace).codes


@pytest.mark.slow
def test_wrappers_are_looked_through_and_nothing_is_compiled(saved):
    model = from_files(saved)
    expected = run(saved, model, **WRITTEN)
    model.model.layers[0].compile(backend=lambda *_: pytest.fail("compiled"))
    wrapped = torch.compile(torch.nn.DataParallel(model), backend="eager")
    assert_alike(run(saved, wrapped, **WRITTEN), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_trace_from_files_serves_the_loaded_model_and_the_reverse(saved, dtype, tmp_path):
    model, trace = from_files(saved, dtype), tmp_path / "trace.safetensors"
    replayed = run(saved, model, trace=saved.trace)
    assert not replayed.codes and not replayed.runner.passes
    run(saved, model, **ASKED, save_trace=trace)
    assert not run(saved, saved.target, trace=trace).codes
    other = save_target(random_target(seed=1), tmp_path / "other")
    assert refusal(run, saved, other, trace=trace).code == "trace-other-target"


def test_a_trace_without_samples_is_known_by_its_fingerprint_or_not_at_all(
    saved, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(Target, "samples", ())
        run(saved, saved.target, **ASKED, save_trace=(trace := tmp_path / "old.safetensors"))
    assert not run(saved, from_files(saved), trace=trace).codes
    other = random_target(seed=1), saved.tokenizer
    assert run(saved, other, trace=trace).codes == {"trace-target-unknown"}


class Adapted(torch.nn.Module):
    def __init__(self, base_layer):
        super().__init__()
        self.base_layer = base_layer
        vars(self)["weight"] = base_layer.weight  # as PEFT passes it on

    def forward(self, hidden):
        return self.base_layer(hidden) * 2


def test_an_adapter_that_is_not_merged_runs_and_is_not_taken_for_its_base(saved):
    model, merged = from_files(saved), from_files(saved).requires_grad_(False)
    mlp = model.model.layers[0].mlp
    mlp.down_proj = Adapted(mlp.down_proj)
    mlp.down_proj.lora_A = torch.nn.Linear(2, 2)
    merged.model.layers[0].mlp.down_proj.weight.mul_(2)
    assert_alike(run(saved, model, **ASKED), run(saved, merged, **ASKED))
    assert run(saved, model, trace=saved.trace).codes == {"trace-target-unknown"}
    model.lm_head = Adapted(model.lm_head)
    assert "adapter" in refusal(run, saved, model, **ASKED).message


def test_with_a_trace_only_the_embedding_and_the_head_are_read_whole(saved, monkeypatch):
    names, mapped = set(), tensors._mapped
    monkeypatch.setattr(tensors, "_mapped", lambda x: names.add(x.stored_name) or mapped(x))
    run(saved, saved.target, trace=saved.trace)
    assert names == {"model.embed_tokens.weight", "lm_head.weight"}


def on_meta():
    with torch.device("meta"):
        return FAMILIES["qwen3"]()


def partitioned():
    model = random_target()
    model.lm_head.weight.ds_id = 0
    return model


def compressed():
    model = random_target()
    model.ct_decompress_hook = model.register_forward_pre_hook(lambda *_: pytest.fail("it ran"))
    return model


@pytest.mark.parametrize(
    ("make", "code", "words"),
    [
        (lambda: random_target().model, "target-unsupported", "output head"),
        (on_meta, "target-unsupported", "meta device"),
        (partitioned, "target-unsupported", "sharded"),
        (lambda: random_target().state_dict(), "target-unsupported", "not a transformers model"),
        (lambda: 7, "target-unsupported", "not a transformers model"),
        (compressed, "target-unsupported", "decompressed"),
        (random_drafter, "target-is-drafter", "drafter"),
        (lambda: (random_target(), "org/name"), "tokenizer-invalid", "not one of transformers"),
        (random_target, "tokenizer-invalid", "tokenizer="),
    ],
)
def test_what_cannot_be_a_target_is_refused(saved, make, code, words):
    finding = refusal(run, saved, make(), **ASKED)
    assert finding.code == code and words in f"{finding.message} {finding.fix}"


@pytest.mark.parametrize("rows", [50, 2000])
def test_a_tokenizer_of_another_size_is_refused(saved, rows):
    model = hf.Qwen3ForCausalLM(hf.Qwen3Config(**SIZES | {"vocab_size": rows}))
    assert refusal(load_target, model, saved.tokenizer).code == "tokenizer-invalid"


def test_header_functions_say_of_a_loaded_model_what_they_say_of_its_files(saved):
    model = from_files(saved, torch.bfloat16)
    for target in (model, (model, saved.tokenizer)):
        assert load_target(target).tokens == load_target(saved.target).tokens
        for function in (infer_config, validate):
            ours, theirs = (function(saved.drafter, target=x) for x in (target, saved.target))
            assert ours.to_json() == theirs.to_json() | {"target_origin": "loaded"}
    checkpoints = [Target(load_target(x)).stored.checkpoint for x in (model, saved.target)]
    assert len({*map(fingerprint, checkpoints)}) == 1


def test_a_model_without_a_name_or_values_still_gives_a_config(saved):
    config = infer_config(saved.drafter, on_meta()).config
    assert config["num_target_layers"] == DEPTH and "<target>" not in json.dumps(config)


def test_a_drafters_tables_are_compared_with_those_in_memory(saved, tmp_path):
    model = from_files(saved).requires_grad_(False)
    drafter = shutil.copytree(saved.drafter, tmp_path / "drafter")
    head = {"lm_head.weight": model.lm_head.weight.add_(1)}
    save_file(random_drafter().state_dict() | head, drafter / "model.safetensors")
    for target, code in ((model, "table-copied"), (saved.target, "table-trained")):
        assert code in {x.code for x in Case.open(drafter, target).with_tables_compared().notices}


@pytest.mark.slow
@both_sources
@pytest.mark.parametrize("kind", ["simulated", pytest.param("real", marks=REAL)])
def test_on_a_gpu_the_drafter_goes_beside_the_head(saved, text, kind):
    expected = run(saved, from_files(saved), **text)
    gpu = torch.device("cuda", 1 if kind == "simulated" else torch.cuda.device_count() - 1)
    with simulated_gpus([9 * GIB, 8 * GIB]) if kind == "simulated" else exact_float32() as gpus:
        model = from_files(saved).to(gpu)
        ours, on_host = (run(saved, model, device=at, **text) for at in (None, "cpu"))
        assert (ours.runner.placement.home, ours.runner.device) == (gpu, str(gpu))
        assert (on_host.runner.placement.home.type, on_host.runner.device) == ("cpu", str(gpu))
        assert (gpus.current if kind == "simulated" else torch.cuda.current_device()) == 0
        assert not run(saved, model, trace=saved.trace).codes
        assert run(saved, from_files(saved), **text).runner.placement.home.type == "cpu"
    assert_alike(ours, expected)
    assert_alike(on_host, expected)


@pytest.mark.slow
@both_sources
def test_a_device_map_over_two_gpus(saved, text):
    expected = run(saved, from_files(saved), **text)
    places = {f"model.layers.{at}": at // 2 for at in range(DEPTH)}
    places |= {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 1, "lm_head": 1}
    with simulated_gpus([8 * GIB] * 2) as gpus:
        model = from_files(saved)
        for name, at in places.items():
            gpu = torch.device("cuda", at)
            add_hook_to_module(model.get_submodule(name).to(gpu), AlignDevicesHook(gpu))
        ours = run(saved, model, **text)
    assert_alike(ours, expected)
    assert ours.runner.placement.home.index == 1 and min(gpus.products.values()) > 0


@both_sources
@pytest.mark.parametrize("offloaded", ["model.embed_tokens", "model.layers.1", "lm_head"])
@pytest.mark.parametrize("gpu", [pytest.param(0, marks=REAL)])
def test_a_device_map_over_a_gpu_and_the_host(saved, text, offloaded, gpu):
    names = ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"]
    places = dict.fromkeys([*names, *(f"model.layers.{at}" for at in range(DEPTH))], gpu)
    model = dispatch_model(from_files(saved), places | {offloaded: "cpu"})
    with exact_float32():
        assert_alike(run(saved, model, **text), run(saved, from_files(saved), **text))


@pytest.mark.parametrize("kind", ["simulated", pytest.param("real", marks=REAL)])
def test_memory_that_this_process_has_cached_counts_as_free(kind, monkeypatch):
    def free():
        return Machine.here().gpus.free([0])[0]

    if kind == "real":
        torch.empty(2 * GIB, dtype=torch.uint8, device="cuda:0")  # freed at once, into the cache
        assert free() > torch.cuda.mem_get_info(0)[0] + GIB
        return
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 70 * GIB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 50 * GIB)
    with simulated_gpus([GIB]):
        assert free() == 21 * GIB


def test_a_drafter_without_room_beside_the_head_takes_no_other_gpu(saved):
    with simulated_gpus([8 * GIB, GIB]) as gpus:
        ran = run(saved, from_files(saved).to("cuda:1"), trace=saved.trace)
    assert ran.runner.placement.home.type == "cpu" and ran.codes == {"gpus-full"}
    assert gpus.contexts == {1}
