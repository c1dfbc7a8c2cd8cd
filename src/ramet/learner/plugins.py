"""A user's own advantage or loss function, which is given what it names as parameters."""

import inspect
import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ramet.errors import UsageError
from ramet.execution.binder import Binding, bind, num_places
from ramet.execution.objects import is_object, pickle_by_value
from ramet.execution.user_code import instantiated, load_object, wrap_user_errors
from ramet.learner.batch import Batch, MicroBatch, indices, put
from ramet.learner.components import Component, ForwardOutput, Loss, LossTerm
from ramet.learner.microbatch import MicroBatchRunner
from ramet.models.lm_head import LogprobOptions
from ramet.models.packing import Pack
from ramet.models.policy import Policy
from ramet.rewards.records import rollout_rows
from ramet.types import reward_names

USUAL = {
    "algorithm.advantage": ("rewards",),
    "algorithm.loss": ("logprobs", "old_logprobs", "advantages", "mask"),
}
"""What a function's first parameters are given, whatever they are called."""
FURTHER = {
    "algorithm.advantage": (
        "correct",
        "named_rewards",
        "lengths",
        "logprobs",
        "mask",
        "rollouts",
        "turn_rewards",
        "turns",
    ),
    "algorithm.loss": (
        "entropy",
        "old_entropy",
        "reference_logprobs",
        "step_entropy",
        "step_logprobs",
        "step_advantages",
    ),
}
SHARED = ("step", "steps", "log")


class Plugin:
    """A function, and which of the values on offer each of its parameters is given."""

    def __init__(self, spec: str, setting: str) -> None:
        self.spec, self._setting = spec, setting
        self._function = function = instantiated(load_object(spec, setting), spec, setting)
        if not callable(function):
            raise UsageError(f"{spec}, given as {setting}, is not a function.")
        self._binding = _bind(spec, setting, getattr(function, "forward", function))
        self.wants = {*self._binding.by_place, *self._binding.by_name}

    def __call__(self, offered: Mapping[str, Callable[[], Any]]) -> Any:
        """Only the values that it wants are made."""
        call = wrap_user_errors(self._function, self.spec, self._setting)
        return self._binding.call(call, {name: offered[name]() for name in self.wants})

    def rehearse(self, values: Mapping[str, Any], check: Callable[[object], Tensor]) -> None:
        """Checks its result for made-up values, unless it wants others. It is not used again."""
        if is_object(self.spec):  # The run has the same object, whose state must not be disturbed.
            try:
                self._function = pickle.loads(pickle_by_value(self._function))
            except Exception:  # Whatever an object's own pickling raises.
                return
        values = {**values, "step": 1, "steps": 2, "log": lambda name, value: None}
        if self.wants <= values.keys():
            check(self({name: partial(values.get, name) for name in values}))


def _bind(spec: str, setting: str, function: Any) -> Binding:
    """By place only if it has all the usual places, and names none of them for another value."""
    usual, offered = USUAL[setting], (*USUAL[setting], *FURTHER[setting], *SHARED)
    every = inspect.signature(function).parameters.values()
    parameters = [p for p in every if p.default is p.empty or p.default is None]
    places = list(zip((p.name for p in parameters), usual, strict=False))
    if num_places(parameters, len(usual)) < len(usual) or any(
        name != value and name in offered for name, value in places
    ):
        return bind(parameters, offered, (), spec)
    for name, value in places:
        others = [other for other in offered if other != value and other[0] == name[0]]
        longer = [other for other in others if _abbreviates(name, other)]
        meant = longer or get_close_matches(name, others, cutoff=0.7)
        is_clear = len(name) <= 2 or name.endswith(f"_{value}") or _abbreviates(name, value)
        if meant and not is_clear:
            raise UsageError(
                f"The parameter {name!r} of {spec} would be given `{value}`, by its place. Did you "
                f"mean {meant[0]!r}? Give it one of the exact names: {', '.join(offered)}."
            )
    return bind(parameters, offered, usual, spec)


