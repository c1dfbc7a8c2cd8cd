"""This process's sandbox, which is started and proved when it is first needed."""

import logging
import math
import os
import sys
import threading
from typing import TYPE_CHECKING

from ramet.errors import UsageError
from ramet.sandbox.program import SECONDS, CodeResult, Program

if TYPE_CHECKING:
    from ramet.sandbox.client import Sandbox

log = logging.getLogger(__name__)

NEEDS = (
    "It needs Linux with libseccomp, and either a kernel from 6.12 on with Landlock, or bubblewrap "
    "(apt install bubblewrap) with user namespaces allowed."
)
_lock = threading.Lock()
_by_pid: dict[int, "Sandbox"] = {}
"""A forked worker must not talk to its parent's server."""


def run_python(code: str, stdin: str = "", timeout: float = SECONDS) -> CodeResult:
    """Runs a Python program in the sandbox, and returns its `stdout`, `stderr` and `status`.

    The program has no network, none of your files or variables, one process and 1 GiB of memory.
    If no sandbox works on this machine, a UsageError is raised and nothing is run.

    Args:
        code: The program's source.
        stdin: Its standard input.
        timeout: The seconds that it may compute or sleep. Waiting for a core does not count.

    Examples:
        >>> ramet.run_python("print(int(input()) ** 2)", stdin="12").stdout.strip()
        '144'
    """
    if not (isinstance(code, str) and isinstance(stdin, str)):
        raise UsageError("run_python takes the code and its standard input as text.")
    if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise UsageError(f"The timeout is {timeout!r}. Give a number of seconds above 0.")
    return sandbox().run(Program(code, stdin), timeout)


def sandbox() -> "Sandbox":
    """There is no unconfined fall-back."""
    with _lock:
        current = _by_pid.get(os.getpid())
        if current is None or not current.is_alive():
            current = _by_pid[os.getpid()] = _start()
        return current


def _start() -> "Sandbox":
    refusal = "A model's code runs only in a sandbox, and none works here."
    if sys.platform != "linux":
        raise UsageError(f"{refusal} {NEEDS} Use a virtual machine, WSL or Modal.")
    from ramet.sandbox.backends import BACKENDS
    from ramet.sandbox.client import Sandbox, SandboxError
    from ramet.sandbox.proof import prove

    reasons = []
    for name, command in BACKENDS.items():
        started = None
        try:
            started = Sandbox(name, command())
            prove(started)
        except (OSError, RuntimeError, SandboxError) as error:
            reasons.append(f"  {name}: {error}")
            if started:
                started.close()
        else:
            log.debug("The sandbox is %s.", name)
            return started
    raise UsageError("\n".join([f"{refusal} {NEEDS}", *reasons]))
