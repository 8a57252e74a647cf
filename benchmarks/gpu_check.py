"""smoke, recover, tune and the Evaluator on a GPU, with a random pair of Qwen3.6-27B's shape.

    python -m benchmarks.gpu_check                       # 58 GB of files under TMPDIR
    python -m benchmarks.gpu_check --small --device cpu  # a rehearsal

Random weights accept no draft, so this checks memory, speed and that the output is the target's
own. Exits with 1 if a check fails.
"""

from __future__ import annotations

import argparse
import gc
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from benchmarks import random_pair
from benchmarks.measure import FORGE
from benchmarks.zlab_loop import live_pair, race, zlab_loop
from dflash_forge import Evaluator
from dflash_forge.targets.machine import GIB, PlacementOptions, gib, parse_gpus
from tests.support.checkpoints import QWEN36_27B

PROMPTS = [" ".join(f"w{100 * row + n}" for n in range(20 + 3 * row)) for row in range(4)]
NEW_TOKENS, RACED_TOKENS, RECOVER_SECONDS = 24, 10, 45
# What a server leaves of an 80 GB card: enough for the drafter, or only for a layer of the target.
ROOMY, TIGHT = 9 * GIB, 4 * GIB
LEAST_OWN_SHARE = 0.6  # a random model's best logits lie so close that rounding reorders many


class Check:
    def __init__(self, work: Path, devices: dict[str, str]) -> None:
        self.work, self.devices, self.failed = work, devices, False
        self.target, self.drafter = work / "target", work / "drafter"
        self.prompts = work / "prompts.json"
        self.prompts.write_text(json.dumps(PROMPTS))

    def expect(self, holds: object, what: str) -> None:
        self.failed |= not holds
        print(f"  {'ok' if holds else 'FAILED':6} {what}", flush=True)

    def forge(self, command: str, *options: object, chooses: bool = False) -> dict[str, Any] | None:
        """Its report. A broken drafter exits with 1, which is what a random one must be called.

        Where it `chooses`, it sees only our GPUs and is told none, so it may fall back on the CPU.
        """
        named, environment = dict(self.devices), dict(os.environ)
        if chooses and "gpus" in named:
            ours = (torch.cuda.get_device_properties(n) for n in parse_gpus(named.pop("gpus")))
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(f"GPU-{gpu.uuid}" for gpu in ours)
        devices = [word for name, value in named.items() for word in (f"--{name}", value)]
        words = [command, self.drafter, "--target", self.target, *devices, *options, "--json"]
        line = [*FORGE, *map(str, words)]
        done = subprocess.run(line, capture_output=True, text=True, env=environment)
        if done.returncode > 1 or not done.stdout or "Traceback" in done.stderr:
            self.expect(False, f"{command} runs\n{done.stdout}{done.stderr[-3000:]}")
            return None
        report: dict[str, Any] = json.loads(done.stdout)
        print(f"  findings: {', '.join(finding['code'] for finding in report['findings'])}")
        for finding in report["findings"]:
            if finding["code"] in ("near-tie", "not-lossless", "gpus-full", "target-offloaded"):
                print(f"  {finding['message']}")
        for device, planned in report.get("planned_memory", {}).items():
            if device != "cpu":  # a process's resident size includes the files that it maps
                peak = report["peak_memory"][device]
                self.expect(peak <= planned, f"{device}: planned {gib(planned)}, used {gib(peak)}")
        return report

    def smoke(self) -> Path | None:
        """Gives a file with the conversations."""
        report = self.forge("smoke", "--prompts", self.prompts, "--max-new-tokens", NEW_TOKENS)
        if report is None:
            return None
        self.expect(report["lossless"], "the live loop runs, and is lossless")
        self.expect(report["verdict"] == "broken", f"the random drafter is {report['verdict']}")
        if report["tokens_per_second"]:
            step = 1000 * report["acceptance_length"] / report["tokens_per_second"]
            plain = 1000 / report["baseline_tokens_per_second"]
            print(f"  a draft-verify step takes {step:.0f} ms, a plain step {plain:.0f} ms")
        conversations = [
            {"messages": [*each["messages"], {"role": "assistant", "content": each["text"]}]}
            for each in report["prompts"]
        ]
        (self.work / "text.json").write_text(json.dumps(conversations))
        return self.work / "text.json"

    def replay_text(self, text: Path) -> None:
        if report := self.forge("smoke", "--text", text):
            self.expect(report["target_passes"] == 1, f"{report['target_passes']} target pass")
            share = report["own_share"]
            self.expect(share > LEAST_OWN_SHARE, f"it agrees with {share:.0%} of the live tokens")

    def generate_by_layers(self) -> None:
        text = "--prompts", self.prompts, "--max-new-tokens", 3
        if report := self.forge("smoke", *text, chooses=True):
            written = [each["new_tokens"] for each in report["prompts"]]
            passes = report["target_passes"]
            self.expect(written == [3] * len(PROMPTS), f"3 tokens a prompt, in {passes} passes")
            print(f"  the drafter ran on {report['settings']['device']}")

    def recover(self, *options: object) -> None:
        if report := self.forge("recover", *options):
            claimed = [k for k, field in report["fields"].items() if field["source"] == "measured"]
            self.expect(not claimed, f"values called measured on random weights: {len(claimed)}")

    def tune(self, text: Path) -> None:
        if report := self.forge("tune", "--text", text, "--time-here"):
            drafts = report["recommended_drafts"]
            self.expect(drafts == 0, f"{drafts} drafts are recommended for a random drafter")
            counts = [report["counts"][at] for at in (0, 6, -1)]
            steps = (f"{1000 * n['step_seconds']:.0f} ms with {n['drafts']} drafts" for n in counts)
            print(f"  a step takes {', '.join(steps)}")

    def evaluate(self, device: str) -> None:
        """As a trainer would, which holds both models."""
        load = transformers.AutoModelForCausalLM.from_pretrained
        target = load(self.target, dtype="bfloat16", device_map=device)
        weights = load_file(self.drafter / "model.safetensors", device=device)
        evaluator = Evaluator(target, prompts=PROMPTS, max_new_tokens=NEW_TOKENS)
        seconds, held = [], set()
        for _ in range(4):
            began = time.perf_counter()
            report = evaluator.score(weights, self.drafter / "config.json")
            seconds.append(f"{time.perf_counter() - began:.1f}")
            held.add(torch.cuda.memory_allocated(device) if device != "cpu" else 0)
            weights["fc.weight"] *= 1.01
        print(f"  calls of {', '.join(seconds)} s, on {report.settings.device}")
        self.expect(len(held) == 1, f"each call leaves {gib(max(held))} on the GPU")
        began = time.perf_counter()
        if smoked := self.forge("smoke", "--trace", evaluator.trace):
            same = smoked["per_position"] == list(report.acceptance.per_position)
            self.expect(same, f"smoke --trace agrees, in {time.perf_counter() - began:.0f} s")

    def race(self) -> None:
        request = PlacementOptions.parse(**self.devices)
        with live_pair(self.drafter, str(self.target), request, RACED_TOKENS) as live:
            if len(live.runner.placement.device_map) > 1:
                print("  skipped: z-lab's loop needs the whole target on one device")
                return
            theirs = {"z-lab's loop": zlab_loop(live, self.drafter, live.speculator.model.model)}
            prompts = [live.runner.chat.tokenizer(prompt).input_ids for prompt in PROMPTS]
            for name, lead in race(live, theirs, prompts).items():
                self.expect(lead >= 1, f"ours is no slower than {name}")


