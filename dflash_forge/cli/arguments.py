"""Each command's help and arguments.

An argument is named after the parameter of the public function that receives it, and takes its
default from there.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple


class Option(NamedTuple):
    metavar: str | None
    help: str
    kind: Any = str
    flags: str = ""  # where they are not just the name
    envvar: str | None = None


class Positional(NamedTuple):
    metavar: str
    help: str
    kind: Any = str
    default: str | None = None  # shown in place of the function's None


class Subcommand(NamedTuple):
    summary: str
    example: str
    arguments: Mapping[str, Option | Positional]


def _switch(help: str, flags: str = "") -> Option:
    return Option(None, help, bool, flags)


def _output(metavar: str, help: str) -> Option:
    return Option(metavar, help, flags="--output -o")


def _launch_line(purpose: str) -> Option:
    return Option("LINE", f"Your vLLM, SGLang or llama-server line, {purpose}. It is never run.")


_ENGINES = "vllm, sglang, llama.cpp, speculators, z-lab, mlx, mlx-vlm, lmdeploy"
_DRAFTER = Positional("DRAFTER", "A safetensors, GGUF or PyTorch file, a folder or a hub id.")
_TARGET = Option(
    "TARGET",
    "The model that the drafter serves: a hub id, a folder or a config.json.",
    flags="--target -t",
)
_RECORDED_TARGET = _TARGET._replace(help=f"{_TARGET.help} Default: the recorded one.")
_CASE: dict[str, Option | Positional] = {
    "drafter": _DRAFTER,
    "target": _RECORDED_TARGET,
    "config": Option("FILE", "Default: config.json beside the weights."),
}
_PROMPTS = {
    "prompts": Option(
        "FILE", "JSON, JSON Lines, CSV, or text with one prompt a line. Default: a built-in set."
    ),
    "max_new_tokens": Option("N", "For each reply. Default: 48, or all of --text.", int),
    "thinking": _switch("The chat template's thinking switch.", "--thinking/--no-thinking"),
}
_TEXT = {
    **_PROMPTS,
    "text": Option("FILE", "Conversations with their replies: one pass over the target."),
    "server": Option("URL", "Your running server writes the replies: one pass, too."),
}
_SAMPLING = {
    "temperature": Option("T", "0 decodes greedily.", float),
    "top_p": Option("P", "When sampling.", float),
    "top_k": Option("K", "When sampling; 0 is off.", int),
    "seed": Option("N", "When sampling.", int),
}
_PLACEMENT = {
    "gpus": Option("0,1", "Shard the target over these GPUs. Default: the best present."),
    "device": Option("DEVICE", "cpu, cuda, cuda:N or mps."),
    "dtype": Option(
        "DTYPE", "float32, bfloat16 or float16. Default: as stored; float32 on a CPU if it fits."
    ),
    "max_memory": Option(
        "SIZE",
        "The most of the target to put on each device, such as 20GiB; the rest is offloaded.",
    ),
}
_TRACE = {"trace": Option("FILE", "Use a saved trace instead of running the target.")}
_SAVE_TRACE = {"save_trace": Option("FILE", "Save the target's text and every layer's states.")}
_RAW_LAST_TAP = {"raw_last_tap": _switch("Read a tap on the last layer before the final norm.")}
_MIN_ACCEPTANCE = {"min_acceptance": Option("X", "Exit with 1 below this length.", float)}
_TENSOR_PARALLEL = {
    "tensor_parallel": Option("N", "GPUs to split over.", int, "--tensor-parallel --tp")
}
_NO_REFERENCES = {
    "no_references": _switch("For weights that you trained: leave the published drafters out.")
}
_FORCE = {"force": _switch("Replace the output if it exists.")}
_PAGE = {"report": Option("FILE", "Also write a one-page Markdown report."), **_FORCE}
_INCLUDE_PROMPTS = {"include_prompts": _switch("Show your own prompts in the --report page.")}
JSON = {"as_json": _switch("Print one JSON object instead of a report.", "--json")}

_INSPECT = Subcommand(
    "Say what a checkpoint is, or list a target's drafters.",
    "drafter.safetensors --tensors",
    {
        "checkpoint": Positional(
            "CHECKPOINT",
            "A safetensors, GGUF or PyTorch file, a shard index, a folder or a hub id.",
        ),
        "tensors": _switch("List the tensors, with repeated layers folded."),
        "scan": _switch("Read the values: NaN, infinity, zeros, untrained."),
    },
)
_INFER_CONFIG = Subcommand(
    "Write config.json, and say where each value came from.",
    "drafter.safetensors --target Qwen/Qwen3.6-27B",
    {
        "drafter": _DRAFTER,
        "target": _TARGET,
        "output": _output("FILE", "Or - for stdout. Default: config.json beside the weights."),
        "overrides": Option("KEY=VALUE", "Set a field yourself. Repeatable.", list[str], "--set"),
        **_NO_REFERENCES,
        **_FORCE,
    },
)
_VALIDATE = Subcommand(
    "Check a config against its weights, target and engines.",
    "drafter/ --target Qwen/Qwen3.6-27B --engine vllm",
    {
        "config": Positional(
            "CONFIG_OR_DIR", "A config.json, a folder, a GGUF file or a hub id.", default="."
        ),
        "weights": Option("CHECKPOINT", "Default: those beside config.json.", flags="--weights -w"),
        "target": _RECORDED_TARGET,
        "engine": Option(
            "NAME[@VERSION]", f"Show what one of {_ENGINES} will use.", flags="--engine -e"
        ),
        "command": _launch_line("to be checked too"),
        "fix": _switch("Apply the repairs that are certain; keeps a backup."),
        "strict": _switch("Exit with 1 on a warning too."),
        **_NO_REFERENCES,
    },
)
_DIFF = Subcommand(
    "Compare two drafters, or a drafter and its target.",
    "config.json z-lab/Qwen3.6-27B-DFlash",
    {
        "a": Positional(
            "[A]",
            "A config, a checkpoint, a folder, a reference name, a hub id or a target. "
            "Default: ./config.json.",
        ),
        "b": Positional(
            "[B]",
            "The same. Default: the reference nearest to A. Exits with 1 if a difference matters.",
        ),
        "values": _switch("Read both checkpoints and say which tensors changed."),
    },
)
_SMOKE = Subcommand(
    "Decode with the real target, and say if the drafter works.",
    "drafter/ --target Qwen/Qwen3.6-27B --gpus 0,1",
    {
        **_CASE,
        "against": Option("OTHER", "Compare with another config or drafter, paired."),
        **_MIN_ACCEPTANCE,
        **_RAW_LAST_TAP,
        **_TEXT,
        **_SAMPLING,
        **_TRACE,
        **_SAVE_TRACE,
        **_PLACEMENT,
        **_INCLUDE_PROMPTS,
        **_PAGE,
    },
)
_RECOVER = Subcommand(
    "Find the true taps, mask token and RoPE by measurement.",
    "drafter.safetensors --target Qwen/Qwen3.6-27B --only taps",
    {
        **_CASE,
        "config": Option("FILE", "Start from this config, and judge it."),
        "only": Option("taps", "Read the taps from the weights, in one pass, and stop."),
        "output": _output(
            "FILE",
            "Or - for stdout. Default: config.json beside the weights, "
            "or config.recovered.json if that exists.",
        ),
        "budget": Option(
            "SECONDS", "Return the best so far by then. From 600 up, search more tokens too.", float
        ),
        **_TEXT,
        "max_new_tokens": Option("N", "For each reply. Default: 96, or all of --text.", int),
        **_TRACE,
        **_SAVE_TRACE,
        **_PLACEMENT,
        **_PAGE,
    },
)
_PROBE = Subcommand(
    "Measure a running server, and look for the cause if low.",
    "http://localhost:8000 --config drafter/",
    {
        "url": Positional("URL", "A running vLLM, SGLang or llama.cpp server."),
        "config": Option(
            "DRAFTER",
            "The served drafter or its config, to check. Default: the one the server names.",
            flags="--config --drafter",
        ),
        "target": _RECORDED_TARGET,
        "smoke": Option("FILE", "Output of `smoke --json` to replay and compare with."),
        "against": Option("FILE", "Output of `probe --json` to replay and compare with."),
        "watch": Option("SECONDS", "Read the counters under real traffic; send nothing.", float),
        **_PROMPTS,
        "max_new_tokens": Option("N", "For each reply. Default: as replayed, or 48.", int),
        **_SAMPLING,
        "temperature": Option("T", "Default: as replayed, or 0 (greedy).", float),
        "min_p": Option("P", "When sampling.", float),
        "engine": Option("ENGINE", "One of vllm, sglang, llama.cpp. Default: detected."),
        "model": Option("NAME", "Default: the first that the server lists."),
        "api_key": Option("KEY", "Sent as a bearer token.", envvar="DFLASH_FORGE_API_KEY"),
        "timeout": Option("SECONDS", "How long one request may take.", float),
        **_INCLUDE_PROMPTS,
        **_PAGE,
    },
)
_COMPARE = Subcommand(
    "Rank drafters, configs or checkpoints on the same tokens.",
    "step_1000/ step_2000/ mtp --target Qwen/Qwen3.6-27B",
    {
        "drafters": Positional(
            "DRAFTER...",
            "Drafters, configs for the weights before them, or mtp for the target's own head.",
            list[str],
        ),
        "target": _TARGET._replace(
            help="Default: the recorded one. Repeat it to see what another copy costs.",
            kind=list[str],
        ),
        "tree": Option("8,16,32", "Also verify as DDTree does, with these many nodes."),
        "budget": Option(
            "SECONDS", "Take more built-in prompts for this long, until one is clearly best.", float
        ),
        "fail_on_loss": _switch("Exit with 1 if an entry is clearly worse than the first."),
        **_MIN_ACCEPTANCE,
        **_RAW_LAST_TAP,
        **_TEXT,
        **_SAMPLING,
        **_TRACE,
        **_SAVE_TRACE,
        **_PLACEMENT,
        **_PAGE,
    },
)
_TUNE = Subcommand(
    "Find the best draft count, its speed and its memory.",
    "drafter/ --server localhost:8000 --timings three.json --tp 2",
    {
        **_CASE,
        "timings": Option(
            "FILE", "JSON of probe or tune, from a server at another count. Repeatable.", list[str]
        ),
        "time_here": _switch("Time steps on this machine, under transformers."),
        "concurrency": Option("N", "Requests at once, while --server is timed.", int),
        "context": Option("N", "Tokens in a request, for the memory. Default: up to 32768.", int),
        "engine": Option(
            "ENGINE", "For the launch line. Default: the server's, or vllm.", flags="--engine --for"
        ),
        "memory_only": _switch("Read headers only, and measure nothing."),
        **_TENSOR_PARALLEL,
        **_RAW_LAST_TAP,
        **_TEXT,
        "server": Option("URL", "Time this running server, and let it write the replies."),
        **_SAMPLING,
        **_TRACE,
        **_PLACEMENT,
        **_PAGE,
    },
)
_TRACE_COMMAND = Subcommand(
    "Record the target's states once, for many measurements.",
    "--target Qwen/Qwen3.6-27B --server localhost:8000 -o qwen.trace",
    {
        "target": _TARGET,
        "output": _output("FILE", "The trace to write."),
        "states": Option("DIR", "Let vLLM compute the states, through this folder."),
        "layers": Option("1,16,31", "Keep only these layers. Default: all."),
        **_TEXT,
        **_SAMPLING,
        **_PLACEMENT,
        **_FORCE,
    },
)
_EXPORT = Subcommand(
    "Write a folder for an engine, and print its launch line.",
    "./drafter --target Qwen/Qwen3.6-27B --for vllm --tp 2 -o ./served",
    {
        **_CASE,
        "output": _output("DIR", "The folder to write."),
        "engine": Option("ENGINE", f"One of {_ENGINES}; or NAME@VERSION.", flags="--for"),
        "command": _launch_line("to be switched to this drafter"),
        **_TENSOR_PARALLEL,
        "drafts": Option("N", "Drafts for each step. Default: a whole block.", int),
        "target_gguf": Option("FILE", "For llama.cpp's launch command."),
        "copy": _switch("Copy the weights, never clone them."),
        "card": _switch("Add a model card for the hub, as README.md."),
        "figures": Option("FILE", "A smoke or tune --json report to show in the card.", list[str]),
        **_FORCE,
    },
)

QUESTIONS = {
    "How do I get from weights to a server?": {
        "inspect": _INSPECT,
        "infer-config": _INFER_CONFIG,
        "export": _EXPORT,
    },
    "Is my config right?": {"validate": _VALIDATE, "diff": _DIFF, "smoke": _SMOKE},
    "Why is acceptance low?": {"probe": _PROBE, "recover": _RECOVER},
    "Which drafter, and how many drafts?": {
        "compare": _COMPARE,
        "tune": _TUNE,
        "trace": _TRACE_COMMAND,
    },
}
COMMANDS = {name: command for group in QUESTIONS.values() for name, command in group.items()}
