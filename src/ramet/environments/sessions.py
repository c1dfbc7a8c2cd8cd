"""Gives each episode its environment and tools, and sends each call to where its code runs."""

import logging
import math
import time
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from ramet.config.task import TaskConfig
from ramet.environments.base import Environment
from ramet.environments.host import Host, Request, ToolResult
from ramet.environments.tool_faults import ToolRecord
from ramet.execution.awaiting import is_async
from ramet.execution.executor import (
    Executor,
    InlineExecutor,
    ProcessExecutor,
    check_can_interrupt,
    runs_in_workers,
)
from ramet.execution.user_code import is_code

log = logging.getLogger(__name__)

MOST_THREADS = 1024
"""The most episodes at a time, unless each needs a process."""
SLOW_CALL_SECONDS = 1.0


class Environments:
    """A task's environment and tools, if it has any, from which each episode gets a `Session`."""

    def __init__(self, config: TaskConfig) -> None:
        self._config = config
        self._host = host = Host.load(config)
        host.try_example(config)
        self.has_steps = isinstance(host.environment, Environment)
        """Whether there is a `ramet.Environment`, which answers each reply."""
        self.lives_apart = self.has_steps and is_code(config.environment)
        """Whether that is the user's. Each is then made in its episode's thread, and runs there."""
        self.is_read_by_rewards = bool(host.reusable() and config.reward)
        """Whether the reward functions get each episode's instance, and so share its process."""
        self.tools = host.tools()
        """By the name that the model calls each by."""
        self.seconds = config.seconds()
        self.limit = MOST_THREADS if config.has_episodes() else math.inf
        """The most rollouts at a time."""
        self._spare = [host.reusable()]
        self._finished: list[Any] = []
        """The instances that can be used again, once the rewards have read them."""
        self._records: dict[str, ToolRecord] = defaultdict(ToolRecord)
        self._workers = None
        specs = [*filter(is_code, (config.environment, *config.tools))]
        self._may_overlap = bool(specs and config.workers)
        is_default_limit = self._may_overlap and config.timeout == "auto"
        self._inline_seconds = self.seconds if is_default_limit else config.asked_seconds()
        if runs_in_workers(specs, config.workers) and not self.is_read_by_rewards:
            self._workers = ProcessExecutor(
                partial(Host.load, config), self.seconds, config.workers
            )
            self.limit = config.workers if config.environment else MOST_THREADS
        elif specs and config.asked_seconds() and not all(map(is_async, self.tools.values())):
            check_can_interrupt("a plain tool")

    def open(self) -> "Session":
        """An environment keeps its worker for the whole episode. Tools alone can use any."""
        if self._workers:
            worker = self._workers.reserve() if self._config.environment else self._workers
            return Session(self, self._host, worker, worker)
        host = replace(self._host, environment=self._spare.pop() if self._spare else None)
        inline = InlineExecutor(host, self._inline_seconds)
        return Session(self, host, inline, inline.in_threads(1) if self._may_overlap else inline)

    def end_episode(self, session: "Session") -> None:
        if session.apart is not self._workers:
            session.apart.close()
        for (method, *arguments), answer in session.answered():
            if method == "call":
                for call, result in zip(arguments[0], answer, strict=True):
                    self._record(getattr(call, "name", ""), result)
            elif method == "close" and not self._workers and session.host.reusable():
                self._finished.append(session.host.environment)

    def end_batch(self) -> None:
        """Call it when the episodes have been graded. It refuses a tool that cannot work."""
        self._spare += self._finished
        self._finished.clear()
        for name, record in self._records.items():
            record.check(name, may_stop=self._config.max_failures < 1)

    def time_limit(self) -> float:
        """The seconds until a call is given up. A pool times its own, once they have a worker."""
        return math.inf if self._workers else self.seconds

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def _record(self, name: str, result: ToolResult) -> None:
        if result.fault:
            self._records[name].add(result.fault)
        elif not result.failed:
            self._records[name].has_worked = True


class Session:
    """One episode's requests to its `Host`."""

    def __init__(
        self, environments: Environments, host: Host, here: Executor, apart: Executor
    ) -> None:
        """`here` is for plain code that the caller's thread has made, and `apart` for the rest."""
        self.host = host
        self.apart = apart
        self._here = here
        self._environments = environments
        self._asked: list[tuple[Request, Future[Any]]] = []

    def submit(self, *request: Any) -> Future[Any]:
        """The future raises a `GradingError` or a `TimeoutError` if the episode cannot go on."""
        is_for_environment = self._environments.lives_apart and request[0] != "call"
        executor = self.apart if is_for_environment or self.host.awaits(request) else self._here
        start = time.monotonic()
        future = executor.submit(request)
        if request[0] == "call" and future.done() and time.monotonic() > start + SLOW_CALL_SECONDS:
            log.warning(
                "A tool is slow, and generation waits for each of its calls in turn. The calls of "
                "an async tool overlap, and so do those of one that is named as my.py:name.",
                extra={"once": "slow tool"},
            )
        self._asked.append((request, future))
        return future

    def answered(self) -> list[tuple[Request, Any]]:
        """Each request that has had an answer, with that answer."""
        done = ((request, future) for request, future in self._asked if future.done())
        return [(request, future.result()) for request, future in done if not future.exception()]

    def close(self) -> None:
        self._environments.end_episode(self)
