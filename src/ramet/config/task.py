"""The settings of the problems, their prompt and their reward."""

from typing import Annotated, Literal

from pydantic import Field

from ramet.config.fields import (
    Auto,
    Count,
    Location,
    OneOrMore,
    Plain,
    Positive,
    Proportion,
    Section,
    Whole,
)

MAX_PUZZLE_NUMBERS = 6


class PuzzlesConfig(Section):
    """The Countdown generator, which supplies the problems when no file is given."""

    count: Count = 10_000
    """How many distinct puzzles to make, the held-out ones included."""
    numbers: Annotated[
        list[Annotated[int, Field(ge=2, le=MAX_PUZZLE_NUMBERS)]], OneOrMore, Field(min_length=1)
    ] = [3, 4]
    """How many numbers a puzzle may have."""
    max_number: Count = 99
    """Numbers go from 1 to this."""
    max_target: Count = 100
    """Targets go from 1 to this."""
    shape: Literal["any", "simple"] = "any"
    """How a target is made: by any expression, or by a simple one, `a op b` then only + or -."""


class TaskConfig(Section):
    """The problems, their prompt and their reward."""

    name: Location = "auto"
    """countdown, gsm8k, math500, aime24, math, choice, custom (graded by task.reward alone),
    gym:NAME, or a Task class of your own as file.py:MyTask. auto: what the rows show, which is
    countdown for puzzles or for no data, and custom if there is a task.reward."""
    train: Location = "auto"
    """Training problems: a JSON Lines, JSON, CSV, TSV or parquet file, a folder, or a Hub data set
    as NAME, NAME:SUBSET or NAME:SUBSET:SPLIT. auto: the task's own."""
    eval: Location = "auto"
    """Evaluation problems, in the same forms. auto: the test split that comes with the training
    problems, or else a held-out part of them."""
    columns: dict[str, str] = {}
    """Columns that are not found by their usual names, such as question = "Frage"."""
    split: Literal["seeded", "classic"] = "seeded"
    """How problems are held out: by task.seed, or in file order as in published work on MATH-500,
    AIME24 and Countdown."""
    holdout: Whole | Auto = "auto"
    """How many problems a seeded split holds out. auto: a fifth, and 1,024 at most."""
    limit: Whole = 0
    """The most problems to train on: a seeded choice, if there are more. 0 is all."""
    seed: Whole = 0
    """Seeds generated problems and splits, so that runs with different seeds share them."""
    reward: Annotated[list[str], OneOrMore] = []
    """One or more functions as file.py:score, which replace the task's grader. They may be async,
    and may be written for verl or TRL."""
    workers: Whole = 64
    """How many responses task.reward grades at a time, each in a process. 0 grades in the training
    process, one by one and with no time limit."""
    timeout: Positive | Auto = "auto"
    """Seconds that grading one response may take; it then scores as its group's worst. auto: 60
    for task.reward, and 5 of processor time for symbolic mathematics and gym:NAME."""
    max_failures: Proportion = 0.5
    """A response on which grading raises, or returns what is no reward, counts as missing. The run
    stops when that is more than this share of a step or of an evaluation."""
    weights: dict[str, float] = {}
    """Weights of the named rewards. One that is not listed keeps the task's weight, or 1.
    A weight for `length` adds that reward to a built-in grader."""
    threshold: float = 0.5
    """If your reward gives no `correct`, a response is correct if its first reward is higher."""
    prompt: str = "auto"
    """The question put to the model, with {column} for a row's values. auto: the task's wording."""
    system: str = ""
    """A system prompt, for rows that have no `system` column."""
    reply_prefix: str = "auto"
    """Text that every reply is made to start with. auto: the task's own, such as <think>."""
    frame: Literal["auto", "chat", "plain", "raw"] = "auto"
    """What surrounds the question: the model's chat template, a plain User/Assistant frame, or
    nothing. auto: chat for an instruction-tuned model, else plain."""
    template_args: dict[str, Plain] = {}
    """Arguments for the chat template, such as enable_thinking = false."""
    style: Literal["think", "direct"] = "think"
    """Countdown only: reason in <think> tags before the answer, or answer directly."""
    options: dict[str, Plain] = {}
    """Arguments for a reasoning-gym generator, or for a Task class of your own."""
    puzzles: PuzzlesConfig = PuzzlesConfig()
