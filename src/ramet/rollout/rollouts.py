"""Where the loop gets its graded groups from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from torch import Tensor

from ramet.grading.grader import Attempt, Grader, Pending
from ramet.records import Completion, Draw, Group, Prompt, Sampling, Stream
from ramet.rollout.dialogue import Dialogue
from ramet.rollout.engine import Engine, Request


class Rollouts(Protocol):
    def load(self, weights: dict[str, Tensor]) -> None:
        """Generates with these weights from now on."""

    def submit(self, draws: Sequence[Draw]) -> None: ...

    def take(self) -> list[Group]:
        """Waits for at least one of the submitted groups."""


Sources = Mapping[Stream, Rollouts]
"""For training and for evaluation, which sample differently."""


@dataclass(slots=True)
class LocalRollouts:
    """Generates in this process, all that was submitted at once, and grades as it goes."""

    engine: Engine
    dialogue: Dialogue
    grader: Grader
    sampling: Sampling
    truncated: str
    seed: int
    hints: Callable[[Group], Group] = lambda group: group
    _waiting: tuple[Draw, ...] = ()

    def load(self, weights: dict[str, Tensor]) -> None:
        self.engine.policy.load(weights)

    def submit(self, draws: Sequence[Draw]) -> None:
        self._waiting += tuple(draws)

    def take(self) -> list[Group]:
        draws, self._waiting = self._waiting, ()
        prompts = [self.dialogue.prompt(draw.problem, draw.family) for draw in draws]
        pending: list[dict[int, Pending]] = [{} for _ in draws]
        self.engine.generate(list(map(self._request, draws, prompts, pending)), self.sampling)
        return list(map(self._group, draws, prompts, pending))

    def _group(self, draw: Draw, prompt: Prompt, pending: dict[int, Pending]) -> Group:
        rollouts = self.grader.finish([pending[i] for i in sorted(pending)], self.truncated)
        return self.hints(Group(draw, prompt, rollouts, self.grader.weights(draw.problem)))

    def _request(self, draw: Draw, prompt: Prompt, pending: dict[int, Pending]) -> Request:
        def start_grading(index: int, completion: Completion) -> None:
            response = self.dialogue.chat.response(prompt, completion.token_ids)
            attempt = Attempt(draw.problem, completion, response, prompt.prefill)
            pending[index] = self.grader.start(attempt)

        ends = partial(self.dialogue.ends, draw.problem, prompt)
        return Request(prompt.token_ids, (self.seed, draw.stream, draw.number), ends, start_grading)


def collect(rollouts: Rollouts, draws: Sequence[Draw]) -> list[Group]:
    """The group of each draw, in the order of the draws."""
    rollouts.submit(draws)
    groups: list[Group] = []
    while len(groups) < len(draws):
        groups += rollouts.take()
    return sorted(groups, key=lambda group: group.draw.number)
