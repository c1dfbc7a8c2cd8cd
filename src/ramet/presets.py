"""What an algorithm's name stands for. The learner is given the parts, and never the name."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from ramet.config import Config
from ramet.config.algorithm import SELF_TEACHERS, Average, Estimator, Name
from ramet.config.fields import Section
from ramet.errors import UsageError
from ramet.records import DEFAULT_FAMILY


@dataclass(frozen=True, slots=True)
class Algorithm:
    """The [algorithm] settings that can be auto, as they came to be. The defaults are GRPO's."""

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
}
_FOLLOWING: dict[tuple[str, str], dict[str, Any]] = {
    ("advantage", "gae"): {"kl_in": "reward"},
    ("kl_in", "reward"): {"kl_estimator": "k1"},
    ("loss", "gspo"): {"average": "sequences", "clip_low": 3e-4, "clip_high": 4e-4},
    ("loss", "cispo"): {"clip_high": 4.0},
}
"""What goes with a part, under any name: GSPO's ratio with a clip of 0.2 would never be clipped."""


def algorithm_of(config: Config) -> Algorithm:
    """The preset with the user's choices on top. Refuses a combination that makes no sense."""
    section = config.algorithm
    given = {key: getattr(section, key) for key in asdict(Algorithm())}
    given = {key: value for key, value in given.items() if value != "auto"}
    values = PRESETS[section.name] | given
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


def critic_lr(config: Config) -> float:
    return 10 * config.optim.lr if config.critic.lr == "auto" else config.critic.lr


def doubts(config: Config, algorithm: Algorithm) -> list[str]:
    """Warnings of settings that are given and do nothing, or not what was meant."""
    critic, gdpo = algorithm.advantage == "gae", algorithm.advantage == "gdpo"
    default, gate = Config(), config.algorithm.gate
    families_used = bool(config.eval.families) or DEFAULT_FAMILY in config.prompting.families
    idle = {
        "[critic]": not critic and config.critic != default.critic,
        "[teacher]": not algorithm.distill_weight and config.teacher != default.teacher,
        "[prompting]": _is_idle(config.prompting, "mode", *["families"] * families_used),
        "[curriculum]": _is_idle(config.curriculum, "objective", "category", "sampler"),
        "algorithm.gate": not gdpo and gate not in ("auto", "off"),
        "algorithm.gate_threshold": config.algorithm.gate_threshold
        != default.algorithm.gate_threshold
        and not (gdpo and gate in ("auto", "fixed")),
        "algorithm.gate_quantile": config.algorithm.gate_quantile != default.algorithm.gate_quantile
        and not (gdpo and gate == "percentile"),
        "algorithm.kl_in": not algorithm.kl and config.algorithm.kl_in != "auto",
        "algorithm.kl_estimator": not algorithm.kl and config.algorithm.kl_estimator != "auto",
    }
    found = [
        f"{name} has no effect with these settings." for name, is_idle in idle.items() if is_idle
    ]
    if algorithm.kl and (algorithm.kl_in, algorithm.kl_estimator) == ("loss", "k1"):
        found.append(
            "In the loss, k1's gradient is 0 on average, so it does not hold the policy near the "
            "reference. Choose k2 or k3, or set algorithm.kl_in to reward."
        )
    return found


def _is_idle(section: Section, switch: str, *always_used: str) -> bool:
    changed = section.model_dump(exclude_defaults=True).keys() - set(always_used)
    return bool(changed) and switch not in changed


def _check_samples(config: Config, algorithm: Algorithm) -> None:
    if config.rollout.samples > 1:
        return
    compares = (
        algorithm.advantage in ("grpo", "dr_grpo", "rloo", "gdpo") and algorithm.policy_weight
    )
    if compares or algorithm.resample:
        raise UsageError(
            f"{config.algorithm.name} compares the responses to one prompt with each other. "
            "Set rollout.samples to 2 or more."
        )
    if algorithm.distill_weight and config.teacher.demonstration == "sibling":
        raise UsageError(
            "With one sample a prompt, no response has a sibling to learn from. Raise "
            "rollout.samples, or set teacher.demonstration to own or none."
        )


def _check_terms(config: Config, algorithm: Algorithm) -> None:
    teacher = config.teacher
    on_reward = algorithm.overlong or (algorithm.kl and algorithm.kl_in == "reward")
    in_loss = algorithm.kl and algorithm.kl_in == "loss"
    if not (
        algorithm.policy_weight or algorithm.distill_weight or in_loss or config.algorithm.entropy
    ):
        raise UsageError("Every term of the loss has weight 0. Raise algorithm.policy_weight.")
    if on_reward and (algorithm.advantage == "gdpo" or not algorithm.policy_weight):
        raise UsageError(
            "A penalty on the summed reward cannot act here: gdpo has no such sum, and a policy "
            "weight of 0 ignores it. Set algorithm.overlong to 0 and algorithm.kl_in to loss."
        )
    hintless = (teacher.demonstration, teacher.feedback) == ("none", "none")
    if algorithm.distill_weight and hintless and teacher.model in SELF_TEACHERS:
        raise UsageError(
            "Without a demonstration or feedback, the model has nothing to teach itself. Choose "
            "one of them, or name another model as teacher.model."
        )
