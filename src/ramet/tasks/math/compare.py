"""Whether two LaTeX answers say the same. The whole of each counts: a fragment matches nothing.

Lists, tuples, intervals, matrices and equations are taken apart here, and plain numbers and words
are compared here, exactly. Only what is left goes to the `symbolic` comparison.
"""

import re
from collections.abc import Callable, Sequence
from itertools import product
from typing import Literal

from ramet.tasks.math.notation import (
    depths,
    inside,
    rational,
    split,
    squashed,
    tidy,
    unit,
    without_unit,
)

MAX_LENGTH = 1000
MAX_DEPTH = 12
MAX_VALUES = 32

_ALTERNATIVES = r"[,;]\s*(?:(?:or|and)\b)?|\b(?:or|and)\b|\\cup"
_SYMBOL = r"(?:[A-Za-z]|\\(?!pi\b|infty\b)[a-z]+)(?:_\{[^{}=]+\}|_\w+)?"
_FIGURE = r"m?\\(?:angle|overline)\{?\w+\}?"
_LABEL = rf"(?:{_SYMBOL}'*(?:\([\w,]+\))?|[A-Z]{{2,4}}|{_FIGURE}|\|[A-Z]+\|)"
_QUANTITY = rf"(?:(?:\\(?:sin|cos|tan|cot)|d)?{_LABEL}|\[[A-Z]{{3,}}\])"
_NAME = re.compile(
    rf"{_LABEL}|[A-Za-z]{{4,}}|\({_SYMBOL}(?:,{_SYMBOL})+\)|\\(?:sin|cos|tan|cot)\(?{_LABEL}\)?|"
    rf"\\frac\{{{_QUANTITY}\}}\{{{_QUANTITY}\}}|{_QUANTITY}[/:]{_QUANTITY}|\[[A-Z]{{3,}}\]"
)
_OPTION = re.compile(r"\( ?([A-E]) ?\)[.:]? *(.*)|([A-E])(?:[.:)] +(.*)|\.?)")
_SET_BUILDER = re.compile(rf"{_SYMBOL} *(?:\\in *\(-\\infty,\\infty\))? *[|:](.*[<≤>≥].*)")
_SIGN = "[<≤>≥]"
Factor = Literal["", "any", "positive"]
"""By what number two expressions may differ and still count as equal, if any."""
_WORD = re.compile(r"\\text\w*\{ *[A-Za-z]{2,} *\}")
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d\d?")  # It may also be a list of two.
_PLUS_MINUS, _MINUS_PLUS = re.compile(r"\\pm(?![a-z])"), re.compile(r"\\mp(?![a-z])")
_IN_BASE = re.compile(r"(\d[\dA-F]*)(?:_\{?(\d+)\}?)?")


class Comparison:
    """Tells whether an answer says what the gold answer does. When in doubt, it does not."""

    def __init__(self, symbolic: Callable[[str, str, Factor], bool]) -> None:
        self._symbolic = symbolic

    def __call__(self, gold: str, answer: str) -> bool:
        if squashed(gold.strip()) == squashed(answer.strip()):
            return True
        if max(len(gold), len(answer)) > MAX_LENGTH or len({unit(gold), unit(answer)} - {None}) > 1:
            return False
        if _WORD.fullmatch(gold.strip()):
            return squashed(tidy(gold)).casefold() == squashed(tidy(answer)).casefold()
        if _DECIMAL_COMMA.fullmatch(gold) and rational(gold.replace(",", ".")) == rational(answer):
            return True
        bare = without_unit(gold, gold=True), without_unit(answer, gold=False)
        return any(
            self._options(tidy(g), tidy(a)) for g, a in dict.fromkeys([(gold, answer), bare])
        )

    def _options(self, gold: str, answer: str) -> bool:
        """Where one side is `(B) 14`, the other may give the letter, the value or both."""
        (wanted, value), (chosen, given) = _option(gold), _option(answer)
        if wanted and chosen and (wanted != chosen or not (value and given)):
            return wanted == chosen
        if (wanted and value and given) or (chosen and given and value):
            gold, answer = value, given
        if not answer or max(depths(answer)) > MAX_DEPTH:
            return False
        pairs = product(_readings(gold, answer), _readings(answer, gold))
        return any(self._lists(*pair) for pair in pairs)

    def _lists(self, gold: str, answer: str) -> bool:
        """Several values match in any order, but all must be there and no others."""
        if (named := _assignments(gold)) and (others := _assignments(answer)):
            same = named.keys() == others.keys()
            return same and all(self._value(named[name], others[name]) for name in named)
        if named and "=" not in answer:  # Without their names, the values must be in order.
            listed = _sequence(answer) or ("", split(answer, _ALTERNATIVES))
            return listed[0] in ("", "()") and self._in_order([*named.values()], listed[1])
        (sign, left), (other, right) = _inequality(gold), _inequality(answer)
        if sign and sign == other and self._symbolic(left, right, "positive"):
            return True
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
            values = answer[1:] if _names(answer[0], answer[1]) else answer
            return all(self._value(gold[0], value) for value in values)
        if len(answer) == 1:
            return len(gold) == 2 and _names(*gold) and self._value(gold[1], answer[0])
        if len(gold) != 2 or len(answer) != 2:
            return False
        if squashed(gold[0]) == squashed(answer[0]):
            return self._value(gold[1], answer[1])
        return self._symbolic(f"({gold[0]})-({gold[1]})", f"({answer[0]})-({answer[1]})", "any")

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
        # As mathematics, `east` would equal `seat`, the order ACB would be ABC, and 4:30 be 2:15.
        unsure = r"^[A-Za-z ]*[A-Za-z]{4}[A-Za-z ]*$|^[A-Z]{3}$|:|^$|(?<![_^\d])\d+ +\d(?!\d*/)"
        if re.search(unsure, gold) or re.search(unsure, answer):
            return False
        powers = "10^" in squashed(gold + answer)
        return self._symbolic(_exact(gold, powers), _exact(answer, powers), "")


