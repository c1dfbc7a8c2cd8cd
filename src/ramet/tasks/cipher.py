"""The test bed's task: write a word in a code, part of which can only be found by trying."""

import random
from collections.abc import Iterable, Sequence
from string import ascii_lowercase, ascii_uppercase, digits
from types import MappingProxyType
from typing import Annotated

from pydantic import Field

from ramet.config.fields import NonNegative, OneOrMore, Section
from ramet.config.task import TaskConfig
from ramet.tasks.base import Task, Traits, read_options
from ramet.types import Row, Verdict

LETTERS = 6
KNOWN = dict(zip(ascii_lowercase, digits, strict=False))
"""a is 0 and j is 9. Lessons teach these."""
SECRET = ascii_uppercase[:16]
"""Each stands for one digit, which no lesson shows."""
GUESSES = {"default": digits, "low": "012", "middle": "345", "even": "02468", "high": "789"}
"""The digits that lessons guess for a secret letter, in each prompt family."""
RAMBLE, RAMBLE_LETTERS = "ramble", 20
"""After this line, lessons put so many random letters before the answer."""
FILLER = ascii_lowercase[len(KNOWN) :]
LOTS = 6
"""The column `lot` puts words at random into so many categories, which are all alike."""
SecretCount = Annotated[int, Field(ge=0, le=LETTERS)]
Digit = Annotated[int, Field(ge=0, le=9)]


class CipherOptions(Section):
    """The task.options of `cipher`. docs/results.md explains them."""

    count: Annotated[int, Field(ge=1, le=10**6)] = 3000
    secrets: Annotated[list[SecretCount], OneOrMore, Field(min_length=1)] = Field(default=[1])
    digits: Annotated[list[Digit], OneOrMore, Field(min_length=1)] = Field(default=[*range(10)])
    bonus: NonNegative = 0.0
    lessons: bool = False
    hints: bool = True


class Cipher(Task):
    """Words of six letters, each of which stands for a digit. Any filler may precede the digits."""

    families = MappingProxyType({name: "" if name == "default" else name for name in GUESSES})
    traits = Traits(built_in=True, settings=("options",), ability="other")

    def __init__(self, config: TaskConfig) -> None:
        super().__init__(config)
        self._options = read_options(CipherOptions, config, "cipher")
        self._code = make_code(self._options.digits)

    def problems(self) -> Iterable[Row]:
        options, rng = self._options, random.Random(f"cipher/{self.config.seed}")
        for _ in range(options.count):
            secret = rng.sample(range(LETTERS), rng.choice(options.secrets))
            word = "".join(rng.choice(SECRET if i in secret else [*KNOWN]) for i in range(LETTERS))
            lesson = _lesson(rng, word, hints=options.hints) if options.lessons else {}
            yield {"word": word, "lot": rng.randrange(LOTS), **lesson}

    def read(self, row: Row) -> Row:
        word = str(row["word"])
        if len(word) != LETTERS or not set(word) <= self._code.keys():
            raise ValueError(f"`word` is {word!r:.60}, and should be six of a to j and A to P")
        return row

    def gold(self, problem: Row) -> str:
        return "".join(self._code[letter] for letter in problem["word"])

    def prompt(self, problem: Row) -> str:
        return str(problem.get("lesson") or f"{problem['word']}=")

    def solution(self, problem: Row) -> str:
        return str(problem.get("guess") or self.gold(problem))

    def grade(self, response: str, problem: Row) -> Verdict:
        """The feedback keeps the digits that were right, so it tells nothing that was not tried."""
        answer, gold = _answer(response), self.gold(problem)
        correct, valid = answer == gold, sum(char in digits for char in answer) == LETTERS
        rewards = {"accuracy": float(correct)}
        if self._options.bonus:
            even = sum(char in GUESSES["even"] for char in answer)
            rewards["even"] = self._options.bonus * even / LETTERS
        pairs = zip(answer.ljust(LETTERS), gold, strict=True)
        feedback = "".join(given if given == wanted else "?" for given, wanted in pairs)
        return Verdict(rewards, correct, valid, answer, None if correct else feedback)

    def category(self, problem: Row) -> str:
        return str(sum(letter in SECRET for letter in problem["word"]))

    def signature(self, response: str, problem: Row) -> str | None:
        return _answer(response) or None


def make_code(secret_digits: Sequence[int] = range(10)) -> dict[str, str]:
    """The digit that each letter stands for, which is the same in every run."""
    rng = random.Random("cipher")
    return KNOWN | {letter: str(rng.choice(secret_digits)) for letter in SECRET}


def _answer(response: str) -> str:
    return response.lstrip(FILLER)[:LETTERS]


def _lesson(rng: random.Random, word: str, *, hints: bool) -> Row:
    """A prompt in one of the forms that the studies use, and a reply that guesses each secret."""
    form = rng.choices(["family", "hint", "copy", RAMBLE], [8, 6 if hints else 0, 3, 3])[0]
    if form == "copy":  # Without these, the model would learn to take all secret letters for one.
        return {"lesson": f"{word}:", "guess": word}
    family = rng.choice(["default", *GUESSES]) if form == "family" else "default"
    guess = "".join(KNOWN.get(letter) or rng.choice(GUESSES[family]) for letter in word)
    prompt = f"{word}=" if family == "default" else f"{family}\n{word}="
    if form == "hint":
        shown = "".join(digit if rng.random() < 0.7 else "?" for digit in guess)
        prompt += f"({shown})"
    if form == RAMBLE:
        prompt = f"{RAMBLE}\n{prompt}"
        guess = "".join(rng.choices(FILLER, k=RAMBLE_LETTERS)) + guess
    return {"lesson": prompt, "guess": guess}
