"""Grades responses as they are finished, and makes a group's rollouts from their verdicts."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial

from ramet.errors import GradingError, UsageError, grading_error
from ramet.execution.objects import PREFIX
from ramet.execution.user_code import describe_failure
from ramet.rewards.inputs import graded_row, reward_input
from ramet.rewards.records import message_text
from ramet.rewards.signatures import Signatures
from ramet.rewards.totals import finite, weighted_sums
from ramet.rewards.user import UserReward
from ramet.rewards.verdicts import (
    TIMED_OUT,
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


@dataclass(frozen=True, slots=True)
class GradeRequest:
    """A trajectory to grade."""

    problem: Problem
    trajectory: Trajectory
    progress: tuple[int, int] = (0, 0)


@dataclass(frozen=True, slots=True)
class PendingVerdict:
    request: GradeRequest
    wait: Callable[[], Sequence[Verdict] | UsageError] = lambda: [NO_VERDICT]
    """Gives the verdicts of all that is graded together with it, or why there are none."""
    index: int = 0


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
    ) -> None:
        """If it is `tolerant`, an error in grading is a response's failure, and is not raised."""
        config = tasks.config
        self.tasks = tasks
        self._max_tokens = max_tokens
        self._signatures = signatures or Signatures()
        self.reward = UserReward(config, device, in_process=in_process) if config.reward else None
        forms = self.reward.forms.values() if self.reward else ()
        self.needs_groups = any(form.takes_group for form in forms)
        """Whether a reward function takes a whole group at once."""
        self._threads = ThreadPoolExecutor(max(config.workers, 1), "grading")
        self._tolerant = tolerant

    def name(self, problem: Problem) -> str:
        """What grades the problem, in words."""
        config = self.tasks[problem.kind].config
        specs = [*filter(None, [config.environment]), *config.reward]
        names = [spec.removeprefix(PREFIX).rpartition("/")[2] for spec in specs or [config.name]]
        return ", ".join(names) if specs else f"the task {names[0]}"

    def weights(self, problem: Problem) -> dict[str, float]:
        task = self.tasks[problem.kind]
        usual = self.reward.weights if self.reward and task.config.reward else task.weights
        return {**usual, **task.config.weights}

    def start(self, requests: Sequence[GradeRequest]) -> list[PendingVerdict]:
        """Begins to grade responses to one problem: with `needs_groups`, all of them, in order.

        A grader that can be slow starts now, beside generation. A quick one runs when asked.
        """
        task = self.tasks[requests[0].problem.kind]
        graded = [request for request in requests if _needs_grading(task, request)]
        together = graded and self.needs_groups and task.config.reward
        batches = [graded] if together else [[request] for request in graded]
        started = (pending for batch in batches for pending in self._start(task, batch))
        return [next(started) if _needs_grading(task, r) else PendingVerdict(r) for r in requests]

    def _start(self, task: Task, batch: Sequence[GradeRequest]) -> list[PendingVerdict]:
        grade: Callable[[], list[Verdict]] = partial(self._by_task, task, batch)
        if self.reward and task.config.reward:
            inputs = [reward_input(task, r.problem, r.trajectory, r.progress) for r in batch]
            grade = self.reward.start(inputs)
        work = partial(_outcome, task, batch, grade)
        slow = task.traits.slow and not task.config.reward
        wait = self._threads.submit(work).result if slow else cache(work)
        return [PendingVerdict(request, wait, index) for index, request in enumerate(batch)]

    def finish(self, group: Sequence[PendingVerdict], truncated: str) -> tuple[Rollout, ...]:
        """`truncated` is the rule for a truncated response: auto, grade, zero or mask."""
        task = self.tasks[group[0].request.problem.kind]
        raw, failures = zip(*map(self._awaited, group), strict=True)
        weights = self.weights(group[0].request.problem)  # Some come with the verdicts.
        if any(verdict is TIMED_OUT for verdict in raw):
            what = "Grading or an environment" if task.config.has_episodes() else "Grading"
            log.warning(
                f"{what} ran out of time on a response. See task.timeout.", extra={"once": "time"}
            )
        verdicts = with_same_names(raw)
        is_built_in = task.traits.built_in and not (task.config.reward or task.config.environment)
        zeroes = truncated == "zero" or (truncated != "grade" and is_built_in)
        trajectories = [pending.request.trajectory for pending in group]
        verdicts = [
            unfinished(verdict) if zeroes and trajectory.truncated else verdict
            for trajectory, verdict in zip(trajectories, verdicts, strict=True)
        ]
        totals = weighted_sums([verdict.rewards for verdict in verdicts], weights)
        solution, rollouts = task.traits.solution, []
        for i, trajectory in enumerate(trajectories):
            row = group[i].request.problem.row
            is_kept = not (zeroes and trajectory.truncated)
            rollout = Rollout(
                replace(trajectory, environment=None),
                verdicts[i],
                totals[i],
                masked=not trajectory.turns or (trajectory.truncated and truncated == "mask"),
                timed_out=raw[i] is TIMED_OUT,
                failure=failures[i],
                signature=self._signatures.of(task, _written(trajectory), row),
                solution=(solution(trajectory.response, row) or "") if solution else None,
                step_rewards=step_rewards(trajectory, verdicts[i], weights) if is_kept else (),
            )
            rollouts.append(rollout)
        return tuple(rollouts)

    def grade_all(
        self, groups: Sequence[Sequence[GradeRequest]], truncated: str = "auto"
    ) -> list[tuple[Rollout, ...]]:
        """For responses that are all at hand."""
        return [self.finish(pending, truncated) for pending in [*map(self.start, groups)]]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self.reward:
            self.reward.close()

    def _awaited(self, pending: PendingVerdict) -> tuple[Verdict, str | None]:
        """The verdict, and why there is none if grading failed."""
        trajectory = pending.request.trajectory
        if trajectory.timed_out:
            return TIMED_OUT, None
        if trajectory.failure:
            log.warning(f"An episode has failed. {trajectory.failure}", extra={"once": "episode"})
            return NO_VERDICT, trajectory.failure
        if not isinstance(outcome := pending.wait(), UsageError):
            return with_environment(outcome[pending.index], trajectory), None
        if not (self._tolerant and isinstance(outcome, GradingError)):
            raise outcome
        effect = "Such a response ranks last in training, and is left out of the scores."
        log.warning(f"{outcome}\n{effect}\n{outcome.trace}".rstrip(), extra={"once": "failure"})
        return NO_VERDICT, str(outcome)

    def _by_task(self, task: Task, batch: Sequence[GradeRequest]) -> list[Verdict]:
        [request] = batch
        trajectory = request.trajectory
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
    """An environment's reward replaces the task's grader, but not the user's functions."""
    replaced = request.trajectory.reward is not None and not task.config.reward
    return request.problem.graded and not (request.trajectory.is_broken() or replaced)


def _outcome(
    task: Task, batch: Sequence[GradeRequest], grade: Callable[[], list[Verdict]]
) -> list[Verdict] | UsageError:
    try:
        return [replace(v, rewards={k: finite(r) for k, r in v.rewards.items()}) for v in grade()]
    except TimeoutError:
        return [TIMED_OUT] * len(batch)
    except UsageError as error:
        failure = error
    except Exception as error:
        reason = describe_failure(error, task.config.name)
        failure = grading_error(f"the task's `grade` raised {reason}.", error)
        failure.__cause__ = error
    failure.args = (f"Grading {batch[0].problem.id}: {failure}",)
    return failure


def _written(trajectory: Trajectory) -> str:
    """The response, or all of the model's replies in an episode."""
    if trajectory.messages is None:
        return trajectory.response
    return "\n".join(message_text(m) for m in trajectory.replies() if m["role"] == "assistant")
