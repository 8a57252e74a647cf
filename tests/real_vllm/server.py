"""Start a launch line, as it stands, in a shell whose `vllm` is a real release."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from tests.oracles.install import HOME, ensure, install, release

# What serving needs beyond the oracles' libraries. None of these depends on torch.
LIBRARIES = """
    anthropic diskcache fastapi==0.136.* ijson lark mistral_common
    model-hosting-container-standards numba==0.65.0 opentelemetry-exporter-otlp opentelemetry-sdk
    prometheus-fastapi-instrumentator python-json-logger python-multipart setproctitle tiktoken
    triton==3.9.0 uvicorn watchfiles
""".split()  # noqa: SIM905
ENVIRONMENT = {
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",  # or vLLM turns off a Triton that finds no GPU
    "OMP_NUM_THREADS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONDONTWRITEBYTECODE": "",
}
START_SECONDS = 600


@dataclass(frozen=True)
class Server:
    url: str
    log_file: Path

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    @property
    def is_up(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health", trust_env=False, timeout=60).is_success
        return False


def _write_program(folder, version, port):
    ensure("vllm-server", install, *LIBRARIES)
    (plugin := folder / "cpu_plugin.dist-info").mkdir()
    (plugin / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\non_cpu = tests.real_vllm.launcher:cpu_platform\n"
    )
    paths = os.pathsep.join(map(str, [folder, HOME.parents[1], *release("vllm", version)]))
    variables = ENVIRONMENT | {"PYTHONPATH": paths, "VLLM_CACHE_ROOT": HOME / "cache" / version}
    start = ["env", *(f"{name}={value}" for name, value in variables.items())]
    start += [sys.executable, "-m", "tests.real_vllm.launcher"]
    own_flags = f"--enforce-eager --host 127.0.0.1 --port {port}"
    (folder / "vllm").write_text(f'#!/bin/sh\nexec {shlex.join(start)} "$@" {own_flags}\n')
    (folder / "vllm").chmod(0o755)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(line, version):
    """The server, once it is up or has died. Its log is printed, for a test that fails."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, port = Path(scratch), _free_port()
        _write_program(folder, version, port)
        server = Server(f"http://127.0.0.1:{port}", folder / "log")
        with server.log_file.open("wb") as output:
            shell = subprocess.Popen(
                ["bash", "-c", line],
                env=os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # the engine core is a child, and must end with it
            )
        try:
            deadline = time.monotonic() + START_SECONDS
            while shell.poll() is None and not server.is_up:
                assert time.monotonic() < deadline, f"vLLM {version} did not start"
                time.sleep(0.5)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            shell.wait()
            print(f"vLLM {version}: {line}\n{server.log}")
