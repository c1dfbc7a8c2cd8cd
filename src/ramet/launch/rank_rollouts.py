"""Rollouts from all the learner's ranks, each of which generates and grades its share."""

from collections.abc import Callable, Sequence
from itertools import count

from torch import Tensor

from ramet.distributed.group import WorkerGroup
from ramet.errors import UsageError
from ramet.launch.captured import Captured, capturing
from ramet.rollout.quota import Quota
from ramet.rollout.replies import GroupReplies
from ramet.rollout.worker import LocalRolloutWorker
from ramet.types import Group, GroupRequest

ROUNDS_A_RESPONSE, MAX_ROUND_STEPS = 32, 32
"""If a step leaves groups for later, the ranks compare what has ended so often in the longest
response, and at least every so many decode steps. Steps, unlike seconds, repeat in a resume."""


class RankRollouts:
    """A `RolloutWorker` on rank 0, which drives the local worker of every rank."""

    def __init__(
        self,
        worker: LocalRolloutWorker,
        ranks: WorkerGroup,
        weights: Callable[[], dict[str, Tensor]],
    ) -> None:
        """Every rank makes one. `weights` gives its shards of the learner's."""
        self._worker, self._ranks, self._weights = worker, ranks, weights
        self._requests: list[GroupRequest] = []
        self._saved: GroupReplies = {}
        self._replies: GroupReplies = {}
        self._take_shares = ranks.collective(self._take_share)

    def update_weights(self, weights: dict[str, Tensor]) -> None:
        """The ranks gather the weights together as they start to generate."""

    def submit(self, requests: Sequence[GroupRequest], saved: GroupReplies) -> None:
        self._requests += requests
        self._saved |= saved

    def take(self, quota: Quota) -> list[Group]:
        shares = self._take_shares(self._requests, self._saved, quota)
        self._requests, self._saved, self._replies = [], {}, {}
        groups = []
        for share in shares:
            taken, replies = share.release()
            groups += taken
            self._replies |= replies
        return sorted(groups, key=lambda group: group.request.number)

    def replies(self) -> GroupReplies:
        return self._replies

    def _take_share(
        self, requests: Sequence[GroupRequest], saved: GroupReplies, quota: Quota
    ) -> list[Captured]:
        share = [r for r in requests if r.number % self._ranks.size == self._ranks.rank]
        self._worker.update_weights(self._weights())
        self._worker.submit(share, {r.number: saved[r.number] for r in share if r.number in saved})
        return self._ranks.all_gather(capturing(self._generate)(quota))

    def _generate(self, quota: Quota) -> tuple[list[Group], GroupReplies]:
        worker = self._worker
        try:
            if quota.takes_all():
                worker.play(until=lambda: False)
                chosen = list(quota.later_places)
            else:
                chosen = self._play_in_rounds(quota)
        finally:
            worker.pause()
        return worker.finish([n for n in chosen if n in worker.open]), worker.replies()

    def _play_in_rounds(self, quota: Quota) -> list[int]:
        """Returns the groups that the quota chooses, or none if another rank has failed."""
        steps = 0  # What an earlier step has left may be enough.
        while True:
            played = capturing(self._play)(steps)
            by_rank = self._ranks.all_gather(played.result)
            played.release()
            if any(isinstance(result, UsageError) for result in by_rank):
                return []
            if (chosen := quota.choose(set().union(*by_rank))) is not None:
                return chosen
            steps = min(1 + self._worker.sampling.max_tokens // ROUNDS_A_RESPONSE, MAX_ROUND_STEPS)

    def _play(self, steps: int) -> set[int]:
        """For so many decode steps. Returns this rank's groups that have ended."""
        steps_done = count()
        self._worker.play(until=lambda: next(steps_done) == steps)
        return self._worker.ended
