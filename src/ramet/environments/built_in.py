"""A guessing game, the test bed's episode, a calculator and Python, which need no download."""

import ast
import operator
import random
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from ramet.environments.base import Environment, Step
from ramet.sandbox.program import LIMITS_PASSED
from ramet.sandbox.run import run_python
from ramet.tasks.cipher import LETTERS, SECRET, make_code
from ramet.tasks.parsing import after_thinking

MAX_CHARACTERS = 1000
MAX_BITS = 4096
MAX_PRINTED = 20_000
_OPERATIONS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


class Guess(Environment):
    """Guess a number, and be told after each guess whether it is higher or lower.

    The number is the row's `secret`, or else random. The demonstrations are random guesses, so a
    warm start teaches the form of the game and not how to use the hints.
    """

    def __init__(self, highest: int = 16) -> None:
        self._highest = highest

    def reset(self, problem: dict[str, Any], seed: int) -> str:
        self._random = random.Random(seed)
        self._secret = int(problem.get("secret") or self._random.randint(1, self._highest))
        return f"Guess my number from 1 to {self._highest}. Reply with one number.\n"

    def step(self, reply: str) -> Step:
        numbers = re.findall(r"[0-9]+", after_thinking(reply))
        if len(numbers) != 1 or len(numbers[0]) > 20:
            return Step("Give one number.", correct=False)
        if (guess := int(numbers[0])) == self._secret:
            return Step(reward=1.0, done=True, correct=True)
        return Step("Higher." if self._secret > guess else "Lower.", correct=False)

    def demonstrate(self) -> str:
        return str(self._random.randint(1, self._highest))


class Digits(Environment):
    """Write a word of the task cipher's secret letters in their code, one digit in each turn.

    A right digit earns a sixth, which is paid at once or, if `delayed`, after the last turn.
    """

    def __init__(self, delayed: bool = False) -> None:
        self._delayed, self._code = delayed, make_code()

    def reset(self, problem: dict[str, Any], seed: int) -> str:
        self._word = "".join(random.Random(seed).choices(SECRET, k=LETTERS))
        self._hits: list[bool] = []
        return f"{self._word}="

    def step(self, reply: str) -> Step:
        self._hits.append(reply == self._code[self._word[len(self._hits)]])
        done = len(self._hits) == LETTERS
        paid = done * sum(self._hits) if self._delayed else self._hits[-1]
        return Step(reward=paid / LETTERS, done=done, correct=done and all(self._hits))


def calculator(expression: str) -> str:
    """Calculates an arithmetic expression.

    Args:
        expression: Numbers, brackets and + - * / // % **, such as (3 + 4) * 2.
    """
    if len(expression := str(expression).strip()) > MAX_CHARACTERS:
        raise ValueError(f"the expression has more than {MAX_CHARACTERS} characters")
    value = _value(ast.parse(expression.replace("^", "**"), mode="eval").body)
    return str(value) if value.denominator == 1 else f"{float(value):.12g}"


def python(code: str) -> str:
    """Runs a Python program and returns what it prints. Nothing is kept between calls.

    Args:
        code: The program. It can import the standard library, numpy, scipy and sympy.
    """
    result = run_python(str(code))
    printed = result.stdout[:MAX_PRINTED].rstrip()
    if result.status == "ok":
        return printed or "The program printed nothing. Use print() to see a value."
    fault = LIMITS_PASSED.get(result.status) or result.stderr[-MAX_PRINTED:].strip()
    return "\n".join(filter(None, [printed, fault or "The program failed."]))


ENVIRONMENTS = {"guess": Guess, "digits": Digits}
TOOLS = {"calculator": calculator, "python": python}


def _value(node: ast.expr) -> Fraction:
    """The syntax tree is only read. Nothing in it is run."""
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        return Fraction(str(node.value))
    if isinstance(node, ast.UnaryOp) and type(node.op) in _OPERATIONS:
        return Fraction(_OPERATIONS[type(node.op)](_value(node.operand)))
    if not (isinstance(node, ast.BinOp) and type(node.op) in _OPERATIONS):
        raise ValueError("only numbers, brackets and + - * / // % ** are allowed")
    left, right = _value(node.left), _value(node.right)
    bits = max(left.numerator.bit_length(), left.denominator.bit_length())
    if bits * (abs(right) if isinstance(node.op, ast.Pow) else 1) > MAX_BITS:
        raise ValueError("the result is too large")
    if not right and isinstance(node.op, ast.Div | ast.FloorDiv | ast.Mod):
        raise ZeroDivisionError("division by zero")
    return Fraction(_OPERATIONS[type(node.op)](left, right))