def _exact(text: str, powers: bool) -> str:
    """`7.2e15` with its power of ten. `3e-5` is one too, if the other side has `powers`."""
    match = re.fullmatch(r"([-+]?[\d.]+)[eE]([-+]?\d{1,3})", squashed(text))
    if match is None or not (powers or rational(text) is not None):
        return text
    return rf"{match[1]} \times 10^{{{int(match[2])}}}"


def _option(text: str) -> tuple[str, str]:
    """The letter of one option of a multiple choice, if the text starts with it, and the rest."""
    match = _OPTION.fullmatch(text)
    rest = (match[2] or match[4] or "").strip() if match else ""
    if not match or re.search(r"(?<![\\\w])[A-E]\b|^[-+*/^=,<>]\D|\b(?:or|and|not)\b", rest):
        return "", text
    return match[1] or match[3], rest


def _assignments(text: str) -> dict[str, str]:
    """Each name's value, in `a = 2, b = 9` or `(a, b) = (2, 9)`. Empty for any other text."""
    pairs = [split(part, "=") for part in split(text, r"[,;]\s*(?:and\b)?|\band\b")]
    if any(len(pair) != 2 or not _is_name(pair[0]) for pair in pairs):
        return {}
    names, values = map(_sequence, pairs[0])
    if len(pairs) == 1 and names and values and len(names[1]) == len(values[1]):
        pairs = [list(pair) for pair in zip(names[1], values[1], strict=True)]
    values_by_name = {squashed(name): value for name, value in pairs}
    return values_by_name if 1 < len(values_by_name) == len(pairs) and "\\pm" not in text else {}


def _inequality(text: str) -> tuple[str, str]:
    """A single inequality as `<` or `≤`, and what it compares with 0."""
    sides, signs = split(text, _SIGN), re.findall(_SIGN, text)
    if len(sides) != 2 or len(signs) != 1:
        return "", ""
    low, high = sides if signs[0] in "<≤" else sides[::-1]
    return "<" if signs[0] in "<>" else "≤", f"({low})-({high})"


def expressions_in(gold: str) -> list[str]:
    """The parts of a gold answer that only the symbolic comparison can read."""
    parts = []
    text = tidy(without_unit(gold, gold=True))
    for side in (s for value in _values(_option(text)[1]) for s in split(value, f"=|{_SIGN}")):
        if not side or _is_name(side):
            continue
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
    if re.search(r"[<≤>≥].*\band\b", text) and not text.startswith("\\{"):
        return [_intersection(*map(_as_interval, split(text, r"\band\b")))]
    members = inside(text, r"\\\{", r"\\\}") or inside(text, r"\{", r"\}")
    if condition := _SET_BUILDER.fullmatch(members or ""):
        return _values(condition[1].strip())
    values: list[str] = []
    for value in split(text if members is None else members, _ALTERNATIVES):
        first = _MINUS_PLUS.sub("-", _PLUS_MINUS.sub("+", value))
        second = _MINUS_PLUS.sub("+", _PLUS_MINUS.sub("-", value))
        values += map(_as_interval, dict.fromkeys([first, second]))
    return values


def _intersection(*intervals: str) -> str:
    """The interval between a lower and an upper bound, as in `x > 1 and x < 3`."""
    lower = [text for text in intervals if text.endswith(",\\infty)")]
    upper = [text for text in intervals if text.startswith("(-\\infty,")]
    if (len(intervals), len(lower), len(upper)) != (2, 1, 1):
        return " and ".join(intervals)
    return lower[0].removesuffix("\\infty)") + upper[0].removeprefix("(-\\infty,")


def _as_interval(text: str) -> str:
    """`1 < x ≤ 2` as `(1,2]`; anything else as it is."""
    parts, signs = split(text, _SIGN), re.findall(_SIGN, text)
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
    items = [] if body is None else split(body, ";" if ";" in body else ",")
    return (text[0] + text[-1], items) if len(items) > 1 else None


def _is_name(text: str) -> bool:
    return _NAME.fullmatch(squashed(text)) is not None


def _names(name: str, value: str) -> bool:
    """Whether `name = value` only names the value. `y' = 3y` is an equation."""
    letter = re.match(r"[A-Za-z](?=['(]|$)|\\frac\{d([a-z])", squashed(name))
    symbols = re.sub(r"\\[A-Za-z]+|\w_", "", value)
    return _is_name(name) and not (letter and (letter[1] or letter[0]) in symbols)
