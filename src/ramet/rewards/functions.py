"""Calls a user's reward functions, whether they were written for ramet, for verl or for TRL.

A function's form is chosen once, when it is loaded, and it is never called in another.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, SupportsFloat

from ramet.errors import GradingError, UsageError, grading_error
from ramet.execution.awaiting import OverdueError, awaited, time_limit
from ramet.execution.user_code import describe_failure, instantiated
from ramet.types import Message, Row, Tokens, Verdict

CONTRACT = (
    "A reward function is `def score(response, problem)` or `(response, answer)`, or is written "
    "for verl or TRL. It returns a number, None for a missing reward, or a dict of named numbers "
    "with optional `correct` (bool) and `feedback`."
)
FORMS = {
    "row": "a response and its row",
    "gold": "a response and its gold answer",
    "verl": "verl's arguments",
    "verl batch": "verl's arguments for a whole group",
    "trl": "TRL's arguments in the form of the data (see task.completions)",
    "trl text": "TRL's arguments as text (see task.completions)",
    "trl messages": "TRL's arguments as messages (see task.completions)",
}
BATCH_FORMS = ("trl", "verl batch")
_TRL_NAMES = {"completions", "completion_ids", "prompts", "trainer_state", "environments"}
_RESPONSE = re.compile(r"(?i)response|completion|output|pred|reply|generat|guess|candidate")
_GOLD = re.compile(
    r"(?i)truth|gold|answer|target|reference|label|solution|expected|correct|"
    r"(?:\A|_)(?:gt|ans|ref|true|y)(?:_|\Z)"
)
_TEXT_CALLS = {"re", "strip", "lower", "upper", "split", "startswith", "endswith", "find", "count"}


@dataclass(frozen=True, slots=True)
class RewardInput:
    """All that a function of any form may be told of one response."""

    response: str
    continuation: str
    """The response without a start that was already in the data's rendered prompt."""
    token_ids: Tokens
    row: Row
    prompt: str | list[Message]
    data_source: str
    gold: Any
    progress: tuple[int, int]
    """How many steps are done, and how many the run has."""
    replies: tuple[Message, ...] = ()
    """An episode's messages after its prompt."""
    environment: Any = None
    """The episode's instance of a class that was written for TRL."""


class Abstention(Verdict):
    """The verdict of a function that has returned `correct` as None, as it cannot tell."""


class RewardFunction:
    """One of the user's functions, called in its own form."""

    def __init__(self, spec: str, name: str, function: Any, completions: str) -> None:
        """`name` is that of its reward, if it returns a bare number."""
        self.spec, self._name = spec, name
        self._function = function = instantiated(function, spec, "task.reward")
        try:
            self._signature = inspect.signature(function)
            self.form = _choose_form(spec, self._signature)
        except UsageError:
            raise
        except (TypeError, ValueError):
            raise UsageError(f"{spec} cannot be called with two arguments. {CONTRACT}") from None
        if self.form == "trl":
            guess = _reads(function, self._signature) if completions == "auto" else completions
            self.form += f" {guess}".rstrip()
        inner = getattr(function, "func", function)
        self.is_async = any(map(inspect.iscoroutinefunction, (inner, type(inner).__call__)))
        self.seconds: float | None = None
        """The time limit of a call, if it is not a worker process that is killed."""

    def __call__(self, inputs: Sequence[RewardInput]) -> list[Verdict]:
        # Copies, so that a function which sorts or pops cannot change the problem.
        copies = [deepcopy(input, {id(input.environment): input.environment}) for input in inputs]
        if not self.form.startswith(BATCH_FORMS):
            return [self._verdict(self._call([copy])) for copy in copies]
        results = self._call(copies)
        sized = hasattr(results, "__len__") and not isinstance(results, Mapping | str)
        if not sized or len(results) != len(inputs):
            raise GradingError(
                f"{self.spec} is given a group, so it must return one reward a completion."
            )
        return [self._verdict(result) for result in results]

    def _call(self, inputs: Sequence[RewardInput]) -> Any:
        """One call: with a whole group in a batch form, and else with one response."""
        try:
            call = self._bound(inputs)
            with time_limit(None if self.is_async else self.seconds):
                result = call()
            return awaited(result, self.seconds)
        except OverdueError:
            raise TimeoutError from None
        except (Exception, SystemExit) as error:
            message = (
                f"The reward function {self.spec}, called with {FORMS[self.form]}, raised "
                f"{describe_failure(error, self.spec)} on the response "
                f"{inputs[0].response[:200]!r}. The problem's keys are: {', '.join(inputs[0].row)}."
            )
            raise grading_error(message, error) from error

    def _bound(self, inputs: Sequence[RewardInput]) -> Callable[[], Any]:
        """Of verl's or TRL's arguments, the function is given those that it takes."""
        if self.form in ("row", "gold"):
            [input] = inputs
            second = input.gold if self.form == "gold" else dict(input.row)
            return partial(self._function, input.response, second)
        make = _trl_arguments if self.form.startswith("trl") else _verl_arguments
        offered, parameters = make(inputs, self.form), self._signature.parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            offered = {name: value for name, value in offered.items() if name in parameters}
        return partial(self._function, **offered)

    def _verdict(self, result: Any) -> Verdict:
        result = self._from_verl(result) if self.form.startswith("verl") else result
        named = dict(result) if isinstance(result, Mapping) else {None: result}
        kind = Abstention if named.get("correct", False) is None else Verdict
        said, feedback = named.pop("correct", None), named.pop("feedback", None)
        if said is not None and _as_float(said) not in (0, 1):
            raise GradingError(f"{self.spec} returned {said!r} as `correct`. {CONTRACT}")
        if not named and said is not None:
            named = {None: said}
        rewards = {}
        for key, value in named.items():
            name = self._name if key is None else str(key)
            rewards[name] = _as_float(value)
            if rewards[name] is None and value is not None:
                raise GradingError(
                    f"{self.spec} returned {value!r:.100} as {name!r}, which is no number. "
                    + CONTRACT
                )
        correct = None if said is None else bool(said)
        return kind(rewards, correct, feedback=str(feedback) if feedback else None)

    def _from_verl(self, result: Any) -> Any:
        """verl trains on `score` alone, and only logs the other keys of a dict."""
        if not isinstance(result, Mapping):
            return result[0] if isinstance(result, tuple | list) and result else result
        if "score" not in result:
            raise GradingError(f"{self.spec} is written for verl, so its dict must have `score`.")
        correct = {"correct": result["acc"]} if _as_float(result.get("acc")) in (0, 1) else {}
        return {None: result["score"], "feedback": result.get("feedback"), **correct}


