"""Runs each episode's environment apart from generation, so that neither waits for the other."""

import math
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

from ramet.config.task import TaskConfig
from ramet.environments.base import Environment
from ramet.environments.host import Code, Host, method_tools
from ramet.errors import GradingError, UsageError
from ramet.utils.awaiting import awaited
from ramet.utils.objects import is_object
from ramet.utils.pool import WALL_CLOCK_ALLOWANCE, Pool, WorkerDiedError
from ramet.utils.user_code import is_code, wrap_user_errors

MOST_THREADS = 1024
"""The most episodes at a time, unless each needs a process."""

Request = tuple[Any, ...]


class Environments:
    """A run's environment and tools, from which each episode gets a `Session`.

    Code from files runs in worker processes, which can be killed. Objects, and classes that were
    written for TRL, run in threads of this process. What is built in is quick, and needs neither.
    """

    def __init__(self, config: TaskConfig) -> None:
        self._code, self._pool, self.seconds = Code.load(config), None, config.seconds()
        self.has_environment, spec = self._code.make is not None, config.environment
        example = self._code.make and wrap_user_errors(self._code.make, spec, "task.environment")()
        self.is_trls = self.has_environment and not isinstance(example, Environment)
        if self.is_trls and not hasattr(example, "reset"):
            raise UsageError(f"{spec} has no `reset`. Make it a subclass of ramet.Environment.")
        if (
            self.is_trls
            and not (config.reward or hasattr(example, "get_reward"))
            and (config.name in ("auto", "environment"))
        ):
            raise UsageError(
                f"{spec} is no subclass of ramet.Environment, so it is used as in TRL, and nothing "
                "gives a reward. Subclass that, or add a method get_reward or a task.reward."
            )
        if isinstance(example, Environment):
            if config.prompt != "auto":
                raise UsageError(
                    f"The `reset` of {spec} writes the prompt, so task.prompt would not be used. "
                    "Leave it out."
                )
            with suppress(Exception):  # It has not been reset, which its `close` may count on.
                awaited(example.close())  # type: ignore[func-returns-value]
        self._spare = [example] if self.is_trls else []
        self.tools = self._code.tools | method_tools(example)
        """By the name that the model calls each by."""
        own = [spec for spec in (spec, *config.tools) if is_code(spec)]
        self._threaded = bool(own and config.workers)
        self.limit = MOST_THREADS
        """The most episodes at a time."""
        if self._threaded and not (self.is_trls or any(map(is_object, own))):
            self._pool = Pool(partial(Host.load, config), config.workers, self.seconds)
            self._pool.call(("ready",), WALL_CLOCK_ALLOWANCE)
            self.limit = config.workers if self.has_environment else MOST_THREADS

    def open(self) -> "Session":
        host = Host(self._code, self._spare.pop() if self._spare else None)
        if not self._threaded:
            return Session(host)
        return ThreadSession(host, partial(self._connect, host))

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

    def _connect(self, host: Host, stack: ExitStack) -> Callable[[Request], Any]:
        """An environment keeps its worker for the whole episode. Tools alone can use any."""
        if self._pool is None:
            return host
        if not self.has_environment:
            return self._pool.call
        call = stack.enter_context(self._pool.one_worker())
        return lambda request: call(request, 1)


class Session:
    """One episode's line to its `Host`. This kind answers at once, in the caller's thread."""

    def __init__(self, host: Host) -> None:
        self.host = host

    def submit(self, *request: Any) -> "Future[Any]":
        """The future raises a `GradingError` or a `TimeoutError` if the episode cannot go on."""
        future: Future[Any] = Future()
        _answer(self.host, request, future)
        return future

    def close(self) -> None:
        pass


class ThreadSession(Session):
    """A `Session` with a thread of its own, which is abandoned if it hangs."""

    def __init__(
        self, host: Host, connect: Callable[[ExitStack], Callable[[Request], Any]]
    ) -> None:
        super().__init__(host)
        self._connect = connect
        self._requests: SimpleQueue[tuple[Request, Future[Any]] | None] = SimpleQueue()
        threading.Thread(target=self._serve, name="episode", daemon=True).start()

    def submit(self, *request: Any) -> "Future[Any]":
        future: Future[Any] = Future()
        self._requests.put((request, future))
        return future

    def close(self) -> None:
        self._requests.put(None)

    def _serve(self) -> None:
        with ExitStack() as stack:
            connect = cache(partial(self._connect, stack))
            for request, future in iter(self._requests.get, None):
                _answer(lambda own: connect()(own), request, future)


def _answer(call: Callable[[Request], Any], request: Request, future: "Future[Any]") -> None:
    try:
        future.set_result(call(request))
    except WorkerDiedError:
        advice = "To debug it in this process, add --task.workers 0."
        future.set_exception(
            GradingError(f"The process of its environment or tools died. {advice}")
        )
    except Exception as error:
        future.set_exception(error)
