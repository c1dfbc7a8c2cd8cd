"""The one training loop, for every algorithm and placement."""

from collections.abc import Sequence

from ramet.learner.learner import Learner
from ramet.presets import algorithm_of
from ramet.records import Example
from ramet.rollout.rollouts import Rollouts
from ramet.rollout.supply import Supply
from ramet.run import Run
from ramet.sampling.drawer import Drawer


def train(
    run: Run,
    sampler: Drawer,
    rollouts: Rollouts,
    learner: Learner,
    warm_batches: Sequence[Sequence[Example]],
) -> None:
    config, resample = run.config, algorithm_of(run.config).resample
    staleness = config.cluster.staleness if config.cluster.mode == "async" else 0
    supply = Supply(sampler, rollouts, config.rollout.prompts, resample, staleness, run.steps)
    with run.running():
        for step in run.remaining_warm_steps():
            with run.timing("warmstart"):
                loss = learner.imitate(step, warm_batches[step - 1])
            run.record_warm(step, loss)
        for step in run.remaining_steps():
            with run.timing("rollout"):
                rollouts.load(learner.weights())
                groups = supply.gather(step)
                run.check(groups)
            with run.timing("update"):
                update = learner.step(step, groups)
                sampler.observe(groups, update)
            run.record(step, groups, update, sampler.metrics())
        run.finish()
