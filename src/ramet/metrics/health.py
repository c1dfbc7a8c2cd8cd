"""Notices a run that proceeds without error and does not learn, or loses what it has learned."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from ramet.config.task import MEAN
from ramet.metrics.callbacks import Callback, Event
from ramet.metrics.rollouts import strip_prefix, trained_origins
from ramet.types import Metrics

log = logging.getLogger(__name__)

PATIENCE = 3
"""The steps in a row that something must hold for, before it is pointed out."""
COLLAPSE, SOLVED = 0.1, 0.9
"""Entropy has collapsed below this share of the first step's, unless this share is correct."""
WINDOWS = (PATIENCE, 10, 30)
"""The numbers of steps that rewards are averaged over, for a sudden fall and for slow ones."""
RECENT = 300
"""While a run goes on, a fall is looked for in so many steps. At its end, in all of them."""
FALL_ERRORS, FALL_SPREAD = 4.5, 0.25
"""A fall exceeds so many standard errors, and this share of the deviation of responses' rewards."""
GAPS = {"fp32": 1e-3, "bf16": 0.1, "fp16": 0.1}
"""The most by which rounding parts the sampler's log-probabilities from the learner's."""
DEAD_GROUPS = 24
"""A task of a mix is pointed out once it has had so many groups, and none has taught anything."""

