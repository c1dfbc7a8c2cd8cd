"""An exact solver. It gives each puzzle one solution, of the plainest form that there is."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import combinations, product

from ramet.tasks.countdown.expression import OPERATIONS

Numbers = tuple[int, ...]
Expression = int | tuple["Expression", str, "Expression"]


def solve(numbers: Sequence[int], target: int) -> str | None:
    """An expression of all the numbers that equals the target, whatever order they are given in."""
    ordered = tuple(sorted(numbers, reverse=True))
    for terms in _term_lists(ordered):
        if text := _signed_sum(terms, target):
            return text
    expression = _search(ordered, Fraction(target))
    if expression is not None:
        return _text(expression)
    # The parser allows a leading minus sign, which only a negative target can need.
    opposite = solve(numbers, -target) if target < 0 else None
    return None if opposite is None else f"-({opposite})"


def _term_lists(numbers: Numbers) -> Iterator[list[tuple[int, str]]]:
    """The numbers as they are; then with one pair multiplied; then with one divided exactly."""
    terms = [(number, str(number)) for number in numbers]
    yield terms
    for sign, (i, j) in product("*/", combinations(range(len(numbers)), 2)):
        a, b = numbers[i], numbers[j]
        if sign == "*" or (b and a % b == 0):
            rest = [term for k, term in enumerate(terms) if k not in (i, j)]
            yield [(a * b if sign == "*" else a // b, f"{a}{sign}{b}"), *rest]


def _signed_sum(terms: list[tuple[int, str]], target: int) -> str | None:
    for signs in product((1, -1), repeat=len(terms)):
        signed = list(zip(signs, terms, strict=True))
        if sum(sign * value for sign, (value, _) in signed) == target:
            added = "+".join(text for sign, (_, text) in signed if sign > 0)
            return added + "".join(f"-{text}" for sign, (_, text) in signed if sign < 0)
    return None


def _search(numbers: Numbers, target: Fraction) -> Expression | None:
    """For each value of one part, looks up what the other part would have to be."""
    for first, second in splits(numbers):
        if len(first) > len(second):
            continue
        others = _values(second)
        for a, left in _values(first).items():
            wanted = [target - a, a - target, target + a]
            wanted += [target / a, target * a] if a else [next(iter(others))]
            wanted += [a / target] if target else []
            for b in wanted:
                if b in others:
                    for value, expression in _joined(b, others[b], a, left):
                        if value == target:
                            return expression
    return None


@lru_cache(maxsize=4096)
def _values(numbers: Numbers) -> dict[Fraction, Expression]:
    """Every value that these numbers can make, each with one way to make it."""
    if len(numbers) == 1:
        return {Fraction(numbers[0]): numbers[0]}
    values: dict[Fraction, Expression] = {}
    for first, second in splits(numbers):
        if first >= second:
            for (a, left), (b, right) in product(_values(first).items(), _values(second).items()):
                for value, expression in _joined(a, left, b, right):
                    values.setdefault(value, expression)
    return values


def _joined(
    a: Fraction, left: Expression, b: Fraction, right: Expression
) -> Iterator[tuple[Fraction, Expression]]:
    for sign, operation in OPERATIONS.items():
        if sign != "/" or b:
            yield operation(a, b), (left, sign, right)
        if sign == "-" or (sign == "/" and a):
            yield operation(b, a), (right, sign, left)


def splits(numbers: Numbers) -> Iterator[tuple[Numbers, Numbers]]:
    for size in range(1, len(numbers)):
        for chosen in combinations(range(len(numbers)), size):
            rest = tuple(number for i, number in enumerate(numbers) if i not in chosen)
            yield tuple(numbers[i] for i in chosen), rest


def _text(expression: Expression, bracketed: str = "") -> str:
    """`bracketed` lists the signs that need brackets in this place."""
    if isinstance(expression, int):
        return str(expression)
    left, sign, right = expression
    on_left = "+-" if sign in "*/" else ""
    on_right = {"+": "", "-": "+-", "*": "+-", "/": "+-*/"}[sign]
    text = _text(left, on_left) + sign + _text(right, on_right)
    return f"({text})" if sign in bracketed else text
