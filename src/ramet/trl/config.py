"""TRL's `GRPOConfig`, and its translation into ramet's settings."""

import math
from dataclasses import dataclass
from typing import Any

from ramet.config.task import NO_TIME_LIMIT
from ramet.errors import UsageError, suggestion
from ramet.launch.process import torchrun_env
from ramet.trl.arguments import ARGUMENTS, Ignored, Refused, Used

HARMLESS_INIT_KWARGS = (
    "attn_implementation",
    "device_map",
    "dtype",
    "low_cpu_mem_usage",
    "torch_dtype",
    "use_cache",
    "use_kernels",
)


class GRPOConfig:
    """The arguments of TRL's class of this name, with its defaults.

    One that concerns only TRL's machinery is ignored with a notice. One that would change the
    result and that ramet lacks is refused. The migration page lists them all.

    Args:
        output_dir: The folder for the runs, and by default for `save_model`.
        arguments: TRL's other arguments.

    Examples:
        >>> from ramet.trl import GRPOConfig
        >>> GRPOConfig("out", learning_rate=1e-5).num_generations
        8
    """

    def __init__(self, output_dir: Any = None, **arguments: Any) -> None:
        vars(self).update({name: argument.default for name, argument in ARGUMENTS.items()})
        if output_dir is not None:
            arguments["output_dir"] = output_dir
        for name, value in arguments.items():
            setattr(self, name, value)
        batches(self)

    def __setattr__(self, name: str, value: Any) -> None:
        value, argument = getattr(value, "value", value), ARGUMENTS.get(name)  # It may be an Enum.
        if argument is None:
            raise UsageError(f"GRPOConfig has no argument {name!r}.{suggestion(name, ARGUMENTS)}")
        is_default = value == argument.default or not (value or argument.default)
        if isinstance(argument, Refused) and not is_default:
            raise UsageError(
                f"{name}={value!r} would change the result, and ramet does not have it. "
                f"{argument.advice or 'Leave it out.'}"
            )
        if isinstance(argument, Used) and argument.values and value not in [*argument.values]:
            known = ", ".join(map(repr, argument.values))
            raise UsageError(f"ramet does not have {name}={value!r}. It has: {known}.")
        vars(self)[name] = value

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"GRPOConfig has no argument {name!r}")

    def __repr__(self) -> str:
        given = (f"{k}={v!r}" for k, v in self.to_dict().items() if v != ARGUMENTS[k].default)
        return f"GRPOConfig({', '.join(given)})"

    def to_dict(self) -> dict[str, Any]:
        """Every argument but the Hub's token."""
        return {name: value for name, value in vars(self).items() if name != "hub_token"}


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
    if args.generation_batch_size and args.steps_per_generation:
        raise UsageError("Give either generation_batch_size or steps_per_generation.")
    size = args.generation_batch_size or micro * (args.steps_per_generation or accumulated)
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
    return (args.model_init_kwargs or {}).get("trust_remote_code", args.trust_remote_code)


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
        "checkpoint.every": save_every,
        "checkpoint.keep": args.save_total_limit or steps // (save_every or steps or 1) + 1,
        "log.to": [name for name in _loggers(args) if name in ("wandb", "tensorboard")],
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
        if isinstance(argument, Ignored) and getattr(args, name) is not None
    ]
    names += [key for key in args.model_init_kwargs or () if key in HARMLESS_INIT_KWARGS]
    others = set(_loggers(args)) - {"none", "wandb", "tensorboard"}
    return names + [f"report_to={name!r}" for name in sorted(others)]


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
    for key, value in (args.model_init_kwargs or {}).items():
        if key not in understood and value is not None:
            raise UsageError(
                f"ramet does not have model_init_kwargs[{key!r}]. Load the model yourself with it, "
                "and give that as `model`."
            )


def _loggers(args: GRPOConfig) -> list[str]:
    return [args.report_to] if isinstance(args.report_to, str) else list(args.report_to or ())
