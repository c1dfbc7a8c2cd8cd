"""Warnings about a run that goes on without error and is unlikely to learn."""

import logging

from ramet.records import Metrics

log = logging.getLogger(__name__)

PATIENCE = 3
"""Steps in a row without a learning signal before that is pointed out."""


class Advice:
    """Gives each piece of advice once."""

    def __init__(self) -> None:
        self._given: set[str] = set()
        self._dead_steps = 0

    def observe(self, step: int, metrics: Metrics) -> None:
        # A critic's errors give advantages even where all rewards are the same.
        flat = "train/value" in metrics and not metrics["train/reward_std"]
        self._dead_steps = self._dead_steps + 1 if flat or metrics["train/dead_groups"] == 1 else 0
        if metrics["train/skipped_updates"]:
            log.warning("Step %d: a gradient was not finite, so its update was skipped.", step)
        if metrics["train/truncated"] > 0.5:
            self._once("Most responses are cut off before they end. Raise rollout.max_tokens.")
        if self._dead_steps >= PATIENCE:
            self._once(
                f"For {PATIENCE} steps no response has been better than another, or had a hint, so "
                "nothing is learned. Check the reward, or try other problems or a warm start."
            )

    def _once(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            log.warning(message)
