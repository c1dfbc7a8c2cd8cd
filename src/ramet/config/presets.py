"""What an algorithm's name stands for. The learner is given the parts, and never the name."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from ramet.config import Config
from ramet.config.algorithm import (
    BY_CORRECTNESS,
    DEFAULT_K,
    SELF_TEACHERS,
    Average,
    Estimator,
    Name,
    TeacherConfig,
)
from ramet.config.load import flatten
from ramet.errors import UsageError
from ramet.execution.user_code import is_model
from ramet.types import DEFAULT_FAMILY

PRESETS: dict[Name, dict[str, Any]] = {
    "grpo": {},
    "ppo": {"advantage": "gae"},
    "gdpo": {"advantage": "gdpo"},
    "sdpo": {"policy_weight": 0.0},
    "rloo": {"advantage": "rloo"},
    "dr_grpo": {"advantage": "dr_grpo", "average": "constant"},
    "dapo": {"clip_high": 0.28, "resample": 3, "overlong": 0.2},
    "gspo": {"loss": "gspo"},
    "cispo": {"loss": "cispo"},
    "maxrl": {"advantage": "maxrl"},
    "passk": {"advantage": "passk"},
    "sft": {"policy_weight": 0.0, "supervised": True},
    "distill": {"policy_weight": 0.0, "distill_weight": 1.0},
}
_FOLLOWING: dict[tuple[str, str], dict[str, Any]] = {
    ("advantage", "gae"): {"kl_in": "reward"},
    ("kl_in", "reward"): {"kl_estimator": "k1"},
    ("loss", "gspo"): {"average": "sequences", "clip_low": 3e-4, "clip_high": 4e-4},
    ("loss", "sequence"): {"average": "sequences"},
    ("loss", "cispo"): {"clip_high": 4.0},
}
"""Defaults that follow from another setting, whatever `algorithm.name` is."""
SELF_TAUGHT_POLICY_WEIGHT = 0.5
MAX_DISSENT = 0.5
FULL_LR = {"optim.lr": 1e-6, "warmstart.lr": 1e-5}
ADAPTER_LR = {"optim.lr": 1e-5, "warmstart.lr": 1e-4}


@dataclass(frozen=True, slots=True)
class Algorithm:
    """The [algorithm] settings with each `auto` resolved. The defaults are GRPO's."""

    advantage: str = "grpo"
    loss: str = "clipped"
    average: Average = "tokens"
    clip_low: float = 0.2
    clip_high: float = 0.2
    policy_weight: float = 1.0
    distill_weight: float = 0.0
    kl: float = 0.0
    kl_in: Literal["loss", "reward"] = "loss"
    kl_estimator: Estimator = "k3"
    resample: int = 0
    overlong: float = 0.0
    supervised: bool = False
    """Whether a step trains on reference solutions, and samples nothing."""


def resolve_algorithm(config: Config) -> Algorithm:
    """The preset with the user's choices on top. Refuses a combination that makes no sense."""
    section = config.algorithm
    given = {key: getattr(section, key, "auto") for key in asdict(Algorithm())}
    given = {key: value for key, value in given.items() if value != "auto"}
    values: dict[str, Any] = PRESETS[section.name] | given
    self_taught = section.name == "sdpo" and config.teacher.model in SELF_TEACHERS
    if self_taught and config.rollout.samples > 1:
        values["policy_weight"] = given.get("policy_weight", SELF_TAUGHT_POLICY_WEIGHT)
    for (key, choice), following in _FOLLOWING.items():
        if values.get(key) == choice:
            values |= following | given
    algorithm = Algorithm(**values)
    if section.name == "sdpo" and "distill_weight" not in given:
        if algorithm.policy_weight >= 1:
            raise UsageError(
                "sdpo gives its teacher the weight 1 - algorithm.policy_weight, which leaves none. "
                "Lower algorithm.policy_weight, or set algorithm.distill_weight."
            )
        algorithm = replace(algorithm, distill_weight=1 - algorithm.policy_weight)
    _check_samples(config, algorithm)
    _check_terms(config, algorithm)
    return algorithm


def learning_rates(config: Config, *, adapter: bool) -> dict[str, float]:
    """optim.lr, warmstart.lr and critic.lr, for training an adapter or all the weights."""
    given = {
        "optim.lr": config.optim.lr,
        "warmstart.lr": config.warmstart.lr,
        "critic.lr": config.critic.lr,
    }
    rates = (ADAPTER_LR if adapter else FULL_LR) | {k: v for k, v in given.items() if v != "auto"}
    return {"critic.lr": 10 * rates["optim.lr"]} | rates


def first_k(config: Config) -> int:
    """passk's k in the first steps. The default is lowered to suit a small group."""
    k = config.algorithm.k
    return max(1, min(k, config.rollout.samples - 1)) if k == DEFAULT_K else k


def is_scheduled(config: Config) -> bool:
    """Whether what a step does depends on how many steps the run has."""
    is_passk = resolve_algorithm(config).advantage == "passk"
    lowers_k = is_passk and config.algorithm.final_k < first_k(config)
    return lowers_k or config.optim.schedule != "constant"


