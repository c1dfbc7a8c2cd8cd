"""Multiple choice, with any number of options up to 26."""

import random
import re
from collections.abc import Mapping
from itertools import takewhile
from string import ascii_uppercase
from typing import Any

from ramet.pictures import IMAGE
from ramet.tasks.base import Traits
from ramet.tasks.cells import answer_text, as_structure, cell_text, question_text
from ramet.tasks.parsing import after_thinking, last_tagged
from ramet.tasks.qa import COLUMNS, QATask, verdict
from ramet.types import Row, Verdict

MAX_ANSWER = 2000
_LISTED = re.compile(r"^[ \t]*\(?([A-Z])[:.)][ \t]*(.*)$", re.MULTILINE)
_DECORATION = re.compile(r"\\(?:boxed|text\w*|math\w+|[()\[\]])|[*_`$\"'{}]")
_LETTER = re.compile(
    r"(?:(?:the )?(?:correct |final )?(?:answer|option|choice)(?: is\b|\b) ?:? ?){0,2}"
    r"[(\[]? ?([a-z])(?: ?[)\]]?\.?|"
    r"(?P<mark> ?[)\]:]|\.(?= )| [-(\u2013\u2014])? ?(?<!\w)(?P<rest>.+))",
    re.IGNORECASE,
)
_OPTION_NAME = re.compile(r"(?:(?:option|choice|answer)[ _]?)?([a-z])", re.IGNORECASE)
_DISTRACTOR = re.compile(r"(?i)(?:(?:incorrect|wrong)[ _]answer|distractor)[ _]?\d")
_LONE_LETTER = re.compile(r"(?<![\w.])(?:(?!I [a-z]{3})([A-Z])(?!\w)|([a-z])(?=[)\]]|\.?$))")


def _is_multiple_choice(row: Row) -> bool:
    """SciKnowEval on the Hub also has open questions, which have no `answerKey`."""
    return not ("answerKey" in row and "type" in row) or str(row["type"]).startswith("mcq")


class Choice(QATask):
    instruction = (
        "Reason inside <reasoning> </reasoning> tags, then give the letter of one option inside "
        "<answer> </answer> tags."
    )
    stop = "</answer>"
    families: Mapping[str, str] = {
        "default": "",
        "eliminate": "Rule out the options that cannot be right, then choose among the rest.",
        "recall_first": "State the facts that bear on the question, then weigh the options.",
        "verify": "Pick an option, then test it against the question before you give it.",
    }
    traits = Traits(
        built_in=True,
        columns=(*COLUMNS, "choices", "domain"),
        hub="hicai-zju/SciKnowEval:v2",
        belongs=_is_multiple_choice,
        folder_is_category=True,
        thinking=("reasoning",),
        grades_sources=("sciknoweval", "mmlu", "mmlu_pro", "gpqa"),
        ability="science",
    )

    def read(self, row: Row) -> Row:
        """Options that are given apart are added to the question, so that it is whole."""
        for name in ("correct", "label"):  # As in AQuA and AGIEval.
            if row.get("answer") in (None, "") and re.fullmatch("[A-Za-z]", str(row.get(name))):
                row = {**row, "answer": row[name]}
        row = _with_distractors(row)
        given = given_options(row)
        if given and "question" in row and not _listed_options(row):
            listed = "\n".join(f"{letter}: {text}" for letter, text in given.items())
            row = {**row, "question": f"{question_text(row)}\n\n{listed}"}
        return super().read(row)

    def read_gold(self, row: Row) -> str:
        return _gold_letter(row)

    def grade(self, response: str, problem: Row) -> Verdict:
        text = after_thinking(response, self.traits.thinking)
        answer = last_tagged(text, "answer")
        answer = self.asked_answer(text, problem) if answer is None else answer
        letter = None if answer is None else chosen_letter(answer, _options(problem))
        return verdict(
            letter or answer,
            valid=letter is not None,
            correct=letter is not None and letter == _gold_letter(problem),
            wanted="the letter of one option inside <answer> </answer> tags",
        )

    def solution(self, problem: Row) -> str | None:
        letter, work = self.gold(problem), cell_text(problem.get("solution"))
        if "<answer>" in work:
            return work
        reasoning = work or f"The right option is {letter}."
        reply = f"<reasoning>{reasoning}</reasoning>\n<answer>{letter}</answer>"
        return letter and self.as_asked(reply, problem)

    def category(self, problem: Row) -> str | None:
        return str(problem["domain"]) if problem.get("domain") else None


