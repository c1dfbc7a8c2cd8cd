"""Runs all of task.reward, each part in the right process, and joins the results in a verdict."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ramet.config.judge import JUDGE
from ramet.config.task import TaskConfig
from ramet.errors import UsageError
from ramet.execution.executor import (
    Executor,
    Handler,
    ProcessExecutor,
    check_can_interrupt,
    runs_in_workers,
)
from ramet.execution.forms import RewardForm
from ramet.execution.user_code import is_model, load_object, short_name
from ramet.judge.judge import Judge
from ramet.rewards.functions import RewardFunction, Weighted
from ramet.rewards.inputs import GradeRequest, reward_input
from ramet.rewards.judged import start_judging
from ramet.rewards.verdicts import join
from ramet.tasks.base import Task
from ramet.types import Verdict


class UserReward:
    """Grades with the user's functions, reward models and judge. A model stays in this process."""

    def __init__(
        self, config: TaskConfig, device: str, judge: Judge | None, *, in_process: bool = False
    ) -> None:
        """`device` is for reward models. With `in_process`, even files get no worker processes."""
        if len(set(config.reward)) < len(config.reward):
            raise UsageError("task.reward names one function twice. Give it a weight instead.")
        self._executors: list[Executor] = []
        self._specs = config.reward
        self.judge = judge if config.is_judged() else None
        specs = [spec for spec in config.reward if spec != JUDGE]
        forms, in_workers = {}, []
        for spec in specs:
            if runs_in_workers([spec], config.workers) and not in_process:
                in_workers.append(spec)
            else:
                function = _load(spec, config, device)
                forms[spec] = function.form
                self._executors.append(_in_this_process(function, config))
        if in_workers:
            load = partial(_load_in_worker, in_workers, config)
            workers = ProcessExecutor(load, config.seconds(), config.workers)
            forms |= workers.greeting
            self._executors.append(workers)
        self.forms: dict[str, RewardForm] = {spec: forms[spec] for spec in specs}
        ranks = bool(self.judge and self.judge.config.mode == "rank")
        self.takes_group = ranks or any(form.takes_group for form in forms.values())
        self.weights: dict[str, float] = {}
        """The weights that have come with the verdicts of built-in graders."""

    def start(self, task: Task, requests: Sequence[GradeRequest]) -> Callable[[], list[Verdict]]:
        """Starts what can run beside generation. The result runs the rest, and waits for all."""
        inputs = [reward_input(task, request) for request in requests]
        judging = self.judge and start_judging(self.judge, task, requests)
        waits = [executor.start(inputs, len(inputs)) for executor in self._executors]

        def finish() -> list[Verdict]:
            by_spec = {JUDGE: judging()} if judging else {}
            by_spec |= {spec: verdicts for wait in waits for spec, verdicts in wait().items()}
            for verdicts in by_spec.values():
                self.weights |= next((v.weights for v in verdicts if isinstance(v, Weighted)), {})
            return [*map(join, zip(*(by_spec[spec] for spec in self._specs), strict=True))]

        return finish

    def close(self) -> None:
        for executor in self._executors:
            executor.close()


def _load(spec: str, config: TaskConfig, device: str) -> RewardFunction:
    code: Any = spec if is_model(spec) else load_object(spec, "task.reward")
    completions = config.completions
    if is_model(spec) or hasattr(code, "save_pretrained"):
        from ramet.models.reward_model import RewardModel

        code = RewardModel(code, device=device)
        completions = "messages" if completions == "auto" else completions
    name = "score" if len(config.reward) == 1 else short_name(spec)
    return RewardFunction(spec, name, code, completions)


def _in_this_process(function: RewardFunction, config: TaskConfig) -> Executor:
    """A plain function has no time limit unless one was asked for, so that it can be debugged."""
    handler = _handler([function])
    if function.is_async and config.workers:
        return Executor.in_this_process(handler, config.seconds(), config.workers)
    seconds = None if is_model(function.spec) else config.asked_seconds()
    if seconds and not function.is_async:
        check_can_interrupt(function.spec)
    return Executor.in_this_process(handler, seconds, 0)


def _load_in_worker(specs: Sequence[str], config: TaskConfig) -> Handler:
    return _handler([_load(spec, config, "cpu") for spec in specs])


def _handler(functions: Sequence[RewardFunction]) -> Handler:
    """It gives each function's verdicts by its spec or, for None, its form."""
    return lambda inputs: {f.spec: f.form if inputs is None else f(inputs) for f in functions}
