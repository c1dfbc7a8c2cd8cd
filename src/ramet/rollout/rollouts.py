"""Where the loop gets its graded groups from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ramet.records import Draw, Group, Sampling
from ramet.rollout.dialogue import Dialogue
from ramet.rollout.engine import Engine, Request
from ramet.tasks.grading import Grader


class Rollouts(Protocol):
    def load(self, weights: dict[str, Tensor]) -> None:
        """Generates with these weights from now on."""

    def submit(self, draws: Sequence[Draw]) -> None: ...

    def take(self) -> list[Group]:
        """Waits for at least one of the submitted groups."""


@dataclass(slots=True)
class LocalRollouts:
    """Generates in this process, all that was submitted at once."""

    engine: Engine
    dialogue: Dialogue
    grader: Grader
    sampling: Sampling
    truncated: str
    seed: int
    _waiting: tuple[Draw, ...] = ()

    def load(self, weights: dict[str, Tensor]) -> None:
        self.engine.policy.load(weights)

    def submit(self, draws: Sequence[Draw]) -> None:
        self._waiting += tuple(draws)

    def take(self) -> list[Group]:
        draws, self._waiting = self._waiting, ()
        prompts = [self.dialogue.prompt(draw.problem) for draw in draws]
        requests = [
            Request(prompt.token_ids, (self.seed, draw.stream, draw.number))
            for draw, prompt in zip(draws, prompts, strict=True)
        ]
        generated = self.engine.generate(requests, self.sampling)
        groups = []
        for draw, prompt, completions in zip(draws, prompts, generated, strict=True):
            replies = [(c, self.dialogue.chat.response(prompt, c.token_ids)) for c in completions]
            groups.append(Group(draw, prompt, self.grader(draw.problem, replies, self.truncated)))
        return groups


def collect(rollouts: Rollouts, draws: Sequence[Draw]) -> list[Group]:
    """The group of each draw, in the order of the draws."""
    rollouts.submit(draws)
    groups: list[Group] = []
    while len(groups) < len(draws):
        groups += rollouts.take()
    return sorted(groups, key=lambda group: group.draw.number)
