"""Export the example drafter, serve it with a real llama.cpp, probe it, and compare with smoke.

    python -m benchmarks.llama_cpp PATH_TO_LLAMA_CPP

Exits with 1 unless the true config is within 10% of smoke and each wrong one is blamed on the
engine's copy.
"""

from __future__ import annotations

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from benchmarks.measure import FORGE
from dflash_forge.checkpoint.download import local_copy
from dflash_forge.commands.inputs import require_config
from dflash_forge.config.zlab import write_zlab
from dflash_forge.findings import ForgeError
from dflash_forge.server.client import Client

EXAMPLE = Path(__file__).parents[1] / "examples" / "smollm2-135m"
TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIGS = {
    "true": {},
    "`mask_token_id` 0": {"mask_token_id": 0},
    "`rope_theta` 100": {"rope_theta": 100.0},
}
_CONVERTER = "convert_hf_to_gguf.py"
_START_SECONDS = 300


def forge(*arguments: object) -> dict[str, Any]:
    done = subprocess.run([*FORGE, *map(str, arguments), "--json"], stdout=subprocess.PIPE)
    if done.returncode > 1:
        sys.exit(done.stdout.decode())
    return dict(json.loads(done.stdout))


def convert_target(llama_cpp: Path, output: Path) -> Path:
    scripts = (folder / _CONVERTER for folder in (llama_cpp, *llama_cpp.parents))
    if (converter := next(filter(Path.is_file, scripts), None)) is None:
        sys.exit(f"No {_CONVERTER} lies above {llama_cpp}. Pass --target-gguf.")
    command = [sys.executable, converter, local_copy(TARGET), "--outtype", "f32"]
    done = subprocess.run([*command, "--outfile", output], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr[-2000:]}\nThe converter needs sentencepiece and protobuf.")
    return output


@contextmanager
def serving(command: Sequence[object], log: Path) -> Iterator[str]:
    """Run llama-server on a free loopback port, and yield its address once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port), "-c", "2048"]
    with (
        log.open("w") as output,
        subprocess.Popen(arguments, stdout=output, stderr=output) as server,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_ready(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"llama-server did not start:\n{log.read_text()[-2000:]}")
                time.sleep(0.5)
            yield url
        finally:
            server.kill()


def _is_ready(url: str) -> bool:
    with suppress(ForgeError):
        return bool(Client(url, api_key=None, timeout=5).get_text("/health"))
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("llama_cpp", type=Path, help="a built checkout, or its llama-server")
    parser.add_argument("--target-gguf", type=Path, help="default: converted to F32")
    parser.add_argument("--drafter", type=Path, default=EXAMPLE)
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--threads", default="-1")
    options = parser.parse_args()
    place = options.llama_cpp.resolve()
    binary = place if place.is_file() else place / "build" / "bin" / "llama-server"
    if not binary.is_file():
        sys.exit(f"{binary} does not exist. Build llama-server first.")

    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        target_gguf = options.target_gguf or convert_target(place, work / "target.gguf")
        prompts = ("--prompts", options.prompts) if options.prompts else ()
        smoke = forge("smoke", options.drafter, "--target", TARGET, "--device", "cpu", *prompts)
        (work / "smoke.json").write_text(json.dumps(smoke))
        print("| Run | Config | Acceptance length | Steps | Diagnosis |\n|---|---|---|---|---|")
        print(f"| smoke | true | {smoke['acceptance_length']:.2f} | {smoke['steps']} | |")
        passed = True
        for label, changes in CONFIGS.items():
            spec = require_config(options.drafter).spec.replace(**changes)
            (work / "config.json").write_text(json.dumps(write_zlab(spec)))
            exported = forge(
                *("export", options.drafter, "--config", work / "config.json", "--target", TARGET),
                *(
                    "--for",
                    "llama.cpp",
                    "--target-gguf",
                    target_gguf,
                    "-o",
                    work / "out",
                    "--force",
                ),
            )
            command = [binary, *exported["arguments"][1:], "--threads", options.threads]
            with serving(command, work / "server.log") as url:
                found = forge("probe", url, "--smoke", work / "smoke.json", "--timeout", 600)
            length, diagnosis = found["acceptance_length"], found["diagnosis"]
            print(
                f"| llama.cpp | {label} | {length:.2f} | {found['steps']} | {diagnosis} |",
                flush=True,
            )
            close = abs(length / smoke["acceptance_length"] - 1) <= 0.1
            passed &= diagnosis == "engine" if changes else close
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
