"""Waits for the user's functions in this process, plain or async, within a time limit."""

import asyncio
import inspect
import logging
import re
import signal
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextvars import ContextVar
from functools import cache
from types import FrameType
from typing import Any

log = logging.getLogger(__name__)

RING_SECONDS = 1.0
"""How often a late call is interrupted, since it may catch that."""
STUCK_SECONDS = 5.0
_STUCK = (
    "A call is past task.timeout and cannot be interrupted, so the run waits for it. Put the code "
    "in a file and name it as my.py:name. It then runs in a process that can be killed."
)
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
    future = start_in_loop(function)
    try:
        if not wait([future], _await_seconds.get()).done:
            raise _OverdueError
        return future.result()
    finally:
        future.cancel()


def start_in_loop(function: Callable[[], Any]) -> Future[Any]:
    async def call() -> Any:
        try:
            result = function()
            return await result if isinstance(result, Awaitable) else result
        except SystemExit as error:  # It would end the loop.
            raise RuntimeError(f"it called exit({error})") from error

    with _starting:
        return asyncio.run_coroutine_threadsafe(call(), _event_loop())


def asyncio_advice(error: BaseException) -> str:
    """A sentence for code that starts an event loop inside another, as it does in a notebook."""
    is_nested = re.search("running event loop|loop is (already )?running", str(error))
    return " Make the function async, and await in place of asyncio.run." if is_nested else ""


def call_within(seconds: float | None, function: Callable[[], Any]) -> Any:
    """Raises TimeoutError for async code that runs late, and for plain code if `can_interrupt`."""
    token = _await_seconds.set(seconds)
    try:
        return _call_with_alarm(seconds, function) if seconds and can_interrupt() else function()
    except _OverdueError:
        raise TimeoutError from None
    finally:
        _await_seconds.reset(token)


def can_interrupt() -> bool:
    return threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGALRM")


def _call_with_alarm(seconds: float, function: Callable[[], Any]) -> Any:
    """An alarm that the code sets for itself replaces this one, and reaches the user's handler."""
    deadline, is_running = time.monotonic() + seconds, False

    def ring(number: int, frame: FrameType | None) -> None:
        if time.monotonic() < deadline and callable(users_handler):
            users_handler(number, frame)
        elif is_running:
            raise _OverdueError

    # No handler runs while compiled code, such as a database's, holds this thread.
    watchdog = threading.Timer(
        seconds + STUCK_SECONDS, log.warning, [_STUCK], {"extra": {"once": "stuck"}}
    )
    users_handler = signal.signal(signal.SIGALRM, ring)
    users_timer = signal.setitimer(signal.ITIMER_REAL, seconds, RING_SECONDS)
    try:
        watchdog.start()
        is_running = True
        result = function()
    finally:
        is_running = False
        watchdog.cancel()
        signal.setitimer(signal.ITIMER_REAL, *users_timer)
        if signal.getsignal(signal.SIGALRM) is ring:
            signal.signal(signal.SIGALRM, users_handler)
    if time.monotonic() >= deadline:  # It has caught the interruption.
        raise _OverdueError
    return result


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, as an HTTP client is bound to it. A notebook's thread has its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async", daemon=True).start()
    return loop
