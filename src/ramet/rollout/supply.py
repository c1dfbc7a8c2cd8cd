"""A step's groups, with those of later steps generated meanwhile if staleness is allowed."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ramet.records import Draw, Group
from ramet.rollout.rollouts import Rollouts
from ramet.sampling.drawer import Drawer


@dataclass(slots=True)
class Supply:
    """Groups are trained in the order of their draws, so slow problems are trained as often."""

    sampler: Drawer
    rollouts: Rollouts
    prompts: int
    resample: int
    staleness: int
    steps: int
    _submitted: dict[int, int] = field(default_factory=dict)
    """For each draw that is under way, the step with whose weights it is generated."""
    _ready: dict[int, Group] = field(default_factory=dict)

    def gather(self, step: int) -> list[Group]:
        """Up to `resample` times, new prompts replace those with equal rewards.

        A replaced group is kept with its rollouts masked, so that the metrics still describe the
        policy and not the filter.
        """
        groups: list[Group] = []
        wanted = self.prompts
        for rounds_left in reversed(range(self.resample + 1)):
            fresh = self._next(step, wanted)
            dead = [rounds_left > 0 and has_equal_rewards(group) for group in fresh]
            groups += [_masked(g) if gone else g for g, gone in zip(fresh, dead, strict=True)]
            if not (wanted := sum(dead)):
                break
        return groups

    def _next(self, step: int, count: int) -> list[Group]:
        draws = self.sampler.draw(count)
        self._submit(step, draws)
        for steps in range(1, min(self.staleness, self.steps - step) + 1):
            self._submit(step, self.sampler.ahead(steps * self.prompts))
        while any(draw.number not in self._ready for draw in draws):
            self._ready |= {group.draw.number: group for group in self.rollouts.take()}
        return [
            replace(self._ready.pop(draw.number), staleness=step - self._submitted.pop(draw.number))
            for draw in draws
        ]

    def _submit(self, step: int, draws: Sequence[Draw]) -> None:
        if new := [draw for draw in draws if draw.number not in self._submitted]:
            self._submitted |= {draw.number: step for draw in new}
            self.rollouts.submit(new)


def has_equal_rewards(group: Group) -> bool:
    return len({r.reward for r in group.rollouts if not r.masked} - {None}) < 2


def _masked(group: Group) -> Group:
    return replace(group, rollouts=tuple(replace(r, masked=True) for r in group.rollouts))