def _abbreviates(name: str, value: str) -> bool:
    """Whether its letters come in this order in the value's name, as those of `lp` do."""
    letters = iter(value)
    return all(letter in letters for letter in name.lower() if letter != "_")


class UserAdvantage(Component):
    """Gives each rollout, or each token, the advantage that the user's function returns."""

    def __init__(self, plugin: Plugin, steps: int) -> None:
        self._plugin, self._steps = plugin, steps

    def prepare(self, batch: Batch) -> Sequence[LossTerm]:
        rewards = batch.group_rewards()
        names = reward_names(rollout.verdict.rewards for rollout in batch.rollouts)
        mask = batch.mask.view(*rewards.shape, -1)

        def record(name: str, value: Any) -> None:
            if math.isfinite(mean := float(torch.as_tensor(value).double().nanmean())):
                batch.metrics[f"plugin/{name}"] = mean

        offered: dict[str, Callable[[], Any]] = {
            "rewards": rewards.clone,
            "correct": batch.correct,
            "named_rewards": lambda: {name: batch.named_reward(name) for name in names},
            "lengths": lambda: batch.by_group(batch.lengths).double(),
            "logprobs": batch.sampler_logprobs.view_as(mask).clone,
            "mask": mask.clone,
            "rollouts": lambda: [list(rollout_rows([group])) for group in batch.groups],
            "turn_rewards": batch.turn_rewards,
            "turns": lambda: batch.turns.view_as(mask).clone(),
            "step": lambda: batch.step,
            "steps": lambda: self._steps,
            "log": lambda: record,
        }
        advantages = _checked_advantages(self._plugin.spec, self._plugin(offered), rewards, mask)
        batch.set_advantages(advantages.flatten(0, 1))
        return []


def try_advantage(spec: str, samples: int) -> None:
    rising = torch.arange(samples, dtype=torch.float64)
    rewards = torch.stack([rising, rising * 0, rising.masked_fill(rising == 1, torch.nan)])
    mask = torch.ones(*rewards.shape, 2, dtype=torch.bool)
    values = {
        "rewards": rewards.clone(),
        "correct": rewards.clamp(max=1),
        "turn_rewards": rewards[..., None].clone(),
        "turns": torch.zeros_like(mask, dtype=torch.long),
        "lengths": mask.sum(-1).double(),
        "logprobs": -1.0 * mask,
        "mask": mask,
    }
    check = partial(_checked_advantages, spec, rewards=rewards, mask=mask)
    Plugin(spec, "algorithm.advantage").rehearse(values, check)


def _checked_advantages(spec: str, result: object, rewards: Tensor, mask: Tensor) -> Tensor:
    """[groups, samples, tokens], and 0 where the reward is missing."""
    if not isinstance(result, Tensor) or result.shape != mask.shape:
        result = _shaped(spec, result, rewards, "[groups, samples]")[..., None]
    advantages = torch.where(mask & ~rewards.isnan()[..., None], result.detach(), 0.0)
    if (faulty := ~advantages.isfinite().flatten(1).all(1)).any():
        raise UsageError(
            f"{spec} returned an advantage that is not finite for the rewards "
            f"{rewards[faulty][0].tolist()}. A group's rewards can be equal, and NaN stands for a "
            "missing one: see torch.nanmean."
        )
    return advantages


