"""Small logs in each engine's own format."""

from __future__ import annotations

import io

from dflash_forge.engines.logs.log import Log
from dflash_forge.engines.logs.read import read_log

DRAFTING = "{'method': 'dflash', 'model': 'org/drafter', 'num_speculative_tokens': 3}"
READY = "INFO:     Application startup complete.\n"
METRICS = (
    "SpecDecoding metrics: Mean acceptance length: 2.20, Accepted throughput: 1.20 tokens/s, "
    "Drafted throughput: 3.00 tokens/s, Accepted: 12 tokens, Drafted: 30 tokens, "
    "Per-position acceptance rate: 0.600, 0.400, 0.200, Avg Draft acceptance rate: 40.0%"
)


def read(text: str | bytes) -> Log:
    return read_log(io.BytesIO(text.encode() if isinstance(text, str) else text), "server.log")


def failed(log: Log) -> list[str]:
    return [each.text for each in log.failures]


def vllm(text: str, level: str = "INFO", worker: str = "APIServer", site: str = "core") -> str:
    prefix = f"({worker} pid=7) {level} 05-01 12:00:00 [{site}.py:12]"
    return "".join(f"{prefix} {line}\n" for line in text.splitlines())


def vllm_start(version: str = "0.36.0", more: str = "") -> str:
    return vllm(
        f" ▄▄ ▄█ █     █     █ ▀▄▀ █  version {version}\n"
        f"non-default args: {{'model_tag': 'org/target', {more}'speculative_config': {DRAFTING}}}"
    )


def traceback(exception: str, function: str = "load_weights", package: str = "vllm/v1") -> str:
    return (
        "Traceback (most recent call last):\n"
        f'  File "/site-packages/{package}/worker.py", line 3, in {function}\n'
        "    loader.load(weights)\n"
        "    ^^^^^^^^^^^^^^^^^^^^\n"
        f"{exception}\n"
    )
