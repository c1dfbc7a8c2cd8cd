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
from ramet.learner.optimizer import LRSchedule
from ramet.learner.teacher import Teacher, load_teacher
from ramet.models.layers import enable_full_checkpointing
from ramet.models.policy import Policy
from ramet.utils.user_code import load_function


def build_learner(
    config: Config, policy: Policy, runner: MicroBatchRunner, steps: int, gated: Sequence[str] = ()
) -> Learner:
    """The learner of a run of so many steps. `gated` has the rewards under GDPO's gate."""
    algorithm, optim, rollout = resolve_algorithm(config), config.optim, config.rollout
    loss, group_advantages = build_objective(config)
    if optim.activation_checkpointing:
        enable_full_checkpointing(policy.model)
    schedule = LRSchedule(optim.lr, steps, optim.warmup, optim.schedule)
    # Penalties come before the advantages, and those before the policy gradient.
    components: list[Component] = []
    if algorithm.overlong:
        components.append(Overlong(rollout.max_tokens, algorithm.overlong))
    if algorithm.kl:
        components.append(Reference(policy, runner, algorithm, rollout.temperature))
    if group_advantages is not None:
        components.append(GroupBaseline(group_advantages))
    elif algorithm.advantage == "gdpo":
        components.append(NamedBaselines(config.algorithm, gated))
    else:
        own = replace(schedule, peak=critic_lr(config))
        components.append(
            Critic(policy, runner, config.critic, optim, own, config.algorithm.epsilon)
        )
    if weight := algorithm.policy_weight:
        components.append(PolicyGradient(loss, weight, proportional=algorithm.loss in LOSSES))
    if config.algorithm.entropy:
        components.append(EntropyBonus(config.algorithm.entropy))
    if weight := algorithm.distill_weight:
        model = load_teacher(policy, runner, config.teacher.model, config.trust_remote_code)
        components.append(
            Teacher(model, policy, runner, config.teacher, rollout.temperature, loss, weight)
        )
    return Learner(
        policy, components, runner, schedule, algorithm.average, optim, rollout, config.warmstart
    )


def build_objective(config: Config) -> tuple[Loss, Callable[[Tensor], Tensor] | None]:
    """The loss, and the advantage if it is a function of a group's rewards alone.

    A user's own functions are tried once, so call this before the weights load.
    """
    algorithm = resolve_algorithm(config)
    return _loss(algorithm), _group_advantages(config, algorithm)


def _group_advantages(config: Config, algorithm: Algorithm) -> Callable[[Tensor], Tensor] | None:
    spec = algorithm.advantage
    if spec not in ADVANTAGES:
        own = plugins.wrap_advantages(spec, load_function(spec, "algorithm.advantage"))
        plugins.try_advantages(own, config.rollout.samples)
        return own
    built_in: dict[str, Callable[[Tensor], Tensor] | None] = {
        "grpo": partial(advantages.grpo_advantages, epsilon=config.algorithm.epsilon),
        "dr_grpo": advantages.dr_grpo_advantages,
        "rloo": advantages.rloo_advantages,
        "gdpo": None,
        "gae": None,
    }
    return built_in[spec]


def _loss(algorithm: Algorithm) -> Loss:
    spec, low, high = algorithm.loss, algorithm.clip_low, algorithm.clip_high
    if spec not in LOSSES:
        own = plugins.wrap_loss(spec, load_function(spec, "algorithm.loss"))
        plugins.try_loss(own)
        return own
    built_in: dict[str, Loss] = {
        "clipped": partial(losses.clipped_loss, clip_low=low, clip_high=high),
        "gspo": partial(losses.gspo_loss, clip_low=low, clip_high=high),
        "sequence": partial(losses.gspo_loss, clip_low=low, clip_high=high),
        "cispo": partial(losses.cispo_loss, clip_high=high),
        "reinforce": losses.reinforce_loss,
    }
    return built_in[spec]