def resolve_teacher(config: Config) -> TeacherConfig:
    """Plain distillation is SDPO's loss without its hints."""
    if config.algorithm.name != "distill":
        return config.teacher
    return config.teacher.model_copy(update={"demonstration": "none", "feedback": "none"})


def teacher_temperature(teacher: TeacherConfig, student: float) -> float:
    return student if teacher.temperature == "auto" else teacher.temperature


def max_dissent(teacher: TeacherConfig) -> float:
    if teacher.max_dissent != "auto":
        return teacher.max_dissent
    return MAX_DISSENT if teacher.model in SELF_TEACHERS else 1.0


def resolved_settings(config: Config, *, adapter: bool) -> dict[str, Any]:
    """What the algorithm's settings came to."""
    algorithm, gate = resolve_algorithm(config), config.algorithm.gate
    if algorithm.advantage != "gdpo":
        gate = "off"
    own = asdict(algorithm) | {"gate": "fixed" if gate == "auto" else gate}
    return {
        **{f"algorithm.{name}": value for name, value in own.items()},
        **learning_rates(config, adapter=adapter),
        "teacher.max_dissent": max_dissent(config.teacher),
        "teacher.temperature": teacher_temperature(config.teacher, config.rollout.temperature),
    }


def config_warnings(config: Config, algorithm: Algorithm) -> list[str]:
    """Warnings of settings that are given and do nothing, or not what was meant."""
    given, unused = flatten(config.model_dump(exclude_defaults=True)), _unused(config, algorithm)
    idle = [key for key in given if {key, key.partition(".")[0]} & unused]
    found = [f"{key} has no effect with these settings." for key in idle]
    if algorithm.kl and (algorithm.kl_in, algorithm.kl_estimator) == ("loss", "k1"):
        found.append(
            "In the loss, k1's gradient is 0 on average, so it does not hold the policy near the "
            "reference. Choose k2 or k3, or set algorithm.kl_in to reward."
        )
    if config.optim.lr != "auto" and config.optim.lr >= 1:
        found.append(f"optim.lr is {config.optim.lr:g}. Did you mean {1 / config.optim.lr:g}?")
    each = config.optim.updates_a_step() if config.optim.schedule_by == "update" else 1
    if config.optim.warmup > config.steps * each > 0 and not config.epochs:
        found.append("optim.warmup is longer than the run, so optim.lr is never reached.")
    if algorithm.advantage == "passk" and first_k(config) < config.algorithm.k:
        found.append(f"k must be below rollout.samples, so it starts at {first_k(config)}.")
    if config.rollout.token_budget and is_scheduled(config):
        found.append("Schedules follow `steps`, so rollout.token_budget may cut them short.")
    return found + eval_warnings(config)


def eval_warnings(config: Config) -> list[str]:
    """Those that matter to `ramet eval` too."""
    if config.eval.temperature or config.eval.samples == 1:
        return []
    return [
        "At eval.temperature 0 all of a problem's samples are the same, so pass@k is pass@1. "
        "Set eval.samples to 1, or raise the temperature."
    ]


def count_responses(config: Config, steps: int, evaluated: int) -> tuple[int, int]:
    """How many a run generates to train, and to evaluate so many problems each time."""
    every = config.eval.every
    times = math.ceil(steps / every) + (2 if config.warmstart.steps else 1) if every else 0
    return (
        steps * config.rollout.prompts * config.rollout.samples,
        times * evaluated * config.eval.samples,
    )


def cost_warning(training: int, evaluation: int) -> str | None:
    if evaluation <= max(training, 5000) or not training:
        return None
    return (
        f"The evaluations generate {evaluation:,} responses, and training only {training:,}. To "
        "spend less on them, raise eval.every, or lower eval.problems or eval.samples."
    )


def _unused(config: Config, algorithm: Algorithm) -> set[str]:
    """Settings, and whole sections, that nothing in this run reads."""
    teacher, gate = config.teacher, config.algorithm.gate
    mode, objective = config.prompting.mode, config.curriculum.objective
    gated = algorithm.advantage == "gdpo" and gate != "off"
    has_loss = algorithm.policy_weight or teacher.loss == "sampled"
    reworded = config.eval.families or DEFAULT_FAMILY in config.prompting.families
    used = {
        "algorithm.loss algorithm.clip_low algorithm.clip_high": has_loss,
        "algorithm.clip_low": algorithm.loss in ("clipped", "gspo", "sequence"),
        "algorithm.clip_high": algorithm.loss in ("clipped", "gspo", "sequence", "cispo"),
        "algorithm.epsilon": algorithm.advantage in ("grpo", "gdpo", "gae"),
        "algorithm.k algorithm.final_k": algorithm.advantage == "passk",
        "algorithm.entropy_rate": config.algorithm.entropy_target,
        "algorithm.kl_in algorithm.kl_estimator": algorithm.kl,
        "algorithm.gate": gated or gate == "off",
        "algorithm.hard_reward": gated,
        "algorithm.gate_threshold": gated and gate != "percentile",
        "algorithm.gate_quantile": gated and gate == "percentile",
        "critic": algorithm.advantage == "gae",
        "teacher": algorithm.distill_weight,
        "teacher.demonstration teacher.feedback": config.algorithm.name != "distill",
        "rollout.max_turns rollout.max_turn_tokens": config.task.has_episodes(),
        "rollout.max_observation_tokens": config.task.has_episodes(),
        "rollout.samples": not algorithm.supervised,
        "task.timeout": config.task.has_episodes()
        or not (config.task.reward and all(map(is_model, config.task.reward))),
        "teacher.rate": teacher.model == "ema",
        "teacher.top_k teacher.alpha": teacher.loss == "top_k",
        "cluster.rollout_workers cluster.staleness cluster.address": config.cluster.mode == "async",
        "log.project log.entity log.mode": "wandb" in config.log.to,
        "checkpoint.best_by": config.checkpoint.best,
        "prompting.families": mode != "off" or reworded,
        "prompting.use prompting.signal prompting.decay": mode != "off",
        "prompting.prior_successes prompting.prior_rollouts": mode != "off",
        "prompting.temperature": mode == "adaptive",
        "curriculum.temperature curriculum.rate curriculum.floor": objective != "off",
        "curriculum.shares": objective != "off",
        "curriculum.draw curriculum.undrawn curriculum.uncategorised": objective != "off",
        "curriculum.first_signal": objective == "progress",
    }
    return {key for keys, is_used in used.items() if not is_used for key in keys.split()}


