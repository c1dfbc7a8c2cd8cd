"""Where the user's code runs. Rewards, tools and environments all follow one rule.

Code from a file runs in worker processes, which can be killed. An object runs in the thread that
made it, where it can use signals and that thread's connections. Async code runs in the process's
one event loop, and a thread waits for it. With no workers, every call is waited for at once.
"""

import os
import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from queue import SimpleQueue
from typing import Any

from ramet.errors import UsageError
from ramet.execution.awaiting import call_within, can_interrupt
from ramet.execution.objects import is_object
from ramet.execution.pool import NEEDS_FORK, WALL_CLOCK_ALLOWANCE, Pool
from ramet.execution.user_code import is_code

Handler = Callable[[Any], Any]
Call = Callable[[Any, int], Any]
"""Takes a request, and how many times the time limit it is allowed."""


def runs_in_workers(specs: Iterable[str], workers: int) -> bool:
    """Whether code that has to stay together, as an environment and its tools do, is all files."""
    code = [*filter(is_code, specs)]
    return bool(workers and code) and not any(map(is_object, code))


def check_can_interrupt(spec: str) -> None:
    """Refuses a time limit that was asked for, and that the caller's thread could not keep."""
    if not can_interrupt():
        raise UsageError(
            f"task.timeout cannot stop {spec} outside a Unix process's main thread. Make it async, "
            "put it in a file, or leave task.timeout out."
        )


class Executor:
    """Answers requests in up to `max_threads` threads or, with none, in the caller's thread.

    A request that runs late ends in a TimeoutError. A thread that hangs in plain code is abandoned.
    """

    def __init__(self, calling: AbstractContextManager[Call], max_threads: int) -> None:
        """Each thread is inside `calling` for as long as it lives."""
        self._calling = calling
        self._max_threads = max_threads
        self._num_threads = 0
        self._is_closed = False
        self._jobs: SimpleQueue[tuple[Future[Any], Any, int] | None] = SimpleQueue()

    @staticmethod
    def in_this_process(handler: Handler, seconds: float | None, max_threads: int) -> "Executor":
        def call(request: Any, times: int) -> Any:
            return call_within(seconds and times * seconds, lambda: handler(request))

        return Executor(nullcontext(call), max_threads)

    def submit(self, request: Any, times: int = 1) -> Future[Any]:
        """The request is allowed `times` the time limit."""
        future: Future[Any] = Future()
        if not self._max_threads:
            with self._calling as call:
                _answer(call, future, request, times)
            return future
        self._jobs.put((future, request, times))
        if self._num_threads < self._max_threads:
            self._num_threads += 1
            threading.Thread(target=self._serve, name="executor", daemon=True).start()
        return future

    def start(self, request: Any, times: int = 1) -> Callable[[], Any]:
        """Begins only what need not hold up the caller. The result does the rest, and waits."""
        if self._max_threads:
            return self.submit(request, times).result
        return lambda: self.submit(request, times).result()

    def close(self) -> None:
        """Drops the requests that have not begun."""
        self._is_closed = True
        for _ in range(self._num_threads):
            self._jobs.put(None)

    def _serve(self) -> None:
        with self._calling as call:
            while (job := self._jobs.get()) and not self._is_closed:
                _answer(call, *job)


class ProcessExecutor(Executor):
    """Answers in up to `count` worker processes, each with a thread that waits for it."""

    def __init__(self, make_handler: Callable[[], Handler], seconds: float, count: int) -> None:
        """The handler is first called with None, to load the code. `greeting` is its answer."""
        if not hasattr(os, "fork"):
            raise UsageError(f"{NEEDS_FORK} Or do without them and a time limit: --task.workers 0.")
        self._pool = Pool(make_handler, count, seconds)
        self.greeting = self._pool.call(None, WALL_CLOCK_ALLOWANCE)
        super().__init__(nullcontext(self._pool.call), count)

    def reserve(self, use: Hashable) -> Executor:
        """An executor that keeps one of the workers until it is closed, for state between calls."""
        return Executor(self._pool.one_worker(use), 1)

    def close(self) -> None:
        super().close()
        self._pool.close()


def _answer(call: Call, future: Future[Any], request: Any, times: int) -> None:
    try:
        future.set_result(call(request, times))
    except Exception as error:
        future.set_exception(error)
