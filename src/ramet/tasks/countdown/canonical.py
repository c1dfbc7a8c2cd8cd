"""One spelling for all the ways to write the same Countdown solution."""

from dataclasses import dataclass

from ramet.tasks.countdown.expression import NEGATE, InvalidAnswerError, parse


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
    return "-" * stack[0].negative + stack[0].text


def _sum(left: _Node, right: _Node, inverted: bool) -> _Node:
    parts = [*_parts(left, "+", left.negative), *_parts(right, "+", right.negative != inverted)]
    # Of a sum and its negation, one stands for both, so that (a-b)*(c-d) is (b-a)*(d-c).
    own, negated = sorted(parts), sorted((not minus, text) for minus, text in parts)
    return _joined(negated < own, "+-", min(own, negated))


def _product(left: _Node, right: _Node, inverted: bool) -> _Node:
    parts = sorted([*_parts(left, "*", False), *_parts(right, "*", inverted)])
    return _joined(left.negative != right.negative, "*/", parts)


def _parts(node: _Node, operator: str, inverted: bool) -> list[tuple[bool, str]]:
    parts = node.parts if node.operator == operator else [(False, node.text)]
    return [(own != inverted, text) for own, text in parts]


def _joined(negative: bool, signs: str, parts: list[tuple[bool, str]]) -> _Node:
    text = "".join(signs[inverted] + text for inverted, text in parts).removeprefix(signs[0])
    return _Node(negative, f"({text})", signs[0], tuple(parts))
