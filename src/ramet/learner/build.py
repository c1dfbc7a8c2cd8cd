"""Makes the learner that an algorithm's settings describe."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from ramet.algorithms import advantages, losses, plugins
from ramet.config import Config
from ramet.config.algorithm import ADVANTAGES, LOSSES
from ramet.config.presets import Algorithm, critic_lr, resolve_algorithm
from ramet.learner.components import (
    Component,
    EntropyBonus,
    GroupBaseline,
    Loss,
    NamedBaselines,
    Overlong,
    PolicyGradient,
    Reference,
)
from ramet.learner.critic import Critic
from ramet.learner.learner import Learner
from ramet.learner.microbatch import MicroBatchRunner
from ramet.learner.optimizer import Schedule
from ramet.learner.teacher import Teacher
from ramet.models.layers import enable_full_checkpointing
from ramet.models.policy import Policy
from ramet.utils.user_code import load_function


class Assembly:
    """Making one loads and tries the user's own functions, so do that before the weights load."""

    def __init__(self, config: Config, gated: Sequence[str] = ()) -> None:
        self._config, self._gated = config, gated
        self._algorithm = resolve_algorithm(config)
        self._loss = _loss(self._algorithm)
        self._by_group = _group_advantages(config, self._algorithm)

    def learner(self, policy: Policy, runner: MicroBatchRunner, steps: int) -> Learner:
        config, algorithm, optim = self._config, self._algorithm, self._config.optim
        if optim.activation_checkpointing:
            enable_full_checkpointing(policy.model)
        schedule = Schedule(optim.lr, steps, optim.warmup, optim.schedule)
        # Penalties come before the advantages, and those before the policy gradient.
        components: list[Component] = []
        if algorithm.overlong:
            components.append(Overlong(config.rollout.max_tokens, algorithm.overlong))
        if algorithm.kl:
            components.append(Reference(policy, runner, algorithm, config.rollout.temperature))
        if self._by_group is not None:
            components.append(GroupBaseline(self._by_group))
        elif algorithm.advantage == "gdpo":
            components.append(NamedBaselines(config.algorithm, self._gated))
        else:
            components.append(
                Critic(policy, runner, config, replace(schedule, peak=critic_lr(config)))
            )
        if weight := algorithm.policy_weight:
            components.append(
                PolicyGradient(self._loss, weight, proportional=algorithm.loss in LOSSES)
            )
        if config.algorithm.entropy:
            components.append(EntropyBonus(config.algorithm.entropy))
        if algorithm.distill_weight:
            components.append(Teacher(policy, runner, config, self._loss, algorithm.distill_weight))
        return Learner(policy, components, runner, config, schedule, algorithm.average)


def _group_advantages(config: Config, algorithm: Algorithm) -> Callable[[Tensor], Tensor] | None:
    spec = algorithm.advantage
    if spec not in ADVANTAGES:
        own = plugins.wrap_advantages(spec, load_function(spec, "algorithm.advantage"))
        plugins.try_advantages(own, config.rollout.samples)
        return own
    built_in: dict[str, Callable[[Tensor], Tensor]] = {
        "grpo": partial(advantages.grpo_advantages, epsilon=config.algorithm.epsilon),
        "dr_grpo": advantages.dr_grpo_advantages,
        "rloo": advantages.rloo_advantages,
    }
    return built_in.get(spec)


def _loss(algorithm: Algorithm) -> Loss:
    spec, low, high = algorithm.loss, algorithm.clip_low, algorithm.clip_high
    if spec not in LOSSES:
        own = plugins.wrap_loss(spec, load_function(spec, "algorithm.loss"))
        plugins.try_loss(own)
        return own
    built_in: dict[str, Loss] = {
        "clipped": partial(losses.clipped_loss, clip_low=low, clip_high=high),
        "gspo": partial(losses.gspo_loss, clip_low=low, clip_high=high),
        "cispo": partial(losses.cispo_loss, clip_high=high),
        "reinforce": losses.reinforce_loss,
    }
    return built_in[spec]
