"""Every setting, with its type, default and explanation."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ramet.records import Sampling


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(value: object) -> object:
    return list(value) if isinstance(value, list | tuple) else [value]


def as_sets(value: object) -> object:
    """A list may stand for the table: `["math500", "hard=hard.jsonl"]`."""
    items = [value] if isinstance(value, str) else value
    if isinstance(items, list | tuple) and all(isinstance(item, str) for item in items):
        parts = [part.partition("=") for item in items for part in item.split(",")]
        return {name.strip(): location or "auto" for name, _, location in parts}
    return value


Auto = Literal["auto"]
Location = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(gt=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Plain = bool | int | float | str | list[Any] | dict[str, Any]
OneOrMore = BeforeValidator(_as_list)

MAX_PUZZLE_NUMBERS = 6


class Section(BaseModel):
    # The docstring under each setting is its text in `--help` and in docs/settings.md.
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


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


class RolloutConfig(Section):
    """Generation for training. A step is prompts x samples responses."""

    prompts: Count = 8
    """Prompts a step."""
    samples: Count = 8
    """Responses a prompt."""
    max_tokens: Count = 256
    """The longest response, in tokens."""
    temperature: Positive = 1.0
    """The sampling temperature. The learner scores tokens at the same one."""
    top_p: Share = 1.0
    """Sample from the fewest likeliest tokens that hold this much probability."""
    top_k: Whole = 0
    """Sample from this many likeliest tokens; 0 is all."""
    truncated: Literal["grade", "zero", "mask"] = "grade"
    """What training does with a response cut off at max_tokens: grade it as it stands, give it zero
    reward, or leave it out of the update. Evaluation always grades it."""
    max_rows: Count = 256
    """The most responses generated at a time."""
    cache_gb: Positive | Auto = "auto"
    """Memory for keys and values while generating. auto: a quarter of a CUDA device's, else 2."""

    def sampling(self) -> Sampling:
        return Sampling(self.samples, self.max_tokens, self.temperature, self.top_p, self.top_k)


class AlgorithmConfig(Section):
    """How rewards become a loss."""

    name: Literal["grpo"] = "grpo"
    """The algorithm."""
    clip_low: Share | Auto = "auto"
    """The probability ratio is clipped at 1 - clip_low. auto: 0.2."""
    clip_high: Positive | Auto = "auto"
    """The probability ratio is clipped at 1 + clip_high. auto: 0.2."""


class OptimConfig(Section):
    """The AdamW update."""

    lr: NonNegative = 1e-6
    """The learning rate."""
    warmup: Whole = 0
    """Steps over which the learning rate rises to its full value."""
    schedule: Literal["constant", "linear"] = "constant"
    """After the warm-up the learning rate stays, or falls in a line toward 0 at the run's end."""
    betas: Annotated[list[Beta], OneOrMore, Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """Decay rates of the gradient's first and second moments."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay."""
    max_grad_norm: NonNegative = 1.0
    """Gradients are scaled down to this norm; 0 turns clipping off."""
    minibatches: Count = 1
    """Updates a step, each on its own share of the step's prompts."""
    pack_tokens: Count | Auto = "auto"
    """Tokens in one forward pass. It trades memory for speed and leaves the gradient as it is.
    auto: 4,096 on CUDA, else five times rollout.max_tokens, from 768 to 2,048."""


class WarmstartConfig(Section):
    """Supervised training on the task's reference solutions, before RL."""

    steps: Whole = 0
    """Supervised updates; 0 is no warm start."""
    batch: Count = 16
    """Solutions an update."""
    lr: NonNegative = 1e-5
    """The peak learning rate, reached after a tenth of the steps. It then falls toward 0."""


class EvalConfig(Section):
    """Evaluation on problems that training never sees."""

    every: Whole = 10
    """Evaluate every so many steps, and before the first and after the last; 0 is never."""
    problems: Count = 256
    """The most problems to evaluate on in each set: a seeded choice, if there are more."""
    sets: Annotated[dict[str, Location], BeforeValidator(as_sets)] = {}
    """Further evaluation sets, each reported apart, as NAME = LOCATION. A task's name brings that
    task's prompt and grader, and with the location auto its public data: math500 = "auto"."""
    samples: Count = 8
    """Responses a problem."""
    k: Annotated[list[Count], OneOrMore, Field(min_length=1)] | Auto = "auto"
    """The k of pass@k and max@k. auto: the powers of two below eval.samples, and eval.samples."""
    temperature: NonNegative = 1.0
    """The sampling temperature; 0 is greedy."""
    top_p: Share = 1.0
    """As rollout.top_p."""
    max_tokens: Count | Auto = "auto"
    """The longest response, in tokens. auto: rollout.max_tokens."""

    def ks(self) -> list[int]:
        if self.k == "auto":
            return sorted({self.samples, *(2**i for i in range(self.samples.bit_length()))})
        return sorted(set(self.k))

    @model_validator(mode="after")
    def _sets_are_named(self) -> Self:
        for name in self.sets:
            if not re.fullmatch(r"[A-Za-z0-9][\w-]*", name) or name in ("category", "reward"):
                raise ValueError(
                    f"{name!r} cannot name an evaluation set. Give a plain word, and for a file "
                    "write --eval.sets.NAME FILE."
                )
        return self

    @model_validator(mode="after")
    def _k_fits(self) -> Self:
        if max(self.ks()) > self.samples:
            raise ValueError(
                f"eval.k asks for {max(self.ks())} of only {self.samples} samples. "
                "Raise eval.samples or lower eval.k."
            )
        return self


class CheckpointConfig(Section):
    """Saved state, from which the same command resumes."""

    every: Whole = 10
    """Save every so many steps, and after a warm start and the last step; 0 is only those two."""
    keep: Count = 2
    """How many of the newest checkpoints to keep."""


class Config(Section):
    """The model and the run as a whole."""

    model: Location = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A causal language model: a Hugging Face Hub name or a folder."""
    out: Location = "auto"
    """The run folder. auto: runs/TASK-MODEL-ALGORITHM-SEED."""
    seed: Whole = 1
    """Seeds the order of the problems and every sample."""
    steps: Whole = 100
    """RL steps."""
    epochs: NonNegative = 0.0
    """If above 0, train for this many passes over the problems, in place of `steps`."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    """cpu, cuda, cuda:N or mps. auto: CUDA if there is one, else MPS, else the CPU."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """bf16 computes in bfloat16 on fp32 weights. auto: bf16 where CUDA supports it, else fp32."""

    task: TaskConfig = TaskConfig()
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    optim: OptimConfig = OptimConfig()
    warmstart: WarmstartConfig = WarmstartConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()

    def eval_sampling(self) -> Sampling:
        own = self.eval
        max_tokens = self.rollout.max_tokens if own.max_tokens == "auto" else own.max_tokens
        return Sampling(own.samples, max_tokens, own.temperature, own.top_p)

    @model_validator(mode="after")
    def _step_is_possible(self) -> Self:
        if self.rollout.samples < 2:
            raise ValueError(
                f"{self.algorithm.name} compares the responses to one prompt with each other. "
                "Set rollout.samples to 2 or more."
            )
        if self.optim.minibatches > self.rollout.prompts:
            raise ValueError(
                f"optim.minibatches is {self.optim.minibatches}, but a step has only "
                f"{self.rollout.prompts} prompts to share out. Lower it or raise rollout.prompts."
            )
        return self
