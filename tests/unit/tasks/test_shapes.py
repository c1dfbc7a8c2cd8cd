from collections import Counter

import numpy as np
import pytest
from scipy import ndimage

from ramet.config.task import TaskConfig
from ramet.tasks.shapes import COLOURS, Shapes

FILLED = {"circle": (0.74, 0.82), "square": (0.95, 1.0), "triangle": (0.45, 0.6)}
"""The share of its bounding box that each kind fills."""


def counted(image, colour, kind):
    labels, _ = ndimage.label((np.asarray(image) == COLOURS[colour]).all(-1))
    shares = [(labels[box] == n).mean() for n, box in enumerate(ndimage.find_objects(labels), 1)]
    return sum(FILLED[kind][0] <= share <= FILLED[kind][1] for share in shares)


def test_the_answers_are_balanced_and_are_what_the_pictures_show():
    rows = [*Shapes(TaskConfig(options={"count": 54})).problems()]
    assert set(Counter((row["level"], row["answer"]) for row in rows).values()) == {3}
    for row in rows:
        _, _, colour, kinds, *_ = row["question"].split()
        image = row["image"].open()
        assert counted(image, colour, kinds[:-1]) == row["answer"]
        others = {(c, k) for c in COLOURS for k in FILLED if counted(image, c, k)} - {
            (colour, kinds[:-1])
        }
        alike = {(c == colour) + (k == kinds[:-1]) for c, k in others}
        assert alike == {1: set(), 2: {0}, 3: {1}}[row["level"]]


def test_blank_pictures_show_nothing_and_have_the_same_questions():
    usual, blank = (
        Shapes(TaskConfig(options={"count": 6, "blank": b})).problems() for b in (False, True)
    )
    for row, other in zip(usual, blank, strict=True):
        assert row | {"image": None} == other | {"image": None}
        assert np.asarray(other["image"].open()).min() >= 254


@pytest.mark.parametrize(
    ("response", "correct"),
    [
        (" 3.", True),
        ("There are Three.", True),
        ("3 or 4", False),
        ("13", False),
        ("threes", False),
    ],
)
def test_a_response_must_name_one_number(response, correct):
    assert Shapes(TaskConfig()).grade(response, {"answer": 3}).correct == correct
