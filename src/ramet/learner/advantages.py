"""The built-in advantages that need no model. `config/methods.py` has a row for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ramet.algorithms import advantages
from ramet.config.algorithm import Credit, Gate
from ramet.learner.batch import Batch
from ramet.learner.components import Component, LossTerm
from ramet.types import by_task, reward_names


@dataclass(frozen=True, slots=True)
class GroupBaseline(Component):
    """Gives each token the advantage that a function gives its rollout, or its turn."""

    function: Callable[[Batch], Tensor]

    def prepare(self, batch: Batch) -> Sequence[LossTerm]:
        rows = self.function(batch).flatten(0, 1)
        batch.set_advantages(rows[:, None] if rows.dim() == 1 else rows.gather(1, batch.turns))
        return []


def grpo(batch: Batch, credit: Credit, epsilon: float) -> Tensor:
    if credit == "turn":
        return advantages.turn_advantages(batch.turn_rewards(), epsilon=epsilon)
    return advantages.grpo_advantages(batch.group_rewards(), epsilon=epsilon)


def dr_grpo(batch: Batch, credit: Credit) -> Tensor:
    if credit == "turn":
        return advantages.turn_advantages(batch.turn_rewards())
    return advantages.dr_grpo_advantages(batch.group_rewards())


def rloo(batch: Batch, credit: Credit) -> Tensor:
    if credit == "turn":
        return advantages.turn_advantages(batch.turn_rewards())
    return advantages.rloo_advantages(batch.group_rewards())


def maxrl(batch: Batch) -> Tensor:
    return advantages.maxrl_advantages(batch.correct())


def passk(batch: Batch, k: int, final_k: int, steps: int) -> Tensor:
    """k falls to `final_k` in equal stages over the run."""
    fall, done = k - final_k, batch.step - 1
    if steps > fall:
        k -= done * (fall + 1) // steps
    else:  # There are too few steps for every k, so some are passed over.
        k -= done * fall // max(steps - 1, 1)
    batch.metrics["k"] = k
    return advantages.passk_advantages(batch.correct(), k)


def gdpo(
    batch: Batch,
    epsilon: float,
    gate: Gate,
    hard_reward: str,
    gate_threshold: float,
    gate_quantile: float,
) -> Tensor:
    """Each named reward is gated, and normalised by itself. Tensors are [groups, samples, names].

    The gate asks whether a response is correct, unless the settings ask about a reward's value.
    """
    groups = batch.groups
    if not (names := reward_names(rollout.verdict.rewards for rollout in batch.rollouts)):
        return torch.zeros_like(batch.group_rewards())
    weights = torch.tensor([[[g.weights.get(name, 1.0) for name in names]] for g in groups])
    # A cost with a negative weight is turned into a reward, or the gate's 0 would be its best.
    signs = torch.where(weights < 0, -1.0, 1.0)
    rewards = torch.stack([batch.named_reward(name) for name in names], -1) * signs
    applies = _is_given_by_task(batch, names)
    hards = [g.deciding_reward if hard_reward == "auto" else hard_reward for g in groups]
    is_easy = applies & torch.tensor([[[name != hard for name in names]] for hard in hards])
    if gate != "off" and is_easy.any():
        by_value = hard_reward != "auto" or gate == "percentile" or gate_threshold != 0.5
        bars = {h: batch.named_reward(h) if h and by_value else batch.correct() for h in {*hards}}
        bar = torch.stack([bars[hard][group] for group, hard in enumerate(hards)])[..., None]
        limits = {"threshold": gate_threshold, "quantile": gate_quantile}
        at_gate = batch.by_group(batch.counted) & is_easy.any(-1)
        failed = advantages.gated_out(bar, gate, **limits)[..., 0] & at_gate
        batch.metrics["gated_out"] = float(failed.sum() / at_gate.sum().clamp(min=1))
        gated = advantages.gate_rewards(torch.cat([bar, rewards], -1), gate, **limits)[..., 1:]
        # Where the hard reward is missing for a whole group, the gate holds nothing back.
        rewards = torch.where(is_easy & ~bar.isnan().all(1, keepdim=True), gated, rewards)
    for column, name in enumerate(names):
        is_dead = ~advantages.gdpo_advantages(rewards[applies[:, 0, column], :, column, None]).any(
            1
        )
        batch.metrics[f"dead_groups/{name}"] = float(is_dead.double().mean())
    return advantages.gdpo_advantages(rewards, weights.abs(), epsilon=epsilon)


def _is_given_by_task(batch: Batch, names: Sequence[str]) -> Tensor:
    """[groups, 1, names]: whether any verdict of the group's task names that reward."""
    given = {
        task: reward_names(rollout.verdict.rewards for g in groups for rollout in g.rollouts)
        for task, groups in by_task(batch.groups).items()
    }
    tasks = (group.request.problem.task for group in batch.groups)
    return torch.tensor([[[name in given[task] for name in names]] for task in tasks])
