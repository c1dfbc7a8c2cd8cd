"""The settings of the problems: their prompt, their reward and their evaluation."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ramet.config.fields import (
    ANY_TASK,
    CODE,
    FREE,
    PATH,
    Auto,
    Count,
    Length,
    Location,
    NonNegative,
    OneOrMore,
    Plain,
    Positive,
    Proportion,
    Section,
    Share,
    Whole,
    is_plain_word,
    path_as_text,
)
from ramet.config.judge import JUDGE
from ramet.config.limits import STEP_ROLLOUTS
from ramet.types import GREEDY

MAX_PUZZLE_NUMBERS = 6
DEFAULT_SECONDS = 60.0
NO_TIME_LIMIT = 1e6
RESERVED_NAMES = ("category", "family", "reward")
COMMAND = "command:"
"""Before the command line of an agent that is a program."""
USERS_AGENT = "file.py:name"
"""The name of any agent of the user's."""
MEAN = "mean"
"""In a mix, eval/mean/... are the means of the tasks' scores, with their weights."""
MERGED_KEYS = ("puzzles", "template_args")
"""A task of a mix adds its entries to these tables of [task], and replaces any other."""
RESERVED_TASK_NAMES = (MEAN, "loss", "plugin", "dead_groups")


def _alone(value: object) -> object:
    """A list of one location is that location."""
    if isinstance(value, list | tuple):
        return list(value) if len(value) > 1 else next(iter(value), "")
    return value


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

    name: Annotated[Location, CODE] = "auto"
    """countdown, gsm8k, math500, aime24, math, choice, code, cipher, shapes, custom (graded by
    task.reward alone), environment, ungraded, gym:NAME, or a Task class of your own as
    file.py:MyTask. auto: environment if there is one or an agent, countdown for no data or for nums
    and target, custom if there is a task.reward, and else ungraded for sft and distill."""
    train: Annotated[Location | list[Location], BeforeValidator(_alone), PATH] = "auto"
    """Training problems: one or more JSON Lines, JSON, CSV, TSV, xlsx or parquet files, folders,
    or Hub data sets as NAME, NAME:SUBSET or NAME:SUBSET:SPLIT. auto: the task's own."""
    eval: Annotated[Location, PATH] = "auto"
    """Evaluation problems, in the same forms. auto: the test split that comes with the training
    problems, or else a held-out part of them."""
    columns: dict[str, str] = {}
    """Columns that are not found by their usual names, such as question = "Frage"."""
    hidden: Annotated[list[str], OneOrMore] = []
    """Columns such as `context` or `image` that the model is not meant to see."""
    fetch_urls: Annotated[bool, ANY_TASK] = False
    """Whether to download the pictures that rows name by an http or https URL."""
    encoding: str = "auto"
    """The encoding of text files, such as cp1252. auto: UTF-8, UTF-16 or UTF-32."""
    strict: bool = True
    """Refuses data that would lose content or has been damaged. If false, it is read as it is."""
    skip_bad_rows: Annotated[bool, ANY_TASK] = False
    """Leaves out the rows that cannot be used, and counts them, in place of refusing the file."""
    split: Literal["seeded", "file_order"] = "seeded"
    """How problems are held out: by task.seed, or in file order, as published work does:
    TinyZero's split of Countdown, the first 450 of MATH-500 or the first 24 of AIME24."""
    holdout: Whole | Auto = "auto"
    """How many problems a seeded split holds out. auto: a fifth, and 1,024 at most."""
    limit: Whole = 0
    """The most problems to train on: a seeded choice, if there are more. 0 is all."""
    seed: Annotated[Whole, ANY_TASK] = 0
    """Seeds generated problems and splits, so that runs with different seeds share them."""
    reward: Annotated[list[str], OneOrMore, CODE] = []
    """One or more functions, or classes with `__call__`, as file.py:score or module:score. They
    replace the task's grader. They may be async, and may be written for verl or TRL. A Hub name or
    a folder is a reward model, and `judge` is the model in [judge]."""
    environment: Annotated[str, CODE] = ""
    """What answers each reply, for episodes of several turns: a ramet.Environment or a class
    written for TRL, as file.py:Name; textarena:GAME; openenv:URL; guess; or digits. It replaces the
    task's grader."""
    tools: Annotated[list[str], OneOrMore, CODE, ANY_TASK] = []
    """Functions that the model may call, as file.py:name, or calculator or python."""
    agent: Annotated[str, CODE] = "auto"
    """Your own agent, which calls the model through an OpenAI-compatible endpoint: a function
    (problem, endpoint) as file.py:name, or command:PROGRAM ARGUMENTS. Or one of ramet's:
    single_turn, tools or environment. auto: the last of those that the task has settings for."""
    completions: Literal["auto", "text", "messages"] = "auto"
    """What a function written for TRL is given. auto: what its annotation of `completions` says or
    else, as in TRL, messages for prompts that are messages."""
    correct: Location = "auto"
    """The reward that makes a response correct when it is above task.threshold. auto: `correct` if
    the grader returns it, a reward that is named exactly `accuracy` or the like, or a lone reward
    that is only ever 0 or 1. Without any of those, a run has no pass@k."""
    workers: Annotated[Whole, FREE, ANY_TASK] = 64
    """How many responses task.reward grades at a time, each in a process. 0 grades in the training
    process, one by one. Python objects and reward models are always in the
    training process, where this is the number of async calls at a time. It is also the number of
    episodes at a time of an environment or an agent from a file, or of a command."""
    timeout: Annotated[Positive | Auto, ANY_TASK] = "auto"
    """Seconds that grading one response, one call of an environment or its tools, or an agent
    between two calls may take; it has then failed.
    auto: 60 for your code, none for a plain reward in the training process, and
    5 of processor time for symbolic mathematics and gym:NAME. For the task code, it is what the
    model's code may use (auto: 10), and a response that runs out is wrong."""
    max_failures: Annotated[Proportion, FREE] = 0.5
    """The run stops when, for more than this share of a step or of an evaluation, grading raises,
    runs out of time or gives no reward at all. With 0, three quarters may have no reward. With 1,
    not even a tool that never works stops it."""
    weights: dict[str, float] = {}
    """Weights of the named rewards. One that is not listed keeps the task's weight, or 1.
    A weight for `length` adds that reward to a built-in grader."""
    threshold: float | Auto = "auto"
    """A response is correct when the deciding reward is above this. Given for a lone reward, it
    makes that one decide. auto: 0.5 if task.correct names the reward; any other must reach 1."""
    prompt: str = "auto"
    """The question put to the model, with {column} for a row's values. auto: the task's wording."""
    system: Annotated[str, ANY_TASK] = ""
    """A system prompt, for rows that have no `system` column."""
    reply_prefix: str = "auto"
    """Text that every reply is made to start with. auto: the task's own, such as <think>."""
    frame: Annotated[Literal["auto", "chat", "plain", "raw"], ANY_TASK] = "auto"
    """What surrounds the question: the model's chat template, a plain User/Assistant frame, or
    nothing. auto: chat for an instruction-tuned model, else plain."""
    template_args: Annotated[dict[str, Plain], ANY_TASK] = {}
    """Arguments for the chat template, such as enable_thinking = false."""
    style: Annotated[Literal["think", "direct"], ANY_TASK] = "think"
    """Countdown only: reason in <think> tags before the answer, or answer directly."""
    options: dict[str, Plain] = {}
    """Arguments for code, cipher, a reasoning-gym generator, an environment or your Task class."""
    puzzles: Annotated[PuzzlesConfig, ANY_TASK] = PuzzlesConfig()

    def has_episodes(self) -> bool:
        return self.agent_name() != "single_turn"

    def is_judged(self) -> bool:
        return JUDGE in self.reward

    def opener(self) -> str:
        """The environment or the user's agent, which writes the prompts and may give the reward."""
        return self.agent if self.agent_name() == USERS_AGENT else self.environment

    def agent_name(self) -> str:
        if ":" in self.agent:
            return USERS_AGENT
        if self.agent != "auto":
            return self.agent
        return "environment" if self.environment else "tools" if self.tools else "single_turn"

    def seconds(self) -> float:
        """The time limit of one call of the user's code."""
        return DEFAULT_SECONDS if self.timeout == "auto" else self.timeout

    def asked_seconds(self) -> float | None:
        """The time limit, if the user has set one."""
        return None if self.timeout in ("auto", NO_TIME_LIMIT) else self.seconds()


