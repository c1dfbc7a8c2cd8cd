"""Resolves a run's settings against its data and rewards. It needs neither torch nor a model."""

import logging
import math
import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ramet.config import Config
from ramet.config.load import anchor_paths, flatten, load_config, stored_values
from ramet.config.presets import (
    Algorithm,
    config_warnings,
    cost_warning,
    count_responses,
    eval_warnings,
    resolve_algorithm,
    resolve_teacher,
)
from ramet.curriculum.problem_sampler import warn_about_categories
from ramet.data.columns import check_category_column
from ramet.data.splits import Datasets, Splitter, limit_eval_sets
from ramet.errors import UsageError, require, suggestion
from ramet.launch.process import rank_count
from ramet.rewards.build import open_grader, open_tasks
from ramet.rewards.grader import Grader, GradeRequest
from ramet.runs.folder import RunFolder
from ramet.runs.provenance import code_hashes
from ramet.tasks.cells import cell_at, no_such_column
from ramet.tasks.registry import Tasks
from ramet.types import DEFAULT_FAMILY, MAIN_SET, Completion, Problem, reward_names

log = logging.getLogger(__name__)

NO_GRADER = "Nothing says how these problems are graded. Give --task.name or --task.reward."


@dataclass(frozen=True, slots=True)
class ResolvedConfig:
    """A run's settings with its problems and grader, all checked against each other."""

    config: Config
    tasks: Tasks
    grader: Grader
    data: Datasets
    eval_families: Sequence[str]
    families: Sequence[str] = ()
    """Those to train with."""
    gated: Sequence[str] = ()
    """The rewards under GDPO's gate, the hard one first."""

    @property
    def steps(self) -> int:
        config = self.config
        if not config.epochs:
            return config.steps
        return math.ceil(round(config.epochs * len(self.data.train) / config.rollout.prompts, 9))

    @property
    def hashes(self) -> dict[str, list[str]]:
        return self.data.hashes | code_hashes(self.config)


@contextmanager
def resolve_config(
    config: Config, *, training: bool, run: RunFolder | None = None
) -> Iterator[ResolvedConfig]:
    """For an evaluation, `run` is the one that trained the model, if its path does not say so."""
    config = with_absolute_paths(config)
    if training:
        check_training_settings(config)
        _check_extras(config)
    _check_model_extras(config)
    with open_grader(config) as grader:
        tasks = grader.tasks
        splitter = Splitter(tasks, config.eval.sets, config.curriculum.category)
        seen = None if training else _trained_keys(config.model, run)
        data = splitter.for_training() if training else splitter.for_evaluation(seen)
        if any(not own[0].graded for own in (data.train, *data.sets.values()) if own):
            config, data = _without_grader(config, data, training=training)
        if not data.sets and (config.eval.every or not training):
            raise UsageError(
                "task.holdout is 0, which leaves nothing to evaluate. Set eval.every to 0."
                if training or config.task.holdout == 0
                else NO_GRADER
            )
        problems = data.train or next(iter(data.sets.values()))
        grader.check_weights(problems[0])
        _check_episodes(config, problems)
        try:
            check_category_column(config.curriculum.category, problems)
        except UsageError as error:
            if seen is None:
                raise
            log.warning("%s", error)  # A run's column may be in its training problems alone.
        tasks.warn_of_unused_settings()
        asked, held = config.eval.families, data.sets.get(MAIN_SET) or problems
        families = tasks.families(held, asked, "eval.families") if asked else []
        data = limit_eval_sets(data, config.eval.problems, config.task.seed)
        resolved = ResolvedConfig(config, tasks, grader, data, families)
        if training:
            resolved = _resolve_training(resolved)
        else:
            by = ", ".join(config.task.reward) or f"the task {problems[0].task}"
            log.info("Responses are graded by %s.", by)
            for warning in eval_warnings(config):
                log.warning(warning)
        yield _without_long_prompts(resolved) if config.rollout.max_prompt_tokens else resolved


def _check_episodes(config: Config, problems: Sequence[Problem]) -> None:
    if not config.task.has_episodes():
        return
    if rendered := next((own for own in problems if own.form == "rendered"), None):
        raise UsageError(
            f"The prompt of {rendered.id} has been through a chat template already, so no turn can "
            "be added to it. Give the question as text or as messages."
        )
    if config.task.environment and config.rollout.max_prompt_tokens:
        raise UsageError(
            "An environment's prompt is known only once it has been reset, so "
            "rollout.max_prompt_tokens cannot leave out long ones. Set it to 0."
        )


