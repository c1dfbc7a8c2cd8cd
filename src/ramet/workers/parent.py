"""The process that makes a pool's handler, forks its workers, and ends them with the pool."""

import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NoReturn

from ramet.errors import UsageError


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def main(control: Connection) -> None:
    make_handler, processor_seconds = control.recv()
    try:
        handler = make_handler()
    except UsageError as error:
        control.send(error)
        return
    control.send(None)
    workers: set[int] = set()
    with suppress(EOFError, OSError):
        while True:
            with Connection(recv_handle(control)) as connection:
                if (pid := os.fork()) == 0:
                    control.close()
                    _serve(connection, handler, processor_seconds)
            os.setpgid(pid, pid)  # Before its first call, so that its children are in its group.
            workers = {w for w in workers if os.waitpid(w, os.WNOHANG)[0] == 0} | {pid}
            control.send(pid)
    for pid in workers:
        kill_group(pid)
        os.waitpid(pid, 0)


def _serve(connection: Connection, handler: Callable[[Any], Any], seconds: float) -> NoReturn:
    try:
        if "numpy.random" in sys.modules:  # Or every worker would draw the same numbers.
            sys.modules["numpy.random"].seed()
        while True:
            request = connection.recv()
            # Left unhandled, this timer's signal ends the process even inside compiled code.
            signal.setitimer(signal.ITIMER_PROF, seconds)
            try:
                result = handler(request)
            except UsageError as error:
                result = error
            signal.setitimer(signal.ITIMER_PROF, 0)
            connection.send(result)
    except (EOFError, ConnectionError):
        pass
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def run() -> NoReturn:
    main(Connection(int(sys.argv[1])))
    os._exit(0)  # Without waiting for threads that the user's file may have started.