class MixedTaskConfig(TaskConfig):
    """One of several tasks in a run. It takes the keys of [task], which holds their defaults."""

    weight: NonNegative = 1.0
    """The task's share of the prompts is its weight over the sum of the weights, however many
    problems it has. With 0 it is only evaluated."""
    data_source: Annotated[list[str], OneOrMore] = []
    """The task takes only the rows with one of these in their column `data_source`. None named: all
    the rows of a file of its own, and of a file that tasks share those with its NAME or `name`."""


def check_set_name(name: str, what: str, advice: str = "") -> None:
    """A set's metrics are eval/NAME/..., so its name must not be that of another metric."""
    if not is_plain_word(name) or name in RESERVED_NAMES:
        raise ValueError(f"{name!r} cannot name {what}. Give another plain word{advice}.")


ANY_TASK_KEYS = {
    key for key, field in TaskConfig.model_fields.items() if ANY_TASK in field.metadata
}


def as_sets(value: object) -> object:
    """A list may stand for the table: `["math500", "hard=hard.jsonl"]`."""
    items = [value] if isinstance(value, str) else value
    if isinstance(items, list | tuple) and all(isinstance(item, str) for item in items):
        parts = [part.partition("=") for item in items for part in item.split(",")]
        return {name.strip(): location or "auto" for name, _, location in parts}
    return value


