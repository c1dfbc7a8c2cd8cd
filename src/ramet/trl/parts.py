"""The task, sampler, advantage and adapter with which ramet does what TRL does."""

import dataclasses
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
from ramet.models.loading import base_of, locate, read_architecture
from ramet.models.lora import default_targets
from ramet.tasks.base import Task, Traits
from ramet.trl.config import GRPOConfig, trusts_model
from ramet.trl.logs import TrainerState
from ramet.types import Message, Row, Verdict

EPSILON = 1e-4
"""What TRL adds to a standard deviation."""
_UNDERSTOOD = ("r", "lora_alpha", "target_modules", "lora_dropout")
_DESCRIPTIVE = (
    "task_type",
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "fan_in_fan_out",
)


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

    def __init__(self, function: Any, updates: int, steps_an_epoch: int) -> None:
        self.func = function
        self._updates = updates
        self._steps_an_epoch = steps_an_epoch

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


def model_settings(
    args: GRPOConfig, model: Any, peft_config: Any, quantization_config: Any
) -> dict[str, Any]:
    """For a model or its name, with any `peft.LoraConfig` and `BitsAndBytesConfig`."""
    init_kwargs = args.model_init_kwargs or {}
    if isinstance(model, str):
        config = read_architecture(base_of(locate(model)), trusted=trusts_model(args)).config
    else:
        config = model.config
    text = config.get_text_config()
    settings = {} if peft_config is None else _lora_settings(peft_config, text.model_type)
    adapter = peft_config or getattr(model, "peft_config", {}).get("default")
    if not args.disable_dropout:
        settings["lora.dropout"] = float(getattr(adapter, "lora_dropout", 0))
    if (given := quantization_config or init_kwargs.get("quantization_config")) is None:
        return settings
    is_nf4 = getattr(given, "load_in_4bit", False) and given.bnb_4bit_quant_type == "nf4"
    if not is_nf4 or given.llm_int8_skip_modules:
        raise UsageError(
            "ramet quantises only with load_in_4bit=True and bnb_4bit_quant_type='nf4', and skips "
            "no layer. Load the model yourself with this quantization_config, and give that."
        )
    return settings | {"lora.quantize": "nf4"}


def _lora_settings(peft_config: Any, model_type: str) -> dict[str, Any]:
    if type(peft_config).__name__ != "LoraConfig":
        raise UsageError(f"peft_config is a {type(peft_config).__name__}. ramet has only LoRA.")
    usual = type(peft_config)()
    for name in (field.name for field in dataclasses.fields(peft_config)):
        value = getattr(peft_config, name)
        is_pattern = name == "target_modules" and isinstance(value, str) and value != "all-linear"
        if is_pattern or (
            name not in (*_UNDERSTOOD, *_DESCRIPTIVE) and value != getattr(usual, name)
        ):
            raise UsageError(
                f"peft_config has {name}={value!r}, which ramet cannot apply itself. Call "
                "peft.get_peft_model with it, and give the result as `model`."
            )
    targets = peft_config.target_modules or default_targets(model_type)
    return {
        "lora.rank": peft_config.r,
        "lora.alpha": peft_config.lora_alpha,
        "lora.targets": [] if targets == "all-linear" else sorted(targets),
    }