MESSAGES = {
    "truncated": "Most responses are truncated. Raise rollout.max_tokens.",
    "no signal": (
        f"For {PATIENCE} steps no response has been better than another, or had a hint, so nothing "
        "is learned. Check the reward, or try other problems or a warm start."
    ),
    "destroyed": "The updates have probably destroyed the model. Try a lower optim.lr.",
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


class Fall(NamedTuple):
    """A run's mean training reward at its peak, and now."""

    peak: float
    now: float

    def is_above(self, reward: float) -> bool:
        """Whether a policy with this reward is clearly better than the present one."""
        return reward > self.now + (self.peak - self.now) / 4


def reward_after(history: Sequence[Metrics], step: int) -> float:
    """How good a step's policy was: the mean reward of the next steps, or -inf before those."""
    rows = (row for row in history if step < row["step"] <= step + PATIENCE)
    return fmean([row["train/reward"] for row in rows if "train/reward" in row] or [-math.inf])


def find_fall(history: Sequence[Metrics], responses: int) -> Fall | None:
    """Whether the reward is now far below its peak. A step has so many `responses`."""
    if _is_at_best(history, "eval/reward") or _is_at_best(history, f"eval/{MEAN}/reward"):
        return None
    return _fall([strip_prefix("train", row) for row in history], responses)


def _is_at_best(history: Sequence[Metrics], name: str) -> bool:
    """The training reward also falls when the problems get harder, which evaluation tells apart."""
    scores = [row[name] for row in history if name in row]
    return len(scores) > 2 and history[-1].get(name, -math.inf) > max(scores[:-1])


def _fall(steps: Sequence[Metrics], responses: int) -> Fall | None:
    rows = [row for row in steps if "reward" in row]
    if len(rows) <= PATIENCE:
        return None
    rewards = np.array([row["reward"] for row in rows])
    spread = max(row["reward_std"] for row in rows)
    for width in (width for width in WINDOWS if width < len(rows)):
        earlier = min(width, len(rows) - width)
        means = np.convolve(rewards[:-width], np.ones(earlier) / earlier, "valid")
        peak, now = means.max(), rewards[-width:].mean()
        # Noise is read from the changes between steps. The largest of them may be the fall.
        recent = rewards[max(0, int(means.argmax()) - WINDOWS[-1]) :]
        changes = np.sort(np.diff(recent) ** 2)[:-1]
        variance = max(changes.mean() / 2, spread**2 / responses / 2)
        error = math.sqrt(variance * (1 / earlier + 1 / width))
        if peak - now > max(FALL_ERRORS * error, FALL_SPREAD * spread, 1e-9):
            return Fall(float(peak), float(now))
    return None


def _sampled_steps(history: Iterable[Metrics]) -> list[Metrics]:
    """The `train/` figures of each step that has sampled responses."""
    return [strip_prefix("train", row) for row in history if "train/entropy" in row]


class HealthWarnings(Callback):
    """Watches each step's metrics, and gives each warning once.

    A reward can recover, and entropy also falls as a task is solved. So those wait for the end.
    """

    def __init__(self, precision: str, responses: int, describe: Callable[[Fall], str]) -> None:
        """`describe` puts a fall into words, with where the policy from before it is."""
        self._gap = GAPS[precision]
        self._responses = responses
        self._describe = describe
        self._steps: list[Metrics] = []
        self._given: set[str] = set()

    def on_train_begin(self, event: Event) -> None:
        self._steps = _sampled_steps(event.history)

    def on_step_end(self, event: Event) -> None:
        metrics = event.metrics
        if metrics["train/skipped_updates"]:
            log.warning(f"Step {event.step}: a gradient was not finite, so its update was skipped.")
        if metrics.get("train/logprob_gap", 0) > self._gap and not metrics.get("train/staleness"):
            self._warn("gap")
        if "train/entropy" not in metrics:
            return
        self._steps.append(strip_prefix("train", metrics))
        if metrics["train/truncated"] > 0.5:
            self._warn("truncated")
        if fall := _fall(self._steps[-RECENT:], self._responses):
            if "fall" not in self._given:
                self._given.add("fall")
                log.info(self._describe(fall))
        elif len(self._steps) >= PATIENCE:
            self._check_signal(has_critic="train/value" in metrics)
        for task in trained_origins(metrics):
            self._check_task(task)

    def _check_signal(self, *, has_critic: bool) -> None:
        def is_dead(step: Metrics) -> bool:
            """A critic's errors give advantages even where all rewards are the same."""
            return step.get("dead_groups") == 1 or (has_critic and not step.get("reward_std"))

        def lacks_a_reward(step: Metrics) -> bool:
            named = strip_prefix("reward", step).values()
            return not is_dead(step) and 0 in named and any(named)

        steps = self._steps
        last = steps[-PATIENCE:]
        if all(map(is_dead, last)) and (not _is_solved(steps) or all(map(is_dead, steps))):
            self._warn("no signal")
        if all(map(lacks_a_reward, last)) and all(step.get("correct") == 0 for step in steps):
            self._warn("never correct")

    def _check_task(self, task: str) -> None:
        key = f"{task}/dead_groups"
        is_dead = all(step[key] == 1 for step in self._steps if key in step)
        counts = (step[f"{task}/problems"] for step in self._steps if key in step)
        if is_dead and sum(counts) >= DEAD_GROUPS:
            self._warn("no signal", f"In {task}: ")

    def on_train_end(self, event: Event) -> None:
        if fall := find_fall(event.history, self._responses):
            log.warning("%s %s", MESSAGES["destroyed"], self._describe(fall))
        elif steps := _sampled_steps(event.history):
            entropy = max(step["entropy"] for step in steps[-PATIENCE:])
            if entropy < COLLAPSE * steps[0]["entropy"] and not _is_solved(steps):
                self._warn("collapse")

    def _warn(self, kind: str, where: str = "") -> None:
        """What has been said of the whole run is not repeated for each task."""
        if self._given.isdisjoint({kind, where + kind}):
            self._given.add(where + kind)
            log.warning(where + MESSAGES[kind])


def _is_solved(steps: Sequence[Metrics]) -> bool:
    """Where nothing says what is correct, a reward that has risen may be the highest there is."""
    last = steps[-PATIENCE:]
    if correct := [step["correct"] for step in last if "correct" in step]:
        return fmean(correct) >= SOLVED
    first = next((step["reward"] for step in steps if "reward" in step), math.inf)
    return len(steps) > PATIENCE and all(step.get("reward", math.inf) > first for step in last)
