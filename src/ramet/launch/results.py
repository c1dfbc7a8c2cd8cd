"""Brings groups back from another process, with the warnings and the mistake that came up there."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ramet.errors import UsageError
from ramet.types import Group

log = logging.getLogger(__name__)


@dataclass(slots=True)
class WorkerResult:
    groups: list[Group] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    mistake: UsageError | None = None


class _Collector(logging.Handler):
    def __init__(self, messages: list[str]) -> None:
        super().__init__(logging.WARNING)
        self._messages = messages

    def emit(self, record: logging.LogRecord) -> None:
        self._messages.append(record.getMessage())


def capture_result(work: Callable[[], list[Group]]) -> WorkerResult:
    reply, logger = WorkerResult(), logging.getLogger("ramet")
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [_Collector(reply.warnings)], False
    try:
        reply.groups = work()
    except UsageError as error:
        reply.mistake = error
    finally:
        logger.handlers, logger.propagate = before
    return reply


class ResultReader:
    """Each process gives a warning once, and the user is to see it once in all."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def groups(self, replies: Iterable[WorkerResult]) -> list[Group]:
        groups = []
        for reply in replies:
            for warning in (text for text in reply.warnings if text not in self._given):
                self._given.add(warning)
                log.warning("%s", warning)
            if reply.mistake is not None:
                raise reply.mistake
            groups += reply.groups
        return groups
