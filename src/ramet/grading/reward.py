"""A user's own reward functions, in place of the task's grader."""

from functools import partial

from ramet.config.task import TaskConfig
from ramet.errors import GradingError, UsageError
from ramet.grading.functions import Call, Functions, Scores
from ramet.records import Verdict
from ramet.workers.pool import Pool, WorkerDiedError

DEFAULT_SECONDS = 60.0


class UserReward:
    def __init__(self, config: TaskConfig) -> None:
        self._config = config
        self._deciding: str | None = None
        self._pool: Pool | None = None
        if config.workers:
            seconds = DEFAULT_SECONDS if config.timeout == "auto" else config.timeout
            self._pool = Pool(partial(Functions, config.reward), config.workers, seconds)
            self._pool.start()
        self._score = self._pool.call if self._pool else Functions(config.reward)

    def __call__(self, call: Call) -> Verdict:
        try:
            scores: Scores = self._score(call)
        except WorkerDiedError:
            raise GradingError(
                f"The process that ran {', '.join(self._config.reward)} died on the response "
                f"{call.response[:200]!r}. To debug it in this process, add --task.workers 0."
            ) from None
        correct = self._first_passes(scores) if scores.correct is None else scores.correct
        return Verdict(scores.rewards, correct, feedback=scores.feedback)

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def _first_passes(self, scores: Scores) -> bool:
        name, value = next(iter(scores.rewards.items()), ("", None))
        if value is None:
            return False
        self._deciding = self._deciding or name
        if name != self._deciding:
            first, second = sorted([self._deciding, name])
            raise UsageError(
                f"The first reward decides what is correct, and it is {first!r} for one response "
                f"and {second!r} for another. Return the same one first, or add `correct`."
            )
        return value > self._config.threshold
