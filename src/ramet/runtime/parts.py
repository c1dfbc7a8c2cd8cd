"""The learner and the rollouts, as every rank makes them, and as the first rank drives them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from ramet.learner.assembly import Assembly
from ramet.learner.learner import Learner
from ramet.learner.passes import Passes
from ramet.records import Draw, Group, Stream
from ramet.rollout.rollouts import LocalRollouts, Sources, collect
from ramet.runtime.machine import Machine
from ramet.runtime.relay import Relay, Reply, reply_of
from ramet.team import Team

SHARED_METHODS = ("step", "imitate", "whole_weights", "whole_state", "restore", "start_from")
"""Those of the learner in which every rank takes part."""


class Parts:
    def __init__(
        self, machine: Machine, assembly: Assembly, team: Team, steps: int, *, generates: bool
    ) -> None:
        self._machine, self._team = machine, team
        policy, placement = machine.load(), machine.placement
        self.local: dict[Stream, LocalRollouts] = {}
        if generates:
            self.local = machine.rollouts(policy, own_copy=team.size > 1, updated_here=True)
        machine.compile_update(policy)
        passes = Passes(placement.pack_tokens, placement.dtype, team)
        self.learner: Learner = assembly.learner(policy, passes, steps)
        self.sources: Sources = self.local
        self.seen_by_all = team.shared(lambda path: all(team.gathered(Path.exists(path))))
        if team.size > 1:
            for name in SHARED_METHODS:
                setattr(self.learner, name, team.shared(getattr(self.learner, name)))
            split = _Split(team.shared(self._refresh), team.shared(self._generate))
            self.sources = dict.fromkeys(self.local, split)

    def export(self, path: Path) -> None:
        policy = self.learner.policy
        if self._team.size > 1:
            policy = self._machine.load(torch.device("cpu"))
            policy.load(self.learner.whole_weights())
        self._machine.export(policy, path)

    def _refresh(self) -> None:
        self.local[Stream.TRAIN].load(self.learner.weights())

    def _generate(self, draws: Sequence[Draw]) -> list[Reply]:
        own = draws[self._team.rank :: self._team.size]
        return self._team.gathered(reply_of(lambda: collect(self.local[draws[0].stream], own)))


@dataclass(slots=True)
class _Split:
    """Rollouts for which each rank generates and grades its share of the draws."""

    refresh: Callable[[], None]
    generate: Callable[[Sequence[Draw]], list[Reply]]
    _waiting: tuple[Draw, ...] = ()
    _relay: Relay = field(default_factory=Relay)

    def load(self, weights: dict[str, Tensor]) -> None:
        self.refresh()  # These are one rank's shards. Each rank has its own at hand.

    def submit(self, draws: Sequence[Draw]) -> None:
        self._waiting += tuple(draws)

    def take(self) -> list[Group]:
        draws, self._waiting = self._waiting, ()
        return self._relay.groups(self.generate(draws))
