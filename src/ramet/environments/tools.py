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
from ramet.execution.awaiting import asyncio_advice, awaited
from ramet.pictures import Picture
from ramet.tasks.parts import is_shown_result, json_with_pictures, whole_parts
from ramet.utils.redact import hide_credentials

log = logging.getLogger(__name__)

MOST_ALIKE = 8
"""A tool that has never worked stops the run once so many calls have raised the same error."""
MOST_FAILED, FEWEST_BATCHES = 64, 3
"""So it does after so many calls with any error, if the model has had so many batches to try."""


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
    """What is the same when that exception recurs. None if the model may be to blame."""
    pictures: tuple[Picture, ...] = ()


def call_tool(tools: Mapping[str, Callable[..., Any]], call: ToolCall | str) -> ToolResult:
    """Text in place of a call says why it could not be read."""
    if isinstance(call, str):
        return ToolResult("", f"Error: {call}", failed=True)
    if call.name not in tools:
        text = f"Error: there is no tool {call.name!r}. There are: {', '.join(tools)}."
        return ToolResult(call.name, text, failed=True)
    try:
        result = awaited(tools[call.name](**call.arguments))
        if is_shown_result(result):
            message = whole_parts(result)
            return ToolResult(call.name, message["content"], pictures=(*message["images"],))
        if not isinstance(result, dict | list):
            return ToolResult(call.name, str(result))
        message = json_with_pictures(result)
        if isinstance(result, list) and not message["images"]:
            return ToolResult(call.name, json.loads(message["content"]))
        return ToolResult(call.name, message["content"], pictures=(*message["images"],))
    except (Exception, SystemExit) as error:
        return _failure(tools[call.name], call, error)


def _failure(tool: Callable[..., Any], call: ToolCall, error: BaseException) -> ToolResult:
    text = hide_credentials(f"Error: {first_line(error)}")
    if tool in TOOLS.values() or not _fits(tool, call):
        return ToolResult(call.name, text, True)
    trace = "".join(traceback.format_exception(error)).rstrip() + asyncio_advice(error)
    quoted_or_last = re.findall(r"""'[^']+'|"[^"]+"|\w+\W*\Z""", str(error)[:2000])
    written = _words(str([*call.arguments.values()]))
    is_quoting = any(words and words <= written for words in map(_words, quoted_or_last))
    # An environment's method may refuse a call that comes too early or too late.
    if is_quoting or inspect.ismethod(tool):
        return ToolResult(call.name, text, True, hide_credentials(trace))
    # A connection's message has the address, which can differ from call to call.
    message = "" if isinstance(error, OSError) else re.sub(r"0x\w+|\d+", "", str(error))
    cause = f"{type(error).__name__}: {message}"
    return ToolResult(call.name, text, True, hide_credentials(trace), cause)


def _fits(tool: Callable[..., Any], call: ToolCall) -> bool:
    """Whether the arguments have the tool's names, and no text where it takes a number."""
    try:
        signature = inspect.signature(tool)
        arguments = signature.bind(**call.arguments).arguments
    except (TypeError, ValueError):
        return False
    hints = (signature.parameters[k].annotation for k, v in arguments.items() if isinstance(v, str))
    return not any(hint in (int, float, "int", "float") for hint in hints)


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


class ToolRecord:
    """How the calls of each tool have failed, until the first that works."""

    def __init__(self) -> None:
        self._working: set[str] = set()
        self._causes: dict[str, Counter[str | None]] = defaultdict(Counter)
        self._batches: dict[str, set[int]] = defaultdict(set)
        self._num_batches = 0
        self._first_traces: dict[tuple[str, str | None], str] = {}

    def add(self, results: Iterable[ToolResult]) -> None:
        for result in results:
            if not result.failed:
                self._working.add(result.name)
            elif result.trace and result.name not in self._working:
                self._causes[result.name][result.cause] += 1
                self._batches[result.name].add(self._num_batches)
                self._first_traces.setdefault((result.name, result.cause), result.trace)

    def end_batch(self, *, may_stop: bool) -> None:
        self._num_batches += 1
        for name in sorted(self._causes.keys() - self._working):
            [(cause, num_alike)] = self._causes[name].most_common(1)
            num_failed = self._causes[name].total()
            has_had_time = num_failed >= MOST_FAILED and len(self._batches[name]) >= FEWEST_BATCHES
            trace = self._first_traces[name, cause]
            if may_stop and (has_had_time or (cause and num_alike >= MOST_ALIKE)):
                raise UsageError(
                    f"The tool {name} has never worked, in {num_failed} calls. Fix it or, if the "
                    f"model is to blame, set task.max_failures to 1.\n{trace}"
                )
            message = f"No call of {name} has worked yet."
            log.warning(f"{message}\n{trace}", extra={"once": message})
