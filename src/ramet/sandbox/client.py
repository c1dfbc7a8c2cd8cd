"""Starts programs in the fork server, holds them to their limits, and collects their output."""

import marshal
import math
import os
import resource
import select
import socket
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

from ramet.errors import GradingError
from ramet.sandbox.backends import LIBRARY_FOLDER
from ramet.sandbox.program import (
    MEMORY_BYTES,
    OUTPUT_BYTES,
    THREADS,
    CodeResult,
    Program,
    Status,
)
from ramet.sandbox.server import END, MEMORY_ERROR_STATUS, START
from ramet.sandbox.syscalls import compile_filter

ENVIRONMENT = {
    "LC_ALL": "C.UTF-8",
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",  # The order of a set must not change a verdict.
    "LD_LIBRARY_PATH": str(LIBRARY_FOLDER),
    "MALLOC_ARENA_MAX": "1",  # Or each thread would reserve 64 MiB.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
LIMITS = {
    resource.RLIMIT_AS: MEMORY_BYTES,
    resource.RLIMIT_FSIZE: OUTPUT_BYTES,
    resource.RLIMIT_NOFILE: 64,
    resource.RLIMIT_CORE: 0,
}
TICK_SECONDS = 0.05
"""How often a program's time and threads are looked at."""
AWAKE = frozenset("RD")
"""The states of a thread that runs, or waits for a core or a disk."""


class SandboxError(GradingError):
    """The sandbox itself has failed, which says nothing about the code that it was given."""


class Sandbox:
    """One fork server, for any number of threads. It ends when this process does."""

    def __init__(self, name: str, command: Sequence[str]) -> None:
        self.name = name
        self._filter = compile_filter()
        self._lock = threading.Lock()
        # Enough that endless loops do not hold up the rest, in half of the memory at worst.
        fitting = psutil.virtual_memory().total // (2 * MEMORY_BYTES)
        self._places = threading.Semaphore(max(2, min(fitting, 8 * (os.cpu_count() or 1))))
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._server = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=self._log,
                stderr=self._log,
                cwd="/",
                env=ENVIRONMENT,
                start_new_session=True,
            )

    def run(self, program: Program, seconds: float, peer: Program | None = None) -> CodeResult:
        """A `peer` is joined to the program by a socket, shares its time and ends with it."""
        with self._places, ExitStack() as stack:
            stdout, stderr = _file(stack), _file(stack)
            with ExitStack() as given:
                links = [*map(given.enter_context, socket.socketpair())] if peer else []
                children = [self._start(stack, program, seconds, stdout, stderr, links[:1])]
                if peer:
                    null = given.enter_context(open(os.devnull, "wb"))
                    children.append(self._start(stack, peer, seconds, null, null, links[1:]))
            passed_limit = _watch(children, seconds)
            returncode = children[0].end()
            outputs = [_read(stdout), _read(stderr)]
        if max(map(len, outputs)) >= OUTPUT_BYTES:
            passed_limit = "output"
        statuses: dict[int, Status] = {0: "ok", MEMORY_ERROR_STATUS: "memory"}
        printed, complaints = (output.decode(errors="replace") for output in outputs)
        return CodeResult(printed, complaints, passed_limit or statuses.get(returncode, "error"))

    def is_alive(self) -> bool:
        return self._server.poll() is None

    def close(self) -> None:
        self._control.close()
        self._server.wait()
        self._log.close()

    def ask(self, message: bytes, fds: Sequence[int] = ()) -> int:
        with self._lock:
            try:
                socket.send_fds(self._control, [message], fds)
                return int(self._control.recv(64))
            except (OSError, ValueError):
                raise SandboxError(_last_line(self._log) or "The sandbox has ended.") from None
            except BaseException:  # An interruption would leave its answer for the next to ask.
                self._control.shutdown(socket.SHUT_RDWR)
                self._server.wait()
                raise

    def _start(
        self,
        stack: ExitStack,
        program: Program,
        seconds: float,
        stdout: IO[bytes],
        stderr: IO[bytes],
        links: Sequence[socket.socket],
    ) -> "Child":
        # The kernel's limit on processor time only backs up `_watch`.
        limits = LIMITS | {resource.RLIMIT_CPU: math.ceil(seconds) + 2}
        job = marshal.dumps({"code": program.code, "limits": limits, "filter": self._filter})
        lifeline, theirs = socket.socketpair()
        stack.enter_context(lifeline)
        with theirs, ExitStack() as files:
            stdin = _file(files, program.stdin.encode(errors="replace"))
            given: list[IO[bytes] | socket.socket] = [
                stdin,
                stdout,
                stderr,
                _file(files, job),
                theirs,
                *links,
            ]
            child = Child(self, self.ask(START, [each.fileno() for each in given]), lifeline)
        stack.callback(child.end)
        if lifeline.recv(len(START)) != START:
            raise SandboxError(f"A process could not confine itself. {_last_line(stderr)}")
        return child


@dataclass(slots=True)
class Child:
    """A process that the server has forked."""

    sandbox: Sandbox
    pid: int
    lifeline: socket.socket
    returncode: int | None = None

    def usage(self) -> tuple[float, list[str]]:
        """Its processor time in seconds, and the state of each of its threads."""
        seconds, states = 0.0, []
        with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):  # It has ended.
            times = psutil.Process(self.pid).cpu_times()
            seconds = times.user + times.system
            for thread in os.listdir(f"/proc/{self.pid}/task")[: THREADS + 1]:
                stat = Path(f"/proc/{self.pid}/task/{thread}/stat").read_text()
                states.append(stat.rpartition(")")[2].split()[0])
        return seconds, states

    def end(self) -> int:
        """Kills it, unless it has exited, and gives its return code."""
        if self.returncode is None:
            self.returncode = self.sandbox.ask(END + b"%d" % self.pid)
        return self.returncode


def _watch(children: Sequence[Child], seconds: float) -> Status | None:
    """Waits until the first child ends, or they pass a limit.

    Computing and sleeping count as time. Waiting for a core or a disk does not, so that a busy
    machine changes no verdict.
    """
    ending, asleep_seconds = select.poll(), 0.0
    ending.register(children[0].lifeline, select.POLLIN)
    while not ending.poll(1000 * TICK_SECONDS):
        times, states = zip(*(child.usage() for child in children), strict=True)
        if max(map(len, states)) > THREADS:
            return "threads"
        asleep_seconds += TICK_SECONDS if all(map(AWAKE.isdisjoint, states)) else 0
        if sum(times) + asleep_seconds > seconds:
            return "timeout"
    return None


def _file(stack: ExitStack, content: bytes = b"") -> IO[bytes]:
    """A file without a name. Unlike a pipe, it needs nobody to feed or drain it."""
    file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    if content:
        file.write(content)
        file.seek(0)
    return file


def _read(file: IO[bytes]) -> bytes:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)


def _last_line(file: IO[bytes]) -> str:
    text = _read(file).decode(errors="replace") if file.readable() else ""
    return text.strip().rpartition("\n")[2]
