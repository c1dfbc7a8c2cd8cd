"""GSM8K, and any other questions whose answer is one number."""

import re
from collections.abc import Hashable
from decimal import Decimal
from fractions import Fraction
from types import MappingProxyType

from ramet.records import Row, Verdict
from ramet.tasks.task import Task
from ramet.tasks.thinking import after_thinking

MARKER = "####"
MAX_ANSWER = 200
"""Characters. Anything longer is not one number with a unit."""

_UNSIGNED = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(rf"(-?)({_UNSIGNED})(?:\s*/\s*({_UNSIGNED}))?", re.ASCII)
_TIDYING = (
    (re.compile(r"\\[dt]?frac\s*\{([^{}]*)\}\s*\{([^{}]*)\}"), r" \1/\2"),
    (re.compile(r"\{,\}|,\\!|(?<=\d)\\,(?=\d)"), ","),
    (re.compile(r"(?<=[A-Za-z}])\^\{?[23]\}?"), ""),  # the power of a unit, as in cm^2
    (re.compile("\N{MINUS SIGN}|\N{EN DASH}"), "-"),
    (re.compile(r"(?<=[A-Za-z]) - "), ": "),  # a dash, as in `Answer - 18`
    (re.compile(r"-\s*(?:\\?[$€£]\s*)?(?=[\d.])"), "-"),
)
# In Markdown the marker also starts a heading: `#### Step 3` or `#### 2. Money`.
_HEADING = re.compile(r"[*\s]*(?:(?:step|part|case)\s*\d|\d{1,2}[.)]\s+\**[a-z])", re.IGNORECASE)
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")


class GSM8K(Task):
    weights = MappingProxyType({"accuracy": 0.9, "format": 0.1})

    def read(self, row: Row) -> Row:
        if not isinstance(row["question"], str) or not row["question"].strip():
            raise ValueError(f"`question` is {row['question']!r:.60}, and should be text")
        # A user's own reward may want any kind of answer, or none.
        if not self.config.reward and gold_number(row["answer"]) is None:
            raise ValueError(
                f"`answer` ends in {str(row['answer'])[-40:]!r}, and should be one number, "
                f"or a worked solution that ends in `{MARKER} NUMBER`"
            )
        return row

    def prompt(self, problem: Row) -> str:
        return (
            f"{problem['question']}\n"
            f"Work through it step by step, then write the final number after {MARKER}."
        )

    def grade(self, response: str, problem: Row) -> Verdict:
        answer = final_answer(after_thinking(response))
        value = None if answer is None else parse_number(answer)
        correct = value is not None and value == gold_number(problem["answer"])
        feedback: str | None
        if answer is None:
            feedback = f"There is no final answer after {MARKER}."
        elif value is None:
            feedback = "The final answer should be one number."
        else:
            feedback = None if correct else f"{answer} is not the answer."
        rewards = {"accuracy": float(correct), "format": float(value is not None)}
        return Verdict(rewards, correct, value is not None, answer, feedback)

    def solution(self, problem: Row) -> str | None:
        answer = str(problem.get("answer", ""))
        if MARKER in answer:
            return _CALCULATOR_NOTE.sub("", answer)
        return None if gold_number(answer) is None else f"{MARKER} {answer}"

    def key(self, problem: Row) -> Hashable:
        return " ".join(problem["question"].split())

    def category(self, problem: Row) -> str | None:
        """The number of steps in the worked solution."""
        work = str(problem.get("answer", "")).rpartition(MARKER)[0].strip()
        return str(len(work.splitlines())) if work else None


def gold_number(answer: object) -> Fraction | None:
    if isinstance(answer, float):
        return parse_number(format(Decimal(repr(answer)), "f"))
    if not isinstance(answer, str | int):
        return None
    return parse_number(final_answer(str(answer)) or str(answer))


def final_answer(text: str) -> str | None:
    r"""The line after the last `####`, else what is in the last `\boxed{}`."""
    _, marker, rest = text.rpartition(MARKER)
    if not marker:
        return last_boxed(text)
    line = rest.strip().partition("\n")[0].strip()
    if _HEADING.match(line):
        return last_boxed(text)
    if parse_number(line) is None or line[:1].isalpha():
        return last_boxed(rest) or line or last_boxed(text)
    return line


def last_boxed(text: str) -> str | None:
    _, opened, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"[{}]", rest if opened else ""):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return rest[: brace.start()].strip()
    return None


def parse_number(text: str) -> Fraction | None:
    """The one number in `text`, whatever currency or unit is around it; None if there are more."""
    if len(text) > MAX_ANSWER:
        return None
    for pattern, replacement in _TIDYING:
        text = pattern.sub(replacement, text)
    numbers = _NUMBER.findall(text)
    if len(numbers) != 1 or re.search(r"\\(sqrt|pi|pm)|[√π±]", text):
        return None
    sign, top, bottom = (part.replace(",", "") for part in numbers[0])
    divisor = Fraction(bottom or 1)
    return Fraction(sign + top) / divisor if divisor else None
