"""Calls a user's reward functions, whether they were written for ramet, for verl or for TRL."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, SupportsFloat

from ramet.config.task import TaskConfig
from ramet.errors import GradingError, UsageError, grading_error
from ramet.types import Message, Row, Tokens, Verdict
from ramet.utils.pool import Pool, WorkerDiedError
from ramet.utils.user_code import describe_failure, load_object, source_file

CONTRACT = (
    "A reward function is `def score(response: str, problem: dict)`, or is written for verl or "
    "TRL. It returns a number, None for a missing reward, or a dict of named numbers with optional "
    "`correct` (bool) and `feedback`."
)
DEFAULT_SECONDS = 60.0


@dataclass(frozen=True, slots=True)
class RewardInput:
    """All that any of the three kinds of function may be told of one response."""

    response: str
    continuation: str
    """The response without a start that was already in the data's rendered prompt."""
    token_ids: Tokens
    row: Row
    prompt: str | list[Message]
    data_source: str
    gold: Any


@dataclass(frozen=True, slots=True)
class RewardOutput:
    rewards: dict[str, float | None]
    correct: bool | None
    feedback: str | None


class Functions:
    """The user's reward functions, as a worker process holds them."""

    def __init__(self, specs: Sequence[str]) -> None:
        self._functions = {spec: _Function(spec) for spec in specs}

    def __call__(self, call: RewardInput) -> RewardOutput:
        rewards: dict[str, float | None] = {}
        correct, feedback = None, []
        for spec, function in self._functions.items():
            bare = "score" if len(self._functions) == 1 else spec.rpartition(":")[2]
            result = function(call)
            result = dict(result) if isinstance(result, Mapping) else {bare: result}
            said = result.pop("correct", None)
            if said is not None and not _is_truth(said):
                raise GradingError(f"{spec} returned {said!r} as `correct`. {CONTRACT}")
            if correct is None and said is not None:
                correct = bool(said)
            feedback.append(result.pop("feedback", None))
            if not result and said is not None:
                result = {bare: said}
            for key, value in result.items():
                name = bare if key is None else str(key)
                if name in rewards:
                    raise UsageError(f"Two reward functions return {name!r}. Rename one of them.")
                rewards[name] = _number(spec, name, value)
        return RewardOutput(
            rewards, correct, " ".join(str(part) for part in feedback if part) or None
        )


