"""The task `code`: its prompt, the code in a response, and the verdict from its tests."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Annotated

from pydantic import Field

from ramet.config.fields import Section, Whole
from ramet.config.task import TaskConfig
from ramet.errors import GradingError
from ramet.sandbox.run import sandbox
from ramet.tasks.base import Traits, read_options
from ramet.tasks.cells import question_text
from ramet.tasks.code.blocks import extract_code
from ramet.tasks.code.outcomes import Outcome, run_suite
from ramet.tasks.code.suites import (
    FunctionSuite,
    StdinSuite,
    function_header,
    read_suite,
    reference_code,
)
from ramet.tasks.qa import QATask
from ramet.types import Row, Verdict

SECONDS = 10.0
"""The slowest of MBPP's own solutions takes three."""
FEEDBACK_CHARACTERS = 2000
TEST_COLUMNS = (
    *("test_list", "test_imports", "test_setup_code", "code"),
    *("test", "entry_point", "canonical_solution", "input_output", "solutions"),
)


class CodeOptions(Section):
    """The task.options of `code`."""

    examples: Whole = 1
    """How many tests of a `test_list` the prompt shows. It never shows them all."""
    hidden: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The share of a problem's tests, rounded down, that neither prompt nor feedback shows."""


class Code(QATask):
    instruction = "Write the Python code in one ```python block."
    weights: Mapping[str, float] = {"accuracy": 1, "passed": 0, "visible": 0, "hidden": 0}
    families: Mapping[str, str] = {
        "default": "",
        "plan": "Outline your approach before you write the code.",
        "edge_cases": "Think of the edge cases before you write the code.",
    }
    traits = Traits(
        built_in=True,
        columns=("question", "text", "prompt", "starter_code", "system", "category", *TEST_COLUMNS),
        unshown=(*TEST_COLUMNS, "challenge_test_list", "source_file", "function_header"),
        needs_one_of=("test_list", "entry_point", "input_output"),
        settings=("options",),
        hub="google-research-datasets/mbpp:sanitized",
        slow=True,
        left_out="with no usable test beyond the question's own examples",
        ability="code",
    )

    def __init__(self, config: TaskConfig) -> None:
        super().__init__(config)
        self._options = read_options(CodeOptions, config, "code")
        self._seconds = SECONDS if config.timeout == "auto" else config.timeout
        if config.reply_prefix.count("```") % 2:  # The reply starts inside its block of code.
            self.stop = "\n```"
        sandbox()  # A machine without one is refused now, and not at the first response.

    def read(self, row: Row) -> Row:
        suite = read_suite(row)
        if "question" not in row and "text" in row:
            row = {**row, "question": str(row["text"] or "").strip()}
        if isinstance(suite, StdinSuite):
            return row
        if row.get("test_list") is None:
            return {**row, "function_header": function_header(row)}
        return {**row, "examples": "\n".join(suite.tests[i] for i in self._shown(row))}

    def prompt(self, problem: Row) -> str:
        parts = [question_text(problem)]
        if examples := problem.get("examples"):
            if len(names := getattr(read_suite(problem), "names", ())) > 1:
                parts.append(f"Your code should define {', '.join(names)}.")
            parts.append(f"Your code should pass:\n{examples}")
        elif "test_list" in problem or "entry_point" in problem or "input_output" in problem:
            suite = read_suite(problem)
            if isinstance(suite, StdinSuite):
                parts.append("Read from standard input, and print the answer.")
            elif suite.header.strip() == parts[0].strip():
                parts = [f"Complete this function.\n```python\n{parts[0]}\n```"]
            else:
                parts.append(f"Your code should define {', '.join(suite.names)}.")
        if starter := str(problem.get("starter_code") or "").strip():
            parts.append(f"Start from this:\n```python\n{starter}\n```")
        return "\n".join([*parts, self.instruction])

    def grade(self, response: str, problem: Row) -> Verdict:
        suite = read_suite(problem)
        if not suite.tests:
            raise GradingError(
                "It has no tests on standard input: `input_output` is empty, or calls a function "
                "by `fn_name`. Leave out such rows."
            )
        names = suite.names if isinstance(suite, FunctionSuite) else ()
        if blocks := extract_code(response, names):
            outcomes = run_suite(suite, blocks, self._seconds)
        else:
            outcomes = [Outcome("error", self.instruction)] * len(suite.tests)
        passes = [outcome.kind == "passed" for outcome in outcomes]
        shown, hidden = self._shown(problem), self._hidden(problem)
        visible = [i for i in range(len(passes)) if i not in hidden]
        rewards = {
            "accuracy": float(all(passes)),
            "passed": _share([ok for i, ok in enumerate(passes) if i not in shown]),
        }
        if self._options.hidden:
            rewards["visible"] = _share([passes[i] for i in visible])
            rewards["hidden"] = _share([passes[i] for i in hidden])
        remark = None if all(passes) else feedback([outcomes[i] for i in visible])
        return Verdict(rewards, all(passes), parsed=bool(blocks), feedback=remark)

    def gold(self, problem: Row) -> None:
        """The tests stand in place of an answer."""

    def solution(self, problem: Row) -> str | None:
        code = reference_code(problem).replace("\r\n", "\n").strip("\n").rstrip()
        return f"```python\n{code}\n```" if code else None

    def category(self, problem: Row) -> str | None:
        return problem.get("difficulty")

    def unsolvable(self, problems: Sequence[Row]) -> Sequence[int]:
        """Printing the examples' outputs would pass these."""
        return [
            i for i, p in enumerate(problems) if len(self._shown(p)) == len(read_suite(p).tests)
        ]

    def _shown(self, problem: Row) -> Sequence[int]:
        """The tests that the prompt gives away."""
        suite = read_suite(problem)
        if isinstance(suite, StdinSuite):
            question = f" {' '.join(str(problem.get('question')).split())} "
            return [
                index
                for index, pair in enumerate(suite.tests)
                if sum(map(len, pair)) < 2 * len(question)  # A test can have megabytes.
                and all(f" {' '.join(text.split())} " in question for text in pair)
            ]
        if problem.get("test_list") is None:
            return suite.examples
        return range(min(self._options.examples, len(suite.tests) - 1))

    def _hidden(self, problem: Row) -> Sequence[int]:
        """The last of the others."""
        count, shown = len(read_suite(problem).tests), self._shown(problem)
        others = [index for index in range(count) if index not in shown]
        return others[max(0, len(others) - int(self._options.hidden * count)) :]


def _share(passes: Sequence[bool]) -> float | None:
    return fmean(passes) if passes else None


def feedback(outcomes: Sequence[Outcome]) -> str:
    """The first error, or else the two shortest failures."""
    errors = [outcome.report for outcome in outcomes if outcome.kind == "error"]
    failures = sorted((o.report for o in outcomes if o.kind == "failed"), key=len)
    if not (reports := errors[:1] or failures[:2]):
        return "The code fails a hidden test."
    return "\n\n".join(f"This test fails:\n{report}" for report in reports)[:FEEDBACK_CHARACTERS]