def _check_samples(config: Config, algorithm: Algorithm) -> None:
    samples, k, final_k = config.rollout.samples, first_k(config), config.algorithm.final_k
    if algorithm.advantage == "passk" and k >= samples > 1:
        raise UsageError(
            f"algorithm.k is {k}, and with {samples} samples a prompt no subset of k differs from "
            "another. Raise rollout.samples above it, or lower algorithm.k."
        )
    if algorithm.advantage == "passk" and final_k > k:
        raise UsageError(f"k falls over the run. Lower algorithm.final_k to {k} or less.")
    if samples > 1:
        return
    by_group = ("grpo", "dr_grpo", "rloo", "gdpo", *BY_CORRECTNESS)
    compares = algorithm.advantage in by_group and algorithm.policy_weight
    if compares or algorithm.resample:
        raise UsageError(
            f"{config.algorithm.name} compares the responses to one prompt with each other. "
            "Set rollout.samples to 2 or more."
        )
    if algorithm.distill_weight and resolve_teacher(config).demonstration == "sibling":
        raise UsageError(
            "With one sample a prompt, no response has a sibling to learn from. Raise "
            "rollout.samples, or set teacher.demonstration to own or none."
        )


def _check_terms(config: Config, algorithm: Algorithm) -> None:
    teacher = resolve_teacher(config)
    if algorithm.supervised:
        if algorithm.policy_weight or algorithm.distill_weight or algorithm.resample:
            raise UsageError(
                "sft samples nothing, so it has no policy gradient, teacher or resampling. For "
                "supervised training and then RL, set warmstart.steps with another algorithm."
            )
        if config.algorithm.entropy_target:
            raise UsageError(
                "sft samples nothing, so there is no entropy to hold at algorithm.entropy_target. "
                "Leave it out, or give a fixed bonus in algorithm.entropy."
            )
        if config.cluster.mode == "async":
            raise UsageError("sft samples nothing for rollout workers. Set cluster.mode to sync.")
        return
    if config.algorithm.name == "distill" and teacher.model in SELF_TEACHERS:
        raise UsageError(
            "distill needs a teacher. Name a model with the same vocabulary in teacher.model."
        )
    on_reward = algorithm.overlong or (algorithm.kl and algorithm.kl_in == "reward")
    in_loss = algorithm.kl and algorithm.kl_in == "loss"
    bonus = config.algorithm.entropy or config.algorithm.entropy_target
    if not (algorithm.policy_weight or algorithm.distill_weight or in_loss or bonus):
        raise UsageError("Every term of the loss has weight 0. Raise algorithm.policy_weight.")
    if on_reward and (algorithm.advantage == "gdpo" or not algorithm.policy_weight):
        raise UsageError(
            "A penalty on the summed reward cannot act here: gdpo has no such sum, and a policy "
            "weight of 0 ignores it. Set algorithm.overlong to 0 and algorithm.kl_in to loss."
        )
    if on_reward and algorithm.advantage in BY_CORRECTNESS:
        raise UsageError(
            f"{algorithm.advantage} reads only whether a response is correct, so a penalty on the "
            "reward cannot act. Set algorithm.overlong to 0 and algorithm.kl_in to loss."
        )
    if algorithm.advantage == "gae" and not algorithm.policy_weight:
        raise UsageError(
            "A critic would be trained for a policy gradient that has weight 0. Raise "
            "algorithm.policy_weight, or choose another algorithm.advantage."
        )
    hintless = (teacher.demonstration, teacher.feedback) == ("none", "none")
    if algorithm.distill_weight and hintless and teacher.model in SELF_TEACHERS:
        raise UsageError(
            "Without a demonstration or feedback, the model has nothing to teach itself. Choose "
            "one of them, or name another model as teacher.model."
        )
