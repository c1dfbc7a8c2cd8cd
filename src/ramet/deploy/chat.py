"""`ramet chat`: each line that is typed becomes a problem, and the model replies to it."""

import json
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from typing import Any

from ramet.config import Config
from ramet.config.load import load_config, task_key
from ramet.data.problems import Reader
from ramet.data.readers import number_rows
from ramet.data.sources import DataFile
from ramet.errors import UsageError
from ramet.execution.objects import get_object, is_object
from ramet.launch.local import ModelSetup
from ramet.metrics.console import quietly, show
from ramet.report.show import describe_verdict
from ramet.rewards.records import rollout_rows, shown_response
from ramet.rewards.referee import Evidence, Referee
from ramet.rollout.mix import open_mix
from ramet.rollout.worker import collect
from ramet.runs.grading import read_evidence
from ramet.runs.policies import SavedPolicy
from ramet.tasks.prompts import build_messages
from ramet.tasks.registry import TASKS, UNGRADED, Tasks, implied_task
from ramet.trainer.validate import resolve_config
from ramet.types import ONLY_TASK, Group, GroupRequest, Problem, Row, Stream

log = logging.getLogger(__name__)

ANSWER_MARK = " => "
HELP = (
    f"Type a question, QUESTION{ANSWER_MARK}ANSWER to have the reply graded, or a row as JSON, "
    "whose `image` can name a picture. An empty line asks the next held-out problem. Ctrl-D ends "
    "the chat."
)


def chat(config: Config, task: str, saved: SavedPolicy | None) -> None:
    """Until the input ends. Each question is asked by itself, as it is in training."""
    config = load_config(config, {"eval.samples": 1, "eval.k": "auto", "eval.sets": {}})
    if config.tasks and not task:
        task = next(iter(config.tasks))
        log.info(f"The task is {task}. --task chooses one of: {', '.join(config.tasks)}.")
    alone, kind = _without_objects(config, task, saved)
    with open_mix(alone) as mix:
        tasks = mix[ONLY_TASK].kinds
        questions = Questions(tasks, kind, _held_out(config, task, saved))
        referee = Referee(alone.task, read_evidence(saved.run, task) if saved else Evidence())
        setup = ModelSetup(alone, mix, training=False)
        policy = setup.load_for_generation(saved.weights if saved else None)
        with setup.open_engine(policy) as engine:
            worker = setup.build_rollouts(engine)[Stream.EVAL]
            worker.update_weights(policy.weights())
            log.info(HELP)
            for number, line in enumerate(_lines()):
                try:
                    problem = questions.problem(line)
                    setup.check_lengths([problem], worker.sampling.max_tokens, "a reply")
                except UsageError as error:
                    log.warning("%s", error)
                    continue
                problem = replace(problem, id=f"{problem.id}/{number}") if line else problem
                groups = collect(worker, [GroupRequest(problem, Stream.EVAL, number)])
                [group] = referee.settle(groups, made_up=True)
                if not line or alone.task.opener():
                    asked = group.request.problem
                    show(build_messages(tasks[asked.kind], asked)[-1]["content"].rstrip() + "\n")
                _show_reply(group)


def _show_reply(group: Group) -> None:
    [row] = rollout_rows([group])
    show(shown_response(row))
    if group.request.problem.graded:
        answer = "" if group.gold is None else f" The answer is {group.gold}."
        show(f"[{describe_verdict(row)}]{answer}")
    elif row["truncated"]:
        show("[truncated: raise --eval.max-tokens]")
    show("")


class Questions:
    """Makes a problem of a line: a question, a question and its answer, or a row as JSON."""

    def __init__(self, tasks: Tasks, kind: str, held_out: Sequence[Problem]) -> None:
        self._tasks, self._kind = tasks, kind
        self._held_out = cycle(held_out) if held_out else None

    def problem(self, line: str) -> Problem:
        if not line:
            if not self._held_out:
                raise UsageError("There are no held-out problems here. Type a question.")
            return next(self._held_out)
        with suppress(json.JSONDecodeError):
            if isinstance(row := json.loads(line), dict):
                return self._read(row)
        columns = self._tasks.config.columns
        question, mark, answer = line.rpartition(ANSWER_MARK)
        if mark and self._tasks[self._kind].traits.graded:
            names = columns.get("question", "question"), columns.get("answer", "answer")
            return self._read(dict(zip(names, (question, answer), strict=True)))
        row = {"question": line, columns.get("question", "question"): line}
        has_environment = bool(self._tasks.config.opener())
        problem = Problem("typed", row, kind=self._kind, graded=has_environment)
        try:
            build_messages(self._tasks[self._kind], problem)
        except (KeyError, ValueError) as error:
            raise UsageError(
                f"This task makes its prompt from other columns ({error}). Type a row as JSON."
            ) from None
        return problem

    def _read(self, row: Row) -> Problem:
        part = DataFile("What was typed", "typed", lambda _: number_rows([row]))
        return Reader(self._tasks, self._kind).load([part]).problems[0]


def _held_out(config: Config, task: str, saved: SavedPolicy | None) -> list[Problem]:
    """The task's held-out problems, as far as they are here."""
    table = config.task_configs()[task]
    if not (saved or table.opener() or table.train != "auto" or table.eval != "auto"):
        return []
    run = saved.run if saved else None
    try:
        with quietly(), resolve_config(config, training=False, run=run) as resolved:
            return [replace(problem, task=ONLY_TASK) for problem in resolved.data.sets[task]]
    except UsageError as error:
        log.info("There are no held-out problems to ask. %s", error)
        return []


def _without_objects(config: Config, name: str, saved: SavedPolicy | None) -> tuple[Config, str]:
    """The settings of that task alone, less a grader that is not here, and its problems' kind."""
    resolved = ((saved and saved.run.info()) or {}).get("resolved", {})
    config = config.for_task(name)
    task, kind = config.task, config.task.name
    if kind == "auto":
        kind = resolved.get(task_key(name, "task.name"), implied_task(task) or UNGRADED)
    for spec in filter(is_object, [task.opener(), *task.tools]):
        get_object(spec, "An environment, an agent or a tool")
    if not any(map(is_object, [kind, *task.reward])):
        return config, kind
    log.warning("The run's task or reward was a Python object, so replies are not graded.")
    ungraded: dict[str, Any] = {"reward": []}
    if is_object(kind):
        log.warning("The task's wording is not added to a question, so type the whole prompt.")
        ungraded["reply_prefix"] = resolved.get(task_key(name, "task.reply_prefix")) or "auto"
    ungraded["name"] = kind = kind if kind in TASKS and kind != "custom" else UNGRADED
    return load_config(config, {"task": ungraded, "eval.signature": "auto"}), kind


def _lines() -> Iterator[str]:
    with suppress(EOFError):
        while True:
            yield input("> " if sys.stdin.isatty() else "").strip()
