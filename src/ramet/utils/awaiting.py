"""Runs the user's async functions from ordinary threads."""

import asyncio
import inspect
import threading
from functools import cache
from typing import Any

_starting = threading.Lock()


def awaited(result: Any, seconds: float | None = None) -> Any:
    """A function's result, after waiting for it if the function was async."""
    if not inspect.isawaitable(result):
        return result
    with _starting:
        loop = _event_loop()
    return asyncio.run_coroutine_threadsafe(asyncio.wait_for(result, seconds), loop).result()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, as an HTTP client is bound to it. A notebook's thread has its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async", daemon=True).start()
    return loop
