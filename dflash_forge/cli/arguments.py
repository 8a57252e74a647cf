"""Each command's help and arguments.

An argument is named after the parameter of the public function that receives it. It repeats that
parameter's default, so that help and usage errors need not import the command.
"""

from __future__ import annotations

from collections.abc import Mapping
from inspect import Parameter
from typing import Any, NamedTuple

REQUIRED = Parameter.empty


class Argument(NamedTuple):
    metavar: str | None
    help: str
    kind: Any = str
    default: Any = None
    flags: str = ""  # where they are not just the name
    envvar: str | None = None
    is_positional: bool = False


class Subcommand(NamedTuple):
    summary: str
    example: str
    arguments: Mapping[str, Argument]


def _positional(metavar: str, help: str, kind: Any = str, default: Any = REQUIRED) -> Argument:
    return Argument(metavar, help, kind, default, is_positional=True)


def _switch(help: str, flags: str = "") -> Argument:
    return Argument(None, help, bool, default=False, flags=flags)


def _output(metavar: str, help: str, default: Any = None) -> Argument:
    return Argument(metavar, help, default=default, flags="--output -o")


def _launch_line(purpose: str) -> Argument:
    line = "Your vLLM, SGLang or llama-server line, or its script, unit or YAML file"
    return Argument("LINE", f"{line}, {purpose}. It is never run.")


_ENGINES = "vllm, sglang, llama.cpp, speculators, z-lab, mlx, mlx-vlm, lmdeploy"
_DRAFTER = _positional("DRAFTER", "A safetensors, GGUF or PyTorch file, a folder or a hub id.")
_TARGET = Argument(
    "TARGET",
    "The model that the drafter serves: a hub id, a folder or a config.json.",
    default=REQUIRED,
    flags="--target -t",
)
_RECORDED_TARGET = _TARGET._replace(help=f"{_TARGET.help} Default: the recorded one.", default=None)
_CASE = {
    "drafter": _DRAFTER,
    "target": _RECORDED_TARGET,
    "config": Argument("FILE", "Default: config.json beside the weights."),
}
_PROMPTS = {
    "prompts": Argument(
        "FILE", "A request log, a data set, CSV, or one prompt a line. Default: a built-in set."
    ),
    "limit": Argument("N", "Take a sample of so many rows, drawn by --seed.", int),
    "max_new_tokens": Argument("N", "For each reply. Default: 48, or all of --text.", int),
    "thinking": Argument(
        None,
        "The chat template's switch. Default: as each row says, or off.",
        bool,
        flags="--thinking/--no-thinking",
    ),
    "reasoning_effort": Argument("LEVEL", "Such as low or high; it turns thinking on."),
}
_SUITE = {
    "suite": Argument(
        "NAME",
        "gsm8k, math500, humaneval, mbpp or mt-bench, as z-lab's cards measure it. "
        "With --prompts, a local copy.",
    ),
    "by": Argument("FIELD", "Also break the length down by this key or column of the rows."),
}
_CONTEXT = {"context": Argument("N", "Measure at lengths of context up to so many tokens.", int)}
_TEXT = {
    **_PROMPTS,
    "text": Argument("FILE", "Conversations with their replies: one pass over the target."),
    "server": Argument("URL", "Your running server writes the replies: one pass, too."),
}
_SAMPLING = {
    "temperature": Argument("T", "Default: as each row says, or 0 (greedy).", float),
    "top_p": Argument("P", "When sampling.", float, default=1.0),
    "top_k": Argument("K", "When sampling; 0 is off.", int, default=0),
    "seed": Argument("N", "For sampling, and for --limit.", int, default=0),
}
_PLACEMENT = {
    "gpus": Argument("0,1", "Shard the target over these GPUs. Default: the best present."),
    "device": Argument("DEVICE", "cpu, cuda, cuda:N or mps."),
    "dtype": Argument(
        "DTYPE", "float32, bfloat16 or float16. Default: as stored; float32 on a CPU if it fits."
    ),
    "max_memory": Argument(
        "SIZE",
        "The most of the target to put on each device, such as 20GiB; the rest is offloaded.",
    ),
}
_TRACE = {"trace": Argument("FILE", "Use a saved trace instead of running the target.")}
_SAVE_TRACE = {"save_trace": Argument("FILE", "Save the target's text and every layer's states.")}
_RAW_LAST_TAP = {"raw_last_tap": _switch("Read a tap on the last layer before the final norm.")}
_GATES = {
    "min_acceptance": Argument("LENGTH", "Exit with 1 below this acceptance length.", float),
    "fail_on_loss": _switch("Exit with 1 on a clear loss, or a doubtful one of over 10%."),
    "max_loss": Argument("PERCENT", "Exit with 1 unless so large a loss is ruled out.", float),
}
_TENSOR_PARALLEL = {
    "tensor_parallel": Argument(
        "N", "GPUs to split over.", int, default=1, flags="--tensor-parallel --tp"
    )
}
_NO_REFERENCES = {
    "no_references": _switch("For weights that you trained: leave the published drafters out.")
}
_FORCE = {"force": _switch("Replace the output if it exists.")}
_PAGE = {"report": Argument("FILE", "Also write a one-page Markdown report."), **_FORCE}
_INCLUDE_PROMPTS = {"include_prompts": _switch("Show your own prompts in the --report page.")}
JSON = {"as_json": _switch("Print one JSON object instead of a report.", "--json")}
_API_KEY = {"api_key": Argument("KEY", "Sent as a bearer token.", envvar="DFLASH_FORGE_API_KEY")}

