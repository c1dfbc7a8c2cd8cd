"""Calls tools, and stops a run for one that cannot work, but not for one that is called badly."""

import inspect
import json
import logging
import re
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ramet.environments.built_in import TOOLS
from ramet.errors import UsageError, first_line
from ramet.execution.awaiting import awaited
from ramet.utils.redact import hide_credentials

log = logging.getLogger(__name__)

CALLS_TO_TELL = 8
"""How many calls must fail for one cause of the tool's own, before any has worked."""
_BAD_VALUE = (json.JSONDecodeError, SyntaxError, IndexError, ArithmeticError)
_BAD_MOMENT = (RuntimeError, AssertionError, Exception)
"""With exactly these, an environment's method may refuse a call that comes too early or late."""
_BAD_SHAPE = (TypeError, AttributeError, KeyError)


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True)
class ToolResult:
    name: str
    content: str | list[Any]
    """As in TRL, a list stays a list."""
    failed: bool = False
    trace: str = ""
    """The traceback of an exception from inside the tool."""
    cause: str | None = None
    """What is the same when that exception recurs. None if the model's arguments may explain it."""


def call_tool(tools: Mapping[str, Callable[..., Any]], call: ToolCall | str) -> ToolResult:
    """Text in place of a call says why it could not be read."""
    if isinstance(call, str):
        return ToolResult("", f"Error: {call}", failed=True)
    if call.name not in tools:
        text = f"Error: there is no tool {call.name!r}. There are: {', '.join(tools)}."
        return ToolResult(call.name, text, failed=True)
    try:
        result = awaited(tools[call.name](**call.arguments))
        if not isinstance(result, dict | list):
            return ToolResult(call.name, str(result))
        text = json.dumps(result, ensure_ascii=False, default=str)
        return ToolResult(call.name, json.loads(text) if isinstance(result, list) else text)
    except (Exception, SystemExit) as error:
        return _failure(tools[call.name], call, error)


def _failure(tool: Callable[..., Any], call: ToolCall, error: BaseException) -> ToolResult:
    text = hide_credentials(f"Error: {first_line(error)}")
    try:
        signature = inspect.signature(tool)
        signature.bind(**call.arguments)
    except (TypeError, ValueError):  # The arguments do not even fit the tool's parameters.
        return ToolResult(call.name, text, True)
    trace = hide_credentials("".join(traceback.format_exception(error)).rstrip())
    is_too_early = inspect.ismethod(tool) and type(error) in _BAD_MOMENT
    if is_too_early or tool in TOOLS.values() or _may_explain(call, signature, error):
        return ToolResult(call.name, text, True, trace)
    # A connection's message has the address, which can differ from call to call.
    message = "" if isinstance(error, OSError) else re.sub(r"0x\w+|\d+", "", str(error))
    return ToolResult(call.name, text, True, trace, f"{type(error).__name__}: {message}")


def _may_explain(call: ToolCall, signature: inspect.Signature, error: BaseException) -> bool:
    """Whether the exception is one for a bad value or type, or names what the model wrote."""
    message, written = str(error), _words(str([*call.arguments.values()]))
    hints = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    are_plain_and_as_hinted = all(
        isinstance(value, str | int | float)
        and hints.get(name) in (type(value), type(value).__name__)
        for name, value in call.arguments.items()
    )
    if isinstance(error, _BAD_SHAPE) and ("NoneType" in message or not are_plain_and_as_hinted):
        return True
    quoted_or_last = map(_words, re.findall(r"""'[^']+'|"[^"]+"|\w+\W*\Z""", message[:2000]))
    return isinstance(error, _BAD_VALUE) or any(part and part <= written for part in quoted_or_last)


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


class ToolRecord:
    """How the calls of each tool have failed, until the first that works."""

    def __init__(self) -> None:
        self._working: set[str] = set()
        self._causes: dict[str, Counter[str | None]] = defaultdict(Counter)
        self._first_traces: dict[tuple[str, str | None], str] = {}

    def add(self, results: Iterable[ToolResult]) -> None:
        for result in results:
            if not result.failed:
                self._working.add(result.name)
            elif result.trace and result.name not in self._working:
                self._causes[result.name][result.cause] += 1
                self._first_traces.setdefault((result.name, result.cause), result.trace)

    def check(self, *, may_stop: bool) -> None:
        for name in sorted(self._causes.keys() - self._working):
            [(cause, count)] = self._causes[name].most_common(1)
            is_usual = count >= CALLS_TO_TELL and 2 * count > self._causes[name].total()
            first = f"The first traceback:\n{self._first_traces[name, cause]}"
            if may_stop and cause and is_usual:
                raise UsageError(
                    f"The tool {name} has never worked, and {count} calls have raised the same "
                    "error. Fix it. If the model's arguments are to blame, quote them in the "
                    f"error's message, or set task.max_failures to 1. {first}"
                )
            if cause or count >= CALLS_TO_TELL:
                log.warning(f"No call of {name} has worked yet. {first}", extra={"once": name})