@contextmanager
def stage(title: str) -> Iterator[None]:
    print(title, flush=True)
    began = time.perf_counter()
    yield
    print(f"  {time.perf_counter() - began:.0f} s", flush=True)


@contextmanager
def busy(gpus: list[int], left: int) -> Iterator[None]:
    """This process stands in for a server."""
    torch.cuda.empty_cache()
    sizes = {gpu: max(torch.cuda.mem_get_info(gpu)[0] - left, 0) for gpu in gpus}
    taken = [torch.empty(size, dtype=torch.uint8, device=gpu) for gpu, size in sizes.items()]
    yield
    taken.clear()
    torch.cuda.empty_cache()


def build(check: Check, small: bool, layers: int | None, device: str) -> None:
    text = dict(random_pair.SMALL_TEXT if small else random_pair.QWEN36_27B_TEXT)
    text["num_hidden_layers"] = layers or text["num_hidden_layers"]
    model = random_pair.empty_target(text)
    needed, free = 2.15 * model.num_parameters(), shutil.disk_usage(check.work).free
    if needed > free:
        sys.exit(
            f"The pair needs {gib(int(needed))} in {check.work.parent}, which has {gib(free)}. "
            "Set TMPDIR to a larger place, or use fewer --layers."
        )
    random_pair.write_target(check.target, model, device)
    sizes = random_pair.SMALL_DRAFTER if small else QWEN36_27B
    random_pair.write_drafter(check.drafter, text, sizes, device)
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gpus", default="0", help="such as 0,1 (default: 0)")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--small", action="store_true", help="a tiny pair of the same kind")
    parser.add_argument("--layers", type=int, choices=range(8, 65, 4), metavar="N")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        sys.exit("torch finds no GPU. To rehearse: make gpu-check OPTIONS='--small --device cpu'")
    os.environ["HF_HUB_OFFLINE"] = "1"
    devices = {"gpus": options.gpus} if on_gpu else {"device": "cpu", "dtype": "bfloat16"}
    gpus = list(PlacementOptions.parse(**devices).gpus or ())
    names = ", ".join(map(torch.cuda.get_device_name, gpus)) or "CPU"
    title = f"{names}, torch {torch.__version__}, transformers {transformers.__version__}"
    with stage(title), tempfile.TemporaryDirectory(prefix="gpu-check-") as work:
        check, first = Check(Path(work), devices), f"cuda:{gpus[0]}" if gpus else "cpu"
        with stage("Writing the pair"):
            build(check, options.small, options.layers, first)
        with stage("smoke"):
            text = check.smoke()
        with stage("Our loop and z-lab's, on the same loaded target"):
            check.race()
            gc.collect()  # the drafters still hold the GPU
            torch.cuda.empty_cache()
        if text:
            with stage(f"smoke --text, with {gib(ROOMY)} free on each GPU"), busy(gpus, ROOMY):
                check.replay_text(text)
        with stage("recover"):
            check.recover("--budget", RECOVER_SECONDS // 3 if options.small else RECOVER_SECONDS)
        with stage(f"smoke, with {gib(TIGHT)} free on each GPU"), busy(gpus, TIGHT):
            check.generate_by_layers()
        with stage(f"recover --only taps, with {gib(TIGHT)} free on each GPU"), busy(gpus, TIGHT):
            check.recover("--only", "taps")
        if text:
            with stage("tune --time-here"):
                check.tune(text)
        with stage("Evaluator, on a loaded target"):
            check.evaluate(first)
        print("FAILED" if check.failed else "All checks passed")
    sys.exit(check.failed)


if __name__ == "__main__":
    main()
