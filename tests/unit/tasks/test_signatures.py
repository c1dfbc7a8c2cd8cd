"""What makes two responses, or two Countdown solutions, the same."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ramet.tasks.base import text_signature
from ramet.tasks.countdown.expression import InvalidAnswerError, canonical, value_of


@pytest.mark.parametrize(
    ("response", "signature"),
    [
        ("<think>Try 12+3.5, then (7)!</think><answer>1+2</answer>", "try # + # then ( # )"),
        ("Try 1,000 + 4. Then\n(9)</think>\n<answer>3</answer> Done", "try # + # then ( # )"),
        ("So 3 apples.\n#### 3", "so # apples"),
        ("#### Step 1\nSo \\boxed{1}, no: \\boxed{2}.", "step # so boxed { # } no"),
        ("<reasoning>It is B.</reasoning><answer>\\boxed{B}</answer>", "it is b"),
        ("先算 3，Потом ЕЩЁ हिन्दी", "先算 # потом ещё हिन्दी"),  # noqa: RUF001
        ("word " * 63 + "last beyond", "word " * 63 + "last"),
        ("<think> ... </think><answer>1+2</answer>", None),
        ("", None),
    ],
)
def test_the_text_signature(response, signature):
    assert text_signature(response) == signature


def test_spellings_of_one_solution_are_one_and_other_solutions_are_not():
    solutions = [
        ["1+2+3", "3+(2+1)", "((2+3))+1 = 6", "1+2--3"],
        ["1*2*3", "3x(2x1)", "-1*2*-3"],
        ["2*3/1", "3/1*2", "2/(1/3)"],
        ["9-(4-1)", "1+9-4", "-4+1+9"],
        ["9-4-1", "9-(1+4)"],
        ["4-9-1"],
        ["(5-2)*(4-2)", "(2-4)*(2-5)"],
        ["(5-2)*(2-4)"],
        ["2+3*4"],
        ["(2+3)*4"],
    ]
    forms = [{canonical(answer, 6) for answer in same} for same in solutions]
    assert [len(same) for same in forms] == [1] * len(solutions)
    assert len(set().union(*forms)) == len(solutions)
    assert canonical("1+", 6) is None


@given(
    st.recursive(
        st.integers(1, 9).map(str),
        lambda inner: st.tuples(inner, st.sampled_from(["+", "-", "*", "/", "*-"]), inner).map(
            lambda parts: f"({''.join(parts)})"
        ),
        max_leaves=6,
    )
)
def test_the_canonical_form_has_the_same_value(answer):
    numbers = [int(character) for character in answer if character.isdigit()]
    try:
        value = value_of(answer, numbers, 0)
    except InvalidAnswerError:
        return
    assert value_of(canonical(answer, 0), numbers, 0) == value
