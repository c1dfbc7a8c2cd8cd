"""Waits for the user's functions in this process, plain or async, within a time limit."""

import asyncio
import inspect
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from ramet.errors import UsageError

_starting = threading.Lock()


class OverdueError(BaseException):
    """A call has run out of time. The function's own `except Exception` does not catch it."""


def awaited(result: Any, seconds: float | None = None) -> Any:
    """A function's result, after waiting for it if the function was async."""
    if not inspect.isawaitable(result):
        return result
    with _starting:
        loop = _event_loop()
    try:
        return asyncio.run_coroutine_threadsafe(asyncio.wait_for(result, seconds), loop).result()
    except TimeoutError:
        if seconds is None:
            raise
        raise OverdueError from None


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Interrupts plain code. Call `check_can_interrupt` first."""
    if seconds is None:
        yield
        return

    def interrupt(*_: object) -> None:
        raise OverdueError

    earlier = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


def check_can_interrupt(spec: str) -> None:
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "SIGALRM"):
        raise UsageError(
            f"task.timeout cannot stop {spec} outside a Unix process's main thread. Make it async, "
            "put it in a file, or leave task.timeout out."
        )


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, as an HTTP client is bound to it. A notebook's thread has its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async", daemon=True).start()
    return loop
