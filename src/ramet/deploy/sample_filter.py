"""Which of the sampled rows and responses go into the output."""

from collections.abc import Iterable
from dataclasses import dataclass

from ramet.data.keys import History, keys_of
from ramet.data.samples import SampledResponse
from ramet.errors import UsageError
from ramet.types import Problem


@dataclass(frozen=True, slots=True)
class SampleFilter:
    """With neither `pass_rate` nor `correct_only`, it keeps every row."""

    pass_rate: tuple[float, float] | None
    correct_only: bool
    keep_held_out: bool

    def __post_init__(self) -> None:
        bounds = self.pass_rate or (0, 1)
        if len(bounds) != 2 or not 0 <= bounds[0] <= bounds[1] <= 1:
            raise UsageError(
                "--pass-rate takes the lowest and then the highest rate to keep, from 0 to 1, as "
                "in --pass-rate 0.1 0.9."
            )

    @property
    def flag(self) -> str | None:
        """The option that makes the output a set to train on, if there is one."""
        return "--pass-rate" if self.pass_rate else "--correct-only" if self.correct_only else None

    def kept(
        self, responses: list[SampledResponse], rate: float | None, *, is_held_out: bool
    ) -> list[SampledResponse] | None:
        """A row's responses, or None to leave the row out."""
        if not self.flag:
            return responses
        low, high = self.pass_rate or (0, 1)
        if rate is None or not low <= rate <= high or (is_held_out and not self.keep_held_out):
            return None
        return [r for r in responses if r.is_exemplary() or not self.correct_only] or None


def held_out_ids(problems: list[Problem], histories: Iterable[History]) -> set[str]:
    """The problems that a run was evaluated on, or held out for that, and did not train on."""
    keys: set[str] = set()
    for history in histories:
        held_out = {key.rpartition("/")[2] for key in history.held_out}
        keys |= (held_out | history.evaluated) - history.trained_on
    return {problem.id for problem in problems if not keys.isdisjoint(keys_of(problem))}
