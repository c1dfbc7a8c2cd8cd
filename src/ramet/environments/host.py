"""Holds one episode's environment and tools, in whichever thread or process they run."""

import json
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from ramet.config.task import TaskConfig
from ramet.environments import textarena
from ramet.environments.base import Environment, Step
from ramet.environments.built_in import ENVIRONMENTS, TOOLS
from ramet.environments.tool_faults import ToolFault, diagnose
from ramet.errors import UsageError, first_line, grading_error, suggestion
from ramet.execution.awaiting import awaited, call_in_loop, is_async
from ramet.execution.randomness import global_states
from ramet.execution.user_code import load_object, short_name, wrap_user_errors
from ramet.interop.trl_environment import ToolEnvironment
from ramet.tasks.cells import as_prompt
from ramet.types import Message, Row
from ramet.utils.redact import hide_credentials

Request = tuple[Any, ...]
"""The name of one of a host's methods, and its arguments."""


@dataclass(frozen=True, slots=True)
class Start:
    """How an episode began."""

    opening: list[Message] | str
    """An `Environment`'s messages, or the text that a `ToolEnvironment` adds to the question."""
    drawn: tuple[set[bytes], str] | None = None
    """If `reset` drew from a global generator: the state of that, and of the environment."""

    def check_like(self, first: "Start", problem_id: str) -> None:
        """Refuses other messages than the group's first has, or other draws that were kept."""
        if self.opening != first.opening:
            cause = "gave different first messages"
        elif self.drawn and first.drawn and all(map(operator.ne, self.drawn, first.drawn)):
            cause = "drew from a global random generator, and so set up different games"
        else:
            return
        fix = "Draw from random.Random(seed), and let nothing but that and the row decide the start"
        if isinstance(self.opening, str):
            fix = "Take the task from the row's columns, or draw it with `random` or `numpy.random`"
        raise UsageError(
            f"For two episodes of {problem_id}, the environment's `reset` {cause}. The rewards of "
            f"a group can be compared only if its episodes start alike. {fix}."
        )


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True)
class ToolResult:
    text: str
    failed: bool = False
    value: list[Any] | dict[str, Any] | None = None
    """What the tool returned, if that was a list or a dict, which `text` has as JSON."""
    fault: ToolFault | None = None


def _load(spec: str, setting: str, built_in: Mapping[str, Any], what: str) -> Callable[..., Any]:
    if ":" not in spec and spec not in built_in:
        raise UsageError(
            f"{setting} has {spec!r}.{suggestion(spec, built_in)} Name {', '.join(built_in)}, or "
            "your own as my.py:name."
        )
    code: Callable[..., Any] = built_in.get(spec) or load_object(spec, setting)
    if not callable(code):
        raise UsageError(f"{spec}, given as {setting}, cannot be called. Give {what}.")
    return code


def is_numbered(row: Row) -> bool:
    """Whether it is one of the rows that stand in for data, when an environment has none."""
    return row.keys() == {"index"}


