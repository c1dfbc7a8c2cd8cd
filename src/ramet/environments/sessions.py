"""Runs each episode's environment apart from generation, so that neither waits for the other."""

import math
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

from ramet.config.task import TaskConfig
from ramet.environments.host import Host
from ramet.errors import GradingError, UsageError
from ramet.execution.objects import is_object
from ramet.execution.pool import WALL_CLOCK_ALLOWANCE, Pool, WorkerDiedError
from ramet.execution.user_code import is_code, wrap_user_errors

MOST_THREADS = 1024
"""The most episodes at a time, unless each needs a process."""

Request = tuple[Any, ...]
Line = Callable[[Request], Any]
"""A host, or what passes a request on to one in another process."""


class Environments:
    """A run's environment and tools, if it has any, from which each episode gets a `Session`.

    Code from files runs in worker processes, which can be killed. Objects, and classes that were
    written for TRL, run in threads of this process. What is built in is quick, and needs neither.
    """

    def __init__(self, config: TaskConfig) -> None:
        self._host = host = Host.load(config)
        if host.make:
            host.environment = wrap_user_errors(host.make, config.environment, "task.environment")()
            _check_example(host, config)
        self.has_environment, self.is_trls = host.make is not None, host.is_trls()
        self.is_ours = self.has_environment and not self.is_trls
        self._spare = [host.environment] if self.is_trls else []
        self.tools = host.tools()
        """By the name that the model calls each by."""
        self.seconds = config.seconds()
        self.limit = MOST_THREADS if config.has_episodes() else math.inf
        """The most rollouts at a time."""
        specs = [spec for spec in (config.environment, *config.tools) if is_code(spec)]
        self._threaded = bool(specs and config.workers)
        self._pool = None
        if self._threaded and not (self.is_trls or any(map(is_object, specs))):
            self._pool = Pool(partial(Host.load, config), config.workers, self.seconds)
            self._pool.call(("ready",), WALL_CLOCK_ALLOWANCE)
            self.limit = config.workers if self.has_environment else MOST_THREADS

    def open(self) -> "Session":
        """An environment keeps its worker for the whole episode. Tools alone can use any."""
        host = replace(self._host, environment=self._spare.pop() if self._spare else None)
        if (pool := self._pool) is None:
            return Session(host, nullcontext(host) if self._threaded else None)
        return Session(host, pool.one_worker() if self.has_environment else nullcontext(pool.call))

    def reuse(self, instances: Iterable[Any]) -> None:
        """As in TRL, an instance of its kind is made once, and reset for later episodes."""
        if self.is_trls:
            self._spare += instances

    def time_limit(self) -> float:
        """The seconds until a call is given up. A pool times its own, once they have a worker."""
        return math.inf if self._pool else self.seconds

    def close(self) -> None:
        if self._pool:
            self._pool.close()


def _check_example(host: Host, config: TaskConfig) -> None:
    spec = config.environment
    if not hasattr(host.environment, "reset"):
        raise UsageError(f"{spec} has no `reset`. Make it a subclass of ramet.Environment.")
    has_reward = config.reward or hasattr(host.environment, "get_reward")
    if not host.is_trls():
        if config.prompt != "auto":
            raise UsageError(
                f"The `reset` of {spec} writes the prompt, so task.prompt would not be used. "
                "Leave it out."
            )
        with suppress(Exception):  # It has not been reset, which its `close` may count on.
            host.close()
    elif not has_reward and config.name in ("auto", "environment"):
        raise UsageError(
            f"{spec} is no subclass of ramet.Environment, so it is used as in TRL, and nothing "
            "gives a reward. Subclass that, or add a method get_reward or a task.reward."
        )


class Session:
    """One episode's requests to its `Host`."""

    def __init__(self, host: Host, line: AbstractContextManager[Line] | None) -> None:
        """With a `line`, a thread answers them, and is abandoned if it hangs."""
        self.host, self._line = host, line
        self._requests: SimpleQueue[tuple[Request, Future[Any]] | None] = SimpleQueue()
        if line:
            threading.Thread(target=self._serve, args=[line], name="episode", daemon=True).start()

    def submit(self, *request: Any) -> Future[Any]:
        """The future raises a `GradingError` or a `TimeoutError` if the episode cannot go on."""
        future: Future[Any] = Future()
        if self._line:
            self._requests.put((request, future))
        else:
            _answer(self.host, request, future)
        return future

    def close(self) -> None:
        self._requests.put(None)

    def _serve(self, line: AbstractContextManager[Line]) -> None:
        with ExitStack() as stack:
            connect = cache(lambda: stack.enter_context(line))
            for request, future in iter(self._requests.get, None):
                _answer(lambda request: connect()(request), request, future)


def _answer(line: Line, request: Request, future: Future[Any]) -> None:
    try:
        future.set_result(line(request))
    except WorkerDiedError:
        advice = "To debug it in this process, add --task.workers 0."
        future.set_exception(
            GradingError(f"The process of its environment or tools died. {advice}")
        )
    except Exception as error:
        future.set_exception(error)
