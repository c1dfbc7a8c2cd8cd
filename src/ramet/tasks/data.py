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


@dataclass(frozen=True, slots=True)
class Data:
    train: list[Problem]
    eval: list[Problem]


def load_data(task: Task, eval_limit: int, *, training: bool = True) -> Data:
    """The split does not depend on `eval_limit`, so a later evaluation can take more problems."""
    config = task.config
    held = [] if config.eval == "auto" else _load(task, config.eval)
    train = _load(task, config.train) if training or not held else []
    if held and train:
        train, held = _without_overlap(task, train, held)
    if not held:
        train, held = _hold_out(task, train)
    chosen = held
    if len(held) > eval_limit:
        places = _shuffled(range(len(held)), config.seed, "eval")[:eval_limit]
        chosen = [held[i] for i in sorted(places)]
    log.info(
        "Problems: %s%d for evaluation%s.",
        f"{len(train)} for training, " if training else "",
        len(chosen),
        f" (a seeded choice from {len(held)}; see eval.problems)" if chosen is not held else "",
    )
    return Data(train, chosen)


def _load(task: Task, location: str) -> list[Problem]:
    rows: Iterable[tuple[int, Row]]
    if location != "auto":
        name, rows = Path(location).name, read_rows(Path(location))
    elif (own := task.problems()) is not None:
        name, location, rows = "generated", "The task's own problems", enumerate(own, 1)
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
        if task.solvable(row):
            problems.append(Problem(f"{name}:{number}", row, task.category(row)))
        else:
            unsolvable.append(number)
    if unsolvable:
        count, first = len(unsolvable), unsolvable[0]
        log.warning("%s: left out %d with no solution, first at line %d.", location, count, first)
    if not problems:
        raise UsageError(f"{location} holds no problem that can be used.")
    return problems


def _without_overlap(
    task: Task, train: list[Problem], held: list[Problem]
) -> tuple[list[Problem], list[Problem]]:
    keys = {task.key(problem.row) for problem in held}
    unseen = [problem for problem in train if task.key(problem.row) not in keys]
    if not unseen:
        log.warning("All training problems are also in task.eval, so a part of them is held out.")
        return train, []
    if overlap := len(train) - len(unseen):
        log.warning("%d training problems are also in task.eval, and are not trained on.", overlap)
    return unseen, held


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
