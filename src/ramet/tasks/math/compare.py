"""Whether two LaTeX answers say the same. The whole of each counts: a fragment matches nothing.

Lists, tuples, intervals, matrices and equations are taken apart here, and plain numbers and words
are compared here, exactly. Only what is left goes to the `symbolic` comparison.
"""

import re
from collections.abc import Callable, Sequence
from itertools import product

from ramet.tasks.math.notation import depths, inside, rational, split, squashed, tidy

MAX_LENGTH = 1000
MAX_DEPTH = 12
MAX_VALUES = 32

_ALTERNATIVES = r"[,;]\s*(?:(?:or|and)\b)?|\b(?:or|and)\b|\\cup"
_SYMBOL = r"(?:[A-Za-z]|\\(?!pi\b|infty\b)[a-z]+)(?:_\{?\w+\}?)?"
_NAME = re.compile(
    rf"{_SYMBOL}(?:\([\w,]+\))?|[A-Z]{{2,4}}|[A-Za-z]{{4,}}|\\angle\w+|\({_SYMBOL}(?:,{_SYMBOL})+\)"
)
_WORD = re.compile(r"\\text\w*\{ *[A-Za-z]{2,} *\}")
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])")
_PLUS_MINUS, _MINUS_PLUS = re.compile(r"\\pm(?![a-z])"), re.compile(r"\\mp(?![a-z])")
_IN_BASE = re.compile(r"(\d[\dA-F]*)(?:_\{?(\d+)\}?)?")


class Comparison:
    def __init__(self, symbolic: Callable[[str, str, bool], bool]) -> None:
        """`symbolic(a, b, up_to_a_factor)` compares two expressions."""
        self._symbolic = symbolic

    def __call__(self, gold: str, answer: str) -> bool:
        if gold.strip() == answer.strip():
            return True
        if max(len(gold), len(answer)) > MAX_LENGTH:
            return False
        is_word = _WORD.fullmatch(gold.strip())
        gold, answer = tidy(gold), tidy(answer)
        if is_word:
            return squashed(gold).casefold() == squashed(answer).casefold()
        if not answer or max(depths(answer)) > MAX_DEPTH:
            return False
        return any(
            self._lists(*pair) for pair in product(_readings(gold, answer), _readings(answer, gold))
        )

    def _lists(self, gold: str, answer: str) -> bool:
        """Several values match in any order, but all must be there and no others."""
        wanted, given = _values(gold), _values(answer)
        if len(wanted) == 1 and re.fullmatch(r"x=[^=]+,y=[^=]+(,z=[^=]+)?", squashed(answer)):
            given = [f"({','.join(value.partition('=')[2] for value in given)})"]
        if len(wanted) != len(given) or len(given) > MAX_VALUES:
            return False
        for value in wanted:
            match = next((other for other in given if self._value(value, other)), None)
            if match is None:
                return False
            given.remove(match)
        return True

    def _value(self, gold: str, answer: str) -> bool:
        if squashed(gold) == squashed(answer):
            return True
        gold_sides, sides = split(gold, "="), split(answer, "=")
        if len(gold_sides) > 1 or len(sides) > 1:
            return self._equations(gold_sides, sides)
        wanted, given = _sequence(gold), _sequence(answer)
        if wanted and given:
            return wanted[0] == given[0] and self._in_order(wanted[1], given[1])
        return not (wanted or given) and self._single(gold, answer)

    def _in_order(self, wanted: Sequence[str], given: Sequence[str]) -> bool:
        return len(wanted) == len(given) and all(map(self._lists, wanted, given))

    def _equations(self, gold: list[str], answer: list[str]) -> bool:
        """`x = 5` and `2 + 3 = 5` are 5. An equation matches its multiples."""
        if len(gold) == 1:
            values = answer[1:] if _is_name(answer[0]) else answer
            return all(self._value(gold[0], value) for value in values)
        if len(answer) == 1:
            return len(gold) == 2 and _is_name(gold[0]) and self._value(gold[1], answer[0])
        if len(gold) != 2 or len(answer) != 2:
            return False
        if squashed(gold[0]) == squashed(answer[0]):
            return self._value(gold[1], answer[1])
        return self._symbolic(f"({gold[0]})-({gold[1]})", f"({answer[0]})-({answer[1]})", True)

    def _single(self, gold: str, answer: str) -> bool:
        numbers = rational(gold), rational(answer)
        if None not in numbers:
            return numbers[0] == numbers[1]
        texts = squashed(gold), squashed(answer)
        first, second = (_IN_BASE.fullmatch(text) for text in texts)
        if first and second and (first[2] or second[2]):
            return first[1] == second[1] and (first[2] == second[2] or not (first[2] and second[2]))
        words = [re.sub(r"^\((\w)\)$", r"\1", text).casefold() for text in texts]
        if words[0] == words[1] and re.fullmatch(r"[^\W\d]+", words[0]):
            return True
        # As mathematics, `east` would be a product that equals `seat`, and 4:30 would be 2:15.
        if any(
            re.search(r"(?<![\\A-Za-z])[A-Za-z]{4,}|:|^$|(?<![_^\d])\d+ +\d(?!\d*/)", text)
            for text in (gold, answer)
        ):
            return False
        return self._symbolic(gold, answer, False)


