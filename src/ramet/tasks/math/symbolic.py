"""Compares two LaTeX expressions. This runs only in a worker process, which can be killed.

Text becomes an expression through math-verify's LaTeX parser alone. We never `sympify` it.
Rational numbers are compared exactly, other numbers to 300 digits, and expressions in variables to
60 digits at a few fixed points.
"""

import random
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import latex2sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig

DIGITS = 80
MAX_DIGITS = 300
TOLERANCE = sympy.Float("1e-60")
MAX_SIZE = 100_000
"""The largest exponent, factorial or count of digits that is worked out."""
_SIDE_BY_SIDE = re.compile(
    r"((?<![\d^_])\d+|\)|\\frac\{\d+\}\{\d+\}) *(?=[(\[]|\\(?:frac|binom)|(?<=[)}])\d)"
)
_CONVERSION = ConversionConfig(lowercase_symbols=False)


def make_handler() -> Callable[[tuple[str, str | None, bool]], bool]:
    _parse(r"\frac{\sqrt{2}x^2+1}{3\pi}")  # The parser builds its tables on first use.
    return _handle


def _handle(request: tuple[str, str | None, bool]) -> bool:
    """Without a second expression, whether the first can be read."""
    gold, answer, up_to_a_factor = request
    try:
        first = _parse(gold)
        return answer is None or _equal(first, _parse(answer), up_to_a_factor)
    except Exception:  # The parser and sympy refuse nonsense with exceptions of every kind.
        return False


@lru_cache(maxsize=4096)
def _parse(text: str) -> Any:
    # The parser takes any two numbers side by side for a mixed number, and reads 4(3) as 7.
    text = re.sub(r"(?<![\w.^])(\d+) ?(\\frac\{\d+\}\{\d+\})", r"(\1+\2)", text)
    # Decimals become fractions first, since the parser would round them to binary.
    text = re.sub(
        r"(\d*)\.(\d+)", lambda m: f"(\\frac{{{int(m[1] + m[2])}}}{{{10 ** len(m[2])}}})", text
    )
    text = _SIDE_BY_SIDE.sub(r"\1 \\cdot ", text)
    return latex2sympy(text, normalization_config=None, conversion_config=_CONVERSION)


def _equal(gold: Any, answer: Any, up_to_a_factor: bool) -> bool:
    if gold == answer:
        return True
    if not (isinstance(gold, sympy.Expr) and isinstance(answer, sympy.Expr)):
        return False
    pairs = [(_value(gold, point), _value(answer, point)) for point in _points(gold, answer)]
    # At the last point, which is negative, roots and logarithms may have no real value.
    if len(pairs) > 1 and any(not value.evalf().is_real for value in pairs[-1]):
        pairs.pop()
    if not up_to_a_factor:
        return all(_close(a, b) for a, b in pairs)
    (a0, b0), *others = pairs
    return bool(others) and a0 != 0 and b0 != 0 and all(_close(a * b0, b * a0) for a, b in others)


def _points(gold: Any, answer: Any) -> list[dict[Any, Any]]:
    symbols = sorted(gold.free_symbols | answer.free_symbols, key=str)
    constants = {s: {"i": sympy.I, "e": sympy.E}[s.name] for s in symbols if s.name in ("i", "e")}
    variables = [symbol for symbol in symbols if symbol not in constants]
    rng = random.Random(0)
    return [
        constants
        | {v: (scale * sympy.Rational(rng.randint(1000, 1999), 1009)).n(DIGITS) for v in variables}
        for scale in ((1, sympy.Rational(1, 3), 7, -2) if variables else (1,))
    ]


def _value(expression: Any, point: dict[Any, Any]) -> Any:
    """Works the expression out from its leaves, and refuses a step that would be enormous."""
    if not expression.args:
        return point.get(expression, expression)
    if isinstance(expression, sympy.Sum | sympy.Product | sympy.Integral | sympy.Limit):
        return expression.doit().subs(point)
    arguments = [_value(argument, point) for argument in expression.args]
    if isinstance(expression, sympy.Pow) and arguments[0] not in (0, 1, -1):
        size = abs(arguments[1].evalf()) * (
            1 + abs(sympy.log(abs(arguments[0].evalf()), 10).evalf())
        )
    elif isinstance(expression, sympy.factorial | sympy.binomial | sympy.gamma | sympy.exp):
        size = 10 * abs(arguments[0].evalf())
    else:
        size = 0
    if size > MAX_SIZE:
        raise OverflowError
    if isinstance(expression, sympy.Pow) and _is_odd_root_of_negative(*arguments):
        return -((-arguments[0]) ** arguments[1])
    return expression.func(*arguments).doit()


def _is_odd_root_of_negative(base: Any, exponent: Any) -> bool:
    """At school the cube root of -8 is -2, and in sympy it is complex."""
    return bool(base.is_negative and exponent.is_Rational and exponent.p == 1 and exponent.q % 2)


def _close(a: Any, b: Any) -> bool:
    if a.has(sympy.nan, sympy.zoo) or b.has(sympy.nan, sympy.zoo):
        return False
    if a == b:
        return True
    difference = a - b
    if difference.is_Rational or not difference.evalf().is_finite:
        return bool(difference == 0)
    if difference.has(sympy.Float) or a.has(sympy.Float):  # Variables were set to 80 digits.
        scale = max(abs(a.evalf(DIGITS)), abs(b.evalf(DIGITS)))
        return bool(abs(difference.evalf(DIGITS)) <= TOLERANCE * (scale if a != 0 != b else 1))
    try:
        # sympy raises its precision until it finds a significant digit. If there is none, it is 0.
        return bool(difference.evalf(5, maxn=MAX_DIGITS, strict=True) == 0)
    except sympy.PrecisionExhausted:
        return True
