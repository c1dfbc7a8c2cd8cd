"""Makes the learner that an algorithm's settings describe."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pkgutil import resolve_name
from typing import Any

from torch import Tensor

from ramet.config import Config
from ramet.config.methods import ADVANTAGES, LOSSES, Method
from ramet.config.presets import learning_rates, resolve_algorithm
from ramet.learner.advantages import GroupBaseline
from ramet.learner.components import (
    AdaptiveEntropyBonus,
    Component,
    EntropyBonus,
    Imitation,
    Loss,
    Overlong,
    PolicyGradient,
    Reference,
    RouterLoss,
)
from ramet.learner.critic import Critic
from ramet.learner.learner import Learner, Objective
from ramet.learner.microbatch import MicroBatchRunner
from ramet.learner.optimizer import LRSchedule
from ramet.learner.plugins import Plugin, UserAdvantage, UserLoss, try_advantage, try_loss
from ramet.learner.teacher import Teacher, load_teacher
from ramet.models.layers import enable_full_checkpointing
from ramet.models.lora import adapter_settings
from ramet.models.policy import Policy
from ramet.models.router import config_router_loss


def build_learner(config: Config, policy: Policy, runner: MicroBatchRunner, steps: int) -> Learner:
    """The learner of a run of so many steps."""
    algorithm, optim, rollout = resolve_algorithm(config), config.optim, config.rollout
    temperature = 1.0 if algorithm.supervised else rollout.temperature
    settings = config.algorithm.model_dump() | asdict(algorithm) | {"steps": steps}
    if optim.activation_checkpointing is True:
        enable_full_checkpointing(policy.model)
    rates = learning_rates(config, adapter=bool(adapter_settings(policy.model)["rank"]))
    schedule = LRSchedule.of(optim, rates["optim.lr"], steps)
    loss_plugin = None if algorithm.loss in LOSSES else Plugin(algorithm.loss, "algorithm.loss")
    # Penalties come before the advantages, and those before the policy gradient.
    components: list[Component] = []
    if algorithm.overlong:
        components.append(Overlong(rollout.max_tokens, algorithm.overlong))
    if algorithm.kl or (loss_plugin and "reference_logprobs" in loss_plugin.wants):
        components.append(Reference(policy, runner, algorithm, temperature))
    if algorithm.advantage_row.baseline == "critic":
        critic_schedule = replace(schedule, peak=rates["critic.lr"])
        options = config.algorithm.epsilon, algorithm.credit
        components.append(Critic(policy, runner, config.critic, optim, critic_schedule, *options))
    elif algorithm.advantage in ADVANTAGES:
        components.append(GroupBaseline(_function(algorithm.advantage_row, settings)))
    else:
        components.append(UserAdvantage(Plugin(algorithm.advantage, "algorithm.advantage"), steps))
    loss: Loss
    if loss_plugin is None:
        row = algorithm.loss_row
        loss = Loss(_function(row, settings), reads_sampler=row.reads_sampler)
    else:
        loss = UserLoss(loss_plugin, policy, runner, temperature, steps)
        components.append(loss)
    if algorithm.supervised:
        components.append(Imitation())
    if weight := algorithm.policy_weight:
        components.append(PolicyGradient(runner, loss, weight))
    if target := config.algorithm.entropy_target:
        rate = config.algorithm.entropy_rate
        components.append(AdaptiveEntropyBonus(config.algorithm.entropy, target, rate))
    elif config.algorithm.entropy:
        components.append(EntropyBonus(config.algorithm.entropy))
    if weight := algorithm.distill_weight:
        model = load_teacher(
            policy, runner, config.teacher.model, config.trust_remote_code, config.vision
        )
        teacher = Teacher(model, policy, runner, config.teacher, temperature, loss, weight)
        components.append(teacher)
    setting = config.algorithm.router_loss
    if router_weight := config_router_loss(policy.model) if setting == "auto" else setting:
        components.append(RouterLoss(router_weight))  # It follows what the others find to teach.
    warm_steps = config.warmstart.steps
    warm = LRSchedule(rates["warmstart.lr"], warm_steps, warm_steps // 10, "linear")
    objective = Objective(components, schedule, algorithm.average, temperature)
    return Learner(policy, runner, objective, Objective([Imitation()], warm), optim, rollout)


def try_plugins(config: Config) -> None:
    """Calls a user's own advantage and loss once, to find errors before the weights load."""
    algorithm = resolve_algorithm(config)
    if algorithm.advantage not in ADVANTAGES:
        try_advantage(algorithm.advantage, config.rollout.samples)
    if algorithm.loss not in LOSSES:
        try_loss(algorithm.loss)


def _function(row: Method, settings: dict[str, Any]) -> Callable[..., Tensor]:
    return partial(resolve_name(row.function), **{key: settings[key] for key in row.settings})
