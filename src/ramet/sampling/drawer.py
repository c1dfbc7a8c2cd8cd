"""Puts a sampler of problems and one of prompt families together, into draws."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from ramet.config import Config
from ramet.records import (
    DEFAULT_FAMILY,
    UNCATEGORISED,
    Draw,
    Group,
    Metrics,
    Problem,
    Stream,
    Update,
)
from ramet.sampling.bandit import PromptBandit, RoundRobin
from ramet.sampling.curriculum import Curriculum
from ramet.sampling.order import Shuffled
from ramet.sampling.own import OwnSampler
from ramet.sampling.sampler import Outcome, Sampler

log = logging.getLogger(__name__)


class Drawer:
    def __init__(
        self, config: Config, problems: Sequence[Problem], families: Sequence[str]
    ) -> None:
        self._problems, self._families = problems, list(families)
        self._kind, self._order = _problem_sampler(config, problems)
        self._bandit = _family_sampler(config, families)
        self._drawn = 0
        self._ahead: list[Draw] = []

    def draw(self, count: int) -> list[Draw]:
        draws, self._ahead = self.ahead(count), self._ahead[count:]
        return draws

    def ahead(self, count: int) -> list[Draw]:
        """The draws that will come next, chosen now. They are saved, so a resume skips none."""
        if count > len(self._ahead):
            self._ahead += self._new(count - len(self._ahead))
        return self._ahead[:count]

    def _new(self, count: int) -> list[Draw]:
        families = [DEFAULT_FAMILY] * count
        if self._bandit is not None:
            families = [self._families[index] for index in self._bandit.draw(count)]
        pairs = enumerate(zip(self._order.draw(count), families, strict=True), self._drawn)
        self._drawn += count
        return [Draw(self._problems[i], Stream.TRAIN, n, family, i) for n, (i, family) in pairs]

    def observe(self, groups: Sequence[Group], update: Update) -> None:
        pairs = list(zip(groups, update.abs_advantages, strict=True))
        self._order.observe([_outcome(group.draw.index, group, sizes) for group, sizes in pairs])
        if self._bandit is not None:
            place = self._families.index
            self._bandit.observe([_outcome(place(g.draw.family), g, sizes) for g, sizes in pairs])

    def metrics(self) -> Metrics:
        found = {f"curriculum/{name}": value for name, value in self._order.metrics().items()}
        if self._bandit is not None:
            found |= {f"prompting/{name}": value for name, value in self._bandit.metrics().items()}
        return found

    def state_dict(self) -> dict[str, Any]:
        own = {name: sampler.state_dict() for name, sampler in self._adaptive().items()}
        ahead = [[draw.number, draw.family, draw.index] for draw in self._ahead]
        return {"drawn": self._drawn, "ahead": ahead, **own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A sampler that is turned on at a resume has no state, and starts afresh."""
        self._drawn = state["drawn"]
        self._ahead = [
            Draw(self._problems[index], Stream.TRAIN, number, family, index)
            for number, family, index in state.get("ahead", [])
            if index < len(self._problems) and family in self._families  # Or changes were accepted.
        ]
        if self._kind is None:
            self._order.load_state_dict(state)
        for name, sampler in self._adaptive().items():
            if name in state:
                sampler.load_state_dict(state[name])

    def _adaptive(self) -> dict[str, Sampler]:
        named = {self._kind: self._order, "prompting": self._bandit}
        return {name: sampler for name, sampler in named.items() if name and sampler is not None}


def _outcome(choice: int, group: Group, abs_advantages: Sequence[float]) -> Outcome:
    rewards = tuple(rollout.reward for rollout in group.rollouts)
    correct = tuple(bool(rollout.verdict.correct) for rollout in group.rollouts)
    return Outcome(choice, group.draw.number, rewards, correct, tuple(abs_advantages))


def _problem_sampler(config: Config, problems: Sequence[Problem]) -> tuple[str | None, Sampler]:
    """With the name of its state in a checkpoint. The plain order needs only the count of draws."""
    own = config.curriculum
    if own.sampler:
        return "own", OwnSampler(own.sampler, problems, config.seed)
    if own.objective == "off":
        return None, Shuffled(len(problems), f"{config.seed}/{Stream.TRAIN.value}")
    settings = own.model_dump(exclude={"category", "sampler"})
    return "curriculum", Curriculum([p.category for p in problems], seed=config.seed, **settings)


def _family_sampler(config: Config, families: Sequence[str]) -> Sampler | None:
    own = config.prompting
    if own.mode == "off":
        return None
    kind = PromptBandit if own.mode == "adaptive" else RoundRobin
    return kind(families, seed=config.seed, **own.model_dump(exclude={"mode", "families", "use"}))


def warn_of_arms(config: Config, train: Sequence[Problem], evaluated: Collection[Problem]) -> None:
    """Says what the curriculum will do with categories that leave it little to choose from."""
    own = config.curriculum
    if own.objective == "off":
        return
    arms = {problem.category for problem in train}
    lacking = [problem.id for problem in train if problem.category is None]
    if len(arms) == 1:
        what = "no category" if lacking else f"the category {train[0].category!r}"
        log.warning(
            "Every training problem has %s, so the curriculum has nothing to choose between and "
            "draws them evenly. Name a column in curriculum.category.",
            what,
        )
    elif lacking:
        log.warning(
            "%d training problems have no category, such as %s. They are one arm of the "
            "curriculum, %s.",
            *(len(lacking), lacking[0], UNCATEGORISED),
        )
    if empty := sorted({p.category for p in evaluated if p.category is not None} - arms):
        log.warning(
            "%d categories have no training problem, such as %r. They are evaluated, and never "
            "drawn.",
            *(len(empty), empty[0]),
        )
    spellings = Counter(name.casefold() for name in arms if name is not None)
    if alike := sorted(name for name in arms if name and spellings[name.casefold()] > 1):
        log.warning(
            "Categories that differ only in case are arms of their own: %s.", ", ".join(alike[:6])
        )
    if len(arms) > 1 and len(arms) * own.floor >= 1:
        log.warning(
            "%d categories at a floor of %g take up all the weight, so the curriculum draws them "
            "evenly. Set curriculum.floor below %.2g.",
            *(len(arms), own.floor, 1 / len(arms)),
        )
