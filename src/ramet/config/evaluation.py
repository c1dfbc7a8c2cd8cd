"""The settings of evaluation."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from ramet.config.fields import (
    Auto,
    Count,
    Length,
    Location,
    NonNegative,
    OneOrMore,
    Section,
    Share,
    Whole,
    is_plain_word,
    path_as_text,
)
from ramet.config.limits import STEP_ROLLOUTS


def as_sets(value: object) -> object:
    """A list may stand for the table: `["math500", "hard=hard.jsonl"]`."""
    items = [value] if isinstance(value, str) else value
    if isinstance(items, list | tuple) and all(isinstance(item, str) for item in items):
        parts = [part.partition("=") for item in items for part in item.split(",")]
        return {name.strip(): location or "auto" for name, _, location in parts}
    return value


class EvalConfig(Section):
    """Evaluation on problems that training never sees."""

    every: Whole = 10
    """Evaluate every so many steps, and before the first and after the last; 0 is never."""
    problems: Count = 256
    """The most problems to evaluate on in each set: a seeded choice, if there are more."""
    sets: Annotated[dict[str, Location], BeforeValidator(as_sets)] = {}
    """Further evaluation sets, each reported apart, as NAME = LOCATION. A task's name brings that
    task's prompt and grader, and with the location auto its public data: math500 = "auto"."""
    samples: Annotated[int, Field(ge=1, le=STEP_ROLLOUTS)] = 8
    """Responses a problem."""
    k: Annotated[list[Count], OneOrMore, Field(min_length=1)] | Auto = "auto"
    """The k of each @k metric. auto: the powers of two below eval.samples, and eval.samples."""
    temperature: NonNegative = 1.0
    """The sampling temperature; 0 is greedy."""
    top_p: Share = 1.0
    """As rollout.top_p."""
    max_tokens: Length | Auto = "auto"
    """The longest response, in tokens. auto: rollout.max_tokens."""
    families: Annotated[list[str], OneOrMore] = []
    """Prompt families to evaluate the task's own problems in too, each reported apart, or all."""
    signature: Location = "auto"
    """What clusters@k tells responses apart by: a function (response, problem) of your own, as
    file.py:name. auto: the task's, which is mostly the first words of the reasoning."""
    responses: Annotated[str, BeforeValidator(path_as_text)] = ""
    """For `ramet eval`: a file of saved responses to evaluate, in place of a model."""

    def ks(self, samples: int | None = None) -> list[int]:
        samples = samples or self.samples
        if self.k == "auto":
            return sorted({samples, *(2**i for i in range(samples.bit_length()))})
        return sorted(set(self.k))

    @model_validator(mode="after")
    def _sets_are_named(self) -> Self:
        for name in self.sets:
            if not is_plain_word(name) or name in ("category", "family", "reward"):
                raise ValueError(
                    f"{name!r} cannot name an evaluation set. Give a plain word, and for a file "
                    "write --eval.sets.NAME FILE."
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
