"""The task, sampler, reward and advantage with which ramet does what TRL does."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ramet.algorithms.advantages import dr_grpo_advantages, grpo_advantages
from ramet.curriculum.base import Sampler
from ramet.errors import UsageError
from ramet.evaluation.built_in_grader import BuiltInGrader
from ramet.execution.binder import Binding
from ramet.tasks.base import Task, Traits
from ramet.trl.logs import LoggedMetrics, TrainerState
from ramet.types import Message, Row, Verdict

EPSILON = 1e-4
"""What TRL adds to a standard deviation."""
SET_COLUMN = "eval_dataset_name"
"""A dict of evaluation sets becomes one set, whose categories are in this column."""


class PromptColumn(Task):
    """TRL's rows: the column `prompt` is text or a conversation, and is used as it is."""

    traits = Traits(verbatim=True)

    def read(self, row: Row) -> Row:
        if not isinstance(row.get("prompt"), str | list) or not row["prompt"]:
            raise ValueError(
                f"it has no `prompt` of text or messages. Its columns: {', '.join(row)}"
            )
        if isinstance(row["prompt"], list) != (self.config.frame == "chat"):
            raise ValueError("some prompts are text and others are messages. Make them alike")
        return row

    def prompt(self, problem: Row) -> str | list[Message]:
        prompt: str | list[Message] = problem["prompt"]
        return prompt

    def category(self, problem: Row) -> str | None:
        return problem.get(SET_COLUMN)

    def grade(self, response: str, problem: Row) -> Verdict:
        raise UsageError("There is nothing to grade with. Give reward_funcs.")


class InOrder(Sampler):
    """The problems in the order of the data. Each epoch leaves out its last, partial batch."""

    def __init__(self, rows: Sequence[Row], categories: object, seed: int) -> None:
        self._size, self._drawn = len(rows), 0

    def draw(self, count: int) -> list[int]:
        start, used = self._drawn, self._size - self._size % count or self._size
        self._drawn += count
        return [number % used for number in range(start, self._drawn)]

    def state_dict(self) -> dict[str, Any]:
        return {"drawn": self._drawn}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._drawn = state["drawn"]


class TrlReward:
    """A function that is called as TRL calls it, whatever its signature, and told TRL's steps."""

    def __init__(
        self, function: Any, updates: int, steps_an_epoch: int, logged: LoggedMetrics
    ) -> None:
        self.func = function
        self._updates = updates
        self._steps_an_epoch = steps_an_epoch
        self._logged = logged

    def __call__(self, trainer_state: Any, **offered: Any) -> Any:
        if isinstance(self.func, BuiltInGrader):
            columns = {name: cells for name, cells in offered.items() if isinstance(cells, list)}
            columns["prompt"] = offered["prompts"]
            return [
                self.func(
                    reply if isinstance(reply, str) else reply[-1]["content"],
                    {name: cells[i] for name, cells in columns.items()},
                )
                for i, reply in enumerate(offered["completions"])
            ]
        step, steps = trainer_state.global_step, trainer_state.max_steps
        epoch = step / self._steps_an_epoch
        offered["trainer_state"] = TrainerState(step * self._updates, steps * self._updates, epoch)
        offered["log_metric"] = self._logged.add
        parameters = [*inspect.signature(self.func).parameters.values()]
        return Binding.of_keywords(parameters).call(self.func, offered)


def trl_advantages(
    rollouts: Sequence[Sequence[Row]],
    *,
    weights: Mapping[str, float] = {},
    scale: str = "group",
    decoupled: bool = False,
    by_sequence: bool = False,
) -> Tensor:
    """TRL's advantages: a missing reward counts as 0, and a masked response is in the baseline.

    With `by_sequence`, TRL's loss also has the masked responses in its denominator.
    """
    values = [
        [[_number(row["rewards"].get(name)) for name in weights] for row in group]
        for group in rollouts
    ]
    named = torch.tensor(values, dtype=torch.float64)
    unscored = named.isnan().all(-1)
    if decoupled:
        named = grpo_advantages(named.mT, epsilon=EPSILON).mT.double()
    rewards = (named * named.new_tensor([*weights.values()])).nansum(-1)
    rewards = rewards.masked_fill(unscored, torch.nan)
    if decoupled:
        advantages = grpo_advantages(rewards.view(1, -1), epsilon=EPSILON).view_as(rewards)
    elif scale == "group":
        advantages = grpo_advantages(rewards, epsilon=EPSILON)
    else:
        advantages = dr_grpo_advantages(rewards)
        if scale == "batch" and advantages.any():
            advantages = advantages / (rewards[~unscored].std() + EPSILON)
    counted = torch.tensor([not row["masked"] for group in rollouts for row in group])
    return advantages * counted.float().mean() if by_sequence else advantages


def _number(reward: float | None) -> float:
    return torch.nan if reward is None else reward
