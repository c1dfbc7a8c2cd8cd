"""Multiple choice, with any number of options up to 26."""

import re
from collections.abc import Mapping
from itertools import takewhile
from string import ascii_uppercase
from types import MappingProxyType
from typing import Any

from ramet.records import Row, Verdict
from ramet.tasks.asked import COLUMNS, AskedTask, verdict
from ramet.tasks.cells import answer_text, as_structure, question_text
from ramet.tasks.task import Traits
from ramet.tasks.thinking import after_thinking, last_tagged

MAX_ANSWER = 2000
_LISTED = re.compile(r"^[ \t]*\(?([A-Z])[:.)][ \t]*(.*)$", re.MULTILINE)
_DECORATION = re.compile(r"\\(?:boxed|text\w*|math\w+)|[*_`$\"'{}]")
_LETTER = re.compile(
    r"(?:(?:the\s+)?(?:correct\s+|final\s+)?(?:answer|option|choice)(?:\s+is\b|\b)\s*:?\s*)*"
    r"[(\[]?\s*([a-z])(?:\s*[)\]]?\.?|(?:\s*[)\]:.]|\s+[-(\u2013\u2014])\s*(.+))",
    re.IGNORECASE | re.DOTALL,
)
_ANOTHER_LETTER = re.compile(
    r"(?:^|\b(?:or|and|maybe|perhaps)\s+|[,;/]\s*)\(?[A-Z]\)?(?:[.:,;/]|\s+(?:or|and)\b|\s*$)"
    r"|\s\(?[A-Z][:)]\s|\n\s*[A-Z]\."
)


def _is_multiple_choice(row: Row) -> bool:
    """SciKnowEval on the Hub also has open questions, which have no `answerKey`."""
    return not ("answerKey" in row and "type" in row) or str(row["type"]).startswith("mcq")


class Choice(AskedTask):
    instruction = (
        "Reason inside <reasoning> </reasoning> tags, then give the letter of one option inside "
        "<answer> </answer> tags."
    )
    stop = "</answer>"
    families = MappingProxyType(
        {
            "default": "",
            "eliminate": "Rule out the options that cannot be right, then choose among the rest.",
            "recall_first": "State the facts that bear on the question, then weigh the options.",
            "verify": "Pick an option, then test it against the question before you give it.",
        }
    )
    traits = Traits(
        built_in=True,
        columns=(*COLUMNS, "choices", "domain"),
        hub="hicai-zju/SciKnowEval:v2",
        belongs=_is_multiple_choice,
        folder_is_category=True,
        thinking=("think", "reasoning"),
        data_source="choice",
        ability="science",
    )

    def read(self, row: Row) -> Row:
        """Options that are given apart are added to the question, so that it is whole."""
        given = _given_options(row)
        if given and "question" in row and not _listed_options(row):
            listed = "\n".join(f"{letter}: {text}" for letter, text in given.items())
            row = {**row, "question": f"{question_text(row)}\n\n{listed}"}
        return super().read(row)

    def check_answer(self, row: Row) -> None:
        _gold_letter(row)

    def grade(self, response: str, problem: Row) -> Verdict:
        answer = last_tagged(after_thinking(response, self.traits.thinking), "answer")
        letter = None if answer is None else chosen_letter(answer, _options(problem))
        return verdict(
            letter or answer,
            valid=letter is not None,
            correct=letter is not None and letter == _gold_letter(problem),
            wanted="the letter of one option inside <answer> </answer> tags",
        )

    def gold(self, problem: Row) -> Any:
        try:
            return _gold_letter(problem)
        except (KeyError, ValueError):
            return problem.get("answer")

    def solution(self, problem: Row) -> str | None:
        letter, work = self.gold(problem), str(problem.get("solution") or "").strip()
        if "<answer>" in work:
            return work
        reasoning = work or f"The right option is {letter}."
        return letter and f"<reasoning>{reasoning}</reasoning>\n<answer>{letter}</answer>"

    def category(self, problem: Row) -> str | None:
        return str(problem["domain"]) if problem.get("domain") else None


def chosen_letter(answer: str, options: Mapping[str, str]) -> str | None:
    """The one option that `answer` names by its letter, which its own text may follow."""
    match = _LETTER.fullmatch(_DECORATION.sub("", answer[: MAX_ANSWER + 1]).strip())
    if match is None or len(answer) > MAX_ANSWER:
        return None
    letter, rest = match[1].upper(), match[2]
    if options and letter not in options:
        return None
    if rest is None or _plain(rest) == _plain(options.get(letter, "")):
        return letter
    names_another = _plain(rest) in map(_plain, options.values()) or _ANOTHER_LETTER.search(rest)
    return None if names_another else letter


def _plain(text: str) -> str:
    return " ".join(_DECORATION.sub("", text).split()).casefold().strip(".() ")


def _options(row: Row) -> dict[str, str]:
    return _given_options(row) or _listed_options(row)


def _given_options(row: Row) -> dict[str, str]:
    """From `choices` (a list, a dict by letter, or `text` and `label`), or columns A, B..."""
    given = as_structure(row.get("choices"))
    if isinstance(given, Mapping):
        given = given["text"] if "text" in given else [v for v in given.values() if v is not None]
    if given is None or given == "":
        by_letter = {str(key).strip().upper(): value for key, value in row.items()}
        letters = takewhile(lambda letter: by_letter.get(letter) not in (None, ""), ascii_uppercase)
        given = [by_letter[letter] for letter in letters]
        return dict(zip(ascii_uppercase, map(str, given), strict=False)) if len(given) > 1 else {}
    if not isinstance(given, list) or not 2 <= len(given) <= len(ascii_uppercase):
        raise ValueError(f"`choices` is {row['choices']!r:.60}, and should list 2 to 26 options")
    return {
        letter: re.sub(rf"^\(?{letter}[:.)]\s+", "", str(text).strip())
        for letter, text in zip(ascii_uppercase, given, strict=False)
    }


def _listed_options(row: Row) -> dict[str, str]:
    """The last run of lines in the question that start A, B, and so on."""
    options: dict[str, str] = {}
    for letter, text in _LISTED.findall(str(row.get("question", ""))):
        if letter == "A":
            options = {}
        if letter == ascii_uppercase[len(options) % 26]:
            options[letter] = text
    return options if len(options) > 1 else {}


def _gold_letter(row: Row) -> str:
    """The answer may be a letter, an option's text, or its number counted from 0."""
    text, options = answer_text(row), _options(row)
    letters = list(options)
    readings = {chosen_letter(last_tagged(text, "answer") or text, options)} - {None}
    if not readings and text.isdecimal() and len(text) < 3:
        labels = as_structure(row.get("choices"))
        labels = labels.get("label") if isinstance(labels, Mapping) else None
        place = labels.index(text) if labels and text in labels else int(text)
        readings = set(letters[place : place + 1])
        if readings and (labels or isinstance(row["answer"], int | float)):
            return letters[place]
    if not readings or text.isdecimal():
        readings |= {letter for letter in letters if _plain(options[letter]) == _plain(text)}
    if len(readings) != 1:
        fault = "could mean two options" if readings else "names no option"
        raise ValueError(
            f"`answer` is {text!r:.60}, which {fault}. Give the letter"
            + (f", from A to {letters[-1]}" if letters else "")
        )
    return str(readings.pop())