def chosen_letter(answer: str, options: Mapping[str, str]) -> str | None:
    """The one option that `answer` names by its letter.

    The option's own text may follow, or a remark that names no other option.
    """
    text = " ".join(_DECORATION.sub("", answer).split()) if len(answer) <= MAX_ANSWER else ""
    if (match := _LETTER.fullmatch(text)) is None:
        return None
    letter, rest = match[1].upper(), match["rest"]
    if options and letter not in options:
        return None
    if rest is None or (options and _plain(rest) == _plain(options[letter])):
        return letter
    named = {(upper or lower).upper() for upper, lower in _LONE_LETTER.findall(rest)}
    others = named.intersection(options or "ABCDEFGHJ") - {letter}
    is_remark = match["mark"] and not others and _plain(rest) not in map(_plain, options.values())
    return letter if is_remark else None


def _plain(text: str) -> str:
    return " ".join(_DECORATION.sub("", text).split()).casefold().strip(".() ")


def _options(row: Row) -> dict[str, str]:
    return given_options(row) or _listed_options(row)


def given_options(row: Row) -> dict[str, str]:
    """The options by letter, from columns A, B... or from `choices`: a list, a dict or a text."""
    given = as_structure(row.get("choices"))
    if given is None or given == "":
        given = _by_letter(row)
        if not given:
            return {}
    elif isinstance(given, str):
        given = _split_options(given)
    elif isinstance(given, Mapping):
        given = given["text"] if "text" in given else _by_letter(given)
    if not isinstance(given, list) or not 2 <= len(given) <= len(ascii_uppercase):
        raise ValueError(f"`choices` is {row['choices']!r:.60}, and should list 2 to 26 options")
    options = dict(zip(ascii_uppercase, (str(text).strip() for text in given), strict=False))
    # Labels are dropped only if every option has its own: `B. subtilis` has none.
    bare = {
        key: re.sub(rf"(?i)^\(?{key} ?(?:[:)]\s*|\.\s+)", "", text) for key, text in options.items()
    }
    return bare if all(bare[key] != options[key] for key in options) else options


def _split_options(text: str) -> list[str]:
    """The options in one text, such as `A) 5 B) 6`, `a ) 5 , b ) 6`, or one on each line."""
    for letters in (ascii_uppercase, ascii_uppercase.lower()):
        options, rest = [], f" {text}"
        for letter in letters:
            before, *after = re.split(rf"[\s,;]\(?{letter} ?(?:[:)]|\.\s)", rest, maxsplit=1)
            if not after:
                break
            options.append(before)
            rest = after[0]
        if len(options) > 1 and not options[0].strip():
            return [option.strip(" ,;\n") for option in [*options[1:], rest]]
    return [line for line in text.splitlines() if line.strip()]


def _with_distractors(row: Row) -> Row:
    """A right answer and wrong ones, as in GPQA and SciQ, as options in an order of their own."""
    wrong = [value for key, value in row.items() if _DISTRACTOR.fullmatch(key.strip()) and value]
    if not wrong or row.get("choices") or row.get("answer") in (None, ""):
        return row
    options = [" ".join(str(value).split()) for value in (row["answer"], *wrong)]
    if any(IMAGE in option for option in options):
        raise ValueError("options that are pictures cannot be shuffled. List them in `choices`")
    order = random.Random(str(row.get("question"))).sample(range(len(options)), len(options))
    shuffled = [options[i] for i in order]
    return {**row, "choices": shuffled, "answer": ascii_uppercase[order.index(0)]}


def _by_letter(cells: Row) -> list[Any]:
    """The values under A, B..., or under option_a, option_b..., in the letters' order."""
    matches = ((_OPTION_NAME.fullmatch(str(key).strip()), value) for key, value in cells.items())
    options = {name[1].upper(): cell for name, cell in matches if name and cell not in (None, "")}
    letters = "".join(takewhile(options.__contains__, ascii_uppercase))
    if len(letters) < 2:
        return []
    unused = ascii_uppercase.removeprefix(letters)
    if unused[1:2] in options:
        raise ValueError(f"the option {unused[0]} is empty, and the next is not")
    return [options[letter] for letter in letters]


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
    if len(text) == 1 and (letter := chosen_letter(text, options)):
        return letter
    readings = {letter for letter in letters if _plain(options[letter]) == _plain(text)}
    if text.isdecimal() and len(text) < 3:
        given = as_structure(row.get("choices"))
        labels = given.get("label") or [] if isinstance(given, Mapping) else []
        place = labels.index(text) if text in labels else int(text)
        # A number among options that are text is an index. Stored alike, it could be either.
        typed = isinstance(row["answer"], int | float) and not (
            isinstance(given, list) and not isinstance(given[0], str)
        )
        indexed = set(letters[place : place + 1])
        readings = indexed if indexed and (typed or text in labels) else readings | indexed
    elif not readings and (letter := chosen_letter(last_tagged(text, "answer") or text, options)):
        readings = {letter}
    if len(readings) != 1:
        fault = "could mean two options" if readings else "names no option"
        last = f", from A to {letters[-1]}" if letters else ""
        raise ValueError(f"`answer` is {text!r:.60}, which {fault}. Give the letter{last}")
    return readings.pop()
