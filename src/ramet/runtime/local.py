"""Trains and evaluates, from this process."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ramet import loop
from ramet.interrupts import Interrupts
from ramet.learner.assembly import Assembly
from ramet.model.device import check_devices
from ramet.progress import Progress
from ramet.records import Stream
from ramet.report.console import Display, duration
from ramet.report.folder import RunFolder, lone_evaluation
from ramet.report.result import Result
from ramet.run import Run
from ramet.runtime.actors import started_actors
from ramet.runtime.claim import Claim
from ramet.runtime.launcher import rank_count, torchrun_place
from ramet.runtime.machine import Machine
from ramet.runtime.parts import Parts
from ramet.runtime.plan import Plan
from ramet.runtime.ranks import Briefing, leading, sharing_cores
from ramet.runtime.resources import disk_need, explaining_memory
from ramet.sampling.drawer import Drawer

log = logging.getLogger(__name__)


def training_machine(
    plan: Plan, display: Display, earlier: dict[str, Any] | None = None
) -> Machine:
    cluster, place = plan.config.cluster, torchrun_place()
    here = rank_count(plan.config) if place is None else int(os.environ["LOCAL_WORLD_SIZE"])
    if cluster.mode == "sync" and rank_count(plan.config) == 1:
        return Machine(plan, display, earlier)
    actors = cluster.rollout_workers if cluster.mode == "async" and not cluster.address else 0
    why = f"A run with {here} learner rank{'s' * (here > 1)}"
    check_devices(plan.config, here + actors, why + f" and {actors} rollout workers" * bool(actors))
    return Machine(plan, display, earlier, index=0)


@contextmanager
def started(
    machine: Machine, assembly: Assembly, interrupts: Interrupts, *, actors: bool
) -> Iterator[Parts]:
    """The parts of a run, with all the processes that they need."""
    plan, config, placement = machine.plan, machine.plan.config, machine.placement
    size, gated = rank_count(config), tuple(plan.gated)
    briefing = Briefing(config, plan.steps, gated, placement.choices(), generates=not actors)
    private = actors and not config.cluster.address
    with ExitStack() as stack:
        stack.enter_context(sharing_cores(size + config.cluster.rollout_workers * private))
        if actors:
            first_gpu = int(os.environ.get("LOCAL_WORLD_SIZE", size))
            remote = stack.enter_context(started_actors(config, placement, first_gpu))
        team = stack.enter_context(leading(size, briefing, interrupts))
        parts = Parts(machine, assembly, team, plan.steps, generates=not actors)
        if actors:
            parts.sources = remote.sources(parts.learner.whole_weights)
        yield parts


@explaining_memory()
def train(plan: Plan, claim: Claim, display: Display, interrupts: Interrupts) -> Result:
    start, config, folder = time.monotonic(), plan.config, claim.folder
    sampler = Drawer(config, plan.data.train, plan.families)
    machine = training_machine(plan, display, claim.earlier())
    assembly = machine.check_training()
    warmed = claim.donor or (claim.start and claim.start.in_rl)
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
        progress = Progress(learner, sampler, claim.checkpoints, claim.start, interrupts)
        info = machine.info(learner.policy)
        run = Run(
            config,
            plan.steps,
            folder,
            progress,
            evaluator,
            parts.export,
            display,
            info,
            claim.donor,
        )
        loop.train(run, sampler, parts.sources[Stream.TRAIN], learner, warm_batches)
    log.info("Done in %s. The model is in %s.", duration(time.monotonic() - start), folder.model)
    return folder.result()


@explaining_memory()
def evaluate(plan: Plan, out: Path | None, display: Display) -> Result:
    machine = Machine(plan, display, training=False)
    machine.check_eval_lengths()
    policy = machine.load()
    evaluator = machine.evaluator(machine.rollouts(policy, training=False)[Stream.EVAL])
    folder = None if out is None else RunFolder(out)
    stage = evaluator("model", policy.weights(), folder, "eval-0")
    return lone_evaluation(plan.config, stage, folder)
