"""`ramet chat`: each line that is typed becomes a problem, and the model replies to it."""

import json
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import cycle
from typing import Any

from ramet.config import Config
from ramet.config.load import load_config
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
from ramet.rollout.mix import Mix, open_mix
from ramet.rollout.worker import collect
from ramet.runs.grading import read_evidence
from ramet.runs.policies import SavedPolicy
from ramet.tasks.prompts import build_messages
from ramet.tasks.registry import TASKS, UNGRADED, Tasks, implied_task
from ramet.trainer.validate import resolve_config
from ramet.types import MAIN_SET, ONLY_TASK, GroupRequest, Problem, Row, Stream

log = logging.getLogger(__name__)

ANSWER_MARK = " => "


def chat(config: Config, saved: SavedPolicy | None) -> None:
    """Until the input ends. Each question is asked by itself, as it is in training."""
    config = load_config(config, {"eval.samples": 1, "eval.k": "auto", "eval.sets": {}})
    with ExitStack() as stack:
        config, mix, name, held_out = _open_task(stack, config, saved)
        tasks = mix[ONLY_TASK].kinds
        questions = Questions(tasks, name, held_out)
        referee = Referee(config.task, read_evidence(saved.run) if saved else Evidence())
        setup = ModelSetup(config, mix, training=False)
        policy = setup.load_for_generation(saved.weights if saved else None)
        worker = setup.build_rollouts(stack.enter_context(setup.open_engine(policy)))[Stream.EVAL]
        worker.update_weights(policy.weights())
        log.info(questions.help())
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
            [row], asked = rollout_rows([group]), group.request.problem
            if not line or config.task.environment:
                show(build_messages(tasks[asked.kind], asked)[-1]["content"].rstrip() + "\n")
            show(shown_response(row))
            if problem.graded:
                gold = row["ground_truth"]
                answer = "" if gold is None else f" The answer is {gold}."
                show(f"[{describe_verdict(row)}]{answer}")
            elif row["truncated"]:
                show("[truncated: raise --eval.max-tokens]")
            show("")


class Questions:
    """Makes a problem of a line: a question, a question and its answer, or a row as JSON."""

    def __init__(self, tasks: Tasks, name: str, held_out: Sequence[Problem]) -> None:
        self._tasks, self._name, self._held_out = tasks, name, cycle(held_out)
        self._has_held_out, self._graded = bool(held_out), self._tasks[name].traits.graded

    def help(self) -> str:
        lines = ["Type a question, or a row as JSON. Ctrl-D ends the chat."]
        if self._graded:
            lines.append(f"To have a reply graded, type QUESTION{ANSWER_MARK}ANSWER.")
        if self._has_held_out:
            lines.append("An empty line asks the next held-out problem.")
        return " ".join(lines)

    def problem(self, line: str) -> Problem:
        if not line and not self._has_held_out:
            raise UsageError("There are no held-out problems here. Type a question.")
        if not line:
            return next(self._held_out)
        with suppress(json.JSONDecodeError):
            if isinstance(row := json.loads(line), dict):
                return self._read(row)
        columns = self._tasks.config.columns
        question, mark, answer = line.rpartition(ANSWER_MARK)
        if mark and self._graded:
            names = columns.get("question", "question"), columns.get("answer", "answer")
            return self._read(dict(zip(names, (question, answer), strict=True)))
        row = {"question": line, columns.get("question", "question"): line}
        has_environment = bool(self._tasks.config.environment)
        problem = Problem("typed", row, kind=self._name, graded=has_environment)
        try:
            build_messages(self._tasks[self._name], problem)
        except (KeyError, ValueError) as error:
            raise UsageError(
                f"This task makes its prompt from other columns ({error}). Type a row as JSON."
            ) from None
        return problem

    def _read(self, row: Row) -> Problem:
        part = DataFile("What was typed", "typed", lambda _: number_rows([row]))
        return Reader(self._tasks, self._name).load([part]).problems[0]


def _open_task(
    stack: ExitStack, config: Config, saved: SavedPolicy | None
) -> tuple[Config, Mix, str, list[Problem]]:
    """The grader, the task's name and the held-out problems, as far as they are here."""
    resolved = ((saved and saved.run.info()) or {}).get("resolved", {})
    task = config.task
    implied = implied_task(task) or UNGRADED
    name = resolved.get("task.name", implied) if task.name == "auto" else task.name
    for spec in filter(is_object, [task.environment, *task.tools]):
        get_object(spec, "An environment or a tool")
    if any(map(is_object, [name, *task.reward])):
        log.warning("The run's task or reward was a Python object, so replies are not graded.")
        if is_object(name):
            log.warning("The task's wording is not added to a question, so type the whole prompt.")
        name = name if name in TASKS and name != "custom" else UNGRADED
        ungraded: dict[str, Any] = {"name": name, "reward": []}
        if is_object(task.name):
            ungraded["reply_prefix"] = resolved.get("task.reply_prefix") or "auto"
        config = load_config(config, {"task": ungraded, "eval.signature": "auto"})
    elif saved or task.environment or task.train != "auto" or task.eval != "auto":
        try:
            with quietly():
                run = saved.run if saved else None
                opened = stack.enter_context(resolve_config(config, training=False, run=run))
            return config, opened.mix, name, opened.data.sets.get(MAIN_SET, [])
        except UsageError as error:
            log.info("There are no held-out problems to ask. %s", error)
    return config, stack.enter_context(open_mix(config)), name, []


def _lines() -> Iterator[str]:
    with suppress(EOFError):
        while True:
            yield input("> " if sys.stdin.isatty() else "").strip()
