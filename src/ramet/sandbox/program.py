"""What goes into the sandbox, what comes out, and the limits in between."""

from dataclasses import dataclass
from types import CodeType
from typing import Literal

SECONDS = 5.0
MEMORY_BYTES = 2**30
OUTPUT_BYTES = 2**24
"""Of each of standard output and standard error."""
THREADS = 64
PACKAGES = ("numpy", "scipy", "sympy", "mpmath")
"""What the code can import beside the standard library."""

Status = Literal["ok", "error", "timeout", "memory", "output", "threads"]
LIMITS_PASSED: dict[Status, str] = {
    "timeout": "The code ran out of time.",
    "memory": "The code ran out of memory.",
    "output": "The code printed too much.",
    "threads": "The code started too many threads.",
}


@dataclass(frozen=True, slots=True)
class Program:
    code: str | CodeType
    stdin: str = ""


@dataclass(frozen=True, slots=True)
class CodeResult:
    """What `ramet.run_python` returns.

    Args:
        stdout: What the code printed.
        stderr: What it wrote to standard error, which has the traceback of any exception.
        status: `ok`; `error` for an exception, a crash or an exit status other than 0; or the limit
            that it passed: `timeout`, `memory`, `output` or `threads`.

    Examples:
        >>> ramet.run_python("1 / 0").status
        'error'
    """

    stdout: str
    stderr: str
    status: Status
