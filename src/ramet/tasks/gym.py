"""reasoning-gym's generators and scorers, as the tasks gym:NAME."""

import inspect
import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ramet.config.task import TaskConfig
from ramet.errors import UsageError, first_line, require, suggestion
from ramet.execution.pool import Pool
from ramet.tasks.base import Traits
from ramet.tasks.parsing import after_thinking, last_tagged
from ramet.tasks.qa import QATask
from ramet.types import Row, Verdict

PREFIX = "gym:"
DEFAULT_SIZE = 2000
DEFAULT_SECONDS = 5.0
_RUNS_TEXT = re.compile(r"(?<![\w.])(?:eval|exec)\(|parse_expr|sympify")


class Gym(QATask):
    instruction = "Give your final answer inside <answer> </answer> tags."
    stop = "</answer>"
    traits = Traits(
        built_in=True,
        slow=True,
        settings=("options",),
        data_source="reasoning_gym",
        ability="reasoning",
    )

    def __init__(self, config: TaskConfig) -> None:
        super().__init__(config)
        self._generator = _generator(config)
        # Composites are refused too, since their parts can be any of the others.
        source = inspect.getsource(type(self._generator).score_answer)
        if not config.reward and (_RUNS_TEXT.search(source) or config.name == "gym:composite"):
            raise UsageError(
                f"The scorer of {config.name} can run an answer as Python, and a model's text is "
                "not to be trusted. Choose another generator, or grade it with --task.reward."
            )
        self._needs_metadata = "metadata" in source
        seconds = DEFAULT_SECONDS if config.timeout == "auto" else config.timeout
        self._pool = Pool(
            partial(_scorer, config), os.cpu_count() or 1, seconds, processor_time=True
        )

    def problems(self) -> Iterable[Row]:
        return list(self._generator)

    def read_gold(self, row: Row) -> Any:
        if self._needs_metadata and "metadata" not in row:  # Its scorer would give every answer 0.
            raise KeyError("metadata")
        return row.get("answer")

    def grade(self, response: str, problem: Row) -> Verdict:
        answer = last_tagged(after_thinking(response), "answer")
        score = 0.0 if answer is None else self._pool.call((answer, dict(problem)))
        feedback = "End with <answer> </answer> tags." if answer is None else "That is not right."
        rewards = {"accuracy": score, "format": float(answer is not None)}
        return Verdict(
            rewards, score >= 1, answer is not None, answer, feedback if score < 1 else None
        )

    def solution(self, problem: Row) -> str | None:
        return None if problem["answer"] is None else f"<answer>{problem['answer']}</answer>"

    def close(self) -> None:
        self._pool.close()


def _generator(config: TaskConfig) -> Any:
    require("gym", config.name, "reasoning_gym")
    import reasoning_gym

    name = config.name.removeprefix(PREFIX)
    known = sorted(reasoning_gym.factory.DATASETS)
    if name not in known:
        raise UsageError(
            f"reasoning-gym has no {name!r}.{suggestion(name, known)} It has: {', '.join(known)}."
        )
    try:
        options = {"size": DEFAULT_SIZE, "seed": config.seed, **config.options}
        return reasoning_gym.create_dataset(name, **options)
    except (TypeError, ValueError, AssertionError) as error:
        raise UsageError(
            f"task.options does not suit {config.name}: {first_line(error)}."
        ) from None


def _scorer(config: TaskConfig) -> Callable[[tuple[str, Row]], float]:
    generator = _generator(config)

    def score(request: tuple[str, Row]) -> float:
        try:
            return max(0.0, float(generator.score_answer(*request)))
        except Exception:  # Several scorers raise on an answer that they cannot parse.
            return 0.0

    return score
