"""Where the loop gets its graded groups from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from ramet.config.run import RolloutConfig
from ramet.errors import naming_task
from ramet.inference.base import Distribution, Generator, SamplingParams
from ramet.interop.verl import gold_of
from ramet.rewards.grader import GradeRequest
from ramet.rollout.agents import agent_class
from ramet.rollout.agents.base import Agent, GroupState
from ramet.rollout.client import ModelClient
from ramet.rollout.driver import Driver
from ramet.rollout.mix import Mix
from ramet.rollout.renderer import Renderer
from ramet.types import Group, GroupRequest, GroupSampling, Rollout, Trajectory


class RolloutWorker(Protocol):
    """Turns requests into graded groups: in this process, on all the ranks, or in Ray actors."""

    def update_weights(self, weights: dict[str, Tensor]) -> None:
        """Generates with these weights from now on."""

    def submit(self, requests: Sequence[GroupRequest]) -> None: ...

    def take(self) -> list[Group]:
        """Waits for at least one of the submitted groups."""


@dataclass(slots=True)
class LocalRolloutWorker:
    """Generates in this process, all that was submitted at once, and grades as it goes."""

    engine: Generator
    mix: Mix
    renderers: Mapping[str, Renderer]
    sampling: GroupSampling
    truncated: str
    seed: int
    limits: RolloutConfig = field(default_factory=RolloutConfig)
    on_tokens: Callable[[int], None] = lambda count: None
    """Told how many tokens were just generated."""
    _waiting: tuple[GroupRequest, ...] = ()

    def update_weights(self, weights: dict[str, Tensor]) -> None:
        self.engine.update_weights(weights.items())

    def submit(self, requests: Sequence[GroupRequest]) -> None:
        self._waiting += tuple(requests)

    def take(self) -> list[Group]:
        requests, self._waiting, size = self._waiting, (), self.sampling.samples
        agents = [agent for request in requests for agent in self._agents(request)]
        waits = self._play(agents)
        self.engine.sleep()
        graded = [rollout for first in sorted(waits) for rollout in waits[first]()]
        firsts = range(0, len(agents), size)
        groups = [self._group(agents[i].group, graded[i : i + size]) for i in firsts]
        for name, task in self.mix.items():
            with naming_task(name):
                task.environments.end_batch()
        return groups

    def sampling_params(self, request: GroupRequest, index: int) -> SamplingParams:
        """For one of a group's samples."""
        sampling = self.sampling
        return SamplingParams(
            sampling.max_tokens,
            (self.seed, request.stream, request.number, index),
            Distribution(sampling.temperature, sampling.top_p, sampling.top_k),
            self.renderers[request.problem.task].chat.end_tokens,
        )

    def _agents(self, request: GroupRequest) -> list[Agent]:
        task, renderer = self.mix[request.problem.task], self.renderers[request.problem.task]
        group = GroupState(request, renderer, task.environments, self.seed)
        samples = (self.sampling_params(request, i) for i in range(self.sampling.samples))
        kind = agent_class(task.config)
        return [kind(group, ModelClient(renderer, params, self.limits)) for params in samples]

    def _play(self, agents: Sequence[Agent]) -> dict[int, Callable[[], list[Rollout]]]:
        """Starts to grade each response, or each group, while the others are still generated.

        The result is by the number of the first response that each grades.
        """
        ended: dict[int, GradeRequest] = {}
        waits = {}

        def grade(number: int, trajectory: Trajectory) -> None:
            request = agents[number].group.request
            ended[number] = GradeRequest(request.problem, trajectory, request.progress)
            grader = self.mix[request.problem.task].grader
            size = self.sampling.samples if grader.needs_groups else 1
            first = number - number % size
            if all(first + i in ended for i in range(size)):
                waits[first] = grader.start([ended[first + i] for i in range(size)])

        Driver(self.engine, agents, grade).run(self.on_tokens)
        return waits

    def _group(self, state: GroupState, graded: Sequence[Rollout]) -> Group:
        problem = state.request.problem
        task = self.mix[problem.task]
        rollouts = task.grader.finish(problem, graded, self.truncated)
        gold = gold_of(task.kinds[problem.kind], problem.row)
        return Group(state.request, state.prompt, rollouts, task.grader.weights(problem), gold=gold)


@dataclass(slots=True)
class FunctionWorker:
    """A `RolloutWorker` that gives all that was submitted to a function."""

    generate: Callable[[Sequence[GroupRequest]], list[Group]]
    _waiting: tuple[GroupRequest, ...] = ()

    def update_weights(self, weights: dict[str, Tensor]) -> None:
        """sft generates nothing, and the ranks gather the weights together as they generate."""

    def submit(self, requests: Sequence[GroupRequest]) -> None:
        self._waiting += tuple(requests)

    def take(self) -> list[Group]:
        requests, self._waiting = self._waiting, ()
        return self.generate(requests)


def collect(worker: RolloutWorker, requests: Sequence[GroupRequest]) -> list[Group]:
    """The group of each draw, in the order of the draws."""
    worker.submit(requests)
    groups: list[Group] = []
    while len(groups) < len(requests):
        groups += worker.take()
    return sorted(groups, key=lambda group: group.request.number)
