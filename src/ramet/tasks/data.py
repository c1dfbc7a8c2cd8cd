"""A run's problems, split so that training never sees the ones it is evaluated on."""

import logging
import random
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path

from ramet.errors import UsageError
from ramet.records import Problem, Row
from ramet.tasks.files import read_rows
from ramet.tasks.questions import question
from ramet.tasks.task import Task

log = logging.getLogger(__name__)

MAX_HOLDOUT = 1024
OWN = "generated"
"""What stands in place of a file's name in the ids of a task's own problems."""


@dataclass(frozen=True, slots=True)
class Data:
    train: list[Problem]
    eval: list[Problem]


def load_data(task: Task, eval_limit: int) -> Data:
    """The split does not depend on `eval_limit`, so a later evaluation can take more problems."""
    train, held = _split(task)
    log.info("Training on %d problems.", len(train))
    return Data(train, _chosen(task, held, eval_limit))


def load_eval_data(task: Task, limit: int, trained: Task | None) -> Data:
    """Problems to evaluate a model on, less any of the task that it was `trained` on."""
    held = _split(task)[1] if task.config.eval == "auto" else _load(task, task.config.eval)
    if trained is not None:
        seen = {trained.key(problem.row) for problem in _split(trained)[0]}
        unseen = [problem for problem in held if task.key(problem.row) not in seen]
        if not unseen:
            raise UsageError("The model was trained on every problem. Give others as --task.eval.")
        if count := len(held) - len(unseen):
            log.warning("The model was trained on %d of these problems, which are left out.", count)
        held = unseen
    return Data([], _chosen(task, held, limit))


def _split(task: Task) -> tuple[list[Problem], list[Problem]]:
    train = _load(task, task.config.train)
    if task.config.eval == "auto":
        return _hold_out(task, train)
    held = _load(task, task.config.eval)
    keys = {task.key(problem.row) for problem in held}
    unseen = [problem for problem in train if task.key(problem.row) not in keys]
    if not unseen:
        log.warning("All training problems are also in task.eval, so a part of them is held out.")
        return _hold_out(task, train)
    if overlap := len(train) - len(unseen):
        log.warning("%d training problems are also in task.eval, and are not trained on.", overlap)
    return unseen, held


def _chosen(task: Task, held: list[Problem], limit: int) -> list[Problem]:
    if len(held) <= limit:
        log.info("Evaluating on %d problems.", len(held))
        return held
    log.info("Evaluating on a seeded %d of %d problems (see eval.problems).", limit, len(held))
    return [held[i] for i in sorted(_shuffled(range(len(held)), task.config.seed, "eval")[:limit])]


def _load(task: Task, location: str) -> list[Problem]:
    rows: Iterable[tuple[int, Row]]
    if location != "auto":
        name, rows = Path(location).name, read_rows(Path(location))
    elif (own := task.problems()) is not None:
        name, location, rows = OWN, "The task's own problems", enumerate(own, 1)
    else:
        raise UsageError(
            f"The task {task.config.name} has no problems of its own. "
            "Give a JSON Lines file with --task.train FILE."
        )
    problems, unsolvable = [], []
    for number, raw in rows:
        try:
            row = task.read(raw)
            question(task, row)
        except (KeyError, ValueError) as error:
            reason = str(error)
            if isinstance(error, KeyError):
                reason = f"there is no column {error}. The row has: {', '.join(raw) or 'none'}"
            raise UsageError(f"{location}, line {number}: {reason}.") from error
        if name == OWN or task.solvable(row):
            problems.append(Problem(f"{name}:{number}", row, task.category(row)))
        else:
            unsolvable.append(number)
    if unsolvable:
        count, first = len(unsolvable), unsolvable[0]
        log.warning("%s: left out %d with no solution, first at line %d.", location, count, first)
    if not problems:
        raise UsageError(f"{location} holds no problem that can be used.")
    return problems


def _hold_out(task: Task, problems: list[Problem]) -> tuple[list[Problem], list[Problem]]:
    """Chooses among distinct problems, so that the copies of one stay on the same side."""
    keys = [task.key(problem.row) for problem in problems]
    distinct: list[Hashable] = list(dict.fromkeys(keys))
    count = task.config.holdout
    if count == "auto":
        count = max(1, min(MAX_HOLDOUT, len(distinct) // 5))
    if count >= len(distinct):
        raise UsageError(
            f"Holding out {count} of {len(distinct)} distinct problems leaves none to train on. "
            "Add problems, lower task.holdout, or give other problems with --task.eval FILE."
        )
    held = {distinct[i] for i in _shuffled(range(len(distinct)), task.config.seed, "split")[:count]}
    pairs = list(zip(problems, keys, strict=True))
    return [p for p, key in pairs if key not in held], [p for p, key in pairs if key in held]


def _shuffled(places: range, seed: int, purpose: str) -> list[int]:
    return random.Random(f"{purpose}/{seed}").sample(places, len(places))
