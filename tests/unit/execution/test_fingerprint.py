"""What counts as a change to a function that was defined in a notebook."""

import pytest

from ramet.execution.fingerprint import fingerprint
from ramet.execution.objects import pack_objects, providing, unpack_objects

CELL = """
import argparse, functools, re, threading
OPTIONS = argparse.Namespace(shift=0.125)
WEIGHTS = {"digit": 1.0}
PATTERN = re.compile("[0-9]")
WORDS = {"yes", "no"}
LOCK, UNUSED = None, 1

@functools.cache
def helper(text):
    return len(text) or helper("x")

class Judge:
    scale = 2
    def __init__(self):
        self.bonus = 0.25
    @staticmethod
    def clean(text):
        return text.strip()
    def rate(self, text, floor=0.5):
        found = [WEIGHTS["digit"] + OPTIONS.shift for _ in PATTERN.findall(self.clean(text))]
        return self.scale * helper(text) + sum(found) + self.bonus + floor + (text in WORDS)

score = functools.partial(Judge().rate, floor=7)
"""


def defined(cell):
    scope = {"__name__": "__main__"}
    exec(cell, scope)
    return scope["score"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("1.0", "2.0"),
        ("0.125", "0.5"),
        ("[0-9]", "[0-8]"),
        ('"yes"', '"maybe"'),
        ("len(text)", "-len(text)"),
        ("scale = 2", "scale = 3"),
        ("0.25", "0.75"),
        ("strip", "lower"),
        ("floor=7", "floor=8"),
        ("+ floor", "- floor"),
    ],
)
def test_a_change_to_anything_that_it_reads_is_noticed(old, new):
    assert fingerprint(defined(CELL.replace(old, new))) != fingerprint(defined(CELL))


@pytest.mark.parametrize(
    ("old", "new"),
    [("class Judge", "# A comment.\n\n\nclass Judge"), ("None, 1", "threading.Lock(), 2")],
)
def test_comments_and_what_it_does_not_read_are_no_change(old, new):
    assert fingerprint(defined(CELL.replace(old, new))) == fingerprint(defined(CELL))


def test_a_copy_for_another_process_is_the_same():
    score = defined(CELL.replace("@functools.cache\n", ""))
    with providing({"<python>:score": score}):
        packed = pack_objects({"task.reward": ["<python>:score"]}, "a worker")
    [copy] = unpack_objects(packed).values()
    assert (copy("a 12"), fingerprint(copy)) == (score("a 12"), fingerprint(score))
