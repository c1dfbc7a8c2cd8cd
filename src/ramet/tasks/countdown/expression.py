"""The one parser of Countdown answers, in exact fractions. A response is never run as code."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
    """An answer that is no valid expression. Its message never gives the solution away."""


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
    extra = [*Counter(used) - Counter(given)]
    if extra and extra[0] not in given:
        raise InvalidAnswerError(f"{extra[0]} is not one of the given numbers.")
    if extra:
        count = used.count(extra[0])
        raise InvalidAnswerError(f"{extra[0]} is used {count} times, which is too often.")
    if unused := [*Counter(given) - Counter(used)]:
        raise InvalidAnswerError(f"A {unused[0]} is left unused.")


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


@dataclass(frozen=True, slots=True)
class _Node:
    """A number, or a sum or product of parts. An inverted part is taken away, or divided by."""

    negative: bool
    text: str
    """Without the sign."""
    operator: str = ""
    parts: tuple[tuple[bool, str], ...] = ()
    """Whether each is inverted, and its text."""


def canonical(answer: str, target: int) -> str | None:
    """The same for expressions that differ only in order, brackets or where the signs stand."""
    try:
        postfix = parse(answer, target)
    except InvalidAnswerError:
        return None
    stack: list[_Node] = []
    for item in postfix:
        if isinstance(item, int):
            stack.append(_Node(False, str(item)))
        elif item == NEGATE:
            node = stack.pop()
            stack.append(_Node(not node.negative, node.text, node.operator, node.parts))
        else:
            right, left = stack.pop(), stack.pop()
            join = _sum if item in "+-" else _product
            stack.append(join(left, right, item in "-/"))
    return f"-{stack[0].text}" if stack[0].negative else stack[0].text


def _sum(left: _Node, right: _Node, inverted: bool) -> _Node:
    parts = [*_parts(left, "+", left.negative), *_parts(right, "+", right.negative != inverted)]
    # Of a sum and its negation, one stands for both, so that (a-b)*(c-d) is (b-a)*(d-c).
    negated = [(not minus, text) for minus, text in parts]
    chosen = min(sorted(parts), sorted(negated))
    return _joined(chosen != sorted(parts), "+-", chosen)


def _product(left: _Node, right: _Node, inverted: bool) -> _Node:
    parts = sorted([*_parts(left, "*", False), *_parts(right, "*", inverted)])
    return _joined(left.negative != right.negative, "*/", parts)


def _parts(node: _Node, operator: str, inverted: bool) -> list[tuple[bool, str]]:
    parts = node.parts if node.operator == operator else [(False, node.text)]
    return [(was_inverted != inverted, text) for was_inverted, text in parts]


def _joined(negative: bool, signs: str, parts: list[tuple[bool, str]]) -> _Node:
    text = "".join(signs[inverted] + text for inverted, text in parts).removeprefix(signs[0])
    return _Node(negative, f"({text})", signs[0], tuple(parts))
