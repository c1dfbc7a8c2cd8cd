"""Compares two LaTeX expressions. This runs only in a worker process, which can be killed.

Text becomes an expression through the LaTeX parser alone. We never `sympify` it. Rational numbers
are compared exactly, other numbers to 300 digits, and expressions in variables to 60 digits at
fixed points. What the parser would drop or misread is refused, and so equals nothing.
"""

import random
import re
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import latex2sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from sympy.core.function import AppliedUndef

from ramet.tasks.math.compare import Factor

DIGITS = 80
MAX_DIGITS = 300
TOLERANCE = sympy.Float("1e-60")
MAX_MAGNITUDE = 100_000
"""The largest exponent, factorial or count of digits that is worked out."""
_SIDE_BY_SIDE = re.compile(
    r"((?<![\d^_])\d+|\)|\\frac\{\d+\}\{\d+\}) *(?=[(\[]|\\(?:frac|binom)|(?<=[)}])\d)"
)
_KNOWN = re.compile(
    r"\\(?:frac|sqrt|cdot|times|div|binom|[lr](?:floor|ceil)|mod|max|min|exp|log|ln|sum|prod|int|"
    r"lim|to|over|infty|(?:arc?)?(?:sin|cos|tan|cot|sec|csc)h?|d?dot|bar|hat|vec|tilde|"
    r"overline|mathcal|hbar|ell|nabla|angle|"
    r"(?i:(?:var)?(?:alpha|beta|gamma|delta|epsilon|zeta|eta|theta|iota|kappa|"
    r"lambda|mu|nu|xi|pi|rho|sigma|tau|upsilon|phi|chi|psi|omega)))(?![A-Za-z])"
)
_SUBSCRIPT = r"(?:_\{[^{}]*\}|_\w)"
_NAME = rf"(?:\\[A-Za-z]+|[A-Za-z]){_SUBSCRIPT}?"
_D, _ORDER = r"(?:d|\\partial) *", r"(?:\^\{?\w\}?)? *"
# Each of these is given a symbol of its own. The parser would take the derivatives to be 0, drop
# the primes, and read d as a differential, T as a transpose, I as i and gamma as Euler's constant.
_MISREAD = re.compile(
    rf"(?P<misread>\\frac\{{ *{_D}{_ORDER}{_NAME} *\}} *\{{ *{_D}{_NAME}{_ORDER}\}}|{_NAME}'+|"
    rf"(?:[dTI]|\\[gG]amma(?! *\()){_SUBSCRIPT}?)|\\[A-Za-z]+|{_SUBSCRIPT}"
)
_GCD, _LCM = r"\mathcal{G}", r"\mathcal{L}"
_CALLS = {_GCD: sympy.igcd, _LCM: sympy.ilcm}
_SPELLINGS = {
    r"\\?(?<![A-Za-z])gcd": _GCD,
    r"\\?(?<![A-Za-z])lcm": _LCM,
    r"\\bmod": r"\mod",
    r"\\\{": "(",
    r"\\\}": ")",
}
_OLD_FLOOR = re.compile(r"(?<!\\sqrt)\[([^\[\]()]*(?:\\frac|/|\\sqrt|\\log)[^\[\]()]*|[a-z])\]")
_CONVERSION = ConversionConfig(lowercase_symbols=False)


def make_handler() -> Callable[[tuple[str, str | None, Factor]], bool]:
    _parse(r"\frac{\sqrt{2}x^2+1}{3\pi}")  # The parser builds its tables on first use.
    return _handle


def _handle(request: tuple[str, str | None, Factor]) -> bool:
    """Without a second expression, whether the first can be read."""
    gold, answer, factor = request
    try:
        first = _parse(gold)
        return answer is None or _equal(first, _parse(answer), factor)
    except Exception:  # The parser and sympy refuse nonsense with exceptions of every kind.
        return False


@lru_cache(maxsize=4096)
def _parse(text: str) -> Any:
    for pattern, plain in _SPELLINGS.items():
        text = re.sub(pattern, plain.replace("\\", r"\\"), text)
    text = _OLD_FLOOR.sub(r"\\lfloor \1 \\rfloor ", text)
    if re.search(r"\\frac\{d(?:\^\w)?\}\{d *[a-z]", text):
        raise ValueError("the operator d/dx would be taken for a quotient")
    if not (calculus := re.search(r"\\(?:int|lim)", text)):
        text = _MISREAD.sub(_fresh_symbol, text)
    if re.search(r"\\|!!|'|\^\w\^", _KNOWN.sub(" ", text)):
        raise ValueError("the parser does not know all of it")
    letters = set(re.findall("[A-Za-df-z]", _KNOWN.sub(" ", re.sub(r"\dE\d", "", text))))
    # The parser takes any two numbers side by side for a mixed number, and reads 4(3) as 7.
    text = re.sub(r"(?<![\w.^])(\d+) ?(\\frac\{\d+\}\{\d+\})", r"(\1+\2)", text)
    # Decimals become fractions first, since the parser would round them to binary.
    text = re.sub(
        r"(\d*)\.(\d+)", lambda m: f"(\\frac{{{int(m[1] + m[2])}}}{{{10 ** len(m[2])}}})", text
    )
    text = _SIDE_BY_SIDE.sub(r"\1 \\cdot ", text)
    parsed = latex2sympy(text, normalization_config=None, conversion_config=_CONVERSION)
    names = [*parsed.atoms(sympy.Symbol), *(call.func for call in parsed.atoms(AppliedUndef))]
    if not calculus and not letters <= set("".join(map(str, names))):
        raise ValueError("the parser has dropped a variable")
    return parsed


