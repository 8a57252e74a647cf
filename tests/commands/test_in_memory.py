"""Each job gives for weights in memory what it gives for their saved file."""

import copy
import json
import re
import subprocess
import sys
from argparse import Namespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import dflash_forge
from dflash_forge import ForgeError, compare, diff, export, infer_config, inspect, smoke, validate
from dflash_forge.core.advice import NextSteps
from dflash_forge.engines.engine import ENGINE_NAMES
from tests.support import reciting
from tests.support.checkpoints import write_target
from tests.support.export import drafter_config, reduced_head, write_drafter
from tests.support.models import random_drafter, zlab_twin
from tests.support.targets import random_target, save_drafter, save_target


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    return tmp_path / "here"


@pytest.fixture
def target(tmp_path):
    return write_target(tmp_path / "target")


@pytest.fixture
def saved(tmp_path):
    return write_drafter(tmp_path / "saved")


@pytest.fixture
def state(saved):
    return load_file(saved / "model.safetensors")


@pytest.fixture
def config(saved):
    return json.loads((saved / "config.json").read_text())


@pytest.fixture
def module(state, config):
    from dflash.model import DFlashDraftModel
    from transformers import Qwen3Config

    module = DFlashDraftModel(Qwen3Config(**config | {"architectures": None})).bfloat16()
    module.load_state_dict(state)
    return module


def codes(report):
    return [each.code for each in report.findings]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def pasted(advice, **variables):
    """What the first call in a piece of advice gives."""
    return eval(
        re.search(r"`(dflash_forge\..*?)`", advice)[1], vars(sys.modules[__name__]) | variables
    )


def checkpointed(module):
    module.layers[0] = checkpoint_wrapper(module.layers[0])
    return torch.nn.ModuleDict({"module": torch.nn.ModuleDict({"_orig_mod": module})})


def with_optimizer(module):
    optimizer = torch.optim.Adam(module.parameters(), lr=0)
    sum(each.sum() for each in module.parameters()).backward()
    optimizer.step()
    return {"model": module.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}


def as_torchspec(module):
    names = {"fc": "context_proj", "hidden_norm": "context_norm", "norm": "final_norm"}
    parts = ((name.partition("."), each) for name, each in module.state_dict().items())
    return {f"draft_model.{names.get(a, a)}.{b}": each for (a, _, b), each in parts}


