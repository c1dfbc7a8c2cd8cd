"""Trains and evaluates in this process."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ramet import loop
from ramet.errors import UsageError
from ramet.interrupts import Interrupts
from ramet.model.device import is_out_of_memory
from ramet.progress import Progress
from ramet.report.console import Display, duration
from ramet.report.folder import RunFolder, lone_evaluation
from ramet.report.result import Result
from ramet.run import Run
from ramet.runtime.claim import Claim
from ramet.runtime.machine import Machine
from ramet.runtime.plan import Plan
from ramet.runtime.resources import disk_need
from ramet.sampling.drawer import Drawer

log = logging.getLogger(__name__)


@contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        mistake = UsageError(
            "The device is out of memory. Lower optim.pack_tokens, rollout.cache_gb or "
            "rollout.max_rows, or set optim.activation_checkpointing, none of which changes what "
            "is learned. Or train an adapter (lora.rank), or a smaller model."
        )
        mistake.__notes__ = getattr(error, "__notes__", [])
        raise mistake from error


@explaining_memory()
def train(plan: Plan, claim: Claim, display: Display, interrupts: Interrupts) -> Result:
    start, config, folder = time.monotonic(), plan.config, claim.folder
    sampler = Drawer(config, plan.data.train, plan.families)
    machine = Machine(plan, display, claim.kernels())
    load = machine.training_loader()
    warm_batches = [] if claim.start and claim.start.in_rl else machine.warm_batches()
    learner, rollouts, evaluator = load()
    if claim.start is None and (lack := disk_need(config, learner, folder.path).problem()):
        log.warning(lack)
    claim.occupy()
    log.info("The run folder is %s.", folder.path)
    progress = Progress(learner, sampler, claim.checkpoints, claim.start, interrupts)
    export, info = partial(machine.export, learner.policy), machine.info(learner.policy)
    run = Run(config, plan.steps, folder, progress, evaluator, export, display, info)
    loop.train(run, sampler, rollouts, learner, warm_batches)
    log.info("Done in %s. The model is in %s.", duration(time.monotonic() - start), folder.model)
    return run.result()


@explaining_memory()
def evaluate(plan: Plan, out: Path | None, display: Display) -> Result:
    machine = Machine(plan, display)
    machine.check_eval_lengths()
    policy, _, evaluator = machine.load()
    folder = None if out is None else RunFolder(out)
    stage = evaluator("model", policy.weights(), folder, "eval-0")
    return lone_evaluation(plan.config, stage, folder)
