"""The warm, confined Python that is forked for each program. It imports nothing of ramet.

It is sent only file descriptors. No program or input passes through its memory, so a child
inherits nothing of an earlier one.
"""

import atexit
import ctypes
import gc
import importlib
import json
import linecache
import marshal
import os
import resource
import signal
import site
import socket
import struct
import sys
import threading
import traceback
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NoReturn

START, END = b"start", b"end"
JOB_FD, LIFELINE_FD, PEER_FD = 3, 4, 5
"""After the three standard streams. The lifeline closes when the program ends."""
MEMORY_ERROR_STATUS = 112
PRELOADED = (
    *("ast", "bisect", "cmath", "collections", "copy", "dataclasses", "datetime", "decimal"),
    *("fractions", "functools", "heapq", "itertools", "math", "operator", "random", "re"),
    *("statistics", "string", "typing"),
)
RECURSION_LIMIT = 120_000
STACK_BYTES, THREAD_STACK_BYTES = 120 * 2**20, 8 * 2**20
PR_SET_PDEATHSIG, PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 1, 22, 38, 2
CAPABILITY_VERSION = 0x20080522
BPF_INSTRUCTION_BYTES = 8

libc = ctypes.CDLL(None, use_errno=True)


class KnownModules:
    """Finds top-level modules from a table, since the folders that hold them cannot be listed."""

    def __init__(self, packages: dict[str, str]) -> None:
        self._specs = {name: PathFinder.find_spec(name) for name in sys.stdlib_module_names}
        for name, folder in packages.items():
            self._specs[name] = PathFinder.find_spec(name, [folder])

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return self._specs.get(name)


def enlarge_stack() -> None:
    """For deep recursion through C, as in a cached function. It takes a new start of Python."""
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    if soft != (allowed := _within(STACK_BYTES, hard)):
        resource.setrlimit(resource.RLIMIT_STACK, (allowed, hard))
        os.execv(sys.orig_argv[0], sys.orig_argv)
    threading.stack_size(THREAD_STACK_BYTES)


def prepare(settings: dict[str, Any]) -> None:
    for name in PRELOADED:
        importlib.import_module(name)
    site.setquit()
    sys.set_int_max_str_digits(0)
    sys.meta_path.append(KnownModules(settings["packages"]))
    if "sandlock" in settings:
        sys.path.append(settings["sandlock"])
        import sandlock

        sys.path.pop()
        sandlock.confine(sandlock.Sandbox(fs_readable=settings["readable"]))
    # Root gives up its capabilities: the three sets, of 64 bits each, are all zero.
    _check(libc.capset(struct.pack("Ii", CAPABILITY_VERSION, 0), bytes(24)))
    _prctl(PR_SET_NO_NEW_PRIVS, 1)
    sys.argv = [""]
    gc.freeze()  # A collection in a child would copy every page of these objects.


def serve(control: socket.socket) -> list[int]:
    """Returns only in a child, with its file descriptors."""
    while True:
        message, fds, _, _ = socket.recv_fds(control, 64, PEER_FD + 1)
        if message == START:
            if (pid := os.fork()) == 0:
                control.detach()
                return fds
            for fd in fds:
                os.close(fd)
            control.send(b"%d" % pid)
        elif message.startswith(END):
            pid = int(message.removeprefix(END))
            os.kill(pid, signal.SIGKILL)
            control.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        else:
            os._exit(0)


def confine(fds: list[int]) -> dict[str, Any]:
    """Leaves a child with only its own descriptors, under its limits. Returns its job."""
    for place, fd in enumerate(fds):  # They are in rising order, and above the standard streams.
        os.dup2(fd, place)
    os.closerange(len(fds), max(fds) + 1)
    with open(JOB_FD, "rb") as file:
        job: dict[str, Any] = marshal.loads(file.read())
    for kind, limit in job["limits"].items():
        allowed = _within(limit, resource.getrlimit(kind)[1])
        resource.setrlimit(kind, (allowed, allowed))
    _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    instructions = ctypes.create_string_buffer(job["filter"], len(job["filter"]))
    count = len(instructions) // BPF_INSTRUCTION_BYTES
    program = ctypes.create_string_buffer(struct.pack("HP", count, ctypes.addressof(instructions)))
    _prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, ctypes.addressof(program))
    os.write(LIFELINE_FD, START)
    return job


def run(job: dict[str, Any]) -> int:
    """As `python FILE` would, but that a traceback leaves out this file. Gives the exit status."""
    sys.stdin = sys.__stdin__ = open(0, encoding="utf-8", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    sys.setrecursionlimit(RECURSION_LIMIT)
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = "main.py"
    code = job["code"]
    try:
        if isinstance(code, str):
            linecache.cache["main.py"] = (0, None, code.splitlines(keepends=True), "main.py")
            code = compile(code, "main.py", "exec")
        exec(code, vars(main))
    except MemoryError:
        vars(main).clear()
        print("MemoryError", file=sys.stderr)
        return MEMORY_ERROR_STATUS
    except SystemExit as ending:
        if ending.code is None or isinstance(ending.code, int):
            return (ending.code or 0) % 256
        print(ending.code, file=sys.stderr)
        return 1
    except BaseException as error:
        frames = error.__traceback__ and error.__traceback__.tb_next
        traceback.print_exception(error.with_traceback(frames), limit=-20)
        return 1
    return 0


def finish(status: int) -> NoReturn:
    """What of Python's own ending a program can count on. All of it would triple a run's cost."""
    try:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            with suppress(AttributeError, ValueError):  # It may be closed, or anything at all.
                stream.flush()  # type: ignore[union-attr]
        vars(sys.modules["__main__"]).clear()  # A file of its own is flushed as it is freed.
        gc.collect()
    except BaseException:
        status = status or 1
    os._exit(status)


def _within(limit: int, hard: int) -> int:
    return limit if hard == resource.RLIM_INFINITY else min(limit, hard)


def _prctl(option: int, *arguments: int) -> None:
    padded = (*arguments, 0, 0, 0)[:4]
    _check(libc.prctl(option, *map(ctypes.c_ulong, padded)))


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


if __name__ == "__main__":
    enlarge_stack()
    prepare(json.loads(sys.argv[1]))
    finish(run(confine(serve(socket.socket(fileno=0)))))
