"""The one training loop, for every algorithm and placement."""

from collections.abc import Sequence

from ramet.config.presets import resolve_algorithm
from ramet.curriculum.problem_sampler import ProblemSampler
from ramet.learner.learner import Learner
from ramet.rollout.buffer import RolloutBuffer
from ramet.rollout.worker import RolloutWorker
from ramet.trainer.trainer import Trainer
from ramet.types import Example


def train(
    run: Trainer,
    sampler: ProblemSampler,
    rollouts: RolloutWorker,
    learner: Learner,
    warm_batches: Sequence[Sequence[Example]],
) -> None:
    config, resample = run.config, resolve_algorithm(run.config).resample
    staleness = config.cluster.staleness if config.cluster.mode == "async" else 0
    supply = RolloutBuffer(
        sampler, rollouts, config.rollout.prompts, resample, staleness, run.steps
    )
    with run.running():
        for step in run.remaining_warm_steps():
            with run.timing("warmstart"):
                loss = learner.sft_step(step, warm_batches[step - 1])
            run.record_warm(step, loss)
        for step in run.remaining_steps():
            with run.timing("rollout"):
                rollouts.load(learner.weights())
                groups = supply.next_batch(step)
                run.check(groups)
            with run.timing("update"):
                update = learner.step(step, groups)
                sampler.observe(groups, update)
            run.record(step, groups, update, sampler.metrics())
        run.finish()