def _without_grader(config: Config, data: Datasets, *, training: bool) -> tuple[Config, Datasets]:
    """A run that needs no reward can do without one, but it is then not evaluated."""
    if not training or config.checkpoint.best or resolve_algorithm(config).policy_weight:
        raise UsageError(NO_GRADER)
    if config.eval.every:
        level = logging.WARNING if data.sets else logging.INFO
        log.log(
            level, "There is no grader, so nothing is evaluated. See task.name and task.reward."
        )
    return load_config(config, {"eval.every": 0}), replace(data, sets={})


def check_training_settings(config: Config) -> None:
    if config.eval.responses:
        raise UsageError("eval.responses is for `ramet eval`. Training evaluates its own model.")
    if config.checkpoint.best and not config.eval.every:
        raise UsageError("checkpoint.best needs evaluations to go by. Set eval.every above 0.")
    if config.checkpoint.best:
        _check_best_by(config)
    if config.rollout.tensor_parallel > 1 and (config.rollout.engine, config.cluster.mode) != (
        "vllm",
        "async",
    ):
        raise UsageError(
            "rollout.tensor_parallel is for vLLM in rollout workers. Set rollout.engine to vllm "
            "and cluster.mode to async, or leave it out."
        )
    if config.optim.states == "8bit" and rank_count(config.cluster) > 1:
        raise UsageError("8-bit moments cannot be sharded among ranks. Set optim.states to fp32.")
    resolve_algorithm(config)


def _check_best_by(config: Config) -> None:
    """Names that depend on the data, such as a category's, are checked at the first evaluation."""
    kinds = ("pass", "max", "clusters", "correct_clusters", "solutions", "valid")
    known = [f"{kind}@{k}" for kind in kinds for k in config.eval.ks()]
    known += ["reward", "correct", "valid", "length", "entropy", "truncated", "reward_std"]
    name = config.checkpoint.best_by.removeprefix("eval/")
    first, _, rest = name.partition("/")
    own = re.sub("_(?:low|high|gain)@", "@", rest if first in config.eval.sets else name)
    if own not in known and not own.startswith(("reward/", "category/", "family/")):
        raise UsageError(
            f"checkpoint.best_by is {name!r}, which evaluation does not measure."
            f"{suggestion(name, known)} It measures: {', '.join(known)}."
        )


def _without_long_prompts(resolved: ResolvedConfig) -> ResolvedConfig:
    from ramet.models.loading import read_model_info
    from ramet.rollout.renderer import Renderer

    config, data, limit = resolved.config, resolved.data, resolved.config.rollout.max_prompt_tokens
    with quietly():
        info = read_model_info(
            config.model, trusted=config.trust_remote_code, tokenizer_name=config.tokenizer
        )
        renderer = Renderer(resolved.tasks, info, resolved.grader.tools())

    def keep(what: str, problems: list[Problem], families: Sequence[str]) -> list[Problem]:
        long = (
            {id(own) for own, _ in renderer.longer_than(problems, limit, families)}
            if problems
            else ()
        )
        kept = [problem for problem in problems if id(problem) not in long]
        if problems and not kept:
            raise UsageError(
                f"Every {what} prompt has over {limit} tokens. Raise rollout.max_prompt_tokens."
            )
        if count := len(problems) - len(kept):
            log.warning(f"Left out {count} {what} problems whose prompt has over {limit} tokens.")
        return kept

    train, families = (
        keep("training", data.train, resolved.families),
        [DEFAULT_FAMILY, *resolved.eval_families],
    )
    sets = {name: keep(name or "held-out", own, families) for name, own in data.sets.items()}
    skipped = {name: data.skipped[name] + len(data.sets[name]) - len(sets[name]) for name in sets}
    bad_rows = data.bad_rows + len(data.train) - len(train)
    return replace(resolved, data=Datasets(train, sets, data.hashes, skipped, bad_rows))


def _check_extras(config: Config) -> None:
    if config.cluster.mode == "async":
        require("ray", "cluster.mode async")
    for name in config.log.to:
        require(name, "log.to")
    if config.optim.states == "8bit":
        require("bitsandbytes", "optim.states 8bit")


def _check_model_extras(config: Config) -> None:
    if config.lora.quantize != "off":
        require("bitsandbytes", "lora.quantize")
    if config.rollout.engine == "vllm":
        require("vllm", "rollout.engine vllm")


