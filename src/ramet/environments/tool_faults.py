"""Tells a tool that cannot work from one that the model calls badly, and stops a run for it."""

import inspect
import logging
import re
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from json import JSONDecodeError
from typing import Any

from ramet.environments.built_in import TOOLS
from ramet.errors import UsageError
from ramet.utils.redact import hide_credentials

log = logging.getLogger(__name__)

CALLS_TO_TELL = 8
"""How many calls must fail for one cause of the tool's own, before any has worked."""
_BAD_VALUE = (JSONDecodeError, SyntaxError, IndexError, ArithmeticError)
_BAD_MOMENT = (RuntimeError, AssertionError, Exception)
"""With exactly these, an environment's method may refuse a call that comes too early or late."""
_BAD_SHAPE = (TypeError, AttributeError, KeyError)


@dataclass(frozen=True, slots=True)
class ToolFault:
    """An exception from inside a tool."""

    cause: str | None
    """What is the same when it recurs. None if the model's arguments may explain it."""
    trace: str


def diagnose(
    tool: Callable[..., Any], arguments: Mapping[str, Any], error: BaseException
) -> ToolFault | None:
    """None if the arguments did not even fit the tool's parameters."""
    try:
        signature = inspect.signature(tool)
        signature.bind(**arguments)
    except (TypeError, ValueError):
        return None
    trace = hide_credentials("".join(traceback.format_exception(error)).rstrip())
    is_too_early = inspect.ismethod(tool) and type(error) in _BAD_MOMENT
    if is_too_early or tool in TOOLS.values() or _may_explain(arguments, signature, error):
        return ToolFault(None, trace)
    # A connection's message has the address, which can differ from call to call.
    message = "" if isinstance(error, OSError) else re.sub(r"0x\w+|\d+", "", str(error))
    return ToolFault(f"{type(error).__name__}: {message}", trace)


def _may_explain(
    arguments: Mapping[str, Any], signature: inspect.Signature, error: BaseException
) -> bool:
    """Whether the exception is one for a bad value or type, or names what the model wrote."""
    message, written = str(error), _words(str([*arguments.values()]))
    hints = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    are_plain_and_as_hinted = all(
        isinstance(value, str | int | float)
        and hints.get(name) in (type(value), type(value).__name__)
        for name, value in arguments.items()
    )
    if isinstance(error, _BAD_SHAPE) and ("NoneType" in message or not are_plain_and_as_hinted):
        return True
    quoted_or_last = map(_words, re.findall(r"""'[^']+'|"[^"]+"|\w+\W*\Z""", message[:2000]))
    return isinstance(error, _BAD_VALUE) or any(part and part <= written for part in quoted_or_last)


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


@dataclass(slots=True)
class ToolRecord:
    """How the calls of one tool have ended, until the first that works."""

    has_worked: bool = False
    causes: Counter[str | None] = field(default_factory=Counter)
    first_traces: dict[str | None, str] = field(default_factory=dict)

    def add(self, fault: ToolFault) -> None:
        self.causes[fault.cause] += 1
        self.first_traces.setdefault(fault.cause, fault.trace)

    def check(self, name: str, *, may_stop: bool) -> None:
        if self.has_worked or not self.causes:
            return
        [(cause, count)] = self.causes.most_common(1)
        first = f"The first traceback:\n{self.first_traces[cause]}"
        if may_stop and cause and count >= CALLS_TO_TELL and 2 * count > self.causes.total():
            raise UsageError(
                f"The tool {name} has never worked, and {count} calls have raised the same error. "
                "Fix it. If the model's arguments are to blame, quote them in the error's message, "
                f"or set task.max_failures to 1. {first}"
            )
        if cause or count >= CALLS_TO_TELL:
            log.warning(
                f"No call of {name} has worked yet. {first}", extra={"once": f"tool {name}"}
            )
