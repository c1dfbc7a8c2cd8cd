"""The one training loop, for every algorithm, on one process or many."""

from ramet.trainer.trainer import Trainer


def train_loop(trainer: Trainer) -> None:
    """Runs any supervised warm start and then RL, from wherever the run's checkpoint stands."""
    learner, buffer = trainer.learner, trainer.buffer
    with trainer.running():
        for step in trainer.remaining_sft_steps():
            with trainer.timing("warmstart"):
                loss = learner.sft_step(step, trainer.sft_batches[step - 1])
            trainer.record_sft(step, loss)
        for step in trainer.remaining_steps():
            with trainer.timing("rollout"):
                buffer.worker.update_weights(learner.weights())
                groups = buffer.next_batch(step)  # Samples problems, generates and grades.
                trainer.mix.check_failures(groups, training=True)
            with trainer.timing("update"):
                update = learner.step(step, groups)  # Advantages, loss and optimiser.
                buffer.sampler.observe(groups, update)
            trainer.record(step, groups, update)  # Logs, evaluates and saves.
        trainer.finish()
