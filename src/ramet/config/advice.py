"""Warnings of settings that do nothing, or probably not what was meant."""

import math

from ramet.config import Config
from ramet.config.judge import JUDGE
from ramet.config.load import flatten
from ramet.config.methods import ADVANTAGES, LOSSES, PRESETS
from ramet.config.presets import Algorithm, is_scheduled, resolve_algorithm
from ramet.execution.user_code import is_model
from ramet.types import DEFAULT_FAMILY


def config_warnings(config: Config) -> list[str]:
    algorithm = resolve_algorithm(config)
    given, unused = flatten(config.model_dump(exclude_defaults=True)), _unused(config, algorithm)
    idle = [key for key in given if {key, key.partition(".")[0]} & unused]
    warnings = [f"{key} has no effect with these settings." for key in idle]
    if algorithm.kl and (algorithm.kl_in, algorithm.kl_estimator) == ("loss", "k1"):
        warnings.append(
            "In the loss, k1's gradient is 0 on average, so it does not hold the policy near the "
            "reference. Choose k2 or k3, or set algorithm.kl_in to reward."
        )
    if config.optim.lr != "auto" and config.optim.lr >= 1:
        warnings.append(f"optim.lr is {config.optim.lr:g}. Did you mean {1 / config.optim.lr:g}?")
    each = config.optim.updates_a_step() if config.optim.schedule_by == "update" else 1
    if config.optim.warmup > config.steps * each > 0 and not config.epochs:
        warnings.append("optim.warmup is longer than the run, so optim.lr is never reached.")
    if "k" in algorithm.advantage_row.settings and algorithm.k < config.algorithm.k:
        warnings.append(f"k must be below rollout.samples, so it starts at {algorithm.k}.")
    if config.rollout.token_budget and is_scheduled(config):
        warnings.append("Schedules follow `steps`, so rollout.token_budget may cut them short.")
    return warnings + eval_warnings(config)


def eval_warnings(config: Config) -> list[str]:
    """The warnings that matter to `ramet eval` too."""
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
    teacher, gate = config.teacher, algorithm.gate
    tasks = config.task_configs().values()
    has_episodes = any(task.has_episodes() for task in tasks)
    only_reward_models = all(
        task.reward and all(spec == JUDGE or is_model(spec) for spec in task.reward)
        for task in tasks
    )
    mode, objective = config.prompting.mode, config.curriculum.objective
    by_category = config.curriculum.is_by_category()
    is_async = config.cluster.mode == "async"
    has_loss = algorithm.policy_weight or teacher.loss == "sampled"
    reworded = config.eval.families or DEFAULT_FAMILY in config.prompting.families
    used = {
        "algorithm.loss algorithm.clip_low algorithm.clip_high": has_loss,
        "algorithm.entropy_rate": config.algorithm.entropy_target,
        "algorithm.kl_in algorithm.kl_estimator": algorithm.kl,
        "algorithm.hard_reward": gate != "off",
        "algorithm.gate_threshold": gate == "fixed",
        "algorithm.gate_quantile": gate == "percentile",
        "critic": algorithm.advantage_row.baseline == "critic",
        "judge": any(task.is_judged() for task in tasks),
        "judge.key_variable judge.temperature judge.request": not config.judge.is_local(),
        "judge.requests_per_minute judge.timeout judge.retries": not config.judge.is_local(),
        "teacher": algorithm.distill_weight,
        "teacher.demonstration teacher.feedback": PRESETS[config.algorithm.name].hints,
        "rollout.max_turns rollout.max_turn_tokens rollout.max_observation_tokens": has_episodes,
        "rollout.samples": not algorithm.supervised,
        "task.timeout": has_episodes or not only_reward_models,
        "teacher.rate": teacher.model == "ema",
        "teacher.top_k teacher.alpha": teacher.loss == "top_k",
        "cluster.rollout_workers cluster.address": is_async,
        "cluster.staleness": is_async or config.rollout.partial,
        "rollout.partial": config.cluster.staleness and not algorithm.supervised,
        "rollout.importance rollout.importance_bounds": not algorithm.loss_row.reads_sampler,
        "log.project log.name": set(config.log.to) - {"tensorboard"},
        "log.entity log.mode": "wandb" in config.log.to,
        "checkpoint.best_by": config.checkpoint.best,
        "prompting.families": mode != "off" or reworded,
        "prompting.use prompting.signal prompting.decay": mode != "off",
        "prompting.prior_successes prompting.prior_rollouts": mode != "off",
        "prompting.temperature": mode == "adaptive",
        "curriculum.temperature curriculum.rate curriculum.floor": by_category,
        "curriculum.shares": by_category,
        "curriculum.draw curriculum.undrawn curriculum.uncategorised": by_category,
        "curriculum.target curriculum.candidates": objective == "difficulty",
        "curriculum.decay curriculum.pass_rate": objective == "difficulty",
        "curriculum.first_signal": objective == "progress",
    }
    unused = {key for keys, is_used in used.items() if not is_used for key in keys.split()}
    of_others = {key for row in (*ADVANTAGES.values(), *LOSSES.values()) for key in row.settings}
    of_others -= {*algorithm.advantage_row.settings, *algorithm.loss_row.settings}
    # Credit by episode, and no gate, are what a method without those settings has anyway.
    of_others -= {"credit", "gate"} if gate == "off" else {"credit"}
    return unused | {f"algorithm.{key}" for key in of_others}