class UserLoss(Loss, Component):
    """The user's function as a `Loss`. As a component, it prepares what that needs of the step."""

    proportional = False

    def __init__(
        self,
        plugin: Plugin,
        policy: Policy,
        runner: MicroBatchRunner,
        temperature: float,
        steps: int,
    ) -> None:
        self._plugin, self._policy, self._runner, self._steps = plugin, policy, runner, steps
        self._options = LogprobOptions(temperature, entropy=True)
        self.needs_entropy = "entropy" in plugin.wants
        self._logged: dict[str, dict[int, float]] = {}
        """Each metric's mean in each row. A pack that is run again only writes the same rows."""

    def prepare(self, batch: Batch) -> Sequence[LossTerm]:
        self._batch, self._logged = batch, {}
        self._entropy = torch.zeros_like(batch.advantages)
        wants, rows = self._plugin.wants, indices(batch.counted)
        if rows and wants & {"old_entropy", "step_entropy"}:
            entropy = self._runner.score(self._policy, batch.chosen(rows), self._entropy_of)
            put(self._entropy, rows, entropy)
        if "step_logprobs" in wants:
            batch.fix_old_logprobs(batch.counted)
        counted, device = batch.mask & batch.counted[:, None], self._policy.device
        whole = {
            "step_entropy": self._entropy,
            "step_logprobs": batch.old_logprobs,
            "step_advantages": batch.advantages,
        }
        self._whole = {
            name: values[counted].to(device) for name, values in whole.items() if name in wants
        }
        return []

    def __call__(self, scored: ForwardOutput, advantages: Tensor) -> Tensor:
        micro, batch = scored.micro, self._batch
        offered: dict[str, Callable[[], Any]] = {
            "logprobs": lambda: scored.logprobs,
            "old_logprobs": lambda: scored.old_logprobs,
            "advantages": lambda: advantages,
            "mask": lambda: micro.mask,
            "entropy": lambda: scored.entropy,
            "old_entropy": partial(micro.take, self._entropy),
            "reference_logprobs": partial(micro.take, batch.reference_logprobs),
            **{name: values.clone for name, values in self._whole.items()},
            "step": lambda: batch.step,
            "steps": lambda: self._steps,
            "log": lambda: partial(self._record, micro),
        }
        losses = _checked_losses(self._plugin.spec, self._plugin(offered), micro.mask)
        return losses * scored.correction

    def finish(self, batch: Batch, updates: Sequence[Tensor]) -> None:
        every: dict[str, dict[int, float]] = {}
        for logged in self._runner.workers.all_gather(self._logged):
            for name, rows in logged.items():
                every.setdefault(name, {}).update(rows)
        for name, rows in every.items():
            if all(map(math.isfinite, rows.values())):
                lengths = batch.lengths[list(rows)].tolist()
                batch.metrics[f"plugin/{name}"] = fmean(rows.values(), lengths)

    def _entropy_of(self, pack: Pack) -> Tensor:
        entropy: Tensor = self._runner.forward(self._policy, pack, self._options).entropy
        return entropy

    def _record(self, micro: MicroBatch, name: str, value: Any) -> None:
        values = torch.as_tensor(value, device=micro.mask.device).detach().float()
        if values.shape != micro.mask.shape:
            values = values.mean()
        means = torch.where(micro.mask, values, 0.0).sum(1) / micro.mask.sum(1)
        self._logged.setdefault(name, {}).update(zip(micro.rows, means.tolist(), strict=True))


def try_loss(spec: str) -> None:
    mask = torch.tensor([[True, True, True], [True, False, False]])
    old, entropy, advantages = -1.0 * mask, 0.3 * mask, 0.5 * mask
    values = {
        "logprobs": old.clone().requires_grad_(),
        "old_logprobs": old,
        "advantages": advantages,
        "mask": mask,
        "entropy": entropy.clone().requires_grad_(),
        "old_entropy": entropy,
        "reference_logprobs": old.clone(),
        "step_entropy": entropy[mask],
        "step_logprobs": old[mask],
        "step_advantages": advantages[mask],
    }
    Plugin(spec, "algorithm.loss").rehearse(values, partial(_checked_losses, spec, mask=mask))


def _checked_losses(spec: str, result: object, mask: Tensor) -> Tensor:
    losses = _shaped(spec, result, mask, "[sequences, tokens]")
    if not losses.requires_grad:
        raise UsageError(f"{spec} returned a loss with no gradient. Compute it from `logprobs`.")
    return losses


def _shaped(spec: str, result: object, like: Tensor, shape: str) -> Tensor:
    if not isinstance(result, Tensor) or result.shape != like.shape:
        what = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise UsageError(f"{spec} returned {what}. Return a tensor of its input's shape, {shape}.")
    return result