@dataclass
class Host:
    """Answers a `Request`. `reset` starts an episode."""

    functions: dict[str, Callable[..., Any]]
    """The tools that task.tools names."""
    make: Callable[[], Any] | None = None
    is_async: bool = False
    """Whether `step` is. The instance then lives in the event loop's thread, with all its calls."""
    environment: Any = None

    @classmethod
    def load(cls, config: TaskConfig) -> "Host":
        tools = {short_name(s): _load(s, "task.tools", TOOLS, "a function") for s in config.tools}
        if len(tools) < len(config.tools):
            raise UsageError("Two of task.tools have the same name. Rename one.")
        if not (spec := config.environment):
            return cls(tools)
        if spec.startswith(textarena.PREFIX):
            game = spec.removeprefix(textarena.PREFIX)
            textarena.check_game(game, config.options)
            return cls(tools, partial(textarena.TextArena, game, **config.options))
        make = _load(spec, "task.environment", ENVIRONMENTS, "its class, as each episode has one")
        kind = getattr(make, "func", make)
        awaits = isinstance(kind, type) and issubclass(kind, Environment) and is_async(kind.step)
        return cls(tools, lambda: make(**deepcopy(config.options)), awaits)

    def try_example(self, config: TaskConfig) -> None:
        """Makes one instance of any environment, to learn its kind and its tools."""
        if self.make is None:
            return
        wrap_user_errors(self._make, config.environment, "task.environment")()
        if reusable := self.reusable():
            reusable.check(config)
        elif config.prompt != "auto":
            raise UsageError(
                f"The `reset` of {config.environment} writes the prompt, so task.prompt would not "
                "be used. Leave it out."
            )
        else:
            with suppress(Exception):  # It has not been reset, which its `close` may count on.
                self.close()

    def reusable(self) -> ToolEnvironment | None:
        """The environment, if it is of the kind that is reset in place of a new one."""
        return self.environment if isinstance(self.environment, ToolEnvironment) else None

    def tools(self) -> dict[str, Callable[..., Any]]:
        return self.functions | (reusable.tools() if (reusable := self.reusable()) else {})

    def awaits(self, request: Request) -> bool:
        """Whether all of the user's code that the request runs is async."""
        method, *arguments = request
        if method == "call":
            tools = self.tools()
            called = [tools[c.name] for c in arguments[0] if getattr(c, "name", "") in tools]
            return bool(called) and all(map(is_async, called))
        reusable = self.reusable()
        return method == "close" and reusable is not None and is_async(reusable.reward_method())

    def __call__(self, request: Request | None) -> Any:
        if request is None:
            return None
        method, *arguments = request
        try:
            return getattr(self, method)(*arguments)
        except (Exception, SystemExit) as error:
            reason = f"The environment's {method} raised {first_line(error)}."
            raise grading_error(reason + self._advice(request, error), error) from None

    def _advice(self, request: Request, error: BaseException) -> str:
        if "thread" in str(error):
            return (
                " Open what it needs in its own methods, put it in a file, or add --task.workers 0."
            )
        if request[0] != "reset" or self.environment is None:
            return ""
        if self.reusable():
            return ToolEnvironment.RESET_ADVICE
        return " Without task.train, a row has only `index`." if is_numbered(request[1]) else ""

    def _make(self) -> None:
        assert self.make is not None
        instance = self._run(self.make)
        self.environment = (
            instance if isinstance(instance, Environment) else ToolEnvironment(instance)
        )

    def _run(self, method: Callable[..., Any], *arguments: Any) -> Any:
        call = partial(method, *arguments)
        return call_in_loop(call) if self.is_async else awaited(call())

    def reset(self, row: Row, seed: int) -> Start:
        before, row = global_states(), deepcopy(dict(row))
        if not self.reusable():
            self._make()
        if reusable := self.reusable():
            return Start(reusable.reset(row, seed))
        opening = self._run(self.environment.reset, row, seed)
        if isinstance(opening, str):
            opening = [{"role": "user", "content": opening}]
        if not (messages := as_prompt(opening)):
            raise TypeError(
                f"it returned {opening!r:.60}, and not text or messages that end with the user's"
            )
        if not (changed := global_states() - before):
            return Start(messages)
        values = re.sub(r" at 0x\w+", "", repr(getattr(self.environment, "__dict__", {})))
        return Start(messages, (changed, values))

    def step(self, reply: str) -> Step:
        step = self._run(self.environment.step, reply)
        if not isinstance(step, Step):
            raise TypeError(f"it returned {step!r:.60}, and should return a ramet.Step")
        correct = None if step.correct is None else bool(step.correct)
        return Step(step.observation, float(step.reward), bool(step.done), correct)

    def demonstrate(self) -> str | None:
        reply = self._run(self.environment.demonstrate)
        return None if reply is None else str(reply)

    def call(self, calls: Sequence[ToolCall | str]) -> list[ToolResult]:
        """Text in place of a call says why it could not be read."""
        return [self._call(call) for call in calls]

    def close(self) -> float | None:
        """The reward that a `ToolEnvironment` gives at the end, if it gives one."""
        if not (reusable := self.reusable()):
            self._run(self.environment.close)
        elif reward := reusable.reward_method():
            return float(self._run(reward))
        return None

    def _call(self, call: ToolCall | str) -> ToolResult:
        if isinstance(call, str):
            return ToolResult(f"Error: {call}", failed=True)
        if call.name not in (tools := self.tools()):
            known = ", ".join(tools)
            return ToolResult(f"Error: there is no tool {call.name!r}. There are: {known}.", True)
        try:
            result = awaited(tools[call.name](**call.arguments))
            if isinstance(result, dict | list):
                text = json.dumps(result, ensure_ascii=False, default=str)
                return ToolResult(text, value=json.loads(text))
            return ToolResult(str(result))
        except (Exception, SystemExit) as error:
            text = hide_credentials(f"Error: {first_line(error)}")
            return ToolResult(text, True, fault=diagnose(tools[call.name], call.arguments, error))
