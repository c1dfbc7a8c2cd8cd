"""The one parser of Countdown answers, in exact fractions. A response is never run as code."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Sequence
from fractions import Fraction

OPERATIONS: dict[str, Callable[[Fraction, Fraction], Fraction]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
}
MAX_LENGTH = 1000

NEGATE = "negate"
_PRECEDENCE = {"(": 0, "+": 1, "-": 1, "*": 2, "/": 2, NEGATE: 3}
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_SPELLINGS = {
    r"\\left|\\right|\\[()\[\],;!]|\$": " ",
    "\\\\times|\\\\cdot|[xX\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}\N{DOT OPERATOR}]": "*",
    "\\\\div|\N{DIVISION SIGN}": "/",
    "\N{MINUS SIGN}|\N{EN DASH}": "-",
    "[\u2217\u2715\u2716]": "*",
    r"\\[dt]?frac\s*\{([^{}]*)\}\s*\{([^{}]*)\}": r"((\1)/(\2))",
    r"(?<=\d)\.0+\b": "",
    r"\[": "(",
    r"\]": ")",
}


class InvalidAnswerError(ValueError):
    """The message is feedback for the model, so it never gives the solution away."""


def value_of(answer: str, numbers: Sequence[int], target: int) -> Fraction:
    """The value of an answer that uses exactly `numbers`."""
    postfix = parse(answer, target)
    _check_numbers([item for item in postfix if isinstance(item, int)], numbers)
    return _evaluate(postfix)


def parse(answer: str, target: int) -> list[int | str]:
    """The numbers and operations in postfix order. `= target` may be on either side."""
    if len(answer) > MAX_LENGTH:
        raise InvalidAnswerError("The answer is too long to be one expression.")
    answer = answer.translate(_FULL_WIDTH)
    for pattern, plain in _SPELLINGS.items():
        answer = re.sub(pattern, plain, answer)
    sides = [side.strip() for side in answer.strip().removesuffix(".").split("=")]
    if len(sides) == 2 and str(target) in sides:
        sides.remove(str(target))
    if len(sides) > 1:
        raise InvalidAnswerError(f"Give one expression, with nothing else but = {target}.")
    return _postfix(re.findall(r"[0-9]+|\S", sides[0]))


def _postfix(symbols: list[str]) -> list[int | str]:
    """The shunting-yard algorithm, which needs no recursion however deep the brackets go."""
    output: list[int | str] = []
    stack: list[str] = []
    wants_number = True
    for symbol in ["(", *symbols, ")"]:
        if output and not stack:
            raise InvalidAnswerError("The brackets do not match.")
        if wants_number and symbol.isascii() and symbol.isdigit():
            output.append(int(symbol))
            wants_number = False
        elif wants_number and symbol in "(-":
            stack.append("(" if symbol == "(" else NEGATE)
        elif not wants_number and (symbol in OPERATIONS or symbol == ")"):
            while _PRECEDENCE[stack[-1]] >= _PRECEDENCE.get(symbol, 1):
                output.append(stack.pop())
            if symbol == ")":
                stack.pop()
            else:
                stack.append(symbol)
                wants_number = True
        else:
            raise InvalidAnswerError("This is not an expression of numbers, + - * / and brackets.")
    if stack:
        raise InvalidAnswerError("The brackets do not match.")
    return output


def _check_numbers(used: list[int], given: Sequence[int]) -> None:
    have = Counter(given)
    for number in Counter(used) - have:
        if number not in have:
            raise InvalidAnswerError(f"{number} is not one of the given numbers.")
        raise InvalidAnswerError(
            f"{number} is used {used.count(number)} times, which is too often."
        )
    for number in have - Counter(used):
        raise InvalidAnswerError(f"A {number} is left unused.")


def _evaluate(postfix: list[int | str]) -> Fraction:
    values: list[Fraction] = []
    for item in postfix:
        if isinstance(item, int):
            values.append(Fraction(item))
        elif item == NEGATE:
            values.append(-values.pop())
        else:
            right, left = values.pop(), values.pop()
            if item == "/" and right == 0:
                raise InvalidAnswerError("This divides by zero.")
            values.append(OPERATIONS[item](left, right))
    return values[0]