class EvalConfig(Section):
    """Evaluation on problems that training never sees."""

    every: Annotated[Whole, FREE] = 10
    """Evaluate every so many steps, and before the first and after the last; 0 is never."""
    problems: Count = 256
    """The most problems to evaluate on in each set: a seeded choice, if there are more."""
    sets: Annotated[dict[str, Location], BeforeValidator(as_sets), PATH] = {}
    """Further evaluation sets, each reported apart, as NAME = LOCATION. A task's name brings that
    task's prompt and grader, and with the location auto its public data: math500 = "auto"."""
    samples: Annotated[Count, Field(le=STEP_ROLLOUTS)] = 8
    """Responses a problem."""
    k: Annotated[list[Count], OneOrMore, Field(min_length=1)] | Auto = "auto"
    """The k of each @k metric. auto: the powers of two below eval.samples, and eval.samples."""
    subsets: Literal["all", "first"] = "all"
    """Whether an @k metric is the mean over all subsets of k samples, or is of the first k alone,
    which has the same expectation and more noise."""
    temperature: NonNegative = 1.0
    """The sampling temperature; 0 is greedy. Give several in eval.temperatures."""
    temperatures: Annotated[list[NonNegative], OneOrMore, FREE] = []
    """Further temperatures, for `ramet eval` and for a run's first and last evaluation."""
    greedy: Annotated[bool, FREE] = True
    """Whether those evaluations also take one greedy response to each problem, for eval/greedy."""
    top_p: Share = 1.0
    """As rollout.top_p."""
    max_tokens: Length | Auto = "auto"
    """The longest response, in tokens. auto: rollout.max_tokens."""
    families: Annotated[list[str], OneOrMore] = []
    """Prompt families to evaluate the task's own problems in too, each reported apart, or all."""
    signature: Annotated[Location, CODE] = "auto"
    """What clusters@k tells responses apart by: a function (response, problem) of your own, as
    file.py:name. auto: the task's, which is mostly the first words of the reasoning."""
    responses: Annotated[str, BeforeValidator(path_as_text), PATH] = ""
    """For `ramet eval`: a file of saved responses to evaluate, in place of a model."""

    def further_temperatures(self) -> list[float]:
        return sorted({*self.temperatures, *([GREEDY] if self.greedy else [])})

    def ks(self, samples: int | None = None) -> list[int]:
        samples = samples or self.samples
        if self.k == "auto":
            return sorted({samples, *(2**i for i in range(samples.bit_length()))})
        return sorted(set(self.k))

    @model_validator(mode="after")
    def _sets_are_named(self) -> Self:
        for name in self.sets:
            check_set_name(
                name, "an evaluation set", ", and for a file write --eval.sets.NAME FILE"
            )
        return self

    @model_validator(mode="after")
    def _k_fits(self) -> Self:
        if max(self.ks()) > self.samples and not self.responses:
            raise ValueError(
                f"eval.k asks for {max(self.ks())} of only {self.samples} samples. "
                "Raise eval.samples or lower eval.k."
            )
        return self
