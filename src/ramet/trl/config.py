"""TRL's `GRPOConfig`, and its translation into ramet's settings."""

import inspect
import json
import logging
import math
import os
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields
from enum import Enum
from importlib.util import find_spec
from typing import Any, Self, get_args

import torch

from ramet.config.run import Logger
from ramet.config.task import NO_TIME_LIMIT
from ramet.errors import UsageError, suggestion
from ramet.launch.process import torchrun_env
from ramet.trl.accelerator import Accelerator
from ramet.trl.arguments import ARGUMENTS, DEFAULTS, TABLES, Arguments, Ignored, Refused, Used

HARMLESS_INIT_KWARGS = (
    "attn_implementation",
    "device_map",
    "dtype",
    "low_cpu_mem_usage",
    "torch_dtype",
    "use_cache",
    "use_kernels",
)


@dataclass(repr=False)
class GRPOConfig(Arguments):
    """The arguments of TRL's class of this name, with its defaults.

    It is a dataclass, so `TrlParser` can fill it and a subclass can add fields. An argument that
    concerns only TRL's machinery is ignored with a notice. One that would change the result and
    that ramet lacks is refused. The migration page lists them all.

    Examples:
        >>> from ramet.trl import GRPOConfig
        >>> GRPOConfig("out", learning_rate=1e-5).num_generations
        8
    """

    def __new__(cls, *_: Any, **given: Any) -> Self:
        parameters = inspect.signature(cls.__init__).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        if not takes_any and (name := min(given.keys() - parameters, default=None)):
            raise UsageError(f"GRPOConfig has no argument {name!r}.{suggestion(name, parameters)}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        self.output_dir = self.output_dir or Arguments.output_dir
        named = [self.report_to] if isinstance(self.report_to, str) else self.report_to or ()
        self.report_to = [name for name in named if name != "none"]
        for name in ARGUMENTS:
            setattr(self, name, _checked(name, getattr(self, name)))
        batches(self)

    def __repr__(self) -> str:
        usual = GRPOConfig().to_dict()
        given = (f"{k}={v!r}" for k, v in self.to_dict().items() if v != usual.get(k, MISSING))
        return f"{type(self).__name__}({', '.join(given)})"

    def to_dict(self) -> dict[str, Any]:
        """Every argument but the Hub's token."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name != "hub_token"}

    def __fingerprint__(self) -> list[Any]:
        """For a reward that reads this config. A resume compares TRL's arguments as settings."""
        added = [(name, value) for name, value in vars(self).items() if name not in ARGUMENTS]
        return [type(self), added, None]

    def get_process_log_level(self) -> int:
        """`log_level` or `log_level_replica`, as a level of the `logging` module."""
        name = self.log_level if self.process_index == 0 else self.log_level_replica
        return logging.getLevelNamesMapping().get(name.upper(), logging.WARNING)

    @property
    def device(self) -> torch.device:
        """This process's."""
        return Accelerator(self.use_cpu).device

    @property
    def n_gpu(self) -> int:
        """How many GPUs this process uses."""
        return int(self.device.type == "cuda")

    @property
    def process_index(self) -> int:
        """The rank under torchrun."""
        return Accelerator(self.use_cpu).process_index

    @property
    def world_size(self) -> int:
        """The number of processes under torchrun."""
        return Accelerator(self.use_cpu).num_processes


def _checked(name: str, value: Any) -> Any:
    """An argument's value as plain data."""
    argument, default = ARGUMENTS[name], DEFAULTS[name]
    value = value.value if isinstance(value, Enum) else value
    if name in TABLES and isinstance(value, str):
        value = _read_table(name, value)
    is_default = value == default or not (value or default)
    if isinstance(argument, Refused) and not is_default:
        raise UsageError(
            f"{name}={value!r} would change the result, and ramet does not have it. "
            f"{argument.advice or 'Leave it out.'}"
        )
    if isinstance(argument, Used) and argument.values and value not in [*argument.values]:
        known = ", ".join(map(repr, argument.values))
        raise UsageError(f"ramet does not have {name}={value!r}. It has: {known}.")
    return value


def _read_table(name: str, text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(table := json.loads(text), dict):
            return table
    raise UsageError(f'{name} is {text!r:.60}. Give a dict, or JSON such as {{"key": 1}}.')


def read_config(args: Any) -> GRPOConfig:
    """A checked copy of ramet's config or of TRL's own, without the fields of a subclass."""
    kinds = (kind for kind in type(args).__mro__ if kind.__module__.startswith("trl."))
    theirs = next((kind for kind in kinds if kind.__name__ == "GRPOConfig"), None)
    if theirs is None and not isinstance(args, GRPOConfig):
        raise UsageError(f"args is a {type(args).__name__}. Give ramet's GRPOConfig, or TRL's.")
    for field in fields(theirs) if theirs else ():  # Another release of TRL has other arguments.
        value = getattr(args, field.name, None)
        if field.init and field.name not in ARGUMENTS and value and value != field.default:
            raise UsageError(f"TRL's config sets {field.name}, which ramet lacks. Leave it out.")
    return GRPOConfig(**{name: getattr(args, name) for name in ARGUMENTS if hasattr(args, name)})


@dataclass(frozen=True, slots=True)
class Batches:
    """TRL's batch arithmetic. A step of ramet's is one round of generation."""

    prompts: int
    minibatches: int
    updates: int
    """In one step. TRL calls each of them a step."""


def batches(args: GRPOConfig) -> Batches:
    env = torchrun_env()
    micro = args.per_device_train_batch_size * (env.size if env else 1)
    accumulated, samples = args.gradient_accumulation_steps, args.num_generations
    size = args.generation_batch_size or micro * (args.steps_per_generation or accumulated)
    if args.steps_per_generation and size != micro * args.steps_per_generation:
        raise UsageError("Give either generation_batch_size or steps_per_generation.")
    if min(micro, accumulated, samples - 1) < 1 or size % micro or size % samples:
        raise UsageError(
            f"A generation batch has {size} completions. That must be a multiple of "
            f"num_generations ({samples}, and at least 2) and of per_device_train_batch_size on "
            f"all processes ({micro})."
        )
    update = micro * accumulated
    if size < update and not update % size and args.num_iterations == 1:
        size = update  # Several rounds with the same weights are one larger round.
    if size % update or size // update > size // samples:
        raise UsageError(
            f"ramet divides a generation batch of {size} completions among updates of {update} by "
            f"whole groups of {samples}. Change steps_per_generation or the accumulation steps."
        )
    return Batches(size // samples, size // update, size // update * args.num_iterations)


def count_steps(args: GRPOConfig, rows: int) -> int:
    """In ramet's steps. As in TRL, an epoch leaves out its last, partial batch."""
    batch = batches(args)
    if args.max_steps > 0:
        if args.max_steps % batch.updates:
            raise UsageError(
                f"Each round of generation gives {batch.updates} updates, and a run ends only "
                f"after a round. Make max_steps a multiple of {batch.updates}."
            )
        return int(args.max_steps // batch.updates)
    if rows < batch.prompts:
        raise UsageError(f"A batch has {batch.prompts} prompts, and train_dataset only {rows}.")
    return math.ceil(round(float(args.num_train_epochs) * (rows // batch.prompts), 9))


def steps_an_epoch(args: GRPOConfig, rows: int) -> int:
    return max(1, rows // batches(args).prompts)


def interval(args: GRPOConfig, kind: str, rows: int) -> int:
    """Every how many of ramet's steps to eval, save or do the logging. 0 is never."""
    strategy = getattr(args, f"{kind}_strategy")
    if strategy != "steps":
        return 0 if strategy == "no" else steps_an_epoch(args, rows)
    updates = getattr(args, f"{kind}_steps") or args.logging_steps
    if updates < 1:
        updates *= count_steps(args, rows) * batches(args).updates
    return math.ceil(float(updates) / batches(args).updates)


def chosen(args: GRPOConfig, name: str) -> Any:
    """An argument's value, or what the table says that it becomes."""
    argument, value = ARGUMENTS[name], getattr(args, name)
    return argument.values[value] if isinstance(argument, Used) and argument.values else value


def trusts_model(args: GRPOConfig) -> Any:
    """Whether the model's own code may run."""
    return init_kwargs(args).get("trust_remote_code", args.trust_remote_code)


def init_kwargs(args: GRPOConfig) -> dict[str, Any]:
    """`model_init_kwargs`, without the values that ask for nothing."""
    given = args.model_init_kwargs if isinstance(args.model_init_kwargs, dict) else {}
    return {k: v for k, v in given.items() if v is not None and (k, v) != ("revision", "main")}


def translate(args: GRPOConfig, rows: int) -> dict[str, Any]:
    """The settings for a training set of so many rows."""
    settings = {
        argument.setting: chosen(args, name)
        for name, argument in ARGUMENTS.items()
        if isinstance(argument, Used) and argument.setting and getattr(args, name) is not None
    }
    _check_init_kwargs(args)
    if args.max_completion_length is None:
        raise UsageError("ramet needs a max_completion_length. Give a number.")
    batch = batches(args)
    steps = count_steps(args, rows)
    save_every = interval(args, "save", rows)
    warmup = args.warmup_steps or args.warmup_ratio
    warmup = int(warmup) if warmup >= 1 else math.ceil(warmup * steps * batch.updates)
    settings |= _loss_settings(args, settings) | _vllm_settings(args)
    if settings["optim.schedule"] == "constant":  # transformers ignores its options too.
        settings.pop("optim.schedule_args", None)
    if not args.beta:
        del settings["algorithm.kl_estimator"]
    if settings["algorithm.loss"] == "cispo":
        del settings["algorithm.clip_low"]
    full = "auto" if args.bf16 is None else "fp32"
    return settings | {
        "steps": steps,
        "trust_remote_code": trusts_model(args),
        "precision": "fp16" if args.fp16 else "bf16" if args.bf16 else full,
        "task.holdout": 0,
        "task.max_failures": 0.0,
        "task.timeout": NO_TIME_LIMIT,
        "rollout.prompts": batch.prompts,
        "optim.minibatches": batch.minibatches,
        "optim.betas": [args.adam_beta1, args.adam_beta2],
        "optim.warmup": 0 if args.lr_scheduler_type == "constant" else warmup,
        "optim.schedule_by": "update",
        "eval.every": interval(args, "eval", rows),
        "eval.samples": args.num_generations_eval or args.num_generations,
        "eval.temperature": args.temperature,
        "eval.top_p": args.top_p,
        "eval.greedy": False,
        "checkpoint.every": save_every,
        "checkpoint.keep": args.save_total_limit or steps // (save_every or steps or 1) + 1,
        "checkpoint.resume_stopped": True,
        **_log_settings(args),
    }


def episode_settings(args: GRPOConfig, tools: Any, environment_factory: Any) -> dict[str, Any]:
    """Without a limit on the calls, only max_completion_length ends an episode."""
    if not tools and environment_factory is None:
        return {}
    if environment_factory is not None and not callable(environment_factory):
        raise UsageError("environment_factory should be one class or function.")
    rounds = args.max_tool_calling_iterations
    return {
        "task.tools": list(tools or ()),
        "task.environment": environment_factory or "",
        "rollout.max_turns": args.max_completion_length if rounds is None else rounds + 1,
        "rollout.max_observation_tokens": args.max_completion_length,
    }


def ignored(args: GRPOConfig) -> list[str]:
    """What was given and has no effect."""
    names = [
        name
        for name, argument in ARGUMENTS.items()
        if isinstance(argument, Ignored) and getattr(args, name) not in (DEFAULTS[name], None, [])
    ]
    return names + [key for key in init_kwargs(args) if key in HARMLESS_INIT_KWARGS]


def missing_loggers(args: GRPOConfig) -> list[str]:
    """Those of `report_to` that ramet lacks, or whose package is not installed."""
    named = args.report_to or ()
    return [name for name in named if name not in get_args(Logger) or not find_spec(name)]


def _loss_settings(args: GRPOConfig, settings: dict[str, Any]) -> dict[str, Any]:
    if args.loss_type == "bnpo" and (args.gradient_accumulation_steps > 1 or torchrun_env()):
        raise UsageError(
            "loss_type='bnpo' weights tokens by their micro-batch, which ramet never does. Choose "
            "'dapo', which is the same with one micro-batch."
        )
    if args.loss_type != "cispo":
        return {"algorithm.clip_high": args.epsilon_high or args.epsilon}
    cap = args.epsilon_high or 5.0
    if cap <= 1 or settings["algorithm.loss"] != "clipped":
        raise UsageError(
            "loss_type='cispo' needs epsilon_high above 1, and importance_sampling_level='token'."
        )
    return {"algorithm.loss": "cispo", "algorithm.clip_high": cap - 1}


def _vllm_settings(args: GRPOConfig) -> dict[str, Any]:
    if not args.use_vllm:
        return {}
    if not args.vllm_importance_sampling_correction:
        return {"rollout.importance_bounds": [1.0, 1.0]}
    high = args.vllm_importance_sampling_cap or args.vllm_importance_sampling_clip_max
    return {  # No setting is infinite, and no ratio reaches 1e9.
        "rollout.importance": args.vllm_importance_sampling_mode,
        "rollout.importance_bounds": [args.vllm_importance_sampling_clip_min or 0.0, high or 1e9],
    }


def _check_init_kwargs(args: GRPOConfig) -> None:
    understood = (*HARMLESS_INIT_KWARGS, "quantization_config", "trust_remote_code")
    for key in init_kwargs(args):
        if key not in understood:
            raise UsageError(
                f"ramet does not have model_init_kwargs[{key!r}]. Load the model yourself with it, "
                "and give that as `model`."
            )


def _log_settings(args: GRPOConfig) -> dict[str, Any]:
    names = [name for name in args.report_to or () if name not in missing_loggers(args)]
    settings: dict[str, Any] = {"log.to": names}
    if not set(names) - {"tensorboard"}:
        return settings
    if args.project != DEFAULTS["project"]:
        settings["log.project"] = args.project
    elif "wandb" in names and (project := os.environ.get("WANDB_PROJECT")):
        settings["log.project"] = project
    return settings | {"log.name": args.run_name or ""}
