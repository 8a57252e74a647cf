"""`specforge train`, with the acceptance length in SpecForge's own logger. For SpecForge 0.2.0.

    python examples/specforge_train.py TARGET TRACE --config run.yaml

TRACE comes from `dflash-forge trace`. It is replayed at each `training.log_interval`. With several
GPUs, start this with torchrun.
"""

import sys

import torch.distributed as dist
from specforge import cli
from specforge.training.controller import TrainerController

import dflash_forge

target, trace, *arguments = sys.argv[1:]
fit = TrainerController.fit


def fit_and_evaluate(controller, data):
    log, backend = controller.logger, controller.core.backend
    config = getattr(backend.module, "module", backend.module).draft_model.config
    evaluator = dflash_forge.Evaluator(target, trace=trace) if dist.get_rank() == 0 else None

    def log_with_acceptance(metrics, step):
        weights = backend.state_dict()["model"]  # every rank takes part, and the first gets them
        if evaluator:
            report = evaluator.score(weights, config)
            metrics = metrics | {
                "eval/acceptance_length": report.acceptance_length,
                "eval/accepted_at": report.acceptance.per_position,
            }
        log(metrics, step)

    controller.logger = log_with_acceptance
    # From here, fc's change shows at once which taps are fed.
    log_with_acceptance({}, controller.global_step)
    return fit(controller, data)


TrainerController.fit = fit_and_evaluate  # SpecForge has no callbacks
sys.exit(cli.main(["train", *arguments]))
