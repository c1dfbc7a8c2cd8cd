"""GSM8K, and any other questions whose answer is one number."""

import re
from decimal import Decimal
from fractions import Fraction

from ramet.tasks.base import Traits
from ramet.tasks.cells import answer_text, cell_text
from ramet.tasks.parsing import after_thinking, last_boxed
from ramet.tasks.qa import COLUMNS, QATask, verdict
from ramet.types import Row, Verdict

MARKER = "####"
MAX_MARKERS = 20
MAX_ANSWER = 200
"""Characters. Anything longer is not one number with a unit."""

_UNSIGNED = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(rf"(-?)({_UNSIGNED})(?:\s*/\s*({_UNSIGNED}))?", re.ASCII)
_TIDYING = (
    (re.compile(r"\\[dt]?frac\s*\{([^{}]*)\}\s*\{([^{}]*)\}"), r" \1/\2"),
    (re.compile(r"\{,\}|,\\!|(?<=\d)(?:\\,|[ \xa0\u2009\u202f])(?=\d{3})"), ","),
    (
        re.compile(r"(?<=[A-Za-z}])(?:\^\{?[23]\}?|[²³])|(?<=m)[23]\b|\^\{?\\circ\}?"),
        "",
    ),  # as in cm^2
    (re.compile(r"(?i)\b(?:negative|minus) "), "-"),
    (re.compile(r"(?<=[A-Za-z])\.(?=\d)"), " "),  # Rs.500
    (re.compile(r"\A\s*<([^<>]*)>\s*\Z"), r"\1"),
    (re.compile("\N{MINUS SIGN}|\N{EN DASH}"), "-"),
    (re.compile(r"(?<=[A-Za-z]) - "), ": "),  # a dash, as in `Answer - 18`
    (re.compile(r"-\s*(?:\\?[$€£]\s*)?(?=[\d.])"), "-"),
)
_HEADING = re.compile(r"[*\s]*(?:(?:step|part|case)\s*\d|\d{1,2}[.)]\s+\**[a-z])", re.IGNORECASE)
_ANSWER_HEADING = re.compile(r"(?i)[*\s]*(?:final )?answer[*:\s]*")
_SCALES = {
    "dozen": 12,
    "hundred": 100,
    "k": 1000,
    "thousand": 1000,
    "million": 10**6,
    "billion": 10**9,
}
_SCALE = re.compile(rf"(?i)\s*(?:\\text\{{\s*)?({'|'.join(_SCALES)})s?\b")
_QUALIFIER = re.compile(
    r"(?i)\\(?:sqrt|pi|pm|[lg]eq?\b)|[√π±<>≤≥²³¼-¾\u2150-\u215e]|\d!\S|\d\^"
    r"|\b(?:or|not|at (?:least|most)|(?:more|less|fewer) than(?= *[$\d])"
    r"|and (?:a|one) (?:half|quarter|third)|squared|cubed)\b"
)
_POWER = re.compile(
    r"(?<![\d.,])(\d+(?:\.\d+)?)(?:[eE]([-+]?\d\d?)| *\\times *10\^\{?(-?\d\d?)\}?)(?!\d)", re.ASCII
)
_TAG = re.compile(r"</?[|A-Za-z_]+>")
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")


class GSM8K(QATask):
    instruction = f"Work through it step by step, then write the final number after {MARKER}."
    traits = Traits(
        built_in=True,
        columns=COLUMNS,
        hub="openai/gsm8k:main",
        data_source="openai/gsm8k",
        grades_sources=("openai/gsm8k",),
    )

    def read_gold(self, row: Row) -> str:
        if (number := _gold_number(row)) is None:
            raise ValueError(
                f"`answer` ends in {str(row['answer'])[-40:]!r}, and should be one number, "
                f"or a worked solution that ends in `{MARKER} NUMBER`"
            )
        decimal = format(Decimal(number.numerator) / number.denominator, "f")
        return decimal if Fraction(decimal) == number else str(number)

    def grade(self, response: str, problem: Row) -> Verdict:
        text = after_thinking(response)
        answer = final_answer(text) or self.asked_answer(text, problem)
        value = None if answer is None else parse_number(answer)
        correct = value is not None and value == _gold_number(problem)
        wanted = f"one number after {MARKER}"
        return verdict(answer, valid=value is not None, correct=correct, wanted=wanted)

    def solution(self, problem: Row) -> str | None:
        if worked := _worked(problem):
            return self.as_asked(_CALCULATOR_NOTE.sub("", worked), problem)
        gold, work = self.gold(problem), cell_text(problem.get("solution"))
        return None if gold is None else self.as_asked(f"{work}\n{MARKER} {gold}".strip(), problem)

    def category(self, problem: Row) -> str | None:
        """The number of steps in the worked solution."""
        work = _worked(problem).rpartition(MARKER)[0].strip()
        return str(len(work.splitlines())) if work else None


def _worked(row: Row) -> str:
    texts = (cell_text(row.get(column)) for column in ("answer", "solution"))
    return next((text for text in texts if MARKER in text), "")


def _gold_number(row: Row) -> Fraction | None:
    text = answer_text(row)
    # A comma after 0, or before one or two digits, is a decimal comma.
    return parse_number(
        final_answer(text) or re.sub(r"\A(-?\d+(?=,\d\d?\Z)|-?0),(\d+)\Z", r"\1.\2", text)
    )


def final_answer(text: str) -> str | None:
    r"""The line after the last `####`, else what is in the last `\boxed{}`.

    In Markdown the marker also starts a heading, which is passed over.
    """
    for section in reversed(text.rsplit(MARKER, MAX_MARKERS)[1:]):
        line, _, rest = (part.strip() for part in section.strip("# \t\r\n").partition("\n"))
        if _ANSWER_HEADING.fullmatch(line):
            line, _, rest = (part.strip() for part in rest.partition("\n"))
        if not re.match(r"[\W_]*\d[\d,.]*(?!\w)", line) and (boxed := last_boxed(section)):
            return boxed
        if _HEADING.match(line) and (boxed := last_boxed(rest)):
            return boxed
        if re.search(r"\d", line) and not _is_heading(line, rest):
            return f"{line} {rest[:20]}" if re.match(r"(?i)or\b", rest) else line
    return last_boxed(text)


def _is_heading(line: str, rest: str) -> bool:
    """`#### 2. Money` heads the text below it, whereas `#### 18. That is all.` is an answer."""
    return _HEADING.match(line) is not None and (bool(rest) or not line.endswith("."))


def parse_number(text: str) -> Fraction | None:
    """The one number in `text`, whatever currency or unit is around it; None if there are more."""
    if len(text) > MAX_ANSWER:
        return None
    text = _TAG.sub("", text)
    left, equals, right = text.partition("=")
    if equals and not re.search(r"(?i)\bor\b|,\s", left):  # 6 * 3 = 18
        text = right
    text = _POWER.sub(lambda m: format(Decimal(f"{m[1]}e{m[2] or m[3]}"), "f"), text)
    for pattern, replacement in _TIDYING:
        text = pattern.sub(replacement, text)
    numbers = list(_NUMBER.finditer(text))
    if len(numbers) != 1 or _QUALIFIER.search(text):
        return None
    sign, top, bottom = ((part or "").replace(",", "") for part in numbers[0].groups())
    scale = _SCALE.match(text, numbers[0].end())
    value = Fraction(sign + top) * (_SCALES[scale[1].lower()] if scale else 1)
    divisor = Fraction(bottom or 1)
    return value / divisor if divisor else None
