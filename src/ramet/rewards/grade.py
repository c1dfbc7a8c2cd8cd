"""A built-in grader's verdict as a number, for the user's own arithmetic."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Self

from ramet.rewards.totals import weighted_sums
from ramet.types import Verdict


class Grade(float):
    """What `ramet.grader`'s functions return: the weighted sum of a verdict's rewards.

    It is a float that also has the verdict's `rewards`, `correct`, `parsed`, `answer` and
    `feedback`. A reward function that returns it unchanged gives the run all of those, and its
    `weights` for the rewards that task.weights does not list.

    Examples:
        >>> grade = ramet.grader("gsm8k")("#### 17", 18)
        >>> grade + 1, grade.rewards, grade.feedback
        (1.1, {'accuracy': 0.0, 'format': 1.0}, '17 is not the answer.')
    """

    rewards: Mapping[str, float]
    correct: bool
    parsed: bool
    answer: str | None
    feedback: str | None
    weights: Mapping[str, float]

    @classmethod
    def of(cls, verdict: Verdict, weights: Mapping[str, float]) -> Self:
        [total] = weighted_sums([verdict.rewards], weights)
        grade = cls(total or 0.0)
        vars(grade).update(asdict(verdict), weights=dict(weights))
        return grade
