"""Warnings about a run that proceeds without error and is unlikely to learn."""

import logging
import math
from collections import Counter

from ramet.metrics.callbacks import Callback, Event
from ramet.metrics.rollouts import strip_prefix
from ramet.types import Metrics

log = logging.getLogger(__name__)

PATIENCE = 3
"""Steps in a row without a signal, or with collapsed entropy, before that is pointed out."""
COLLAPSE = 0.1
"""Entropy has collapsed below this share of the first step's."""
GAPS = {"fp32": 1e-3, "bf16": 0.1, "fp16": 0.1}
"""The most by which rounding parts the sampler's log-probabilities from the learner's."""

MESSAGES = {
    "truncated": "Most responses are truncated. Raise rollout.max_tokens.",
    "no signal": (
        f"For {PATIENCE} steps no response has been better than another, or had a hint, so nothing "
        "is learned. Check the reward, or try other problems or a warm start."
    ),
    "destroyed": (
        f"Responses used to differ in reward, and for {PATIENCE} steps all have scored lower and "
        "alike. The updates have probably destroyed the model. Start again with a lower optim.lr."
    ),
    "never correct": (
        f"No response has been correct, and for {PATIENCE} steps one reward has been 0, so only "
        "the others are learned. Run `ramet check` to see whether a right answer can earn it."
    ),
    "collapse": (
        "Entropy has collapsed to under a tenth of the first step's, so the model tries little "
        "that is new. Lower optim.lr, or add algorithm.entropy or algorithm.kl."
    ),
    "gap": (
        "The sampler and the learner disagree on the responses' probabilities by more than "
        "rounding explains (train/logprob_gap), so updates are biased. Try precision fp32; if it "
        "is that already, this model is not computed rightly."
    ),
}


class HealthWarnings(Callback):
    """Watches each step's metrics, and gives each warning once."""

    def __init__(self, precision: str) -> None:
        self._gap = GAPS[precision]
        self._given: set[str] = set()
        self._streaks: Counter[str] = Counter()
        self._first_entropy: float | None = None
        self._best = -math.inf
        """The highest mean reward of a step that had a signal."""
        self._ever_correct = False

    def on_train_begin(self, event: Event) -> None:
        for metrics in event.history:
            self._due(metrics)

    def on_step_end(self, event: Event) -> None:
        step, metrics = event.step, event.metrics
        if metrics["train/skipped_updates"]:
            log.warning("Step %d: a gradient was not finite, so its update was skipped.", step)
        for kind in self._due(metrics):
            if kind not in self._given:
                self._given.add(kind)
                log.warning(MESSAGES[kind])

    def _due(self, metrics: Metrics) -> list[str]:
        if "train/entropy" not in metrics:  # Nothing was sampled.
            return []
        self._first_entropy = self._first_entropy or metrics["train/entropy"]
        # A critic's errors give advantages even where all rewards are the same.
        flat = "train/value" in metrics and not metrics["train/reward_std"]
        stale = metrics.get("train/staleness", 0)
        dead, reward = (
            flat or metrics["train/dead_groups"] == 1,
            metrics.get("train/reward", math.inf),
        )
        if not dead and "train/reward" in metrics:
            self._best = max(self._best, reward)
        self._ever_correct |= bool(metrics.get("train/correct"))
        named = strip_prefix("train/reward", metrics).values()
        seen = {
            "truncated": (metrics["train/truncated"] > 0.5, 1),
            "no signal": (dead and not reward < self._best, PATIENCE),
            "destroyed": (dead and reward < self._best, PATIENCE),
            "never correct": (
                not (dead or self._ever_correct) and 0 in named and any(named),
                PATIENCE,
            ),
            "collapse": (metrics["train/entropy"] < COLLAPSE * self._first_entropy, PATIENCE),
            "gap": (metrics["train/logprob_gap"] > self._gap and not stale, 1),
        }
        for kind, (holds, _) in seen.items():
            self._streaks[kind] = self._streaks[kind] + 1 if holds else 0
        return [kind for kind, (_, steps) in seen.items() if self._streaks[kind] >= steps]
