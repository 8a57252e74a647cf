"""The two example loops, on SpecForge's own command and on z-lab's own class."""

import ast
import json
import re
import subprocess
import sys

import pytest

from benchmarks.trainers.in_the_loop import EXAMPLES, specforge
from benchmarks.training.train import read_rollouts
from dflash_forge import smoke
from dflash_forge.config.dialects import write_zlab
from dflash_forge.measure.trace import Trace
from tests.support.recover import TRUTH, made_up_trace, tiny_target

pytestmark = pytest.mark.oracle
CONFIG = write_zlab(TRUTH.replace(target_layer_ids=(3, 6)).as_stated())


def test_specforge_logs_what_smoke_gives_for_the_checkpoint_that_it_saves(tmp_path):
    target = tiny_target(tmp_path / "target")
    rollouts = Trace.open(made_up_trace(tmp_path / "rollouts", target, 200, seed=1))
    trace = made_up_trace(tmp_path / "trace", target, 8, seed=2)
    training = {"max_steps": 300, "log_interval": 150, "learning_rate": 1e-2, "batch_size": 4}
    done = specforge(
        tmp_path, str(target), trace, CONFIG, read_rollouts(rollouts, (3, 6)), **training
    )
    assert done.returncode == 0, done.stderr
    logged = {
        int(step): ast.literal_eval(metrics)["eval/acceptance_length"]
        for step, metrics in re.findall(r"(?m)^step (\d+): (.*)$", done.stdout)
    }
    (saved,) = (tmp_path / "output").glob("*-latest")
    length = smoke(saved, target, config=CONFIG, trace=trace).acceptance_length
    assert [*logged] == [0, 150, 300]
    assert logged[0] < 1.1 < logged[300] == length


def test_the_plain_loop_logs_at_each_interval(tmp_path):
    target = tiny_target(tmp_path / "target")
    (config := tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (prompts := tmp_path / "prompts.txt").write_text("Reverse a string.\nHi\n")
    line = [EXAMPLES / "train_loop.py", target, config, prompts, "--steps=4", "--every=2"]
    done = subprocess.run([sys.executable, *line], capture_output=True, text=True)
    logged = re.findall(r"train: step (\d): loss .*, acceptance length 1\.", done.stderr)
    assert logged == ["2", "4"], done.stderr
