"""Gives each episode its environment and tools, and sends each call to where its code runs."""

import gc
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any

from ramet.config.task import USERS_AGENT, TaskConfig
from ramet.endpoint.inbox import Inbox
from ramet.environments import openenv
from ramet.environments.agent_runner import AgentRunner
from ramet.environments.base import Endpoint, Environment
from ramet.environments.host import Host, Request
from ramet.environments.tools import ToolRecord
from ramet.execution.awaiting import is_async
from ramet.execution.executor import Executor, ProcessExecutor, check_can_interrupt, runs_in_workers
from ramet.execution.user_code import is_code
from ramet.sandbox.run import sandbox
from ramet.types import GroupRequest, Stream

if TYPE_CHECKING:
    from ramet.endpoint.server import Server

log = logging.getLogger(__name__)

Session = Callable[[Request], Future[Any]]
"""Asks one episode's `Host`. If the episode cannot go on: a `GradingError` or a `TimeoutError`."""
MOST_THREADS = 1024
"""The most episodes at a time, unless each needs a process."""
SLOW_CALL_SECONDS = 1.0
CALL_SECONDS, AGENT_CALL_SECONDS = 0.002, 0.01
MODEL_NAME = "policy"


class Environments:
    """A task's environment and tools, from which each episode gets a `Session`, or its agent."""

    def __init__(self, config: TaskConfig) -> None:
        self._config = config
        self._host = host = Host(config)
        if config.environment:
            host.try_example()
        self.has_steps = isinstance(host.environment, Environment)
        """Whether there is a `ramet.Environment`, which answers each reply."""
        self.is_read_by_rewards = host.is_reusable() and bool(config.reward)
        """Whether the reward functions get each episode's instance, and so share its process."""
        self.tools = host.tools()
        """By the name that the model calls each by."""
        self.seconds = config.seconds()
        self.limit = MOST_THREADS if config.has_episodes() else math.inf
        """The most rollouts at a time."""
        self.record = ToolRecord()
        self._spare = [host.environment] if host.is_reusable() else []
        self._finished: list[Any] = []
        """The instances that can be used again, once the rewards have read them."""
        self._workers = None
        specs = [*filter(is_code, (config.environment, *config.tools))]
        self._agent = AgentRunner(config) if config.agent_name() == USERS_AGENT else None
        self._server: Server | None = None
        self._serving = ExitStack()
        self.seconds_a_call = AGENT_CALL_SECONDS if self._agent else CALL_SECONDS
        """How long generation may wait for each call, to keep its batches whole."""
        if self._agent and self._agent.takes_processes:
            self.limit = max(config.workers, 1)
        if is_remote := config.environment.startswith(openenv.PREFIX):
            self.limit = openenv.count_sessions(config.environment, max(config.workers, 1))
        self._may_hang = bool(specs or self._agent or is_remote)
        if has_sandbox := "python" in config.tools:
            sandbox()  # A machine without one is refused now, and not at the first call.
        self._threads_an_episode = int(bool((specs or has_sandbox or is_remote) and config.workers))
        is_default_limit = self._threads_an_episode and config.timeout == "auto"
        self._inline_seconds = self.seconds if is_default_limit else config.asked_seconds()
        if runs_in_workers(specs, config.workers) and not self.is_read_by_rewards:
            self._workers = ProcessExecutor(partial(Host, config), self.seconds, config.workers)
            self.limit = config.workers if config.environment else MOST_THREADS
        elif specs and config.asked_seconds() and not all(map(is_async, self.tools.values())):
            check_can_interrupt("a plain tool")

    @contextmanager
    def open(self, stream: Stream) -> Iterator[Session]:
        """An environment keeps its worker for the whole episode. Tools alone can use any.

        An evaluation has workers of its own, since unfinished training episodes may hold theirs.
        """
        if not self._workers:
            yield from self._open_here()
        elif self._config.environment:
            with closing(self._workers.reserve(stream)) as worker:
                yield worker.submit
        else:
            yield self._workers.submit

    @contextmanager
    def open_agent(self, request: GroupRequest, seed: int, inbox: Inbox) -> Iterator[Future[Any]]:
        """Starts the user's agent, whose calls come to the inbox. Gives what it will return."""
        from ramet.endpoint.server import Server

        assert self._agent is not None
        if self._server is None:
            self._server = self._serving.enter_context(closing(Server(MODEL_NAME)))
            if not gc.get_freeze_count():
                # HTTP leaves much garbage, and each full collection would walk all of torch.
                gc.freeze()
                self._serving.callback(gc.unfreeze)
        server = self._server
        with server.admitting(inbox) as key:
            endpoint = Endpoint(server.base_url, key, MODEL_NAME, seed)
            with self._agent.start(request.problem.row, endpoint, request.stream) as result:
                yield result

    def _open_here(self) -> Iterator[Session]:
        host = copy(self._host)
        if host.is_reusable():
            host.environment = self._spare.pop() if self._spare else None
        here = Executor.in_this_process(host, self._inline_seconds, 0)
        apart = Executor.in_this_process(host, self._inline_seconds, self._threads_an_episode)

        def submit(request: Request) -> Future[Any]:
            if host.may_overlap(request):
                return apart.submit(request)
            start = time.monotonic()
            future = here.submit(request)
            if self._threads_an_episode and time.monotonic() > start + SLOW_CALL_SECONDS:
                log.warning(
                    "A call of your tool or environment is slow, and generation waits for each in "
                    "turn. Name it as my.py:name, or make a slow tool async.",
                    extra={"once": "slow call"},
                )
            return future

        with closing(apart):
            yield submit
        if host.is_reusable():
            self._finished.append(host.environment)

    def end_batch(self, ungraded: Iterable[Any]) -> None:
        """Call it when episodes have been graded. It refuses a tool that cannot work.

        `ungraded` are the instances of other episodes, which the rewards have yet to read.
        """
        held = {id(instance) for instance in ungraded}
        self._spare += [each for each in self._finished if id(each.instance) not in held]
        self._finished = [each for each in self._finished if id(each.instance) in held]
        self.record.end_batch(may_stop=self._config.max_failures < 1)

    def time_limit(self) -> float:
        """The seconds until a call is given up. A pool and the sandbox time their own."""
        return self.seconds if self._may_hang and not self._workers else math.inf

    def close(self) -> None:
        for part in (self._workers, self._agent, self._serving):
            if part:
                part.close()
