"""Carries the warnings and errors of work in another process back to the one that asked for it."""

import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from logging.handlers import BufferingHandler
from typing import Any

from ramet.errors import UsageError

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Captured:
    """What a call returned, or the `UsageError` that it raised, with the warnings that it gave."""

    result: Any
    warnings: dict[str, str]
    """The text of each kind. One that names no kind is known by its text."""

    def release(self) -> Any:
        """Does here what the call did there. A warning shows once, however many gave it."""
        for kind, warning in self.warnings.items():
            log.warning(warning, extra={"once": kind})
        if isinstance(self.result, UsageError):
            raise self.result
        return self.result


def capturing(function: Callable[..., Any]) -> Callable[..., Captured]:
    @wraps(function)
    def call(*arguments: Any) -> Captured:
        logger, kept = logging.getLogger("ramet"), BufferingHandler(sys.maxsize)
        before = logger.handlers, logger.propagate
        logger.handlers, logger.propagate = [kept], False
        try:
            result = function(*arguments)
        except UsageError as error:
            result = error
        finally:
            logger.handlers, logger.propagate = before
        warnings: dict[str, str] = {}
        for line in (line for line in kept.buffer if line.levelno >= logging.WARNING):
            warnings.setdefault(getattr(line, "once", line.getMessage()), line.getMessage())
        return Captured(result, warnings)

    return call
