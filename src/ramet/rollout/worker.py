"""Where the loop gets its graded groups from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor

from ramet.inference.base import Distribution, Generator, SamplingParams
from ramet.rewards.grader import Grader, GradeRequest, PendingVerdict
from ramet.rollout.renderer import Renderer
from ramet.types import Completion, Group, GroupRequest, GroupSampling, Problem, Prompt, Stream


class RolloutWorker(Protocol):
    def load(self, weights: dict[str, Tensor]) -> None:
        """Generates with these weights from now on."""

    def submit(self, draws: Sequence[GroupRequest]) -> None: ...

    def take(self) -> list[Group]:
        """Waits for at least one of the submitted groups."""


RolloutWorkers = Mapping[Stream, RolloutWorker]
"""For training and for evaluation, which sample differently."""


@dataclass(frozen=True, slots=True)
class _Request:
    problem: Problem
    prompt: Prompt
    params: SamplingParams


@dataclass(slots=True)
class LocalRolloutWorker:
    """Generates in this process, all that was submitted at once, and grades as it goes."""

    engine: Generator
    renderer: Renderer
    grader: Grader
    sampling: GroupSampling
    truncated: str
    seed: int
    hints: Callable[[Group], Group] = lambda group: group
    on_tokens: Callable[[int], None] = lambda count: None
    """Told how many tokens were just generated."""
    _waiting: tuple[GroupRequest, ...] = ()
    _version: int = 0

    def load(self, weights: dict[str, Tensor]) -> None:
        self._version += 1
        self.engine.update_weights(weights.items(), self._version)

    def submit(self, draws: Sequence[GroupRequest]) -> None:
        self._waiting += tuple(draws)

    def take(self) -> list[Group]:
        draws, self._waiting, samples = self._waiting, (), self.sampling.samples
        prompts = [self.renderer.prompt(draw.problem, draw.family) for draw in draws]
        requests = [
            self._request(draw, prompt, index)
            for draw, prompt in zip(draws, prompts, strict=True)
            for index in range(samples)
        ]
        pending = self._generate(requests)
        groups = []
        for start, draw, prompt in zip(
            range(0, len(requests), samples), draws, prompts, strict=True
        ):
            graded = self.grader.finish(pending[start : start + samples], self.truncated)
            groups.append(
                self.hints(Group(draw, prompt, graded, self.grader.weights(draw.problem)))
            )
        return groups

    def _request(self, draw: GroupRequest, prompt: Prompt, index: int) -> _Request:
        own = self.sampling
        params = SamplingParams(
            own.max_tokens,
            (self.seed, draw.stream, draw.number, index),
            Distribution(own.temperature, own.top_p, own.top_k),
            self.renderer.chat.end_tokens,
            self.renderer.stop_texts(draw.problem, prompt),
            for_training=draw.stream == Stream.TRAIN,
        )
        return _Request(draw.problem, prompt, params)

    def _generate(self, requests: Sequence[_Request]) -> list[PendingVerdict]:
        """Starts to grade each response as soon as it is finished, while the others go on."""
        engine = self.engine
        pending: dict[int, PendingVerdict] = {}
        for number, request in enumerate(requests):
            engine.add_request(number, request.prompt.token_ids, request.params)
        while len(pending) < len(requests):
            before, finished = engine.generated, engine.step()
            self.on_tokens(engine.generated - before)
            for result in finished:
                request = requests[result.id]
                completion = self._checked(request, result.completion)
                if completion.truncated and len(completion.token_ids) < request.params.max_tokens:
                    params = replace(request.params, written=completion)
                    engine.add_request(result.id, request.prompt.token_ids, params)
                    continue
                response = self.renderer.chat.response(request.prompt, completion.token_ids)
                attempt = GradeRequest(
                    request.problem, completion, response, request.prompt.prefill
                )
                pending[result.id] = self.grader.start(attempt)
        engine.sleep()
        return [pending[number] for number in range(len(requests))]

    def _checked(self, request: _Request, completion: Completion) -> Completion:
        """The engine also stops at a stop text inside thinking, which ends no response."""
        ended = self.renderer.ends(request.problem, request.prompt, completion.token_ids)
        return replace(completion, truncated=not ended)


def collect(rollouts: RolloutWorker, draws: Sequence[GroupRequest]) -> list[Group]:
    """The group of each draw, in the order of the draws."""
    rollouts.submit(draws)
    groups: list[Group] = []
    while len(groups) < len(draws):
        groups += rollouts.take()
    return sorted(groups, key=lambda group: group.request.number)