def _choose_form(spec: str, signature: inspect.Signature) -> str:
    names = list(signature.parameters)
    if {"solution_str", "solution_strs"} & {*names}:
        return "verl" if "solution_str" in names else "verl batch"
    keywords_only = all(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    if _TRL_NAMES & {*names} or (names and keywords_only):
        return "trl"
    signature.bind("", {})
    if len(names) < 2:
        return "row"
    if _RESPONSE.search(names[1]) and not (_RESPONSE.search(names[0]) or _GOLD.search(names[1])):
        raise UsageError(f"{spec} takes {names[0]!r} first. Put the response first. {CONTRACT}")
    annotation = str(signature.parameters[names[1]].annotation)
    if re.search("(?i)dict|mapping", annotation):
        return "row"
    scalar = re.search(r"\b(?:str|int|float)\b", annotation)
    return "gold" if scalar or _GOLD.search(names[1]) else "row"


def _reads(function: Any, signature: inspect.Signature) -> str:
    """Whether a TRL function's code reads messages or text. Nothing if it does not show."""
    words = set(_words_in(function, 3))
    if "'content'" in words and "'choices'" not in words:  # That would be a judge's reply.
        return "messages"
    annotation = str(getattr(signature.parameters.get("completions"), "annotation", ""))
    return "text" if words & _TEXT_CALLS or re.fullmatch(r"[\w.]+\[str\]", annotation) else ""


def _words_in(value: Any, depth: int) -> Iterator[str]:
    """The names and quoted texts in a function's code, and in that of the functions it uses."""
    value = inspect.unwrap(getattr(value, "func", value))
    function = value if hasattr(value, "__code__") else type(value).__call__
    if not depth or not hasattr(function, "__code__"):
        return
    codes, scope = [function.__code__], function.__globals__
    for code in codes:
        codes += [constant for constant in code.co_consts if inspect.iscode(constant)]
        yield from (*code.co_names, *(repr(c) for c in code.co_consts if isinstance(c, str)))
        for used in (scope.get(name) for name in code.co_names):
            if inspect.isfunction(used):
                yield from _words_in(used, depth - 1)


def _verl_arguments(inputs: Sequence[RewardInput], form: str) -> dict[str, Any]:
    columns = {
        "data_source": [input.data_source for input in inputs],
        "solution_str": [input.continuation for input in inputs],
        "ground_truth": [input.gold for input in inputs],
        "extra_info": [input.row.get("extra_info") or dict(input.row) for input in inputs],
    }
    if form == "verl batch":
        return {f"{name}s": column for name, column in columns.items()}
    return {name: value for name, [value] in columns.items()}


def _trl_arguments(inputs: Sequence[RewardInput], form: str) -> dict[str, Any]:
    prompt, (done, steps) = inputs[0].prompt, inputs[0].progress
    chat = form == "trl messages" or (form == "trl" and not isinstance(prompt, str))
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    turns = [[*i.replies] or [{"role": "assistant", "content": i.continuation}] for i in inputs]
    columns = (name for name in inputs[0].row if name != "prompt")
    offered = {
        **{name: [input.row.get(name) for input in inputs] for name in columns},
        "prompts": [deepcopy(messages) if chat else messages[-1]["content"] for _ in inputs],
        "completions": turns if chat else [input.continuation for input in inputs],
        "completion_ids": [list(input.token_ids) for input in inputs],
        "trainer_state": SimpleNamespace(global_step=done, max_steps=steps),
        **dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None),
    }
    if inputs[0].environment is not None:
        offered["environments"] = [input.environment for input in inputs]
    return offered


def _as_float(value: object) -> float | None:
    """None for what is no number."""
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):  # As an array of two raises.
        return float(value) if isinstance(value, SupportsFloat) else None
    return None
