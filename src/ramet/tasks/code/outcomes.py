"""Runs code against a suite in the sandbox, and says how each test went."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Literal

from ramet.errors import GradingError
from ramet.sandbox.program import LIMITS_PASSED, Program
from ramet.sandbox.run import sandbox
from ramet.tasks.code.suites import FunctionSuite, StdinSuite, Suite

TOLERANCE = 1e-6
"""For a printed number, where the expected one has a decimal point."""
SHOWN_CHARACTERS = 300
_FUTURE = re.compile(r"(?m)^from __future__ import .*")
_STDIN_FILE = re.compile(r"""open\((["'])/dev/stdin\1""")
"""The sandbox has no /dev."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """Of one test. `failed` is a wrong result, and `error` none at all."""

    kind: Literal["passed", "failed", "error"]
    report: str = ""


def run_suite(suite: Suite, blocks: Sequence[str], seconds: float) -> list[Outcome]:
    """Functions have `seconds` for all their tests, and a program for each until it runs out.

    The first block is the answer. The others may hold helpers for a function.
    """
    if isinstance(suite, FunctionSuite):
        return _call_functions(suite, blocks, seconds)
    return _run_programs(suite, _STDIN_FILE.sub("open(0", blocks[0]), seconds)


@cache
def _harness() -> CodeType:
    path = Path(__file__).with_name("harness.py")
    return compile(path.read_text(encoding="utf-8"), path.name, "exec")


def _call_functions(suite: FunctionSuite, blocks: Sequence[str], seconds: float) -> list[Outcome]:
    tests = {name: getattr(suite, name) for name in ("tests", "names", "prelude", "setup")}
    checker = Program(_harness(), json.dumps(tests))
    code, *others = blocks
    source = "\n".join([*_FUTURE.findall(code), suite.header, _FUTURE.sub("", code)])
    solution = Program(_harness(), json.dumps({"source": source, "others": others}))
    result = sandbox().run(checker, seconds, peer=solution)
    lines = [json.loads(line) for line in result.stdout.split("\n")[:-1]]
    if not lines and result.status != "timeout":
        reason = result.stderr.strip().rpartition("\n")[2]
        raise GradingError(f"The tests cannot be set up in the sandbox. {reason}")
    if reason := next((text for kind, text in lines if kind == "unusable"), ""):
        raise GradingError(f"A test cannot be run, because {reason}.")
    unfinished = Outcome("error", LIMITS_PASSED.get(result.status, "The program ended early."))
    loading, *outcomes = [Outcome(*line) for line in lines[1:]] or [unfinished]
    if loading.kind != "passed":
        return [Outcome("error", loading.report)] * len(suite.tests)
    outcomes += [unfinished] * (len(suite.tests) - len(outcomes))
    return [
        Outcome(outcome.kind, f"{_cut(test)}\n{outcome.report}")
        for test, outcome in zip(suite.tests, outcomes, strict=True)
    ]


def _run_programs(suite: StdinSuite, code: str, seconds: float) -> list[Outcome]:
    outcomes = []
    for given, expected in suite.tests:
        result = sandbox().run(Program(code, given), seconds)
        report = f"Input:\n{_cut(given)}\n"
        if result.status == "ok":
            report += f"Output:\n{_cut(result.stdout)}\nExpected:\n{_cut(expected)}"
            outcomes.append(
                Outcome("passed" if matches(result.stdout, expected) else "failed", report)
            )
            continue
        trace = result.stderr.strip()[-2 * SHOWN_CHARACTERS :] or "The program failed."
        outcomes.append(Outcome("error", report + LIMITS_PASSED.get(result.status, trace)))
        if result.status in LIMITS_PASSED:
            break
    return outcomes + outcomes[-1:] * (len(suite.tests) - len(outcomes))


def matches(printed: str, expected: str) -> bool:
    """Line by line and word by word, so that spaces, blank lines and line endings do not matter."""
    ours, theirs = ([*filter(None, map(str.split, t.splitlines()))] for t in (printed, expected))
    if [*map(len, ours)] != [*map(len, theirs)]:
        return False
    return ours == theirs or all(map(_same_word, printed.split(), expected.split()))


def _same_word(printed: str, expected: str) -> bool:
    if printed == expected or "." not in expected:
        return printed == expected
    try:
        return math.isclose(float(printed), float(expected), rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    except ValueError:
        return False


def _cut(text: str) -> str:
    text = text.strip()
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
