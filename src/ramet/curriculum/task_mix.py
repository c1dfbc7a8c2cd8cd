"""Which task of a mix each problem is drawn from, when no curriculum chooses."""

from collections.abc import Mapping, Sequence
from typing import Any

from ramet.curriculum.base import Sampler, ShuffledSampler
from ramet.types import group_by


class TaskMix(Sampler):
    """The tasks take turns in proportion to their weights, so that every step has its shares.

    Each task's problems come from a shuffled queue that refills, so a small task repeats sooner.
    """

    def __init__(self, tasks: Sequence[str], weights: Mapping[str, float], seed: int | str) -> None:
        """`tasks` has the task of each problem."""
        self._members = group_by(range(len(tasks)), lambda index: tasks[index])
        total = sum(weights[task] for task in self._members)
        self._shares = {task: weights[task] / total for task in self._members}
        self._queues = {
            task: ShuffledSampler(len(members), f"{seed}/task/{task}")
            for task, members in self._members.items()
        }
        self._owed = dict.fromkeys(self._members, 0.0)
        """By how many draws each task is behind its share."""

    def draw(self, count: int) -> list[int]:
        chosen = []
        for _ in range(count):
            self._owed = {task: owed + self._shares[task] for task, owed in self._owed.items()}
            task = max(self._owed, key=self._owed.__getitem__)
            self._owed[task] -= 1
            chosen.append(self._members[task][self._queues[task].draw(1)[0]])
        return chosen

    def state_dict(self) -> dict[str, Any]:
        return {task: [self._owed[task], queue.drawn] for task, queue in self._queues.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for task, queue in self._queues.items():
            self._owed[task], queue.drawn = state.get(task, (0.0, 0))
