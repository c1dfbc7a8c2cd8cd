"""Holds one episode's environment and tools, in whichever thread or process they run."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from ramet.config.task import TaskConfig
from ramet.environments import openenv, textarena
from ramet.environments.base import Environment, Step
from ramet.environments.built_in import ENVIRONMENTS, TOOLS, python
from ramet.environments.tools import ToolCall, ToolResult, call_tool
from ramet.errors import UsageError, first_line, grading_error, suggestion
from ramet.execution.awaiting import asyncio_advice, awaited, call_in_loop, is_async
from ramet.execution.randomness import global_states
from ramet.execution.user_code import is_code, load_object, short_name, wrap_user_errors
from ramet.interop.trl import ToolEnvironment
from ramet.pictures import Picture, map_pictures, pictures_of
from ramet.tasks.cells import as_prompt
from ramet.tasks.parts import has_image_parts, whole_parts
from ramet.types import Message, Row

Request = tuple[Any, ...]
"""The name of one of a host's methods, and its arguments."""


@dataclass(frozen=True, slots=True)
class Start:
    """How an episode began."""

    opening: list[Message] | str
    """An `Environment`'s messages, or the text that a `ToolEnvironment` adds to the question."""
    drawn: tuple[set[bytes], str] | None = None
    """If `reset` drew from a global generator: the state of that, and of the environment."""
    pictures: tuple[Picture, ...] = ()
    """Those of a text that is added."""

    def check_like(self, first: "Start", problem_id: str) -> None:
        """Refuses other messages than the group's first has, or other draws that were kept."""
        if (self.opening, self.pictures) != (first.opening, first.pictures):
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


def _load_environment(config: TaskConfig) -> Callable[..., Any]:
    if config.environment.startswith(textarena.PREFIX):
        return textarena.load_game(config.environment, config.options)
    if config.environment.startswith(openenv.PREFIX):
        return openenv.load_server(config.environment)
    what = "its class, as each episode has one"
    return _load(config.environment, "task.environment", ENVIRONMENTS, what)


class Host:
    """Answers a `Request`. `reset` starts an episode."""

    def __init__(self, config: TaskConfig) -> None:
        self._config = config
        tools = {short_name(s): _load(s, "task.tools", TOOLS, "a function") for s in config.tools}
        if len(tools) < len(config.tools):
            raise UsageError("Two of task.tools have the same name. Rename one.")
        self._functions = tools
        self._factory = _load_environment(config) if config.environment else None
        kind = getattr(self._factory, "func", self._factory)
        is_ours = isinstance(kind, type) and issubclass(kind, Environment)
        self._is_async = is_ours and is_async(getattr(kind, "step", None))
        """Whether `step` is. The instance then lives in the event loop's thread, for all calls."""
        self.environment: Any = None

    def try_example(self) -> None:
        """Makes one instance of the environment, to learn its kind and its tools."""
        config = self._config
        wrap_user_errors(self._make, config.environment, "task.environment")()
        if self.is_reusable():
            self.environment.check(config)
        elif config.prompt != "auto":
            raise UsageError(
                f"The `reset` of {config.environment} writes the prompt, so task.prompt would not "
                "be used. Leave it out."
            )
        else:
            with suppress(Exception):  # It has not been reset, which its `close` may count on.
                self.close()

    def is_reusable(self) -> bool:
        """Whether the environment is of the kind that is reset in place of a new one."""
        return isinstance(self.environment, ToolEnvironment)

    def tools(self) -> dict[str, Callable[..., Any]]:
        return self._functions | (self.environment.tools() if self.is_reusable() else {})

    def may_overlap(self, request: Request) -> bool:
        """Whether it can leave the caller's thread, as async code and the user's `Environment` can.

        So can the tool `python`, which only waits for the sandbox. Each `Environment` is
        then made in its episode's thread, and runs there.
        """
        method, *arguments = request
        if method == "call":
            tools = self.tools()
            called = [tools[c.name] for c in arguments[0] if getattr(c, "name", "") in tools]
            return bool(called) and all(is_async(tool) or tool is python for tool in called)
        if isinstance(self.environment, Environment):
            return is_code(self._config.environment) or isinstance(
                self.environment, openenv.OpenEnv
            )
        return method == "close" and is_async(self.environment.get_reward)

    def __call__(self, request: Request | None) -> Any:
        if request is None:
            return None
        method, *arguments = request
        try:
            return getattr(self, method)(*arguments)
        except (Exception, SystemExit) as error:
            reason = f"The environment's {method} raised {first_line(error)}."
            if method == "reset":
                reason += f" The row's keys are: {', '.join(arguments[0])}."
            raise grading_error(reason + asyncio_advice(error), error) from None

    def _make(self) -> None:
        assert self._factory is not None
        instance = self._run(partial(self._factory, **deepcopy(self._config.options)))
        is_ours = isinstance(instance, Environment)
        self.environment = instance if is_ours else ToolEnvironment(instance)

    def _run(self, method: Callable[..., Any], *arguments: Any) -> Any:
        call = partial(method, *arguments)
        return call_in_loop(call) if self._is_async else awaited(call())

    def reset(self, row: Row, seed: int) -> Start:
        before, row = global_states(), map_pictures(Picture.open, deepcopy(dict(row)))
        if not self.is_reusable():
            self._make()
        opening = self._run(self.environment.reset, row, seed)
        if self.is_reusable() and isinstance(opening, str):
            return Start(opening)
        if self.is_reusable():
            added = whole_parts(opening)
            return Start(added["content"], pictures=(*added["images"],))
        if isinstance(opening, str) or has_image_parts(opening):
            opening = [{"role": "user", "content": opening}]
        if not ((messages := as_prompt(opening)) and all(pictures_of(messages))):
            raise TypeError(
                f"it returned {opening!r:.60}, and not text or messages that end with the user's"
            )
        if not (changed := global_states() - before):
            return Start(messages)
        values = re.sub(r" at 0x\w+", "", repr(getattr(self.environment, "__dict__", {})))
        return Start(messages, (changed, values))

    def step(self, reply: str) -> tuple[Step, Message]:
        """The step without its observation, and that as the user's message."""
        step = self._run(self.environment.step, reply)
        if not isinstance(step, Step):
            raise TypeError(f"it returned {step!r:.60}, and should return a ramet.Step")
        correct = None if step.correct is None else bool(step.correct)
        is_text = isinstance(step.observation, str)
        shown = {"content": step.observation} if is_text else whole_parts(step.observation)
        return Step("", float(step.reward), bool(step.done), correct), {"role": "user", **shown}

    def demonstrate(self) -> str | None:
        reply = self._run(self.environment.demonstrate)
        return None if reply is None else str(reply)

    def call(self, calls: Sequence[ToolCall | str]) -> list[ToolResult]:
        return [call_tool(self.tools(), call) for call in calls]

    def close(self) -> tuple[float | None, Any]:
        """Of a `ToolEnvironment`: any reward at the end, and the instance if rewards read it."""
        if not self.is_reusable():
            self._run(self.environment.close)
            return None, None
        get_reward = self.environment.get_reward
        reward = float(self._run(get_reward)) if get_reward else None
        return reward, self.environment.instance if self._config.reward else None