class _Function:
    def __init__(self, spec: str) -> None:
        self._spec = spec
        self._function = load_object(spec, "task.reward")
        try:
            self._signature = inspect.signature(self._function)
            self._style = self._choose_style()
        except (TypeError, ValueError):
            raise UsageError(f"{spec} cannot be called with two arguments. {CONTRACT}") from None

    def __call__(self, call: RewardInput) -> Any:
        try:
            # A copy, so that a function which sorts or pops cannot change the problem.
            return self._style(deepcopy(call))
        except GradingError:
            raise
        except (Exception, SystemExit) as error:
            raise grading_error(
                f"The reward function {self._spec} raised "
                f"{describe_failure(error, source_file(self._spec))} on the response "
                f"{call.response[:200]!r}. The problem's keys are: {', '.join(call.row)}.",
                error,
            ) from error

    def _choose_style(self) -> Callable[[RewardInput], Any]:
        if "solution_str" in self._signature.parameters:
            return self._as_verl
        if "completions" in self._signature.parameters:
            return self._as_trl
        self._signature.bind("", {})
        return lambda call: self._run(call.response, dict(call.row))

    def _as_verl(self, call: RewardInput) -> Any:
        """verl trains on `score` alone, and only logs the other keys of a dict."""
        result = self._run_with(
            data_source=call.data_source,
            solution_str=call.continuation,
            ground_truth=call.gold,
            extra_info=call.row.get("extra_info") or dict(call.row),
        )
        if not isinstance(result, Mapping):
            return result[0] if isinstance(result, tuple | list) and result else result
        if "score" not in result:
            raise GradingError(f"{self._spec} is written for verl, so its dict must have `score`.")
        accuracy = result.get("acc")
        correct = accuracy if _is_truth(accuracy) else None
        return {None: result["score"], "correct": correct, "feedback": result.get("feedback")}

    def _as_trl(self, call: RewardInput) -> Any:
        """A batch of one. Completions are messages if the prompt is, as in TRL."""
        try:
            results = self._run_batch(call, conversational=not isinstance(call.prompt, str))
        except (TypeError, AttributeError) as error:
            # The function may have been used with a copy of the data in the other form.
            try:
                results = self._run_batch(call, conversational=isinstance(call.prompt, str))
            except Exception:
                raise error from None
        if not hasattr(results, "__len__") or isinstance(results, Mapping) or len(results) != 1:
            raise GradingError(
                f"{self._spec} is written for TRL, so it must return one reward a completion."
            )
        return results[0]

    def _run_batch(self, call: RewardInput, *, conversational: bool) -> Any:
        prompt, completion = call.prompt, call.continuation
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        reply = [{"role": "assistant", "content": completion}]
        arguments: dict[str, Any] = {name: [value] for name, value in call.row.items()}
        arguments.pop("prompt", None)
        arguments |= {
            "prompts": [messages if conversational else messages[-1]["content"]],
            "completions": [reply if conversational else completion],
            "completion_ids": [list(call.token_ids)],
            "trainer_state": None,
            **dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None),
        }
        return self._run_with(**arguments)

    def _run_with(self, /, **offered: Any) -> Any:
        """Passes those of the offered arguments that the function takes."""
        parameters = self._signature.parameters
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        return self._run(**{k: v for k, v in offered.items() if takes_all or k in parameters})

    def _run(self, /, *arguments: Any, **keywords: Any) -> Any:
        result = self._function(*arguments, **keywords)
        if not inspect.isawaitable(result):
            return result
        # One loop for all calls, since an HTTP client that is kept between them is bound to it.
        return _shared_loop().run_until_complete(result)


@cache
def _shared_loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


def _is_truth(value: object) -> bool:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):  # As an array of two raises.
        return isinstance(value, SupportsFloat) and float(value) in (0, 1)
    return False


def _number(spec: str, name: str, value: object) -> float | None:
    if value is None:
        return None
    try:
        if isinstance(value, SupportsFloat):
            return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise GradingError(
        f"{spec} returned {value!r:.100} as {name!r}, which is no number. {CONTRACT}"
    )


class UserReward:
    """Grades with the user's functions, in worker processes unless task.workers is 0."""

    def __init__(self, config: TaskConfig) -> None:
        self._config = config
        self._deciding: str | None = None
        self._pool: Pool | None = None
        if config.workers:
            seconds = DEFAULT_SECONDS if config.timeout == "auto" else config.timeout
            self._pool = Pool(partial(Functions, config.reward), config.workers, seconds)
            self._pool.start()
        self._score = self._pool.call if self._pool else Functions(config.reward)

    def __call__(self, call: RewardInput) -> Verdict:
        try:
            scores: RewardOutput = self._score(call)
        except WorkerDiedError:
            raise GradingError(
                f"The process that ran {', '.join(self._config.reward)} died on the response "
                f"{call.response[:200]!r}. To debug it in this process, add --task.workers 0."
            ) from None
        correct = self._first_passes(scores) if scores.correct is None else scores.correct
        return Verdict(scores.rewards, correct, feedback=scores.feedback)

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def _first_passes(self, scores: RewardOutput) -> bool:
        name, value = next(iter(scores.rewards.items()), ("", None))
        if value is None:
            return False
        self._deciding = self._deciding or name
        if name != self._deciding:
            first, second = sorted([self._deciding, name])
            raise UsageError(
                f"The first reward decides what is correct, and it is {first!r} for one response "
                f"and {second!r} for another. Return the same one first, or add `correct`."
            )
        return value > self._config.threshold