_DOCTOR = Subcommand(
    "Give it what you have; get the cause and the cure.",
    "vllm.log compose.yaml drafter/",
    {
        "things": _positional(
            "[THING]...",
            "A log (- for standard input), a launch line or file, a server's address, a drafter, "
            "a target or a --json report. Default: what the current folder holds.",
            list[str],
            default=None,
        ),
        "target": _RECORDED_TARGET._replace(help="Default: the one that the things name."),
        "engine": Argument(
            "NAME[@VERSION]", "Where the things do not tell the release.", flags="--engine -e"
        ),
        **_API_KEY,
        "report": Argument("FILE", "Also write a redacted page for a bug report."),
        **_FORCE,
    },
)
_INSPECT = Subcommand(
    "Say what a checkpoint is, or list a target's drafters.",
    "drafter.safetensors --tensors",
    {
        "checkpoint": _positional(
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
        "target": _RECORDED_TARGET._replace(
            help=f"{_TARGET.help} Needed unless the drafter lies in its dflash/."
        ),
        "output": _output("FILE", "Or - for stdout. Default: config.json beside the weights."),
        "overrides": Argument(
            "KEY=VALUE", "Set a field yourself. Repeatable.", list[str], flags="--set"
        ),
        "config": Argument("FILE", "Keep this config's other values, and infer none."),
        "by_smoke": _switch("Record the --set values as those that smoke found better."),
        **_NO_REFERENCES,
        **_FORCE,
    },
)
_VALIDATE = Subcommand(
    "Check a config against its weights, target and engines.",
    "drafter/ --target Qwen/Qwen3.6-27B --engine vllm",
    {
        "config": _positional(
            "CONFIG_OR_DIR", "A config.json, a folder, a GGUF file or a hub id.", default="."
        ),
        "weights": Argument(
            "CHECKPOINT", "Default: those beside config.json.", flags="--weights -w"
        ),
        "target": _RECORDED_TARGET,
        "engine": Argument(
            "NAME[@VERSION]", f"Show what one of {_ENGINES} will use.", flags="--engine -e"
        ),
        "command": _launch_line("to be checked too"),
        "trace": Argument("FILE", "Measure on this saved trace what the engine's release costs."),
        **_PLACEMENT,
        "fix": _switch("Apply the repairs that are certain; keeps a backup."),
        "strict": _switch("Exit with 1 on a warning too."),
        **_NO_REFERENCES,
    },
)
_DIFF = Subcommand(
    "Compare two drafters, or a drafter and its target.",
    "config.json z-lab/Qwen3.6-27B-DFlash",
    {
        "a": _positional(
            "[A]",
            "A config, a checkpoint, a folder, a reference name, a hub id or a target. "
            "Default: ./config.json.",
            default=None,
        ),
        "b": _positional(
            "[B]",
            "The same. Default: the reference nearest to A. Exits with 1 if a difference matters.",
            default=None,
        ),
        "values": _switch("Read both checkpoints and say which tensors changed."),
    },
)
_SMOKE = Subcommand(
    "Decode with the real target, and test the config.",
    "drafter/ --target Qwen/Qwen3.6-27B --gpus 0,1",
    {
        **_CASE,
        "drafter": _DRAFTER._replace(default="."),
        "against": Argument("OTHER", "Compare with another config or drafter, paired."),
        "engine": Argument(
            "NAME[@VERSION]", "Also measure what this release costs.", flags="--engine -e"
        ),
        **_GATES,
        **_RAW_LAST_TAP,
        **_TEXT,
        **_SUITE,
        **_CONTEXT,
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
        "config": Argument("FILE", "Start from this config, and judge it."),
        "only": Argument("taps", "Read the taps from the weights, in one pass, and stop."),
        "output": _output(
            "FILE",
            "Or - for stdout. Default: config.json beside the weights, "
            "or config.recovered.json if that exists.",
        ),
        "budget": Argument(
            "SECONDS", "Return the best so far by then. From 600 up, search more tokens too.", float
        ),
        **_TEXT,
        "max_new_tokens": Argument("N", "For each reply. Default: 96, or all of --text.", int),
        "temperature": Argument("T", "At which --text was sampled. Default: 0 (greedy).", float),
        "seed": _SAMPLING["seed"],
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
        "url": _positional("URL", "A running vLLM, SGLang or llama.cpp server."),
        "config": Argument(
            "DRAFTER",
            "The served drafter or its config, to check. Default: the one the server names.",
            flags="--config --drafter",
        ),
        "target": _RECORDED_TARGET,
        "smoke": Argument("FILE", "Output of `smoke --json` to replay and compare with."),
        "against": Argument("FILE", "Output of `probe --json` to replay and compare with."),
        "watch": Argument("SECONDS", "Read the counters under real traffic; send nothing.", float),
        "parity": _switch("Find the reading of --config that predicts the server's every step."),
        **_GATES,
        # What is left out is taken from the report that is replayed.
        **{name: each._replace(default=None) for name, each in (_PROMPTS | _SAMPLING).items()},
        "max_new_tokens": Argument(
            "N", "For each reply. Default: as replayed, or 48; 80 with --parity.", int
        ),
        "temperature": Argument("T", "Default: as replayed, as each row says, or 0.", float),
        "min_p": Argument("P", "When sampling.", float),
        **_SUITE,
        **_CONTEXT,
        "engine": Argument("ENGINE", "One of vllm, sglang, llama.cpp. Default: detected."),
        "model": Argument("NAME", "Default: the first that the server lists."),
        **_API_KEY,
        "timeout": Argument(
            "SECONDS", "For one request. Default: 120, or one for each new token if more.", float
        ),
        **_PLACEMENT,
        **_INCLUDE_PROMPTS,
        **_PAGE,
    },
)
_COMPARE = Subcommand(
    "Rank drafters, configs or checkpoints on the same tokens.",
    "step_1000/ step_2000/ mtp --target Qwen/Qwen3.6-27B",
    {
        "drafters": _positional(
            "DRAFTER...",
            "Drafters, configs for the weights before them, or mtp for the target's own head.",
            list[str],
        ),
        "target": _RECORDED_TARGET._replace(
            help="Default: the recorded one. Repeat it to see what another copy costs.",
            kind=list[str],
        ),
        "why": _switch("Find the causes of each gap. --text is then the training set."),
        "tree": Argument("8,16,32", "Also verify as DDTree does, with these many nodes."),
        "budget": Argument(
            "SECONDS",
            "Take more built-in prompts for this long, until one is clearly best.",
            float,
            default=60.0,
        ),
        **_GATES,
        **_RAW_LAST_TAP,
        **_TEXT,
        **_SUITE,
        **_CONTEXT,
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
        "drafter": _DRAFTER._replace(default="."),
        "timings": Argument(
            "FILE", "JSON of probe or tune, from a server at another count. Repeatable.", list[str]
        ),
        "time_here": _switch("Time steps on this machine, under transformers."),
        "concurrency": Argument(
            "N[,N...]", "Requests at once, while --server is timed, as in 1,8,32.", default=1
        ),
        "time_only": _switch("Time --server and no more. Save --json, for --timings."),
        "context": Argument("N", "Tokens in a request, for the memory. Default: up to 32768.", int),
        "engine": Argument(
            "ENGINE", "For the launch line. Default: the server's, or vllm.", flags="--engine --for"
        ),
        "memory_only": _switch("Read headers only, and measure nothing."),
        **_TENSOR_PARALLEL,
        **_RAW_LAST_TAP,
        **_TEXT,
        "server": Argument("URL", "Time this running server, and let it write the replies."),
        **_SUITE,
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
        "output": _output("FILE", "The trace to write.", REQUIRED),
        "states": Argument("DIR", "Let vLLM compute the states, through this folder."),
        "layers": Argument("1,16,31", "Keep only these layers. Default: all."),
        **_TEXT,
        **_SUITE,
        **_CONTEXT,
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
        "output": _output("DIR", "The folder to write.", REQUIRED),
        "engine": Argument("ENGINE", f"One of {_ENGINES}; or NAME@VERSION.", flags="--for"),
        "command": _launch_line("to be switched to this drafter"),
        **_TENSOR_PARALLEL,
        "drafts": Argument("N", "Drafts for each step. Default: a whole block.", int),
        "schedule": Argument("RANGES", "vLLM's drafts by batch size, as in 1-8:15,9-32:3,33-64:0."),
        "target_gguf": Argument("FILE", "For llama.cpp's launch command."),
        "copy": _switch("Copy the weights, never clone them."),
        "card": _switch("Add a model card for the hub, as README.md."),
        "figures": Argument(
            "FILE", "A smoke or tune --json report to show in the card.", list[str]
        ),
        **_FORCE,
    },
)

QUESTIONS = {
    "What is wrong?": {"doctor": _DOCTOR},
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
