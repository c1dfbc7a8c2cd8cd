"""Refuses the combinations of a method's settings that make no sense."""

from ramet.config import Config
from ramet.config.algorithm import SELF_TEACHERS
from ramet.config.methods import ADVANTAGES, PRESETS
from ramet.config.presets import Algorithm, resolve_algorithm, resolve_teacher
from ramet.errors import UsageError


def check_algorithm(config: Config) -> None:
    algorithm = resolve_algorithm(config)
    _check_samples(config, algorithm)
    _check_credit(algorithm)
    if algorithm.supervised:
        _check_supervised(config, algorithm)
    else:
        _check_teacher(config, algorithm)
        _check_terms(config, algorithm)


def _check_samples(config: Config, algorithm: Algorithm) -> None:
    samples, k, final_k = config.rollout.samples, algorithm.k, config.algorithm.final_k
    has_k = "k" in algorithm.advantage_row.settings
    if has_k and k >= samples > 1:
        raise UsageError(
            f"algorithm.k is {k}, and with {samples} samples a prompt no subset of k differs from "
            "another. Raise rollout.samples above it, or lower algorithm.k."
        )
    if has_k and final_k > k:
        raise UsageError(f"k falls over the run. Lower algorithm.final_k to {k} or less.")
    if samples > 1:
        return
    compares = algorithm.advantage_row.baseline == "group" and algorithm.policy_weight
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


def _check_credit(algorithm: Algorithm) -> None:
    if algorithm.credit == "episode":
        return
    if "credit" not in algorithm.advantage_row.settings:
        able = (name for name, row in ADVANTAGES.items() if "credit" in row.settings)
        raise UsageError(
            f"The advantage {algorithm.advantage} has no rule for credit by turn. Set "
            f"algorithm.credit to episode, or algorithm.advantage to one of: {', '.join(able)}."
        )
    if not algorithm.policy_weight and algorithm.advantage_row.baseline != "critic":
        raise UsageError(
            "Credit by turn acts through the policy gradient, which has weight 0 here. Set "
            "algorithm.credit to episode."
        )


def _check_supervised(config: Config, algorithm: Algorithm) -> None:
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
    if config.curriculum.objective == "difficulty":
        raise UsageError(
            "sft samples nothing, so it sees no pass rates. Set curriculum.objective to off, and "
            "choose the problems with `ramet sample --pass-rate`."
        )
    if config.cluster.mode == "async":
        raise UsageError("sft samples nothing for rollout workers. Set cluster.mode to sync.")


def _check_teacher(config: Config, algorithm: Algorithm) -> None:
    name, teacher = config.algorithm.name, resolve_teacher(config)
    is_shared = PRESETS[name].shares_weight and config.algorithm.distill_weight == "auto"
    if is_shared and algorithm.policy_weight >= 1:
        raise UsageError(
            f"{name} gives its teacher the weight 1 - algorithm.policy_weight, which leaves none. "
            "Lower algorithm.policy_weight, or set algorithm.distill_weight."
        )
    if teacher.model not in SELF_TEACHERS:
        return
    if not PRESETS[name].hints:
        raise UsageError(
            f"{name} needs a teacher. Name a model with the same vocabulary in teacher.model."
        )
    if algorithm.distill_weight and teacher.demonstration == teacher.feedback == "none":
        raise UsageError(
            "Without a demonstration or feedback, the model has nothing to teach itself. Choose "
            "one of them, or name another model as teacher.model."
        )


def _check_terms(config: Config, algorithm: Algorithm) -> None:
    on_reward = algorithm.overlong or (algorithm.kl and algorithm.kl_in == "reward")
    in_loss = algorithm.kl and algorithm.kl_in == "loss"
    bonus = config.algorithm.entropy or config.algorithm.entropy_target
    if not (algorithm.policy_weight or algorithm.distill_weight or in_loss or bonus):
        raise UsageError("Every term of the loss has weight 0. Raise algorithm.policy_weight.")
    obstacle = {
        "reward": None if algorithm.policy_weight else "a policy weight of 0 ignores it",
        "named_rewards": f"{algorithm.advantage} has no such sum",
        "correct": f"{algorithm.advantage} reads only whether a response is correct",
    }[algorithm.advantage_row.reads]
    if on_reward and obstacle:
        raise UsageError(
            f"A penalty on the summed reward cannot act here: {obstacle}. Set algorithm.overlong "
            "to 0 and algorithm.kl_in to loss."
        )
    if algorithm.advantage_row.baseline == "critic" and not algorithm.policy_weight:
        raise UsageError(
            "A critic would be trained for a policy gradient that has weight 0. Raise "
            "algorithm.policy_weight, or choose another algorithm.advantage."
        )