def _fresh_symbol(match: re.Match[str]) -> str:
    if match["misread"] is None:
        return match[0]
    symbol = f"Z_{{{zlib.crc32(re.sub('[ {}]', '', match[0]).encode())}}}"
    return f"{{{symbol}}}" if match.string.endswith("^", 0, match.start()) else f" {symbol}"


def _equal(gold: Any, answer: Any, factor: Factor) -> bool:
    if gold == answer:
        return True
    if not (isinstance(gold, sympy.Expr) and isinstance(answer, sympy.Expr)):
        return False
    pairs: list[tuple[Any, Any]] = []
    for point, needed in _points(gold, answer):
        try:
            pair = _value(gold, point), _value(answer, point)
        except (OverflowError, ZeroDivisionError):
            if needed:
                return False
            continue
        if needed or all(value.evalf().is_real for value in pair):
            if not factor and not _close(*pair):
                return False
            pairs.append(pair)
    if not factor:
        return bool(pairs)
    (a0, b0), *others = pairs
    if not others or a0 == 0 or b0 == 0 or (factor == "positive" and not a0 * b0 > 0):
        return False
    return all(_close(a * b0, b * a0) for a, b in others)


def _points(gold: Any, answer: Any) -> Iterator[tuple[dict[Any, Any], bool]]:
    """Values for the variables, and whether both sides must be defined there.

    A floor, a remainder or an absolute value agrees with a near miss at most points, so those get
    many more. Under a floor or a gcd the variables are whole, unless they have a real's name.
    """
    both = sympy.Tuple(gold, answer)
    symbols = sorted(both.free_symbols, key=str)
    constants = {s: {"i": sympy.I, "e": sympy.E}[s.name] for s in symbols if s.name in ("i", "e")}
    variables = [symbol for symbol in symbols if symbol not in constants]
    rng = random.Random(0)

    def reals(*scales: Any) -> dict[Any, Any]:
        values = (
            rng.choice(scales) * sympy.Rational(rng.randint(1000, 1999), 1009) for _ in variables
        )
        return constants | {v: value.n(DIGITS) for v, value in zip(variables, values, strict=True)}

    if not variables:
        yield constants, True
        return
    divides = both.has(sympy.Mod) or any(str(f.func) in _CALLS for f in both.atoms(AppliedUndef))
    floors = both.has(sympy.floor, sympy.ceiling)
    alternates = any(p.base.is_negative and p.exp.free_symbols for p in both.atoms(sympy.Pow))
    if divides or floors or alternates:
        for n in range(1, 61):
            first = [n if n <= 36 else rng.randint(37, 3000)]
            values = first + [rng.randint(1, 24) * rng.choice([1, 1, 6]) for _ in variables[1:]]
            yield constants | dict(zip(variables, map(sympy.Integer, values), strict=True)), False
        if divides or not floors or not {v.name for v in variables} & set("xyzt"):
            return
    for scale in (1, sympy.Rational(1, 3), 7):
        yield reals(scale), True
    yield reals(-2), False  # Roots and logarithms may have no real value here.
    if floors or both.has(sympy.Abs, sympy.Max, sympy.Min):
        scales = [sign * sympy.Rational(8) ** power for sign in (1, -1) for power in range(-2, 6)]
        yield from ((reals(*scales), False) for _ in range(32))


def _value(expression: Any, point: dict[Any, Any]) -> Any:
    """Works the expression out from its leaves, and refuses a step that would be enormous."""
    if not expression.args:
        return point.get(expression, expression)
    if isinstance(expression, sympy.Sum | sympy.Product | sympy.Integral | sympy.Limit):
        return expression.doit().subs(point)
    arguments = [_value(argument, point) for argument in expression.args]
    if str(expression.func) in _CALLS:
        return sympy.Integer(_CALLS[str(expression.func)](*arguments))
    if isinstance(expression, sympy.Pow) and arguments[0] not in (0, 1, -1):
        base, exponent = (abs(argument.evalf()) for argument in arguments)
        magnitude = exponent * (1 + abs(sympy.log(base, 10).evalf()))
    elif isinstance(expression, sympy.factorial | sympy.binomial | sympy.gamma | sympy.exp):
        magnitude = 10 * abs(arguments[0].evalf())
    else:
        magnitude = 0
    if magnitude > MAX_MAGNITUDE:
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
