"""`ramet grade` and `ramet data`, which need no model."""

import logging
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

from ramet.config import Config
from ramet.data.problems import Reader
from ramet.data.sources import open_source
from ramet.data.splits import Splitter
from ramet.data.verl import write_verl
from ramet.errors import UsageError
from ramet.grading.grader import Attempt, Grader
from ramet.records import MAIN_SET, Completion, Problem
from ramet.report.folder import check_free
from ramet.report.jsonl import verdict_row
from ramet.runtime.plan import opened_tasks
from ramet.tasks.questions import question
from ramet.tasks.task import Task

log = logging.getLogger(__name__)


def grade(config: Config, location: str) -> Generator[dict[str, Any], None, None]:
    """A verdict for each saved response, in order. All rows are checked before the first."""
    with opened_tasks(config) as tasks, closing(Grader(tasks, config.rollout.max_tokens)) as grader:
        source = open_source(location, None, "ramet grade TASK FILE")
        reader = Reader(tasks, config.task.name, responses=True)
        problems = reader.load([*source.parts, *source.test]).problems
        grader.check_weights(problems[0])
        correct = late = 0
        for pending in [grader.start(_attempt(problem)) for problem in problems]:
            [rollout] = grader.finish([pending], "grade")
            correct, late = correct + rollout.verdict.correct, late + rollout.timed_out
            yield {"problem": pending.attempt.problem.id, **verdict_row(rollout)}
        log.info("%d of %d are correct, and %d ran out of time.", correct, len(problems), late)


def _attempt(problem: Problem) -> Attempt:
    """With no tokenizer, `tokens` and `truncated` are the row's, as in a run's own files."""
    row = problem.row
    count = str(row.get("tokens", ""))
    tokens = (0,) * (int(count) if count.isdecimal() and len(count) < 8 else 0)
    completion = Completion(tokens, (), 0.0, str(row.get("truncated")).lower() == "true")
    return Attempt(problem, completion, "" if row["response"] is None else str(row["response"]))


def list_problems(config: Config) -> Generator[dict[str, Any], None, None]:
    with opened_tasks(config) as tasks:
        for problem in Splitter(config, tasks).for_training().train:
            yield _described(tasks[problem.task], problem)


def _described(task: Task, problem: Problem) -> dict[str, Any]:
    row, gold = problem.row, task.gold(problem.row)
    text = row["question"] if "question" in row else question(task, problem)[-1]["content"]
    line = {"id": problem.id, "question": text, "answer": gold, "category": problem.category}
    if "nums" in task.traits.columns:
        line |= {"answer": row["target"], "nums": row["nums"], "target": row["target"]}
    return line


def export_problems(config: Config) -> None:
    """Writes train.parquet and test.parquet in verl's format."""
    out = Path(config.out).expanduser()
    check_free(out)
    with opened_tasks(config) as tasks:
        data = Splitter(config, tasks).for_training()
        if MAIN_SET not in data.sets:
            raise UsageError("task.holdout is 0, which leaves nothing for test.parquet. Raise it.")
        out.mkdir(parents=True, exist_ok=True)
        further = {f"test-{name}": found for name, found in data.sets.items() if name != MAIN_SET}
        for name, problems in {"train": data.train, "test": data.sets[MAIN_SET], **further}.items():
            write_verl(out / f"{name}.parquet", problems, tasks)
            log.info("Wrote %d problems to %s.", len(problems), out / f"{name}.parquet")
