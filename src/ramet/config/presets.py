"""What the settings of a method come to, once its preset has decided those left at auto."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from ramet.config import Config
from ramet.config.algorithm import (
    DEFAULT_K,
    SELF_TEACHERS,
    Average,
    Credit,
    Estimator,
    Gate,
    TeacherConfig,
)
from ramet.config.methods import ADVANTAGES, LOSSES, PRESETS, USERS_FUNCTION, Advantage, Method

SELF_TAUGHT_POLICY_WEIGHT = 0.5
MAX_DISSENT = 0.5
FULL_LR = {"optim.lr": 1e-6, "warmstart.lr": 1e-5}
ADAPTER_LR = {"optim.lr": 1e-5, "warmstart.lr": 1e-4}


@dataclass(frozen=True, slots=True)
class Algorithm:
    """The [algorithm] settings with each `auto` resolved. The defaults are GRPO's."""

    advantage: str = "grpo"
    credit: Credit = "episode"
    loss: str = "clipped"
    average: Average = "tokens"
    clip_low: float = 0.2
    clip_high: float = 0.2
    policy_weight: float = 1.0
    distill_weight: float = 0.0
    kl: float = 0.0
    kl_in: Literal["loss", "reward"] = "loss"
    kl_estimator: Estimator = "k3"
    k: int = DEFAULT_K
    gate: Gate = "off"
    resample: int = 0
    overlong: float = 0.0
    supervised: bool = False
    """Whether a step trains on reference solutions, and samples nothing."""

    @property
    def advantage_row(self) -> Advantage:
        return ADVANTAGES.get(self.advantage, USERS_FUNCTION)

    @property
    def loss_row(self) -> Method:
        return LOSSES.get(self.loss, USERS_FUNCTION)


def resolve_algorithm(config: Config) -> Algorithm:
    """The preset, then the defaults of its advantage and its loss, then the user's choices."""
    section, samples = config.algorithm, config.rollout.samples
    preset = PRESETS[section.name]
    values = {key: getattr(section, key, "auto") for key in asdict(Algorithm())}
    given: dict[str, Any] = {key: value for key, value in values.items() if value != "auto"}
    chosen = Algorithm(**preset.defaults | given)
    values = preset.defaults | chosen.advantage_row.defaults | chosen.loss_row.defaults | given
    if values.get("kl_in") == "reward":
        values.setdefault("kl_estimator", "k1")
    if section.k == DEFAULT_K:  # The default is lowered to suit a small group.
        values["k"] = max(1, min(DEFAULT_K, samples - 1))
    if preset.shares_weight:
        if config.teacher.model in SELF_TEACHERS and samples > 1:
            values["policy_weight"] = given.get("policy_weight", SELF_TAUGHT_POLICY_WEIGHT)
        values.setdefault("distill_weight", 1 - values["policy_weight"])
    return Algorithm(**values)


def learning_rates(config: Config, *, adapter: bool) -> dict[str, float]:
    """optim.lr, warmstart.lr and critic.lr, for training an adapter or all the weights."""
    given = {
        "optim.lr": config.optim.lr,
        "warmstart.lr": config.warmstart.lr,
        "critic.lr": config.critic.lr,
    }
    rates = (ADAPTER_LR if adapter else FULL_LR) | {k: v for k, v in given.items() if v != "auto"}
    return {"critic.lr": 10 * rates["optim.lr"]} | rates


def is_scheduled(config: Config) -> bool:
    """Whether what a step does depends on how many steps the run has."""
    algorithm = resolve_algorithm(config)
    lowers_k = "k" in algorithm.advantage_row.settings and config.algorithm.final_k < algorithm.k
    return lowers_k or config.optim.schedule != "constant"


def resolve_teacher(config: Config) -> TeacherConfig:
    """Plain distillation is SDPO's loss without its hints."""
    if PRESETS[config.algorithm.name].hints:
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
    return {
        **{f"algorithm.{name}": value for name, value in asdict(resolve_algorithm(config)).items()},
        **learning_rates(config, adapter=adapter),
        "teacher.max_dissent": max_dissent(config.teacher),
        "teacher.temperature": teacher_temperature(config.teacher, config.rollout.temperature),
    }
