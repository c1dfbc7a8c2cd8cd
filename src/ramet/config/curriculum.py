"""The settings that choose each prompt's wording and its problem."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from ramet.config.fields import (
    Location,
    NonNegative,
    OneOrMore,
    Positive,
    Proportion,
    Section,
    Share,
    is_plain_word,
)

Signal = Literal["success", "advantage"]
Objective = Literal["advantage", "progress"]
Drawing = Literal["refill", "epoch", "replace"]
FirstSignal = Literal["zero", "mean"]
Undrawn = Literal["keep", "decay"]


class PromptingConfig(Section):
    """Which prompt family, or suggested strategy, each group is asked in."""

    mode: Literal["off", "mixed", "adaptive"] = "off"
    """off: the default family. mixed: each in turn. adaptive: drawn by a bandit."""
    families: dict[str, str] = {}
    """Families of your own, as NAME = the line that goes before the question. One with the name
    of a built-in family rewords it."""
    use: Annotated[list[str], OneOrMore] = []
    """The families to train with. None named: all."""
    signal: Signal = "success"
    """What a family's rate is of: correct responses, or their mean absolute advantage."""
    temperature: Positive = 0.25
    """Families are drawn from softmax(rate / temperature)."""
    decay: Proportion = 0.95
    """What the counts are multiplied by each step; classically 1."""
    prior_successes: NonNegative = 0.25
    """The rate is (successes + prior_successes) / (rollouts + prior_rollouts)."""
    prior_rollouts: Positive = 1.0
    """See prior_successes."""

    @model_validator(mode="after")
    def _families_are_named(self) -> Self:
        for name in self.families:
            if not is_plain_word(name) or name == "all":
                raise ValueError(f"{name!r} cannot name a prompt family. Give another plain word.")
        return self


class CurriculumConfig(Section):
    """Which category of problem each prompt is drawn from."""

    objective: Literal["off"] | Objective = "off"
    """off: every problem once an epoch. Otherwise categories are favoured by their mean absolute
    advantage, or by the progress of their mean reward."""
    category: Location = "auto"
    """The column, or dotted path, that gives a problem's category, for the reported scores too.
    auto: the task's own, or in verl's rows the class C1 to C9."""
    temperature: Positive = 1.0
    """Weights follow softmax(Q / temperature). At 1 they stay near uniform; try 0.1 for advantage
    and 0.01 for progress."""
    rate: Share = 0.1
    """How far a category's Q moves toward each new signal."""
    floor: Proportion = 0.02
    """The least weight of a category."""
    draw: Drawing = "refill"
    """Within a category. refill: a shuffled queue that refills. epoch: every problem once an epoch,
    so that the weights only reorder them. replace: independent draws."""
    first_signal: FirstSignal = "zero"
    """progress: a category's first signal is zero, or classically its whole mean reward."""
    undrawn: Undrawn = "keep"
    """A category that was not drawn keeps its Q, or classically has it decay toward 0."""
    sampler: str = ""
    """A ramet.Sampler of your own, as file.py:MySampler, which then draws the problems."""

    @model_validator(mode="after")
    def _one_sampler(self) -> Self:
        if self.sampler and self.objective != "off":
            raise ValueError(
                "curriculum.sampler replaces the curriculum. Set curriculum.objective to off."
            )
        return self
