"""GSM8K, and any other questions whose answer is one number."""

import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

from ramet.records import Row, Verdict
from ramet.tasks.asked import COLUMNS, SOLVING_FAMILIES, AskedTask, verdict
from ramet.tasks.cells import answer_text
from ramet.tasks.task import Traits
from ramet.tasks.thinking import after_thinking, last_boxed

MARKER = "####"
MAX_ANSWER = 200
"""Characters. Anything longer is not one number with a unit."""

_UNSIGNED = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(rf"(-?)({_UNSIGNED})(?:\s*/\s*({_UNSIGNED}))?", re.ASCII)
_TIDYING = (
    (re.compile(r"\\[dt]?frac\s*\{([^{}]*)\}\s*\{([^{}]*)\}"), r" \1/\2"),
    (re.compile(r"\{,\}|,\\!|(?<=\d)(?:\\,|[\xa0\u2009\u202f])(?=\d{3})"), ","),
    (re.compile(r"(?<=[A-Za-z}])\^\{?[23]\}?"), ""),  # the power of a unit, as in cm^2
    (re.compile("\N{MINUS SIGN}|\N{EN DASH}"), "-"),
    (re.compile(r"(?<=[A-Za-z]) - "), ": "),  # a dash, as in `Answer - 18`
    (re.compile(r"-\s*(?:\\?[$€£]\s*)?(?=[\d.])"), "-"),
)
# In Markdown the marker also starts a heading: `#### Step 3` or `#### 2. Money`.
_HEADING = re.compile(r"[*\s]*(?:(?:step|part|case)\s*\d|\d{1,2}[.)]\s+\**[a-z])", re.IGNORECASE)
_TAG = re.compile(r"</?[|\w]+>")
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")


class GSM8K(AskedTask):
    instruction = f"Work through it step by step, then write the final number after {MARKER}."
    families = SOLVING_FAMILIES
    traits = Traits(
        built_in=True, columns=COLUMNS, hub="openai/gsm8k:main", data_source="openai/gsm8k"
    )

    def check_answer(self, row: Row) -> None:
        if _gold_number(row) is None:
            raise ValueError(
                f"`answer` ends in {str(row['answer'])[-40:]!r}, and should be one number, "
                f"or a worked solution that ends in `{MARKER} NUMBER`"
            )

    def grade(self, response: str, problem: Row) -> Verdict:
        answer = final_answer(after_thinking(response))
        value = None if answer is None else parse_number(answer)
        correct = value is not None and value == _gold_number(problem)
        wanted = f"one number after {MARKER}"
        return verdict(answer, valid=value is not None, correct=correct, wanted=wanted)

    def gold(self, problem: Row) -> Any:
        try:
            number = _gold_number(problem)
        except (KeyError, ValueError):
            number = None
        if number is None:
            return problem.get("answer")
        decimal = format(Decimal(number.numerator) / number.denominator, "f")
        return decimal if Fraction(decimal) == number else str(number)

    def solution(self, problem: Row) -> str | None:
        if worked := _worked(problem):
            return _CALCULATOR_NOTE.sub("", worked)
        gold = self.gold(problem)
        return None if gold is None else f"{problem.get('solution') or ''}\n{MARKER} {gold}".strip()

    def category(self, problem: Row) -> str | None:
        """The number of steps in the worked solution."""
        work = _worked(problem).rpartition(MARKER)[0].strip()
        return str(len(work.splitlines())) if work else None


def _worked(row: Row) -> str:
    texts = (str(row.get(column, "")).strip() for column in ("answer", "solution"))
    return next((text for text in texts if MARKER in text), "")


def _gold_number(row: Row) -> Fraction | None:
    text = answer_text(row)
    # A comma before one or two digits separates no thousands, so it is a decimal comma.
    return parse_number(final_answer(text) or re.sub(r"\A(-?\d+),(\d\d?)\Z", r"\1.\2", text))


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


def parse_number(text: str) -> Fraction | None:
    """The one number in `text`, whatever currency or unit is around it; None if there are more."""
    if len(text) > MAX_ANSWER:
        return None
    text = _TAG.sub("", text)
    if text.count("=") == 1 and not re.search(r"\bor\b", text):  # 6 * 3 = 18
        text = text.partition("=")[2]
    for pattern, replacement in _TIDYING:
        text = pattern.sub(replacement, text)
    numbers = _NUMBER.findall(text)
    if len(numbers) != 1 or re.search(r"\\(sqrt|pi|pm)|[√π±<>]|\b(or|not)\b", text):
        return None
    sign, top, bottom = (part.replace(",", "") for part in numbers[0])
    divisor = Fraction(bottom or 1)
    return Fraction(sign + top) / divisor if divisor else None