FORMS = {
    "parameters": lambda module: dict(module.named_parameters()),
    "wrapped": checkpointed,
    "with an optimizer": with_optimizer,
    "TorchSpec": as_torchspec,
    "strided": lambda m: {n: x.t().contiguous().t() for n, x in m.state_dict().items()},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_exports_the_same_folder(form, module, config, target, saved, here):
    for folder, weights in {"a": saved, "b": FORMS[form](module)}.items():
        export(weights, folder, engine="vllm", target=target, config=config, card=True)
    assert contents(here / "a") == contents(here / "b")


@pytest.mark.parametrize("engine", ENGINE_NAMES)
def test_an_export_is_byte_for_byte_that_of_the_file(engine, state, config, saved, here):
    target = write_target(here / "target")
    options = {"engine": engine, "target": target, "card": True}
    export(saved, "a", **options)
    export(state, "b", config=config, **options)
    assert contents(here / "a") == contents(here / "b")


def test_mixed_types_lie_as_the_safetensors_library_lays_them(state, config, target, saved, here):
    state |= reduced_head() | {"norm.weight": state["norm.weight"].float()}
    state["hidden_norm.weight"] = state["hidden_norm.weight"].half()
    config["draft_vocab_size"] = 50
    save_file(state, here / "mixed.safetensors", {"format": "pt"})
    for name, weights in {"a": here / "mixed.safetensors", "b": state}.items():
        export(weights, name, engine="vllm", target=target, config=config)
    assert contents(here / "a") == contents(here / "b")


def test_inspect_reads_the_header_and_the_values(module, saved):
    def seen(source):
        report = inspect(source, scan=True).to_json()
        return {key: report[key] for key in ("geometry", "features", "dtypes", "scan", "findings")}

    assert seen(module) == seen(saved)
    assert inspect(random_target()).geometry is None


@pytest.mark.slow
def test_numpy_arrays_need_no_torch(tmp_path, target):
    folder = write_drafter(tmp_path / "wide", dtype="float16")
    script = f"""
import sys, json, dflash_forge, safetensors.numpy
arrays = safetensors.numpy.load_file({str(folder / "model.safetensors")!r})
config = json.load(open({str(folder / "config.json")!r}))
dflash_forge.export(arrays, "out", engine="vllm", target={str(target)!r}, config=config)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert (
        contents(tmp_path / "here/out")["model.safetensors"]
        == contents(folder)["model.safetensors"]
    )


def test_infer_config_writes_only_where_it_is_told(state, saved, target, here):
    assert infer_config(state, target).config == infer_config(saved, target).config
    with pytest.raises(ForgeError, match="output"):
        infer_config(state, target, write=True)
    assert not any(here.iterdir())
    report = infer_config(state, target, output="mine.json")
    assert json.loads((here / "mine.json").read_text()) == report.config


def test_infer_config_does_not_guess_what_a_module_states(module, target, here):
    module.config.dflash_config["target_layer_ids"] = [2, 3, 7]
    report = infer_config(module, target, output="inferred.json")
    assert report.fields["target_layer_ids"].value == (2, 3, 7)
    assert diff(here / "inferred.json", module).ok


def test_a_trainers_settings_count_as_they_do_in_its_file(state, target):
    whole = {"model": state, "args": Namespace(target_layer_ids=[2, 3, 7], block_size=5)}
    torch.save(whole, "whole.pt")
    report = infer_config(whole, target)
    assert report.fields["target_layer_ids"].value == (2, 3, 7)
    assert report.config == infer_config("whole.pt", target).config


def test_validate_takes_them_in_the_ways_that_one_would_try(module, state, config, saved, target):
    for report in (
        validate(config, weights=state, target=target),
        validate(state, config=config, target=target),
        validate(saved / "config.json", weights=state, target=target),
    ):
        assert (codes(report), report.unchecked) == ([], ())
    report = validate(module, target=target)
    module.save_pretrained("module")
    assert (codes(report), report.unchecked) == (codes(validate("module", target=target)), ())
    assert codes(validate(module.config, weights=module, target=target)) == codes(report)
    with pytest.raises(ForgeError, match="language model"):
        validate(random_target())
    assert validate(config).unchecked == ("weights", "target")
    with pytest.raises(ForgeError, match="config=config"):
        validate(state, config)


def test_a_repair_is_a_copy(state, config, target):
    wrong = config | {"intermediate_size": 64}
    assert not validate(wrong, weights=state, target=target).ok
    with pytest.raises(ForgeError) as refusal:
        infer_config(state, target, config=wrong, overrides={"block_size": 4})
    report = pasted(refusal.value.finding.fix, config=wrong, state_dict=state)
    assert report.ok
    assert (report.repaired["intermediate_size"], wrong["intermediate_size"]) == (48, 64)


def test_diff_compares_values(module, saved):
    assert diff(module, saved, values=True).ok
    changed = copy.deepcopy(module)
    changed.fc.weight.data[0] += 1
    assert [each.name for each in diff(module, changed, values=True).values.changes] == [
        "fc.weight"
    ]


def with_adapter(state):
    names = {"fc.weight": "fc.base_layer.weight"}
    state = {names.get(n, n): x for n, x in state.items()} | {
        "fc.lora_A.default.weight": torch.ones(2, 96)
    }
    return {f"base_model.model.{name}": each for name, each in state.items()}


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda state: {}, "holds no model weights"),
        (lambda state: drafter_config(), "may be a config"),
        (lambda state: list(state.values()), "type list"),
        (lambda state: state["fc.weight"], "type Tensor"),
        (lambda state: random_target(), "language model"),
        (lambda state: {n: x.to("meta") for n, x in state.items()}, "meta tensor"),
        (lambda state: {n: x for n, x in state.items() if n != "norm.weight"}, "lacks norm.weight"),
        (with_adapter, "merge_and_unload"),
    ],
)
def test_what_is_no_drafter_gets_one_message(make, said, state, config, target, here):
    with pytest.raises(ForgeError, match=said):
        export(make(state), "out", engine="vllm", target=target, config=config)
    assert not any(here.iterdir())


def test_weights_in_place_of_any_other_path_are_refused_and_not_printed(state, saved, target):
    for call in (
        lambda: infer_config(saved, state),
        lambda: infer_config(saved, target, config=state),
        lambda: export(saved, state, engine="vllm"),
        lambda: export(saved, "out", engine="vllm", target=target, figures=state),
        lambda: validate(saved, command=state),
        lambda: dflash_forge.doctor(state),
        lambda: dflash_forge.probe(state),
    ):
        with pytest.raises(ForgeError) as refusal:
            call()
        assert "tensor(" not in str(refusal.value)


def test_next_steps_for_memory_are_calls_that_run(state, config, target, here):
    steps, names = (
        NextSteps("<state_dict>", str(target), "<config>"),
        {"state_dict": state, "config": config},
    )
    assert pasted(f"`{steps.export('vllm', '--drafts', '3')}`", **names).draft_tokens == 3
    inferred = pasted(
        f"`{steps.infer_config('--set', 'block_size=4', '--no-references')}`", **names
    )
    assert (inferred.fields["block_size"].value, inferred.output) == (4, None)
    with pytest.raises(ForgeError) as refusal:
        validate(state)
    assert (
        pasted(refusal.value.finding.fix.replace("'TARGET'", "target"), target=target, **names)[
            "hidden_size"
        ]
        == 32
    )


@pytest.mark.slow
def test_a_trainer_is_told_of_other_taps_and_its_report_makes_a_card(tmp_path, here):
    target, drafter = reciting.save_reciting_target(tmp_path / "t"), reciting.trained_drafter()
    folder, module = save_drafter(drafter, tmp_path / "d"), zlab_twin(drafter)
    save_file(drafter.state_dict(), folder / "model.safetensors", {"format": "pt"})
    state, config = drafter.state_dict(), json.loads((folder / "config.json").read_text())
    on_file = smoke(folder, target, max_new_tokens=48, save_trace="trace")
    report = smoke(state, target, config=config, trace="trace")
    assert report.acceptance == on_file.acceptance
    assert report.subject.weights == on_file.subject.weights
    ranking = compare([module, module], target, trace="trace").ranking
    assert [each.name for each in ranking] == ["<module>", "<module_2>"]

    (here / "report.json").write_text(json.dumps(report.to_json()))
    export(folder, "a", engine="vllm", target=target, figures="report.json")
    exported = export(state, "b", engine="vllm", target=target, config=config, figures=report)
    assert contents(here / "a") == contents(here / "b")
    assert "report-unchecked" not in codes(exported)

    config["dflash_config"]["target_layer_ids"] = [0, 3]
    wrong = smoke(state, target, config=config, trace="trace")
    assert wrong.verdict == "misconfigured"
    assert not re.search(r"dflash-forge [^`]*<", json.dumps(wrong.to_json()))
    (fix,) = (each.fix for each in wrong.findings if "the trainer" in each.fix)
    mended = pasted(fix, state_dict=state, config=config)
    assert mended["dflash_config"]["target_layer_ids"] == list(reciting.TAPS)


def test_a_loaded_target_will_do_unless_an_engine_must_find_it(here):
    model, module = random_target(), zlab_twin(random_drafter())
    assert validate(module, target=model).unchecked == ()
    with pytest.raises(ForgeError, match="Save it"):
        export(module, "out", engine="vllm", target=model)
    model = type(model).from_pretrained(save_target(model, here / "target"))
    assert str(here / "target") in export(module, "out", engine="vllm", target=model).arguments
