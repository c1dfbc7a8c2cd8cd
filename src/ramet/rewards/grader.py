"""Grades responses as they are finished, and makes a group's rollouts from their verdicts."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from ramet.errors import GradingError, UsageError, grading_error
from ramet.execution.executor import Executor
from ramet.execution.objects import PREFIX
from ramet.execution.user_code import describe_failure
from ramet.judge.judge import Judge
from ramet.rewards.inputs import GradeRequest, graded_row
from ramet.rewards.records import message_text
from ramet.rewards.signatures import Signatures
from ramet.rewards.totals import finite, weighted_sums, worst_rewards
from ramet.rewards.user import UserReward
from ramet.rewards.verdicts import (
    AGENT,
    step_rewards,
    unfinished,
    with_environment,
    with_same_names,
)
from ramet.tasks.base import Task
from ramet.tasks.registry import Tasks
from ramet.types import Problem, Rollout, Trajectory, Verdict

log = logging.getLogger(__name__)

NO_VERDICT = Verdict({}, correct=None)
TIMED_OUT = Verdict({}, correct=None, feedback="Grading ran out of time.")


class Grader:
    """Turns responses into rollouts with rewards, by their task or the user's functions."""

    def __init__(
        self,
        tasks: Tasks,
        max_tokens: int,
        signatures: Signatures | None = None,
        *,
        tolerant: bool = False,
        device: str = "auto",
        in_process: bool = False,
        judge: Judge | None = None,
    ) -> None:
        """If it is `tolerant`, an error in grading is a response's failure, and is not raised."""
        config = tasks.config
        self.tasks = tasks
        self._max_tokens = max_tokens
        self._signatures = signatures or Signatures()
        self.reward = None
        if config.reward:
            self.reward = UserReward(config, device, judge, in_process=in_process)
        self.needs_groups = bool(self.reward and self.reward.takes_group)
        """Whether a reward function takes a whole group at once."""
        self._threads = Executor.in_this_process(self._by_task, None, max(config.workers, 1))
        self._tolerant = tolerant
        self._reward_names: dict[str, float | None] = {}
        self._agents_weights: Mapping[str, float] | None = None

    def name(self, problem: Problem) -> str:
        """What grades the problem, in words."""
        config = self.tasks[problem.kind].config
        specs = [*filter(None, [config.opener()]), *config.reward]
        names = [spec.removeprefix(PREFIX).rpartition("/")[2] for spec in specs or [config.name]]
        return ", ".join(names) if specs else f"the task {names[0]}"

    def weights(self, problem: Problem) -> dict[str, float]:
        task = self.tasks[problem.kind]
        usual = self.reward.weights if self.reward and task.config.reward else task.weights
        return {**usual, **(self._agents_weights or {}), **task.config.weights}

    def start(self, requests: Sequence[GradeRequest]) -> Callable[[], list[Rollout]]:
        """Begins to grade responses to one problem: with `needs_groups`, all of them, in order.

        A grader that can be slow starts now, beside generation, and a quick one when the result is
        called. That gives rollouts with only their own verdicts, for `finish`.
        """
        task = self.tasks[requests[0].problem.kind]
        for returned in filter(None, (request.trajectory.verdict for request in requests)):
            self._reward_names |= returned.rewards
            self._agents_weights = getattr(returned, "weights", self._agents_weights)
        graded = [request for request in requests if _needs_grading(task, request)]
        together = graded and self.needs_groups and task.config.reward
        batches = [graded] if together else [[request] for request in graded]
        started = [(batch, self._start(task, batch)) for batch in batches]

        def wait() -> list[Rollout]:
            outcomes = (each for pair in started for each in self._outcomes(task, *pair))
            return [
                self._rollout(task, r, next(outcomes) if _needs_grading(task, r) else NO_VERDICT)
                for r in requests
            ]

        return wait

    def finish(
        self, problem: Problem, group: Sequence[Rollout], truncated: str
    ) -> tuple[Rollout, ...]:
        """`truncated` is the rule for a truncated response: auto, grade, zero or mask."""
        task, weights = self.tasks[problem.kind], self.weights(problem)
        is_built_in = task.traits.built_in and not (task.config.reward or task.config.environment)
        zeroes = truncated == "zero" or (truncated != "grade" and is_built_in)
        is_zero = [
            zeroes
            and played.truncated
            and not played.gave_up
            and (truncated == "zero" or not played.verdict)
            for played in (rollout.trajectory for rollout in group)
        ]
        verdicts = self._verdicts(group, weights)
        verdicts = [unfinished(v) if is_zero[i] else v for i, v in enumerate(verdicts)]
        totals = weighted_sums([verdict.rewards for verdict in verdicts], weights)
        rollouts = []
        for rollout, verdict, total, zero in zip(group, verdicts, totals, is_zero, strict=True):
            played = rollout.trajectory
            masked = not played.turns or (played.truncated and truncated == "mask")
            steps = () if zero else step_rewards(played, verdict, weights)
            rollouts.append(
                replace(rollout, verdict=verdict, reward=total, masked=masked, step_rewards=steps)
            )
        return tuple(rollouts)

    def grade_all(
        self, groups: Sequence[Sequence[GradeRequest]], truncated: str = "auto"
    ) -> list[tuple[Rollout, ...]]:
        """For responses that are all at hand."""
        started = [(group[0].problem, self.start(group)) for group in groups]
        return [self.finish(problem, wait(), truncated) for problem, wait in started]

    def close(self) -> None:
        self._threads.close()
        if self.reward:
            self.reward.close()

    def _verdicts(self, group: Sequence[Rollout], weights: Mapping[str, float]) -> list[Verdict]:
        """An agent that has given up gets 0 of each reward so far, or the group's worst."""
        for rollout in group:
            self._reward_names |= rollout.verdict.rewards
        worst = worst_rewards([rollout.verdict.rewards for rollout in group], weights)
        nothing = Verdict(dict.fromkeys(self._reward_names or [AGENT], 0.0) | worst, None)
        return with_same_names([nothing if r.trajectory.gave_up else r.verdict for r in group])

    def _start(self, task: Task, batch: Sequence[GradeRequest]) -> Callable[[], list[Verdict]]:
        if self.reward and task.config.reward:
            return self.reward.start(task, batch)
        [request] = batch
        return self._threads.start(request) if task.traits.slow else partial(self._by_task, request)

    def _outcomes(
        self, task: Task, batch: Sequence[GradeRequest], wait: Callable[[], list[Verdict]]
    ) -> Sequence[Verdict | str]:
        """Each response's verdict, or why grading has failed."""
        try:
            return [
                replace(v, rewards={k: finite(r) for k, r in v.rewards.items()}) for v in wait()
            ]
        except TimeoutError:
            return [TIMED_OUT] * len(batch)
        except UsageError as error:
            failure = error
        except Exception as error:
            reason = describe_failure(error, task.config.name)
            failure = grading_error(f"the task's `grade` raised {reason}.", error)
            failure.__cause__ = error
        failure.args = (f"Grading {batch[0].problem.id}: {failure}",)
        if not (self._tolerant and isinstance(failure, GradingError)):
            raise failure
        effect = "Such a response ranks last in training, and is left out of the scores."
        log.warning(f"{failure}\n{effect}\n{failure.trace}".rstrip(), extra={"once": "failure"})
        return [str(failure)] * len(batch)

    def _rollout(self, task: Task, request: GradeRequest, outcome: Verdict | str) -> Rollout:
        played, row = request.trajectory, request.problem.row
        verdict, failure = NO_VERDICT, None
        if played.timed_out or outcome is TIMED_OUT:
            log.warning("A response ran out of time. See task.timeout.", extra={"once": "time"})
            verdict = TIMED_OUT
        elif played.failure:
            log.warning(f"An episode has failed. {played.failure}", extra={"once": "episode"})
            failure = played.failure
        elif isinstance(outcome, str):
            failure = outcome
        else:
            verdict = with_environment(outcome, played)
        solution = task.traits.solution
        return Rollout(
            replace(played, environment=None),
            verdict,
            reward=None,
            timed_out=verdict is TIMED_OUT,
            failure=failure,
            signature=self._signatures.of(task, _written(played), row),
            solution=(solution(played.response, row) or "") if solution else None,
        )

    def _by_task(self, request: GradeRequest) -> list[Verdict]:
        task, trajectory = self.tasks[request.problem.kind], request.trajectory
        verdict = task.grade(trajectory.response, graded_row(request.problem, trajectory))
        if not isinstance(verdict, Verdict):
            raise GradingError(
                f"The task's `grade` returned {verdict!r:.100}. Return a ramet.Verdict."
            )
        if verdict.rewards and task.traits.built_in and "length" in task.config.weights:
            length = max(0.0, 1 - len(trajectory.completion.token_ids) / self._max_tokens)
            return [replace(verdict, rewards={**verdict.rewards, "length": length})]
        return [verdict]


def _needs_grading(task: Task, request: GradeRequest) -> bool:
    """A reward from an environment or an agent replaces the task's grader, but not task.reward."""
    played = request.trajectory
    has_reward = played.reward is not None or bool(played.verdict and played.verdict.rewards)
    replaced = has_reward and not task.config.reward
    return request.problem.graded and not (played.is_broken() or replaced or played.gave_up)


def _written(trajectory: Trajectory) -> str:
    """The response, or all of the model's replies in an episode."""
    if trajectory.messages is None:
        return trajectory.response
    return "\n".join(message_text(m) for m in trajectory.replies() if m["role"] == "assistant")
