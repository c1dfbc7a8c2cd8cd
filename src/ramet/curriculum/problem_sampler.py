"""Joins a sampler of problems and one of prompt families, as the settings choose them."""

import ast
import inspect
import json
import logging
import math
import operator
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

from ramet.config.algorithm import CurriculumConfig, PromptingConfig
from ramet.curriculum.bandit import PromptBandit, RoundRobin
from ramet.curriculum.base import Outcome, Sampler, ShuffledSampler
from ramet.curriculum.curriculum import Curriculum
from ramet.curriculum.difficulty import DifficultySampler
from ramet.curriculum.task_mix import TaskMix
from ramet.errors import UsageError
from ramet.execution.user_code import load_object, wrap_user_errors
from ramet.types import (
    DEFAULT_FAMILY,
    UNCATEGORISED,
    Group,
    GroupRequest,
    Metrics,
    Problem,
    Stream,
    Update,
)

log = logging.getLogger(__name__)

SETTING = "curriculum.sampler"
LITERAL = "python literal"


class ProblemSampler:
    """Makes each group's request: which problem to ask, and in which prompt family."""

    def __init__(
        self,
        problems: Sequence[Problem],
        families: Sequence[str],
        curriculum: CurriculumConfig,
        prompting: PromptingConfig,
        seed: int,
        task_weights: Mapping[str, float] | None = None,
    ) -> None:
        self._problems = problems
        self._families = list(families)
        self._kind, self._order = _build_row_sampler(curriculum, problems, seed, task_weights or {})
        self._bandit = _build_bandit(prompting, families, seed)
        self._drawn = 0
        self._ahead: list[GroupRequest] = []

    def draw(self, count: int) -> list[GroupRequest]:
        draws, self._ahead = self.ahead(count), self._ahead[count:]
        return draws

    def ahead(self, count: int) -> list[GroupRequest]:
        """The draws that will come next, chosen now. They are saved, so a resume skips none."""
        if count > len(self._ahead):
            self._ahead += self._new(count - len(self._ahead))
        return self._ahead[:count]

    def remove(self, numbers: Collection[int]) -> None:
        """Takes these draws out of those that are `ahead`, wherever they stand."""
        self._ahead = [draw for draw in self._ahead if draw.number not in numbers]

    def _new(self, count: int) -> list[GroupRequest]:
        families = [DEFAULT_FAMILY] * count
        if self._bandit is not None:
            families = [self._families[index] for index in self._bandit.draw(count)]
        pairs = enumerate(zip(self._order.draw(count), families, strict=True), self._drawn)
        self._drawn += count
        return [
            GroupRequest(self._problems[i], Stream.TRAIN, n, family, i) for n, (i, family) in pairs
        ]

    def observe(self, groups: Sequence[Group], update: Update) -> None:
        outcomes = [*map(_outcome, groups, update.abs_advantages)]
        self._order.observe(outcomes)
        if self._bandit is not None:
            families = (self._families.index(group.request.family) for group in groups)
            pairs = zip(outcomes, families, strict=True)
            self._bandit.observe([replace(outcome, choice=family) for outcome, family in pairs])

    def metrics(self) -> Metrics:
        metrics = {f"curriculum/{name}": value for name, value in self._order.metrics().items()}
        of_families = {} if self._bandit is None else self._bandit.metrics()
        return metrics | {f"prompting/{name}": value for name, value in of_families.items()}

    def state_dict(self) -> dict[str, Any]:
        states = {name: sampler.state_dict() for name, sampler in self._adaptive().items()}
        ahead = [[draw.number, draw.family, draw.index] for draw in self._ahead]
        return {"drawn": self._drawn, "ahead": ahead, **states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A sampler that is turned on at a resume has no state, and starts afresh."""
        self._drawn = state["drawn"]
        self._ahead = [
            GroupRequest(self._problems[index], Stream.TRAIN, number, family, index)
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


def _outcome(group: Group, abs_advantages: Sequence[float]) -> Outcome:
    rewards = tuple(rollout.reward for rollout in group.rollouts)
    correct = tuple(rollout.verdict.correct for rollout in group.rollouts)
    return Outcome(
        group.request.index, group.request.number, rewards, correct, tuple(abs_advantages)
    )


def _build_row_sampler(
    config: CurriculumConfig, problems: Sequence[Problem], seed: int, weights: Mapping[str, float]
) -> tuple[str | None, Sampler]:
    """The sampler of problems, with the name of its state in a checkpoint if it has one."""
    arms, tasks = [_arm(config, problem) for problem in problems], [p.task for p in problems]
    is_equal = config.shares == "equal" and config.is_by_category()
    if (config.sampler or is_equal) and len(set(weights.values()) - {0}) > 1:
        setting = SETTING if config.sampler else "curriculum.shares"
        raise UsageError(
            f"{setting} would overrule the tasks' weights. Leave out one or the other."
        )
    if config.sampler:
        return "own", UserSampler(config.sampler, problems, arms, seed)
    if config.objective == "difficulty":
        return "difficulty", DifficultySampler(problems, config, seed, weights)
    if config.is_by_category():
        settings, counts = config.model_dump(exclude={"category", "sampler"}), Counter(tasks)
        sizes = [weights[task] / counts[task] for task in tasks] if weights else None
        return "curriculum", Curriculum(arms, seed=seed, sizes=sizes, **settings)
    if weights:
        return "tasks", TaskMix(tasks, weights, seed)
    return None, ShuffledSampler(len(problems), f"{seed}/{Stream.TRAIN.value}")


def _arm(config: CurriculumConfig, problem: Problem) -> str | None:
    """In a mix the curriculum chooses among the tasks, or among their categories if it is told."""
    if not problem.task:
        return problem.category
    is_split = config.category != "auto" and problem.category
    return f"{problem.task}/{problem.category}" if is_split else problem.task


def _build_bandit(config: PromptingConfig, families: Sequence[str], seed: int) -> Sampler | None:
    if config.mode == "off":
        return None
    kind = PromptBandit if config.mode == "adaptive" else RoundRobin
    return kind(families, seed=seed, **config.model_dump(exclude={"mode", "families", "use"}))


def warn_about_categories(
    config: CurriculumConfig, train: Sequence[Problem], evaluated: Collection[Problem]
) -> None:
    """Says what the curriculum will do with categories that leave it little to choose from."""
    if not config.is_by_category():
        return
    arms = {_arm(config, problem) for problem in train}
    lacking = [problem.id for problem in train if _arm(config, problem) is None]
    if len(arms) == 1:
        what = "no category" if lacking else f"the category {_arm(config, train[0])!r}"
        log.warning(
            f"Every training problem has {what}, so the curriculum has nothing to choose between "
            "and draws them evenly. Name a column in curriculum.category, or choose by problem "
            "with the objective difficulty."
        )
    elif lacking:
        log.warning(
            f"{len(lacking)} training problems have no category, such as {lacking[0]}. They are "
            f"drawn as {UNCATEGORISED} (see curriculum.uncategorised)."
        )
    if empty := sorted({p.category for p in evaluated if p.category is not None} - arms):
        log.warning(
            f"{len(empty)} categories have no training problem, such as {empty[0]!r}. They are "
            "evaluated, and never drawn."
        )
    if config.floor != "auto" and len(arms) > 1 and len(arms) * config.floor >= 1:
        log.warning(
            f"{len(arms)} categories at a floor of {config.floor:g} take up all the weight, so the "
            f"curriculum draws them evenly. Set curriculum.floor below {1 / len(arms):.2g}."
        )


class UserSampler(Sampler):
    """The user's class from curriculum.sampler, with its mistakes explained."""

    def __init__(
        self, spec: str, problems: Sequence[Problem], categories: list[str | None], seed: int
    ) -> None:
        kind, sampler = load_object(spec, SETTING), None
        rows = [dict(problem.row) for problem in problems]
        with suppress(TypeError):  # It cannot be called so. Its own errors are UsageErrors.
            inspect.signature(kind).bind(rows, categories, seed)
            sampler = wrap_user_errors(kind, spec, SETTING)(rows, categories, seed)
        if not isinstance(sampler, Sampler):
            raise UsageError(
                f"{spec} does not make a sampler. Give a subclass of ramet.Sampler, which is made "
                "from (rows, categories, seed) after the split, or a function that makes one so."
            )
        self._spec = spec
        self._sampler = sampler
        self._num_problems = len(problems)
        # Tried now, and not at the first checkpoint.
        self.load_state_dict(self.state_dict())

    def draw(self, count: int) -> list[int]:
        drawn = self._call("draw", count)
        try:
            indices = [operator.index(index) for index in drawn]
        except TypeError:
            indices = []
        if len(indices) != count or not all(0 <= index < self._num_problems for index in indices):
            raise UsageError(
                f"{self._spec} drew {drawn!r:.100}. Return {count} whole numbers from 0 to "
                f"{self._num_problems - 1}, which are places among the problems."
            )
        return indices

    def observe(self, outcomes: Sequence[Outcome]) -> None:
        self._call("observe", outcomes)

    def metrics(self) -> dict[str, float]:
        metrics = self._call("metrics")
        try:
            numbers = {str(name): float(value) for name, value in metrics.items()}
        except (AttributeError, TypeError, ValueError):
            raise UsageError(
                f"The metrics of {self._spec} are {metrics!r:.100}. Return a dict of numbers."
            ) from None
        return {name: value for name, value in numbers.items() if math.isfinite(value)}

    def state_dict(self) -> dict[str, Any]:
        """What JSON would change, such as a number as a key, is kept as Python writes it."""
        state: dict[str, Any] = self._call("state_dict")
        with suppress(TypeError, ValueError):
            if json.loads(json.dumps(state)) == state:
                return deepcopy(state)
        with suppress(SyntaxError, ValueError):
            if ast.literal_eval(text := repr(_plain(state))) == state:
                return {LITERAL: text}
        raise UsageError(
            f"The state of {self._spec} cannot be saved: {state!r:.100}. Use only finite numbers, "
            "text, None, lists, tuples, sets and dicts."
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        is_literal = isinstance(state, dict) and LITERAL in state
        self._call("load_state_dict", ast.literal_eval(state[LITERAL]) if is_literal else state)

    def _call(self, method: str, *arguments: Any) -> Any:
        return wrap_user_errors(getattr(self._sampler, method), self._spec, SETTING)(*arguments)


def _plain(value: Any) -> Any:
    """With each Counter or defaultdict as a dict."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [*map(_plain, value)] if isinstance(value, list) else value
