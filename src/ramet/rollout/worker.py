"""Where the loop gets its graded groups from."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from torch import Tensor

from ramet.config.run import RolloutConfig
from ramet.errors import naming_task
from ramet.inference.base import Distribution, Generator, SamplingParams
from ramet.interop.verl import gold_of
from ramet.rewards.inputs import GradeRequest
from ramet.rollout.agents import agent_class
from ramet.rollout.agents.base import GroupState
from ramet.rollout.client import ModelClient
from ramet.rollout.driver import Driver
from ramet.rollout.mix import Mix
from ramet.rollout.quota import Quota
from ramet.rollout.renderer import Renderer
from ramet.rollout.replies import GroupReplies, ReplyLog
from ramet.types import GREEDY, Group, GroupRequest, GroupSampling, Rollout, Stream, Trajectory


class RolloutWorker(Protocol):
    """Turns requests into graded groups: in this process, on all the ranks, or in Ray actors."""

    def update_weights(self, weights: dict[str, Tensor]) -> None:
        """Generates with these weights from now on, in the groups that are under way too."""

    def submit(self, requests: Sequence[GroupRequest], saved: GroupReplies) -> None:
        """Those that have `saved` replies go on from them."""

    def take(self, quota: Quota) -> list[Group]:
        """Waits for the groups that the quota chooses. The others stay under way."""

    def replies(self) -> GroupReplies:
        """What has been written for the groups that the last `take` has left, if that is known."""


@dataclass(slots=True)
class OpenGroup:
    """A group that has been submitted and not yet taken."""

    state: GroupState
    first_id: int
    """The number of its first rollout in the driver."""
    logs: list[ReplyLog]
    ended: dict[int, GradeRequest] = field(default_factory=dict)
    gradings: dict[int, Callable[[], list[Rollout]]] = field(default_factory=dict)
    """What waits for the rollouts' verdicts, by the index of the first that each grades."""


@dataclass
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

    def __post_init__(self) -> None:
        self.open: dict[int, OpenGroup] = {}
        """By the number of each one's request."""
        self.ended: set[int] = set()
        """The open groups whose rollouts have all been played."""
        self._group_of: dict[int, OpenGroup] = {}
        self._driver = Driver(self.engine, self._start_grading)

    def update_weights(self, weights: dict[str, Tensor]) -> None:
        self.engine.update_weights(weights.items())

    def submit(self, requests: Sequence[GroupRequest], saved: GroupReplies) -> None:
        first_id = max(self._group_of, default=-1) + 1
        for request in requests:
            task, renderer = self.mix[request.problem.task], self.renderers[request.problem.task]
            state = GroupState(request, renderer, task.environments, self.seed)
            size = 1 if request.temperature == GREEDY else self.sampling.samples
            replies = dict(enumerate(saved.get(request.number, ())))
            logs = [ReplyLog(replies.get(index, ())) for index in range(size)]
            self.open[request.number] = group = OpenGroup(state, first_id, logs)
            make_agent = agent_class(task.config)
            for index, log in enumerate(logs):
                client = ModelClient(renderer, self.sampling_params(request, index), self.limits)
                self._driver.add(first_id + index, make_agent(state, client), log)
                self._group_of[first_id + index] = group
            first_id += size
        self._driver.sends_oldest_first |= bool(saved)

    def take(self, quota: Quota) -> list[Group]:
        try:
            self.play(until=lambda: quota.choose(self.ended) is not None)
        finally:
            self.pause()
        return self.finish(quota.choose(self.ended) or ())

    def replies(self) -> GroupReplies:
        return {n: [list(log.replies) for log in group.logs] for n, group in self.open.items()}

    def play(self, until: Callable[[], bool]) -> None:
        """Until that is true, or every open group has ended."""
        self._driver.run(until, self.on_tokens)

    def pause(self) -> None:
        """Leaves the engine to another worker, and its memory to the learner."""
        try:
            self._driver.pause()
        finally:
            self.engine.sleep()

    def finish(self, numbers: Iterable[int]) -> list[Group]:
        """Waits for the verdicts of these groups, which have ended, and gives them up."""
        groups = [self._graded(number) for number in numbers]
        # The same as after a resume, which has the open groups from their saved replies.
        self._driver.sends_oldest_first = bool(self.open)
        ungraded = [r.trajectory for group in self.open.values() for r in group.ended.values()]
        for name, task in self.mix.items():
            with naming_task(name):
                task.environments.end_batch([played.environment for played in ungraded])
        return groups

    def close(self) -> None:
        self._driver.close()

    def sampling_params(self, request: GroupRequest, index: int) -> SamplingParams:
        """For one of a group's samples."""
        sampling = self.sampling
        if request.temperature is not None:
            sampling = replace(sampling, temperature=request.temperature)
        return SamplingParams(
            sampling.max_tokens,
            (self.seed, request.stream, request.number, index),
            Distribution(sampling.temperature, sampling.top_p, sampling.top_k, sampling.min_p),
            self.renderers[request.problem.task].chat.end_tokens,
        )

    def _start_grading(self, id: int, trajectory: Trajectory) -> None:
        """Of each response, or each group, while the others are still generated."""
        group = self._group_of[id]
        request, index = group.state.request, id - group.first_id
        is_evaluation = request.stream is Stream.EVAL
        group.ended[index] = GradeRequest(
            request.problem, trajectory, request.progress, is_evaluation
        )
        grader, size = self.mix[request.problem.task].grader, len(group.logs)
        if len(group.ended) == size:
            self.ended.add(request.number)
        if not grader.needs_groups:
            group.gradings[index] = grader.start([group.ended[index]])
        elif request.number in self.ended:
            group.gradings[0] = grader.start([group.ended[i] for i in range(size)])

    def _graded(self, number: int) -> Group:
        self.ended.remove(number)
        group = self.open.pop(number)
        for index in group.ended:
            del self._group_of[group.first_id + index]
        graded = [rollout for i in sorted(group.gradings) for rollout in group.gradings[i]()]
        request, problem = group.state.request, group.state.request.problem
        task = self.mix[problem.task]
        rollouts = task.grader.finish(problem, graded, self.truncated)
        gold = gold_of(task.kinds[problem.kind], problem.row)
        return Group(request, group.state.prompt, rollouts, task.grader.weights(problem), gold=gold)


@dataclass(slots=True)
class FunctionWorker:
    """A `RolloutWorker` that gives all that was submitted to a function."""

    generate: Callable[[Sequence[GroupRequest]], list[Group]]
    _waiting: tuple[GroupRequest, ...] = ()

    def update_weights(self, weights: dict[str, Tensor]) -> None:
        """sft generates nothing."""

    def submit(self, requests: Sequence[GroupRequest], saved: GroupReplies) -> None:
        self._waiting += tuple(requests)

    def take(self, quota: Quota) -> list[Group]:
        requests, self._waiting = self._waiting, ()
        return self.generate(requests)

    def replies(self) -> GroupReplies:
        return {}


def collect(worker: RolloutWorker, requests: Sequence[GroupRequest]) -> list[Group]:
    """The group of each draw, in the order of the draws."""
    if not requests:
        return []
    worker.submit(requests, {})
    return worker.take(Quota.all_of(requests))
