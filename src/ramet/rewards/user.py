"""Runs all of task.reward, each part in the right process, and joins the results in a verdict."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

from ramet.config.task import NO_TIME_LIMIT, TaskConfig
from ramet.errors import GradingError, UsageError
from ramet.execution.awaiting import check_can_interrupt
from ramet.execution.objects import is_object
from ramet.execution.pool import NEEDS_FORK, WALL_CLOCK_ALLOWANCE, Pool, WorkerDiedError
from ramet.execution.user_code import is_model, load_object, short_name
from ramet.rewards.functions import Abstention, RewardFunction, RewardInput
from ramet.types import Verdict


class UserReward:
    """Grades with the user's functions and reward models.

    Functions from files run in worker processes. Objects run in this process, where they keep their
    state, and so do models, which are then loaded once.
    """

    def __init__(self, config: TaskConfig, device: str, *, in_process: bool = False) -> None:
        """`device` is for reward models. With `in_process`, even files get no worker processes."""
        self._config, self._device, self._pool = config, device, None
        if len(set(config.reward)) < len(config.reward):
            raise UsageError("task.reward names one function twice. Give it a weight instead.")
        lone = len(config.reward) == 1
        names = {spec: "score" if lone else short_name(spec) for spec in config.reward}
        self._local = {
            spec: self._load(spec, names.pop(spec))
            for spec in config.reward
            if is_object(spec) or is_model(spec) or in_process or not config.workers
        }
        forms = {spec: function.form for spec, function in self._local.items()}
        if names and not hasattr(os, "fork"):
            raise UsageError(f"{NEEDS_FORK} Or do without them and a time limit: --task.workers 0.")
        if names:
            make = partial(_pooled_functions, names, config.completions)
            self._pool = Pool(make, config.workers, config.seconds())
            forms |= self._pool.call(None, WALL_CLOCK_ALLOWANCE)
        self.forms = {spec: forms[spec] for spec in config.reward}

    def start(
        self, inputs: Sequence[RewardInput], threads: Executor
    ) -> Callable[[], list[Verdict]]:
        """Starts what can run beside generation. The result runs the rest, and waits for all.

        So a plain function is called from the caller's own thread, one call at a time.
        """
        pooled = self._pool and threads.submit(self._pool.call, inputs, len(inputs))
        awaited = {
            spec: threads.submit(function, inputs)
            for spec, function in self._local.items()
            if function.is_async and self._config.workers
        }

        def finish() -> list[Verdict]:
            outputs = {
                spec: awaited[spec].result() if spec in awaited else function(inputs)
                for spec, function in self._local.items()
            }
            try:
                outputs |= pooled.result() if pooled else {}
            except WorkerDiedError:
                raise GradingError(
                    f"The process that ran {', '.join(self._config.reward)} died on the response "
                    f"{inputs[0].response[:200]!r}. To debug it in this process, add "
                    "--task.workers 0."
                ) from None
            columns = [outputs[spec] for spec in self._config.reward]
            return [_join(outputs) for outputs in zip(*columns, strict=True)]

        return finish

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def _load(self, spec: str, name: str) -> RewardFunction:
        completions = self._config.completions
        code: Any = spec if is_model(spec) else load_object(spec, "task.reward")
        if is_model(spec) or hasattr(code, "save_pretrained"):
            from ramet.models.reward_model import RewardModel

            code = RewardModel(code, device=self._device)
            completions = "messages" if completions == "auto" else completions
        function = RewardFunction(spec, name, code, completions)
        has_limit = self._config.timeout not in ("auto", NO_TIME_LIMIT) and not is_model(spec)
        if has_limit and not function.is_async:
            check_can_interrupt(spec)
        if has_limit or (function.is_async and self._config.workers):
            function.seconds = self._config.seconds()
        return function


def _pooled_functions(names: Mapping[str, str], completions: str) -> Callable[[Any], Any]:
    """A worker's handler. It gives each function's verdicts by its spec or, for None, its form."""
    functions = [
        RewardFunction(spec, name, load_object(spec, "task.reward"), completions)
        for spec, name in names.items()
    ]
    return lambda inputs: {f.spec: f.form if inputs is None else f(inputs) for f in functions}


def _join(outputs: Sequence[Verdict]) -> Verdict:
    """What the functions have said of one response. All that say so must find it correct."""
    rewards: dict[str, float | None] = {}
    for output in outputs:
        if name := next((name for name in output.rewards if name in rewards), None):
            raise UsageError(f"Two reward functions return {name!r}. Rename one of them.")
        rewards |= output.rewards
    said = [output.correct for output in outputs if output.correct is not None]
    correct = all(said) if said else None
    feedback = " ".join(output.feedback for output in outputs if output.feedback)
    abstains = correct is None and any(isinstance(output, Abstention) for output in outputs)
    return (Abstention if abstains else Verdict)(rewards, correct, feedback=feedback or None)
