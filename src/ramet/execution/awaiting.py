"""Waits for the user's functions in this process, plain or async, within a time limit."""

import asyncio
import inspect
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from types import FrameType
from typing import Any

_starting = threading.Lock()
_await_seconds: ContextVar[float | None] = ContextVar("await_seconds", default=None)


class _OverdueError(BaseException):
    """A call has run out of time. The function's own `except Exception` does not catch it."""


def is_async(function: Any) -> bool:
    function = getattr(function, "func", function)
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def awaited(result: Any) -> Any:
    """A function's result, after waiting for it if the function was async."""
    return call_in_loop(lambda: result) if inspect.isawaitable(result) else result


def call_in_loop(function: Callable[[], Any]) -> Any:
    """Calls a plain or async function in the thread of the event loop, and waits for its result."""

    async def call() -> Any:
        try:
            result = function()
            return await result if isinstance(result, Awaitable) else result
        except SystemExit as error:  # It would end the loop.
            raise RuntimeError(f"it called exit({error})") from error

    with _starting:
        future = asyncio.run_coroutine_threadsafe(call(), _event_loop())
    try:
        if not wait([future], _await_seconds.get()).done:
            raise _OverdueError
        return future.result()
    finally:
        future.cancel()


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Raises TimeoutError for async code that runs late, and for plain code if `can_interrupt`."""
    token = _await_seconds.set(seconds)
    try:
        with _alarm(seconds) if seconds and can_interrupt() else nullcontext():
            yield
    except _OverdueError:
        raise TimeoutError from None
    finally:
        _await_seconds.reset(token)


def can_interrupt() -> bool:
    return threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGALRM")


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    """An alarm that the code sets for itself replaces this one, and reaches the user's handler."""
    deadline = time.monotonic() + seconds

    def ring(number: int, frame: FrameType | None) -> None:
        if time.monotonic() >= deadline or not callable(users_handler):
            raise _OverdueError
        users_handler(number, frame)

    users_handler = signal.signal(signal.SIGALRM, ring)
    users_timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *users_timer)
        if signal.getsignal(signal.SIGALRM) is ring:
            signal.signal(signal.SIGALRM, users_handler)


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, as an HTTP client is bound to it. A notebook's thread has its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async", daemon=True).start()
    return loop
