"""Each engine's own file discovery and weight loader, on the folders that validate judges."""

import pytest

from dflash_forge.engines.engine import engine_named
from tests.support.loader_cases import CASES, write_case

pytestmark = pytest.mark.oracle

_SETTINGS = '{{"method": "dflash", "model": "{}", "num_speculative_tokens": 7}}'
LINES = {
    "vllm": lambda drafter, target: [
        *("vllm", "serve", target, "--speculative-config", _SETTINGS.format(drafter))
    ],
    "sglang": lambda drafter, target: [
        *("python", "-m", "sglang.launch_server", "--model-path", target),
        *("--speculative-algorithm", "DFLASH", "--speculative-draft-model-path", drafter),
    ],
}


@pytest.mark.parametrize("engine", LINES)
def test_a_server_fills_every_parameter_unless_we_object(in_release, subtests, tmp_path, engine):
    lines = [LINES[engine](*map(str, write_case(tmp_path / name, name))) for name in CASES]
    results = in_release(engine, engine_named(engine).version, lines, load=True)
    for (name, case), result in zip(CASES.items(), results, strict=True):
        with subtests.test(name):
            if engine not in case.fails:
                assert result.get("unfilled") == [], result
            elif engine == "vllm":
                assert "There is no module or parameter named" in result["error"]
            else:  # it raises nothing, and would serve these as they were initialised
                left = (
                    "layers.0.self_attn.o_proj.weight_packed"
                    if name == "packed MLP"
                    else "fc.weight"
                )
                assert left in result["unfilled"]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.packed])
def test_zlab_fills_every_parameter_unless_we_object(tmp_path, name):
    from dflash.model import DFlashDraftModel

    drafter, _ = write_case(tmp_path, name)
    code = CASES[name].fails.get("z-lab")
    if code == "engine-files":
        with pytest.raises(OSError, match=r"no file named model\.safetensors"):
            DFlashDraftModel.from_pretrained(drafter)
    else:
        _, notes = DFlashDraftModel.from_pretrained(drafter, output_loading_info=True)
        assert ("fc.weight" in notes["missing_keys"]) == bool(code)
        assert bool(notes["missing_keys"]) == bool(code)


def test_sglang_passes_the_targets_quantization_to_the_drafter(in_release, tmp_path):
    line = [*LINES["sglang"](*map(str, write_case(tmp_path, "plain"))), "--quantization", "awq"]
    cured = [*line, "--speculative-draft-model-quantization", "unquant"]
    results = in_release("sglang", engine_named("sglang").version, [line, cured], load=True)
    assert "Cannot find the config file for awq" in results[0]["error"]
    assert results[1].get("unfilled") == [], results[1]
