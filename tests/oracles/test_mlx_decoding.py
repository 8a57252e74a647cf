"""The lines that export prints for MLX, run on its CPU backend and held against smoke."""

import subprocess
import sys

import httpx
import pytest

from dflash_forge import export, smoke
from tests.real_vllm.scenarios import edit
from tests.real_vllm.server import running, server_libraries
from tests.support.reciting import VARIANTS, save_reciting_target, trained_drafter
from tests.support.targets import save_drafter

pytestmark = pytest.mark.oracle

NEW_TOKENS = 80
# z-lab's command prints only the text. This also prints the tokens of each step.
COUNTING = """
import sys
from dflash import model_mlx

def counted(*arguments, generate=model_mlx.stream_generate, **options):
    for response in generate(*arguments, **options):
        print("step", len(response.tokens), file=sys.stderr)
        yield response

model_mlx.stream_generate = counted
"""


@pytest.fixture
def environment(oracle_environment, oracles):
    return oracle_environment | {"PYTHONPATH": f"{oracle_environment['PYTHONPATH']}:{oracles}/mlx"}


@pytest.mark.parametrize("variant", ["dflash", "dflash2"])
def test_zlabs_mlx_loop_takes_smokes_steps(variant, tmp_path, environment):
    target = save_reciting_target(tmp_path / "target")
    drafter = save_drafter(trained_drafter(**VARIANTS[variant]), tmp_path / "drafter")
    _, flag, code, *words = export(drafter, tmp_path / "out", engine="mlx", target=target).arguments
    line = [sys.executable, flag, COUNTING + code, *words, "--max-new-tokens", str(NEW_TOKENS)]
    done = subprocess.run(line, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    steps = [int(row.split()[1]) for row in done.stderr.splitlines() if row.startswith("step")]
    ours = smoke(drafter, target, prompts=words[-1:], max_new_tokens=NEW_TOKENS, device="cpu")
    assert done.stdout.strip() == ours.prompts[0].text.strip()
    assert len(list(filter(None, steps[1:]))) == ours.acceptance.steps < NEW_TOKENS / 2


@pytest.mark.parametrize("variant", VARIANTS)
def test_mlx_vlms_server_accepts_the_drafts(variant, tmp_path, environment):
    target = save_reciting_target(tmp_path / "target")
    drafter = save_drafter(trained_drafter(**VARIANTS[variant]), tmp_path / "drafter")
    # It needs both, and published Qwen3 models have them.
    edit(target / "config.json", {"rope_theta": 10_000})
    edit(target / "tokenizer_config.json", {"pad_token": "<unk>"})
    line = export(drafter, tmp_path / "out", engine="mlx-vlm", target=target).command
    messages = [{"role": "user", "content": "Name a river."}]
    body = {"model": str(target), "messages": messages, "max_tokens": NEW_TOKENS, "temperature": 0}
    paths = {"PYTHONPATH": f"{environment['PYTHONPATH']}:{server_libraries()}", "HF_HUB_OFFLINE": 1}
    with running(line, "mlx_vlm.server", "mlx_vlm.server", paths) as server:
        url = f"{server.url}/v1/chat/completions"
        reply = httpx.post(url, json=body, trust_env=False, timeout=300).json()
    ours = smoke(drafter, target, prompts=[messages], max_new_tokens=NEW_TOKENS, device="cpu")
    assert reply["choices"][0]["message"]["content"].strip() == ours.prompts[0].text.strip()
    # It shortens its blocks as it sees fit, and so takes more steps.
    assert ours.acceptance.steps <= reply["timings"]["draft_rounds"] < NEW_TOKENS / 2
