"""How many groups are under way, when enough have ended, and which of them are taken."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from ramet.types import GroupRequest


@dataclass(frozen=True, slots=True)
class Lookahead:
    """How far generation runs ahead of training."""

    groups: int
    """How many are under way beside those that a step needs."""
    staleness: int
    """The most steps from a group's first token to its update."""
    is_partial: bool
    """Whether a step takes the groups that end first, and not those that were drawn first."""

    @classmethod
    def of(cls, prompts: int, staleness: int, *, is_async: bool, is_partial: bool) -> "Lookahead":
        """It runs `staleness` steps ahead, and partial rollouts let a group lag by one more."""
        if not (is_async or is_partial):
            return NO_LOOKAHEAD
        return cls(staleness * prompts, staleness + 1 if is_partial else staleness, is_partial)


NO_LOOKAHEAD = Lookahead(0, 0, is_partial=False)


@dataclass(frozen=True, slots=True)
class Quota:
    """The oldest `count` groups that have ended, once all the others can be left for later.

    Here two of three groups are wanted, and group 0 cannot be left:

    >>> quota = Quota(2, {0: 0, 1: 2, 2: 2})
    >>> quota.choose({1, 2}), quota.choose({0, 2})
    (None, [0, 2])
    """

    count: int
    later_places: Mapping[int, int]
    """For each group's number, the oldest first: how many groups the later steps train on before
    this one is too stale. Those that are left may have to take these places in their order."""

    @classmethod
    def all_of(cls, requests: Iterable[GroupRequest]) -> "Quota":
        later_places = {request.number: 0 for request in requests}
        return cls(len(later_places), later_places)

    def takes_all(self) -> bool:
        return self.count == len(self.later_places)

    def choose(self, ended: Collection[int]) -> list[int] | None:
        """The numbers of the groups to take, or None if more have to end first."""
        if len(ended) < self.count:
            return None
        chosen: list[int] = []
        num_left = 0
        for number, places in self.later_places.items():
            if number in ended and len(chosen) < self.count:
                chosen.append(number)
            elif num_left < places:
                num_left += 1
            else:
                return None
        return chosen if len(chosen) == self.count else None
