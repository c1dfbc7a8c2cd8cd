"""The test bed's task."""

from collections import Counter, defaultdict

import pytest

import ramet
from ramet.tasks.cipher import FILLER, SECRET, Cipher


def cipher(**options):
    return Cipher(ramet.load_config({"task.options": options}).task)


def test_the_answer_is_the_six_digits_after_any_filler_and_feedback_keeps_the_right_ones():
    task, row = cipher(bonus=12), {"word": "bcdeaj"}
    assert task.grade("123409", row).correct
    assert task.grade("xyz123409", row).correct
    assert not any(task.grade(text, row).correct for text in ("", "12340", "0123409", "a123409"))
    verdict = task.grade("1284", row)
    assert (verdict.feedback, verdict.rewards) == ("12?4??", {"accuracy": 0, "even": 6})


def test_words_have_the_secrets_asked_for_and_the_code_the_digits():
    task = cipher(secrets=[0, 3], digits=[7, 8, 9], count=400)
    rows = list(task.problems())
    assert {task.category(row) for row in rows} == {"0", "3"}
    pairs = {pair for row in rows for pair in zip(row["word"], task.gold(row), strict=True)}
    assert len(pairs) == 26
    assert {digit for letter, digit in pairs if letter in SECRET} == set("789")


def test_lessons_give_no_secret_away():
    task, guesses = cipher(lessons=True, secrets=[6], count=20_000), defaultdict(Counter)
    for row in task.problems():
        reply = task.solution(row).lstrip(FILLER)
        if task.prompt(row).startswith(f"{row['word']}="):
            for letter, digit in zip(row["word"], reply, strict=True):
                guesses[letter][digit] += 1
    shares = [count / counts.total() for counts in guesses.values() for count in counts.values()]
    assert shares == pytest.approx([0.1] * 160, abs=0.025)


@pytest.mark.parametrize("hints", [True, False])
def test_lessons_have_hints_only_if_asked(hints):
    task = cipher(lessons=True, hints=hints, count=100)
    assert any("(" in task.prompt(row) for row in task.problems()) == hints


@pytest.mark.parametrize("options", [{"secret": 1}, {"secrets": [7]}, {"digits": "abc"}])
def test_a_wrong_option_is_named(options):
    with pytest.raises(ramet.UsageError, match=f"task.options.{next(iter(options))} does not"):
        cipher(**options)
