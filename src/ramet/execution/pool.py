"""A pool of worker processes, each of which is killed, with all it started, if a call runs late.

Workers are forked on demand from one clean parent, so that whatever the handler
imports is imported once, and the training process, with its threads and devices, is never forked.
A process that is forked from one with a pool shares that parent, but none of its workers.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, NoReturn
from weakref import WeakSet

from ramet.errors import GradingError, UsageError

_START = f"from {__name__} import run_parent; run_parent()"
NEEDS_FORK = "Grading runs in worker processes, which needs Linux, macOS or WSL."
WALL_CLOCK_ALLOWANCE = 20
"""A limit on processor time also ends after this many times as long by the clock."""
DIED = "The process that ran your code died. To debug it in this process, add --task.workers 0."
_pools: WeakSet["Pool"] = WeakSet()


@dataclass(frozen=True, slots=True)
class _Worker:
    pid: int
    connection: Connection


class Pool:
    """Worker processes, for any number of threads. A call's time starts once it has a worker."""

    def __init__(
        self,
        make_handler: Callable[[], Callable[[Any], Any]],
        size: int,
        seconds: float,
        *,
        processor_time: bool = False,
    ) -> None:
        """`make_handler` is pickled. With `processor_time`, a busy machine causes no time-out."""
        self._setup = (make_handler, seconds if processor_time else 0.0)
        self._seconds = seconds * (WALL_CLOCK_ALLOWANCE if processor_time else 1)
        self._processor_time = processor_time
        self._places = defaultdict[Hashable, threading.Semaphore](lambda: threading.Semaphore(size))
        self._lock = threading.Lock()
        self._idle_by_pid: defaultdict[int, list[_Worker]] = defaultdict(list)
        self._parent: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._closed = False
        _pools.add(self)

    def call(self, request: Any, times: int = 1) -> Any:
        """The handler's result, in `times` the limit. Raises its UsageError, or TimeoutError."""
        with self.one_worker() as call:
            return call(request, times)

    @contextmanager
    def one_worker(self, use: Hashable = None) -> Iterator[Callable[..., Any]]:
        """Gives a `call` that always goes to the same worker, for a handler that keeps state.

        Each `use` may have `size` workers, so none waits for those that another has left idle.
        """
        held: list[_Worker] = []

        def call(request: Any, times: int = 1) -> Any:
            if not held:
                held.append(self._borrow())
            return self._ask(held[0], request, times)

        with self._lock:
            places = self._places[use]
        with places:
            try:
                yield call
            finally:
                alive = [worker for worker in held if not worker.connection.closed]
                self._idle_by_pid[os.getpid()].extend(alive)

    def _ask(self, worker: _Worker, request: Any, times: int = 1) -> Any:
        try:
            worker.connection.send(request)
            if not worker.connection.poll(times * self._seconds):
                raise TimeoutError
            result = worker.connection.recv()
        except BaseException as error:
            kill_group(worker.pid)
            worker.connection.close()
            if isinstance(error, EOFError | ConnectionError):
                # A worker that runs out of processor time is ended by the kernel.
                raise (TimeoutError if self._processor_time else GradingError(DIED)) from None
            raise
        if isinstance(result, UsageError):
            raise result
        return result

    def close(self) -> None:
        """Ends every worker. The same happens if this process is killed."""
        with self._lock:
            self._closed = True
            if self._parent is not None:
                process, control = self._parent
                if process.poll() is None:  # It is our child. A fork may hold `control` open.
                    with socket.socket(fileno=os.dup(control.fileno())) as ending:
                        ending.shutdown(socket.SHUT_WR)
                control.close()
                process.wait()
            for worker in self._idle_by_pid.pop(os.getpid(), []):
                worker.connection.close()

    def start(self) -> Connection:
        """Starts the workers' parent if need be, and gives the connection to it."""
        self._parent = self._parent or _start_parent(self._setup)
        return self._parent[1]

    def _borrow(self) -> _Worker:
        with self._lock:
            if idle := self._idle_by_pid[os.getpid()]:
                return idle.pop()
            if self._closed:
                raise GradingError(DIED)
            ours, theirs = Pipe()
            with theirs:
                send_handle(self.start(), theirs.fileno(), 0)
            return _Worker(ours.recv(), ours)


def _start_parent(setup: object) -> tuple[subprocess.Popen[bytes], Connection]:
    if not hasattr(os, "fork"):
        raise UsageError(NEEDS_FORK)
    control, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _START, str(theirs.fileno())],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=2,  # What a reward prints must not mix with results.
            start_new_session=True,
        )
    try:
        control.send(setup)
        failure = control.recv()
    except (EOFError, ConnectionError):
        failure = UsageError("The grading process ended as it started. See its output above.")
    except BaseException:
        kill_group(process.pid)
        raise
    if failure is not None:
        control.close()
        process.wait()
        raise failure
    return process, control


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _fork_workers(control: Connection) -> None:
    make_handler, processor_seconds = control.recv()
    try:
        handler = make_handler()
        for pool in _pools:  # Or each worker would start a parent of its own for it.
            pool.start()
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
                os.setpgid(pid, pid)  # Before its first call, so that its group has its children.
                with suppress(ConnectionError):  # The process that asked may have been killed.
                    connection.send(pid)
            workers = {w for w in workers if os.waitpid(w, os.WNOHANG)[0] == 0} | {pid}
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


def run_parent() -> NoReturn:
    _fork_workers(Connection(int(sys.argv[1])))
    os._exit(0)  # Without waiting for threads that the user's file may have started.