def expressions_in(gold: str) -> list[str]:
    """The parts of a gold answer that only the symbolic comparison can read."""
    parts = []
    for side in (side for value in _values(tidy(gold)) for side in split(value, "=")):
        if sequence := _sequence(side):
            parts += [part for item in sequence[1] for part in expressions_in(item)]
        elif rational(side.removesuffix("%")) is None and not _IN_BASE.fullmatch(squashed(side)):
            parts += [] if re.fullmatch(r"[\w ():.'-]+", side) else [side.removesuffix("%")]
    return parts


def _readings(text: str, other: str) -> list[str]:
    """`1,000` may be a number or a list, and `50%` may be meant as 50 or as 0.5."""
    readings = list(dict.fromkeys([_THOUSANDS.sub(lambda m: m[0].replace(",", ""), text), text]))
    if not text.endswith("%"):
        return readings
    readings = [reading[:-1].strip() for reading in readings]
    return readings if "%" in other else [*readings, f"\\frac{{{readings[0]}}}{{100}}"]


def _values(text: str) -> list[str]:
    r"""The members of a list, a set or a union, with `\pm` written out."""
    if len(sides := split(text, r"\\in(?![a-z])")) == 2 and _is_name(sides[0]):
        text = sides[1]
    if re.search(r"[<≤>≥].*\band\b", text):
        return [_intersection(*map(_as_interval, split(text, r"\band\b")))]
    members = inside(text, r"\\\{", r"\\\}") or inside(text, r"\{", r"\}")
    values: list[str] = []
    for value in split(text if members is None else members, _ALTERNATIVES):
        first = _MINUS_PLUS.sub("-", _PLUS_MINUS.sub("+", value))
        second = _MINUS_PLUS.sub("+", _PLUS_MINUS.sub("-", value))
        values += map(_as_interval, dict.fromkeys([first, second]))
    return values


def _intersection(*intervals: str) -> str:
    """Of one lower and one upper bound: `x > 1 and x < 3` is not the union that `or` would be."""
    lower = [text for text in intervals if text.endswith(",\\infty)")]
    upper = [text for text in intervals if text.startswith("(-\\infty,")]
    if (len(intervals), len(lower), len(upper)) != (2, 1, 1):
        return " and ".join(intervals)
    return lower[0].removesuffix("\\infty)") + upper[0].removeprefix("(-\\infty,")


def _as_interval(text: str) -> str:
    """`1 < x ≤ 2` as `(1,2]`; anything else as it is."""
    parts, signs = split(text, "[<≤>≥]"), re.findall("[<≤>≥]", text)
    if len(parts) != len(signs) + 1 or not 1 <= len(signs) <= 2:
        return text
    if set(signs) <= set(">≥"):
        parts, signs = parts[::-1], ["<" if sign == ">" else "≤" for sign in signs[::-1]]
    if len(signs) == 1 and _is_name(parts[0]) != _is_name(parts[1]):
        below = _is_name(parts[0])
        parts = ["-\\infty", *parts] if below else [*parts, "\\infty"]
        signs = ["<", *signs] if below else [*signs, "<"]
    if len(signs) != 2 or not _is_name(parts[1]) or not set(signs) <= set("<≤"):
        return text
    opening, closing = "[" if signs[0] == "≤" else "(", "]" if signs[1] == "≤" else ")"
    return f"{opening}{parts[0]},{parts[2]}{closing}"


def _sequence(text: str) -> tuple[str, list[str]] | None:
    """The kind and the items of a tuple, an interval or a matrix. A vector counts as a tuple."""
    if (body := inside(text, r"\\begin\{pmatrix\}", r"\\end\{pmatrix\}")) is not None:
        rows = [split(row, "&") for row in split(body, "\N{PILCROW SIGN}") if row]
        cells = [cell for row in rows for cell in row]
        return "()" if len(rows) in (1, len(cells)) else f"{len(rows)} rows", cells
    body = inside(text, r"[(\[]", r"[)\]]")
    items = [] if body is None else split(body, ",")
    return (text[0] + text[-1], items) if len(items) > 1 else None


def _is_name(text: str) -> bool:
    return _NAME.fullmatch(squashed(text)) is not None
