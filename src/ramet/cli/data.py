"""The commands that need no model: `ramet grade` and `ramet data`."""

import argparse
import logging
import sys
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

from ramet.cli.overrides import parse_config, parse_flags
from ramet.config import Config
from ramet.config.load import load_config
from ramet.errors import UsageError
from ramet.evaluation.saved import grade_saved
from ramet.interop.verl import write_verl
from ramet.metrics.console import Display
from ramet.pictures import problem_pictures
from ramet.runs.atomic import writing_into
from ramet.runs.folder import check_free, to_lines
from ramet.tasks.base import Task
from ramet.tasks.prompts import build_messages
from ramet.trainer.validate import open_data
from ramet.types import Problem

log = logging.getLogger(__name__)


def grade(_: argparse.Namespace, arguments: list[str]) -> None:
    """Grade saved responses.

    It prints one JSON verdict a line, in order. Each row of FILE holds `response` and the task's
    columns: `answer`, or `nums` and `target`. Only task settings apply. TASK may be a TOML file.
    """
    positional, overrides = parse_flags(arguments)
    if len(positional) != 2:
        raise UsageError("Give a task and a file of responses: ramet grade TASK FILE.")
    task, file = positional
    if task.endswith(".toml"):
        config = load_config(task, overrides)
    else:
        config = load_config(None, {**overrides, "task.name": task})
    _print_lines(grade_saved(config, file))


def print_problems(_: argparse.Namespace, arguments: list[str]) -> None:
    """Print the training problems as they were read, or export them.

    It prints one JSON object a line. With --out, it writes train.parquet and test.parquet there in
    verl's format, where the rows of a mix have their task's name as `data_source`. Only task
    settings and eval.sets apply.
    """
    config = parse_config(arguments)
    if "out" in parse_flags(arguments)[1]:  # One in a file of settings is the run's folder.
        with Display().showing():
            export_problems(config)
    else:
        _print_lines(list_problems(config))


def list_problems(config: Config) -> Generator[dict[str, Any], None, None]:
    with open_data(config) as (kinds, data):
        for problem in data.train:
            line = _described(kinds[problem.task][problem.kind], problem)
            yield line | ({"task": problem.task} if problem.task else {})


def _described(task: Task, problem: Problem) -> dict[str, Any]:
    row, gold = problem.row, task.gold(problem.row)
    text = row.get("question") or build_messages(task, problem)[-1]["content"]
    line = {"id": problem.id, "question": text, "answer": gold, "category": problem.category}
    if pictures := problem_pictures(problem):
        line["pictures"] = [f"{width}x{height}" for width, height in (p.size for p in pictures)]
    if "nums" in task.traits.columns:
        line |= {"answer": row["target"], "nums": row["nums"], "target": row["target"]}
    return line


def export_problems(config: Config) -> None:
    """Writes train.parquet and test.parquet in verl's format."""
    out = Path(config.out).expanduser()
    check_free(out)
    with open_data(config) as (kinds, data):
        held_out = data.eval_problems(config.tasks)
        if not held_out:
            raise UsageError("task.holdout is 0, which leaves nothing for test.parquet. Raise it.")
        further = {f"test-{name}": data.sets[name] for name in config.eval.sets}
        splits = {"train": data.train, "test": held_out, **further}
        with writing_into(out) as scratch:
            for name, problems in splits.items():
                write_verl(scratch / f"{name}.parquet", problems, kinds)
    for name, problems in splits.items():
        log.info("Wrote %d problems to %s.", len(problems), out / f"{name}.parquet")


def _print_lines(rows: Generator[dict[str, Any], None, None]) -> None:
    with Display().showing(), closing(rows):
        for row in rows:
            sys.stdout.write(to_lines([row]))
    sys.stdout.flush()
