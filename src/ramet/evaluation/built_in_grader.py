"""`ramet.grader`: a built-in task's grader as a reward function, for the user's own code."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ramet.config.load import load_config
from ramet.data.columns import Columns
from ramet.data.problems import is_saved_rollout, split_conversation
from ramet.data.tables import table_rows
from ramet.errors import UsageError, suggestion
from ramet.interop.verl import from_verl
from ramet.rewards.grade import Grade
from ramet.rewards.verdicts import unfinished
from ramet.tasks import gym
from ramet.tasks.base import Task
from ramet.tasks.registry import GRADED, shared_task
from ramet.types import Row

SETTINGS = ("columns", "options", "prompt", "timeout")
"""The keys of [task] that a grader reads."""


@dataclass(frozen=True)
class BuiltInGrader:
    """It holds only text, so it can be sent to another process, and its fingerprint is stable."""

    name: str
    config_json: str

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, response: str, problem: Any) -> Grade:
        if not isinstance(response, str):
            raise UsageError(f"The response is {response!r:.60}. Give its text, then the problem.")
        task = shared_task(self.config_json)
        try:
            row = _read(task, problem)
        except (KeyError, ValueError) as error:
            reason = f"there is no column {error}" if isinstance(error, KeyError) else error
            raise UsageError(
                f"The grader {self.name} cannot use the problem {problem!r:.200}: {reason}."
            ) from error
        verdict = task.grade(response, row)
        return Grade.of(unfinished(verdict) if row.get("truncated") else verdict, task.weights)


def grader(name: str, **settings: Any) -> BuiltInGrader:
    r"""A built-in task's grader, as a reward function `(response, problem)` that returns a `Grade`.

    `problem` is a row under the usual column names or in verl's format, or only the gold answer.
    If the row's `truncated` is true, the response scores 0. A response that takes too long to grade
    raises TimeoutError. Make the grader at the top of your file, so that workers can share it.

    Args:
        name: A task that has a grader, as in task.name.
        **settings: The task's `columns`, `options` or `timeout`, or a `prompt` that asks for the
            answer in another form than the task's own.

    Examples:
        >>> gsm8k = ramet.grader("gsm8k")
        >>> gsm8k("6 times 3 is 18.\n#### 18", {"Ground Truth": "18.0"}).correct
        True
        >>> def score(response, problem):
        ...     return gsm8k(response, problem) - len(response) / 1000
    """
    if name not in GRADED and not str(name).startswith(gym.PREFIX):
        raise UsageError(
            f"There is no built-in grader {name!r}.{suggestion(str(name), GRADED)} "
            f"Choose one of {', '.join(GRADED)} or gym:NAME."
        )
    if unknown := settings.keys() - SETTINGS:
        raise UsageError(f"A grader has no {unknown.pop()!r}. It takes {', '.join(SETTINGS)}.")
    config = load_config(None, {"task": {"name": name, **settings}}).task
    config_json = config.model_dump_json(exclude_defaults=True)
    shared_task(config_json)  # It refuses wrong options now, and not at the first response.
    return BuiltInGrader(name, config_json)


def _read(task: Task, problem: Any) -> Row:
    """The row as the task would have read it from a file. A run may already have done so."""
    if not isinstance(problem, Mapping):
        problem = {"reward_model": {"ground_truth": problem}}
    elif is_saved_rollout(problem):  # Its `answer` is the model's.
        problem = {**problem, "reward_model": {"ground_truth": problem.get("ground_truth")}}
    [row] = table_rows([problem])
    if "reward_model" in row:
        row = from_verl({"prompt": "", **row}, needs_gold=True)
    blank = [name for name, cell in row.items() if cell is None]
    missing = [name for name in task.traits.columns if row.get(name) is None]
    row = Columns(missing, task.config.columns, {*missing} - {"question"})(row, blank)
    if "question" in row:
        row, _, _ = split_conversation(row, complete=True)
    return task.read(row)