def _resolve_training(resolved: ResolvedConfig) -> ResolvedConfig:
    config, train, algorithm = (
        resolved.config,
        resolved.data.train,
        resolve_algorithm(resolved.config),
    )
    check_feedback_column(config, algorithm, train)
    gated = gated_rewards(config, algorithm, resolved.tasks, resolved.grader, train[0])
    families = training_families(config, resolved.tasks, train)
    warn_about_categories(config.curriculum, train, resolved.data.sets.get(MAIN_SET, []))
    counts = count_responses(config, resolved.steps, sum(map(len, resolved.data.sets.values())))
    for warning in filter(None, [*config_warnings(config, algorithm), cost_warning(*counts)]):
        log.warning(warning)
    return replace(resolved, families=families, gated=gated)


def with_absolute_paths(config: Config) -> Config:
    """So that a stored config.toml works from any folder."""
    return load_config(None, anchor_paths(flatten(stored_values(config)), Path.cwd()))


def _trained_keys(model: str, run: RunFolder | None) -> set[Hashable] | None:
    """If the model is a run's, the keys of the problems that it was trained on."""
    folder = run or RunFolder(Path(model).parent)
    if not (run or Path(model) in (folder.model, folder.best)) or (info := folder.info()) is None:
        return None
    config = folder.config()
    with suppress(UsageError), quietly(), open_tasks(config) as tasks:
        splitter = Splitter(tasks, config.eval.sets, config.curriculum.category)
        data = splitter.for_training()
        if data.hashes.items() <= info["hashes"].items():
            return set(splitter.keys(data.train))
    log.warning(
        "The run's training data has changed or is not here, so the model may have been trained "
        "on some of these problems."
    )
    return set()


@contextmanager
def quietly() -> Iterator[None]:
    """Hides the progress and warnings of work that is only being repeated."""
    logger = logging.getLogger("ramet")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def gated_rewards(
    config: Config, algorithm: Algorithm, tasks: Tasks, grader: Grader, problem: Problem
) -> list[str]:
    """The rewards under a gate, the hard one first, as grading two made-up responses shows."""
    gate, hard = config.algorithm.gate, config.algorithm.hard_reward
    if algorithm.advantage != "gdpo" or gate == "off":
        return []
    if config.task.has_episodes():  # Its rewards are known only once an episode has been played.
        return [] if hard == "auto" else [hard]
    task, seen = tasks[problem.task], []
    for response in (task.solution(problem.row) or str(task.gold(problem.row)), "I do not know."):
        with suppress(UsageError):  # If it fails on real responses too, that is reported then.
            request = GradeRequest(problem, Completion((0,), (0.0,), 0.0, False), response)
            seen.append(grader.start([request])[0].verdict().rewards)
    names = reward_names(seen)
    known, advice = [*dict.fromkeys([*names, *config.task.weights])], ""
    if config.task.reward or not task.traits.built_in:
        advice = " If some come only with certain responses, list them in task.weights."
    if names and hard not in ("auto", *known):
        raise UsageError(
            f"algorithm.hard_reward is {hard!r}, but the rewards are: {', '.join(known)}."
            f"{suggestion(hard, known)}{advice}"
        )
    if gate != "auto" and names and len(known) == 1:
        raise UsageError(
            f"algorithm.gate is {gate}, which lets one reward gate the others, but {names[0]!r} is "
            f"the only reward. Set the gate to off, or return several named rewards.{advice}"
        )
    return names if hard == "auto" else [*dict.fromkeys([hard, *names])]


def training_families(config: Config, tasks: Tasks, problems: Sequence[Problem]) -> list[str]:
    own = config.prompting
    families = tasks.families(problems, own.use, "prompting.use")
    if own.mode == "off":
        return [DEFAULT_FAMILY]
    if len(families) == 1:
        log.warning(
            "%s is the only prompt family, so every prompt is asked in it. Add others in "
            "prompting.families.",
            families[0],
        )
    return families


def check_feedback_column(config: Config, algorithm: Algorithm, problems: list[Problem]) -> None:
    column = resolve_teacher(config).feedback
    if not algorithm.distill_weight or column in ("grader", "none"):
        return
    lacking = sum(cell_at(problem.row, column) in (None, "") for problem in problems)
    if lacking == len(problems):
        raise UsageError(no_such_column("teacher.feedback", column, problems[0].row))
    if lacking:
        log.warning("%d training problems have no %r, and so give no feedback.", lacking, column)
