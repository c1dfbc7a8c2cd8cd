"""Notices a run that proceeds without error and does not learn, or loses what it has learned."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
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
WHOLE = ""
"""The name of a whole step, beside those of its tasks or data sources."""

MESSAGES = {
    "truncated": "Most responses are truncated. Raise rollout.max_tokens.",
    "no signal": (
        f"For {PATIENCE} steps no response has been better than another, or had a hint, so nothing "
        "is learned. Check the reward, or try other problems or a warm start."
    ),
    "destroyed": "The updates have probably destroyed the model. Try a lower optim.lr.",
    "task fell": (
        "The training reward has fallen from {0.peak:.3f} to {0.now:.3f}. Try a lower optim.lr, or "
        "give it a larger share of the prompts."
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


class SampledSteps(defaultdict[str, list[Metrics]]):
    """The `train/` figures of each step, for the WHOLE and for each task or data source.

    A task has only some of a step's prompts, and a few prompts say little. So its steps are pooled
    until they hold as many as a whole step, and then the same rules hold for it.
    """

    def __init__(self, history: Sequence[Metrics]) -> None:
        super().__init__(list)
        self._unpooled: dict[str, list[Metrics]] = defaultdict(list)
        for row in history:
            self.add(row)

    def add(self, row: Metrics) -> None:
        if "train/entropy" not in row:  # Nothing was sampled.
            return
        self[WHOLE].append(strip_prefix("train", row))
        tasks = {task: strip_prefix(f"train/{task}", row) for task in trained_origins(row)}
        for task, figures in tasks.items():
            self._unpooled[task].append(figures)
            if _count_prompts(self._unpooled[task]) >= _count_prompts([*tasks.values()]):
                self[task].append(_pooled(self._unpooled.pop(task)))


def _count_prompts(parts: Sequence[Metrics]) -> float:
    return sum(part["problems"] for part in parts)


def _pooled(parts: Sequence[Metrics]) -> Metrics:
    """The figures that all the parts have, as if they were of one step."""
    counts = [part["problems"] for part in parts]
    names = (name for name in parts[0] if all(name in part for part in parts))
    pooled = {name: fmean([part[name] for part in parts], counts) for name in names}
    if "reward" in pooled:
        squares = [p["reward_std"] ** 2 + (p["reward"] - pooled["reward"]) ** 2 for p in parts]
        pooled["reward_std"] = round(math.sqrt(fmean(squares, counts)), 12)
    return pooled


class HealthWarnings(Callback):
    """Watches each step's metrics and each task's, and gives each warning once.

    A reward can recover, and entropy also falls as a task is solved. So those wait for the end.
    """

    def __init__(self, precision: str, responses: int, describe: Callable[[Fall], str]) -> None:
        """`describe` puts a fall into words, with where the policy from before it is."""
        self._gap = GAPS[precision]
        self._responses = responses
        self._describe = describe
        self._steps = SampledSteps([])
        self._given: set[tuple[str, str]] = set()

    def on_train_begin(self, event: Event) -> None:
        self._steps = SampledSteps(event.history)

    def on_step_end(self, event: Event) -> None:
        metrics = event.metrics
        if metrics["train/skipped_updates"]:
            log.warning(f"Step {event.step}: a gradient was not finite, so its update was skipped.")
        if metrics.get("train/logprob_gap", 0) > self._gap and not metrics.get("train/staleness"):
            self._warn("gap", WHOLE)
        self._steps.add(metrics)
        for task, steps in self._steps.items():
            fall = _fall(steps[-RECENT:], self._responses)
            if fall and task == WHOLE and ("fall", WHOLE) not in self._given:
                self._given.add(("fall", WHOLE))
                log.info(self._describe(fall))
            if steps[-1]["truncated"] > 0.5:
                self._warn("truncated", task)
            if len(steps) >= PATIENCE and not fall:
                self._check_signal(task, steps, has_critic="train/value" in metrics)

    def _check_signal(self, task: str, steps: Sequence[Metrics], *, has_critic: bool) -> None:
        def is_dead(step: Metrics) -> bool:
            """A critic's errors give advantages even where all rewards are the same."""
            return step.get("dead_groups") == 1 or (has_critic and not step.get("reward_std"))

        def lacks_a_reward(step: Metrics) -> bool:
            named = strip_prefix("reward", step).values()
            return not is_dead(step) and 0 in named and any(named)

        last = steps[-PATIENCE:]
        if all(map(is_dead, last)) and (not _is_solved(steps) or all(map(is_dead, steps))):
            self._warn("no signal", task)
        if all(map(lacks_a_reward, last)) and all(step.get("correct") == 0 for step in steps):
            self._warn("never correct", task)

    def on_train_end(self, event: Event) -> None:
        history = event.history
        for task, steps in SampledSteps(history).items():
            entropy = max(step["entropy"] for step in steps[-PATIENCE:])
            can_fall = task != WHOLE and not _is_at_best(history, f"eval/{task}/reward")
            if task == WHOLE and (fall := find_fall(history, self._responses)):
                log.warning("%s %s", MESSAGES["destroyed"], self._describe(fall))
            elif can_fall and (fall := _fall(steps, self._responses)):
                self._warn("task fell", task, fall)
            elif entropy < COLLAPSE * steps[0]["entropy"] and not _is_solved(steps):
                self._warn("collapse", task)

    def _warn(self, kind: str, task: str, *values: object) -> None:
        """What has been said of the whole run is not repeated for each task."""
        if self._given.isdisjoint({(kind, task), (kind, WHOLE)}):
            self._given.add((kind, task))
            log.warning((f"In {task}: " if task else "") + MESSAGES[kind].format(*values))


def _is_solved(steps: Sequence[Metrics]) -> bool:
    """Where nothing says what is correct, a reward that has risen may be the highest there is."""
    last = steps[-PATIENCE:]
    if correct := [step["correct"] for step in last if "correct" in step]:
        return fmean(correct) >= SOLVED
    first = next((step["reward"] for step in steps if "reward" in step), math.inf)
    return len(steps) > PATIENCE and all(step.get("reward", math.inf) > first for step in last)
