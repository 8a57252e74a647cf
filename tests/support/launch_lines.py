"""Launch lines in the forms that model cards, recipes and scripts use, and what each one says.

TARGET is a hub id whose facts are bundled. /models stands for a folder that a test makes.
"""

from dataclasses import dataclass
from pathlib import Path

TARGET = "Qwen/Qwen3.6-27B"
DRAFTER = "z-lab/Qwen3.6-27B-DFlash"
IMAGE = "vllm/vllm-openai:v0.35.0"
SPEC = '{"method": "dflash", "model": "a/d", "num_speculative_tokens": 7}'


def compose(body, image=IMAGE):
    lines = "".join(f"    {line}\n" for line in body.split("\n"))
    return f"# ours\nservices:\n  llm:\n    image: {image}\n{lines}  db:\n    image: postgres\n"


def saved(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return name


@dataclass(frozen=True)
class Line:
    text: str
    engine: str
    drafter: str | None = DRAFTER
    drafts: int | None = 15
    target: str = TARGET
    method: str | None = "dflash"
    tensor_parallel: int = 1
    context: int | None = None
    dtype: str | None = None
    version: str | None = None
    replaced: tuple[str, ...] = ()  # words that export takes out, beside the drafter's own


JSON = f'{{"method": "dflash", "model": "{DRAFTER}", "num_speculative_tokens": 15}}'
ESCAPED = JSON.replace('"', '\\"')
SGLANG = {"engine": "sglang", "method": "DFLASH"}
LLAMA = {"engine": "llama.cpp", "target": "/models/target.gguf", "method": "draft-dflash"}

LINES = {
    "vllm, one line": Line(f"vllm serve {TARGET} --speculative-config '{JSON}'", "vllm"),
    "vllm, model card": Line(
        f"""vllm serve {TARGET} \\
  --speculative-config '{JSON}' \\
  --attention-backend flash_attn \\
  --max-num-batched-tokens 32768""",
        "vllm",
    ),
    "vllm, variables in front": Line(
        f"CUDA_VISIBLE_DEVICES=0,1 VLLM_USE_V2_MODEL_RUNNER=1 vllm serve {TARGET} -tp 2 "
        f"--max-model-len 32K --dtype bfloat16 -sc '{JSON}' --served-model-name qwen coder",
        "vllm", tensor_parallel=2, context=32768, dtype="bfloat16",
    ),
    "vllm, module and underscores": Line(
        f"python3 -m vllm.entrypoints.openai.api_server --model={TARGET} --tensor_parallel_size=4 "
        f"--speculative_config='{JSON}' --max_model_len 65536 --seed -1",
        "vllm", tensor_parallel=4, context=65536,
    ),
    "vllm, dotted keys": Line(
        f"uv run vllm serve --enable-prefix-caching {TARGET} --speculative-config.method dflash "
        f"--speculative-config.model {DRAFTER} -sc.num_speculative_tokens=7 --port 8001",
        "vllm", drafts=7,
        replaced=("--speculative-config.method", "dflash", "--speculative-config.model"),
    ),
    "vllm, shorthands": Line(
        f"vllm serve {TARGET} --spec-method dflash --spec-model {DRAFTER} --spec-tokens 15 "
        "--reasoning-parser qwen3",
        "vllm", replaced=("--spec-method", "dflash", "--spec-model", "--spec-tokens", "15"),
    ),
    "vllm, MTP recipe": Line(
        f"""$ vllm serve {TARGET} --port 8000 --tensor-parallel-size 8 --max-model-len 262144 \\
    --reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser qwen3_coder \\
    --speculative-config '{{"method":"qwen3_next_mtp","num_speculative_tokens":2}}'""",
        "vllm", None, 2, method="qwen3_next_mtp", tensor_parallel=8, context=262144,
    ),
    "vllm, no speculation": Line(
        f"nohup vllm serve {TARGET} --gpu-memory-utilization 0.92 --api-key \"$VLLM_KEY\" "
        """--limit-mm-per-prompt '{"image": 0}' > vllm.log 2>&1 &""",
        "vllm", None, None, method=None,
    ),
    "vllm, script": Line(
        f"""#!/usr/bin/env bash
set -euo pipefail
# Two cards, because one doesn't hold the cache.
export HF_HUB_OFFLINE=1
MODEL={TARGET}
DRAFT="{DRAFTER}"
exec vllm serve "$MODEL" \\
    --tensor-parallel-size "${{FORGE_TEST_TP:-2}}" \\
    --speculative-config "{{\\"method\\": \\"dflash\\", \\"model\\": \\"$DRAFT\\", \
\\"num_speculative_tokens\\": 15}}" \\
    --host 0.0.0.0 2>&1 | tee serve.log""",
        "vllm", tensor_parallel=2,
    ),
    "vllm, JSON over several lines": Line(
        f"""```bash
vllm serve {TARGET} \\
  --speculative-config '{{
    "model": "{DRAFTER}",
    "method": "dflash",
    "num_speculative_tokens": 8,
    "attention_backend": "FLASH_ATTN"
  }}' \\
  --kv-cache-dtype fp8
```""",
        "vllm", drafts=8,
    ),
    "vllm, docker": Line(
        f"""docker run --rm -it --gpus all --ipc=host -p 8000:8000 \\
  -v ~/.cache/huggingface:/root/.cache/huggingface \\
  --env "HF_TOKEN=$HF_TOKEN" \\
  vllm/vllm-openai:v0.28.0-cu129 \\
  --model {TARGET} \\
  --speculative-config '{JSON}'""",
        "vllm", version="0.28.0",
    ),
    "vllm, docker with mounts": Line(
        "sudo docker run -d --name qwen --runtime nvidia --shm-size 16g "
        f"--mount type=bind,src=/models,dst=/m,readonly vllm/vllm-openai:latest {TARGET} "
        """-sc '{"method":"dflash","model":"/m/drafter","num_speculative_tokens":15}' -tp 2""",
        "vllm", "/m/drafter", tensor_parallel=2,
    ),
    "vllm, shell in a container": Line(
        f"""podman run --device nvidia.com/gpu=all --entrypoint bash nvcr.io/nvidia/vllm:26.04-py3 \
-c "pip install -U transformers && vllm serve {TARGET} --dtype half -sc '{ESCAPED}'"
""",
        "vllm", dtype="half",
    ),
    "vllm, flags in an array": Line(
        f"""readonly MODEL={TARGET}
ARGS=(
  --tensor-parallel-size 2  # don't go higher
  # one token for each step
  --spec-method mtp --spec-tokens 1 --max-model-len 8192
)
vllm serve "${{MODEL:?}}" "${{ARGS[@]}}" --port 8000""",
        "vllm", None, 1, method="mtp", tensor_parallel=2, context=8192,
        replaced=("--spec-method", "mtp", "--spec-tokens", "1"),
    ),
    "vllm, from a terminal": Line(
        f"(venv) me@box:~/llm$ vllm serve --language-model-only {TARGET} -O3 -sc '{JSON}'", "vllm"
    ),
    "vllm, in tmux": Line(
        f"tmux new -d -s llm 'python -m vllm.entrypoints.cli.main serve {TARGET} -tp=2'",
        "vllm", None, None, method=None, tensor_parallel=2,
    ),
    "sglang, model card": Line(
        f"""# Optional: overlap scheduling
export SGLANG_ENABLE_SPEC_V2=1

python -m sglang.launch_server \\
    --model-path {TARGET} \\
    --speculative-algorithm DFLASH \\
    --speculative-draft-model-path {DRAFTER} \\
    --speculative-num-draft-tokens 16 \\
    --tp-size 1 \\
    --attention-backend fa3 \\
    --mem-fraction-static 0.75 \\
    --mamba-scheduler-strategy extra_buffer \\
    --trust-remote-code""",
        **SGLANG,
    ),
    "sglang, abbreviations": Line(
        f"sglang serve --model {TARGET} --tp 4 --speculative-algo DFLASH --context-len 131072 "
        f"--speculative-draft-model {DRAFTER} --speculative-dflash-block-size 8 --dtype bfloat16",
        **SGLANG, drafts=7, tensor_parallel=4, context=131072, dtype="bfloat16",
    ),
    "sglang, MTP recipe": Line(
        f"python -m sglang.launch_server --model-path {TARGET} --port 8000 --tp-size 8 "
        "--reasoning-parser qwen3 --speculative-algo NEXTN --speculative-num-steps 3 "
        "--speculative-eagle-topk 1 --speculative-num-draft-tokens 4",
        "sglang", None, 3, method="NEXTN", tensor_parallel=8,
        replaced=("NEXTN", "--speculative-num-steps", "3", "--speculative-eagle-topk", "1", "4"),
    ),
    "sglang, docker": Line(
        f"""docker run --gpus '"device=0,1"' --shm-size 32g -p30000:30000 \\
    -e SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1 -v /models:/models:ro \\
    lmsysorg/sglang:v0.5.15.post1-cu130 \\
    python3 -m sglang.launch_server --model-path {TARGET} --tp 2 --host 0.0.0.0 \\
    --speculative-algorithm DFLASH --speculative-draft-model-path /models/drafter""",
        **SGLANG, drafter="/models/drafter", drafts=None, tensor_parallel=2, version="0.5.15.post1",
    ),
    "sglang, copied from a web page": Line(
        f"python\xa0-m sglang.launch_server \\ \r\n\xa0\xa0--model-path {TARGET} \\ # ours\r\n"
        f"  # --disable-cuda-graph \\\r\n  --speculative-algorithm DFLASH\r\n"
        f"  --speculative-draft-model-path {DRAFTER} \\\r\n  --cuda-graph-bs 1 2 4 \\\r\n",
        **SGLANG, drafts=None,
    ),
    "llama.cpp, from a build": Line(
        "./build/bin/llama-server -m /models/target.gguf -md /models/drafter.gguf "
        "--spec-type draft-dflash --spec-draft-n-max 15 -ngl 99 -ngld 99 -fa on -c 16384 --jinja",
        **LLAMA, drafter="/models/drafter.gguf", context=16384,
    ),
    "llama.cpp, from the hub with MTP": Line(
        "llama-server -hf unsloth/Qwen3.6-27B-GGUF:UD-Q4_K_XL --spec-type ngram-mod "
        "--spec-type draft-mtp --spec-draft-n-max 2 --temp 0.6 -np 1 -ot '.ffn_.*_exps.=CPU'",
        "llama.cpp", None, 2, "unsloth/Qwen3.6-27B-GGUF:UD-Q4_K_XL", "ngram-mod,draft-mtp",
        replaced=("--spec-type", "ngram-mod", "draft-mtp", "2"),
    ),
    "llama.cpp, docker with variables": Line(
        """docker run --gpus all -v /models:/models -p 8080:8080 \\
  -e LLAMA_ARG_MODEL=/models/target.gguf -e LLAMA_ARG_CTX_SIZE=8192 \\
  ghcr.io/ggml-org/llama.cpp:server-cuda \\
  --model-draft /models/drafter.gguf --spec-type draft-dflash --host 0.0.0.0""",
        **LLAMA, drafter="/models/drafter.gguf", drafts=3, context=8192,
    ),
    "llama.cpp, the full image": Line(
        "docker --context gpu run -v /models:/models ghcr.io/ggml-org/llama.cpp:full-cuda --server "
        "-m /models/target.gguf -n -1 --chat-template-kwargs '{\"enable_thinking\":false}'",
        "llama.cpp", None, None, "/models/target.gguf", None,
    ),
    "llama.cpp, an old draft model": Line(
        "cd /models && llama-server --model target.gguf --model-draft small.gguf --draft-max 16 "
        "--draft-min 4 --cache-type-k q8_0",
        "llama.cpp", "small.gguf", 3, "target.gguf", None,
        replaced=("--draft-max", "16", "--draft-min"),
    ),
}  # fmt: skip
