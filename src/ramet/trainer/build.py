"""Trains and evaluates, from this process."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ramet.curriculum.problem_sampler import ProblemSampler
from ramet.launch.local import LearnerRank, ModelSetup
from ramet.launch.process import rank_count, torchrun_env
from ramet.launch.ranks import WorkerInit, share_cores, start_ranks
from ramet.launch.ray import start_actors
from ramet.launch.resources import disk_need, explain_out_of_memory
from ramet.learner.build import Assembly
from ramet.metrics.console import Display, duration
from ramet.models.device import check_devices
from ramet.runs.folder import RunFolder, save_evaluation
from ramet.trainer import loop
from ramet.trainer.resume import ResumeState
from ramet.trainer.state import TrainerState
from ramet.trainer.trainer import Trainer
from ramet.trainer.validate import ResolvedConfig
from ramet.types import Result, Stream
from ramet.utils.signals import Interrupts

log = logging.getLogger(__name__)


def training_machine(
    plan: ResolvedConfig, display: Display, earlier: dict[str, Any] | None = None
) -> ModelSetup:
    cluster, place = plan.config.cluster, torchrun_env()
    here = rank_count(plan.config) if place is None else int(os.environ["LOCAL_WORLD_SIZE"])
    if cluster.mode == "sync" and rank_count(plan.config) == 1:
        return ModelSetup(plan, display, earlier)
    actors = cluster.rollout_workers if cluster.mode == "async" and not cluster.address else 0
    why = f"A run with {here} learner rank{'s' * (here > 1)}"
    check_devices(plan.config, here + actors, why + f" and {actors} rollout workers" * bool(actors))
    return ModelSetup(plan, display, earlier, index=0)


@contextmanager
def started(
    machine: ModelSetup, assembly: Assembly, interrupts: Interrupts, *, actors: bool
) -> Iterator[LearnerRank]:
    """The parts of a run, with all the processes that they need."""
    plan, config, device_config = machine.plan, machine.plan.config, machine.device_config
    size, gated = rank_count(config), tuple(plan.gated)
    init = WorkerInit(config, plan.steps, gated, device_config.choices(), generates=not actors)
    private = actors and not config.cluster.address
    with ExitStack() as stack:
        stack.enter_context(share_cores(size + config.cluster.rollout_workers * private))
        if actors:
            first_gpu = int(os.environ.get("LOCAL_WORLD_SIZE", size))
            remote = stack.enter_context(start_actors(config, device_config, first_gpu))
        workers = stack.enter_context(start_ranks(size, init, interrupts))
        parts = LearnerRank(machine, assembly, workers, plan.steps, generates=not actors)
        if actors:
            parts.sources = remote.sources(parts.learner.full_weights)
        yield parts


@explain_out_of_memory()
def train(
    plan: ResolvedConfig, claim: ResumeState, display: Display, interrupts: Interrupts
) -> Result:
    start, config, folder = time.monotonic(), plan.config, claim.folder
    sampler = ProblemSampler(config, plan.data.train, plan.families)
    machine = training_machine(plan, display, claim.earlier())
    assembly = machine.check_training()
    warmed = claim.source_run or (claim.start and claim.start.in_rl)
    warm_batches = [] if warmed else machine.warm_batches()
    with started(machine, assembly, interrupts, actors=config.cluster.mode == "async") as parts:
        learner, evaluator = parts.learner, machine.evaluator(parts.sources[Stream.EVAL])
        if claim.start is None and (lack := disk_need(config, learner, folder.path).problem()):
            log.warning(lack)
        claim.occupy()
        if not parts.seen_by_all(folder.path):
            log.warning(
                "Some ranks do not see %s, so they could not resume from it. Put --out on a disk "
                "that all the machines share.",
                folder.path,
            )
        log.info("The run folder is %s.", folder.path)
        progress = TrainerState(learner, sampler, claim.checkpoints, claim.start, interrupts)
        info = machine.info(learner.policy)
        run = Trainer(
            config,
            plan.steps,
            folder,
            progress,
            evaluator,
            parts.export,
            display,
            info,
            claim.source_run,
        )
        loop.train(run, sampler, parts.sources[Stream.TRAIN], learner, warm_batches)
    log.info("Done in %s. The model is in %s.", duration(time.monotonic() - start), folder.model)
    return folder.result()


@explain_out_of_memory()
def evaluate(plan: ResolvedConfig, out: Path | None, display: Display) -> Result:
    machine = ModelSetup(plan, display, training=False)
    machine.check_eval_lengths()
    policy = machine.load()
    evaluator = machine.evaluator(machine.rollouts(policy, training=False)[Stream.EVAL])
    folder = None if out is None else RunFolder(out)
    stage = evaluator("model", policy.weights(), folder, "eval-0")
    return save_evaluation(plan.config, stage, folder)
