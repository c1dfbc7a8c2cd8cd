"""Whether the settings fit the problems and their rewards. No model is needed."""

import logging
from collections.abc import Sequence
from contextlib import suppress

from ramet.config import Config
from ramet.errors import UsageError, suggestion
from ramet.grading.grader import Attempt, Grader
from ramet.presets import Algorithm
from ramet.records import DEFAULT_FAMILY, Completion, Problem, reward_names
from ramet.tasks.cells import cell_at, no_such_column
from ramet.tasks.registry import Tasks

log = logging.getLogger(__name__)


def gated_rewards(
    config: Config, algorithm: Algorithm, tasks: Tasks, grader: Grader, problem: Problem
) -> list[str]:
    """The rewards under a gate, the hard one first, as grading two made-up responses shows."""
    gate, hard = config.algorithm.gate, config.algorithm.hard_reward
    if algorithm.advantage != "gdpo" or gate == "off":
        return []
    task, seen = tasks[problem.task], []
    for response in (task.solution(problem.row) or str(task.gold(problem.row)), "I do not know."):
        with suppress(UsageError):  # If it fails on real responses too, that is reported then.
            attempt = Attempt(problem, Completion((0,), (0.0,), 0.0, False), response)
            seen.append(grader.start(attempt).verdict().rewards)
    names = reward_names(seen)
    known, advice = [*dict.fromkeys([*names, *config.task.weights])], ""
    if config.task.reward or not task.traits.built_in:
        advice = " If some come only with certain responses, list them in task.weights."
    if names and hard not in ("auto", *known):
        raise UsageError(
            f"algorithm.hard_reward is {hard!r}, but the rewards are: {', '.join(known)}."
            f"{suggestion(hard, known)}{advice}"
        )
    if gate != "auto" and names and len(known) == 1:
        raise UsageError(
            f"algorithm.gate is {gate}, which lets one reward gate the others, but {names[0]!r} is "
            f"the only reward. Set the gate to off, or return several named rewards.{advice}"
        )
    return names if hard == "auto" else [*dict.fromkeys([hard, *names])]


def check_category_column(config: Config, problems: Sequence[Problem]) -> None:
    column = config.curriculum.category
    if column != "auto" and all(problem.category is None for problem in problems):
        raise UsageError(no_such_column("curriculum.category", column, problems[0].row))


def training_families(config: Config, tasks: Tasks, problems: Sequence[Problem]) -> list[str]:
    own = config.prompting
    families = tasks.families(problems, own.use, "prompting.use")
    if own.mode == "off":
        return [DEFAULT_FAMILY]
    if len(families) == 1:
        log.warning(
            "%s is the only prompt family, so every prompt is asked in it. Add others in "
            "prompting.families.",
            families[0],
        )
    return families


def check_feedback_column(config: Config, algorithm: Algorithm, problems: list[Problem]) -> None:
    column = config.teacher.feedback
    if not algorithm.distill_weight or column in ("grader", "none"):
        return
    lacking = sum(cell_at(problem.row, column) in (None, "") for problem in problems)
    if lacking == len(problems):
        raise UsageError(no_such_column("teacher.feedback", column, problems[0].row))
    if lacking:
        log.warning("%d training problems have no %r, and so give no feedback.", lacking, column)
