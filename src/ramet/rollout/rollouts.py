"""Where the loop gets its graded groups from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from torch import Tensor

from ramet.grading.grader import Attempt, Grader, Pending
from ramet.records import Completion, Draw, Group, Prompt, Sampling
from ramet.rollout.dialogue import Dialogue
from ramet.rollout.engine import Engine, Request
from ramet.sampling.drawer import Drawer


class Rollouts(Protocol):
    def load(self, weights: dict[str, Tensor]) -> None:
        """Generates with these weights from now on."""

    def submit(self, draws: Sequence[Draw]) -> None: ...

    def take(self) -> list[Group]:
        """Waits for at least one of the submitted groups."""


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


def gather(sampler: Drawer, rollouts: Rollouts, prompts: int, resample: int) -> list[Group]:
    """A step's groups. Up to `resample` times, new prompts replace those with equal rewards.

    A replaced group is kept with its rollouts masked, so that the metrics still describe the
    policy and not the filter.
    """
    groups: list[Group] = []
    for rounds_left in reversed(range(resample + 1)):
        fresh = collect(rollouts, sampler.draw(prompts))
        dead = [rounds_left > 0 and has_equal_rewards(group) for group in fresh]
        groups += [_masked(g) if replaced else g for g, replaced in zip(fresh, dead, strict=True)]
        if not (prompts := sum(dead)):
            break
    return groups


def has_equal_rewards(group: Group) -> bool:
    return len({r.reward for r in group.rollouts if not r.masked} - {None}) < 2


def _masked(group: Group) -> Group:
    return replace(group, rollouts=tuple(replace(r, masked=True) for r in group.rollouts))
