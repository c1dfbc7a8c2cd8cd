"""Holds one episode's environment and tools, in whichever thread or process they run."""

import inspect
import json
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from ramet.config.task import TaskConfig
from ramet.environments import textarena
from ramet.environments.base import Environment, Step
from ramet.environments.built_in import ENVIRONMENTS, TOOLS
from ramet.environments.randomness import OwnRandomness, global_states
from ramet.errors import UsageError, first_line, grading_error, suggestion
from ramet.execution.awaiting import awaited
from ramet.execution.user_code import load_object, short_name
from ramet.tasks.cells import as_messages
from ramet.types import Message, Row
from ramet.utils.redact import hide_credentials

RESET_WAIT_SECONDS = 1.0
"""How long a `reset` of TRL's kind waits for its turn, so that slow ones still overlap."""


@dataclass(frozen=True, slots=True)
class Start:
    """How an episode began."""

    opening: list[Message] | str
    """An `Environment`'s messages, or the text that TRL's kind adds to the question."""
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
    """Called with the name of one of its methods and the arguments. `reset` starts an episode."""

    make: Callable[[], Any] | None
    functions: dict[str, Callable[..., Any]]
    """The tools that task.tools names."""
    environment: Any = None
    """An instance of TRL's kind is reset in place of a new one."""

    @classmethod
    def load(cls, config: TaskConfig) -> "Host":
        tools = {short_name(s): _load(s, "task.tools", TOOLS, "a function") for s in config.tools}
        if len(tools) < len(config.tools):
            raise UsageError("Two of task.tools have the same name. Rename one.")
        if not (spec := config.environment):
            return cls(None, tools)
        if spec.startswith(textarena.PREFIX):
            game = spec.removeprefix(textarena.PREFIX)
            textarena.check_game(game, config.options)
            return cls(partial(textarena.TextArena, game, **config.options), tools)
        kind = _load(spec, "task.environment", ENVIRONMENTS, "its class, as each episode has one")
        return cls(lambda: kind(**deepcopy(config.options)), tools)

    def is_trls(self) -> bool:
        return self.environment is not None and not isinstance(self.environment, Environment)

    def tools(self) -> dict[str, Callable[..., Any]]:
        """As in TRL, the public methods of a class that is no `Environment` are tools too."""
        if not self.is_trls():
            return self.functions
        names = (name for name, _ in inspect.getmembers(type(self.environment), inspect.isfunction))
        public = (name for name in names if name[0] != "_" and name not in ("reset", "get_reward"))
        return self.functions | {name: getattr(self.environment, name) for name in public}

    def __call__(self, request: tuple[Any, ...]) -> Any:
        method, *arguments = request
        try:
            return getattr(self, method)(*arguments)
        except (Exception, SystemExit) as error:
            reason = f"The environment's {method} raised {first_line(error)}."
            raise grading_error(reason + self._advice(request), error) from None

    def _advice(self, request: tuple[Any, ...]) -> str:
        if request[0] != "reset" or self.environment is None:
            return ""
        if self.is_trls():
            return " It is no subclass of ramet.Environment, so it gets the row as TRL gives it."
        return " Without task.train, a row has only `index`." if is_numbered(request[1]) else ""

    def ready(self) -> None:
        """Shows that a worker has started."""

    def reset(self, row: Row, seed: int) -> Start:
        assert self.make is not None
        before = global_states()
        self.environment = self.environment if self.is_trls() else self.make()
        if self.is_trls():
            with OwnRandomness(seed).applied(RESET_WAIT_SECONDS):  # It cannot be given the seed.
                opening = awaited(self.environment.reset(**deepcopy(dict(row))))
            if not isinstance(opening, str | None):
                raise TypeError(f"it returned {opening!r:.60}, and should return text or None")
            return Start(opening or "")
        opening = awaited(self.environment.reset(deepcopy(dict(row)), seed))
        if isinstance(opening, str):
            opening = [{"role": "user", "content": opening}]
        if not (messages := as_messages(opening)) or messages[-1]["role"] != "user":
            raise TypeError(
                f"it returned {opening!r:.60}, and not text or messages that end with the user's"
            )
        if not (changed := global_states() - before):
            return Start(messages)
        values = re.sub(r" at 0x\w+", "", repr(getattr(self.environment, "__dict__", {})))
        return Start(messages, (changed, values))

    def step(self, reply: str) -> Step:
        step = awaited(self.environment.step(reply))
        if not isinstance(step, Step):
            raise TypeError(f"it returned {step!r:.60}, and should return a ramet.Step")
        correct = None if step.correct is None else bool(step.correct)
        return Step(step.observation, float(step.reward), bool(step.done), correct)

    def demonstrate(self) -> str | None:
        reply = awaited(self.environment.demonstrate())
        return None if reply is None else str(reply)

    def call(self, calls: Sequence[ToolCall | str]) -> list[ToolResult]:
        """Text in place of a call says why it could not be read."""
        return [self._call(call) for call in calls]

    def close(self) -> float | None:
        """The reward that TRL's kind gives at the end, if it gives one."""
        if not self.is_trls():
            awaited(self.environment.close())
        elif hasattr(self.environment, "get_reward"):
            return float(awaited(self.environment.get_reward()))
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
            return ToolResult(hide_credentials(f"Error: {first_line(error)}"), failed=True)
