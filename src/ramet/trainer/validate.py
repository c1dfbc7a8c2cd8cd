"""Resolves a run's settings against its data and rewards. It needs neither torch nor a model."""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import chain, groupby
from pathlib import Path

from ramet.config import Config
from ramet.config.advice import config_warnings, cost_warning, count_responses, eval_warnings
from ramet.config.engines import ENGINES
from ramet.config.load import anchor_paths, flatten, load_config, stored_values
from ramet.config.presets import Algorithm, resolve_algorithm, resolve_teacher
from ramet.config.refusals import check_algorithm
from ramet.config.task import MEAN, MERGED_KEYS, TaskConfig
from ramet.curriculum.problem_sampler import warn_about_categories
from ramet.data.columns import check_category_column
from ramet.data.keys import History, all_keys
from ramet.data.mix import load_mix
from ramet.data.splits import Datasets, limit_eval_sets
from ramet.errors import UsageError, lost_backslash, naming_task, require, suggestion
from ramet.judge.judge import Judge
from ramet.launch.process import rank_count
from ramet.metrics.console import quietly
from ramet.rewards.judged import read_case
from ramet.rollout.mix import Mix, open_mix, open_tasks
from ramet.runs.folder import RunFolder, run_path, runs_of_study
from ramet.runs.lineage import check_adapter_base, model_history, run_history, run_of
from ramet.runs.migrate import as_begun, as_study_began
from ramet.runs.provenance import code_hashes
from ramet.tasks.cells import cell_at, no_such_column
from ramet.tasks.registry import Tasks, implied_task
from ramet.trainer.correctness import build_referee, try_grader
from ramet.types import DEFAULT_FAMILY, MAIN_SET, Problem, Trajectory, distinct, group_by

log = logging.getLogger(__name__)

NO_GRADER = "Nothing says how these problems are graded. Give --task.name or --task.reward."


@dataclass(frozen=True, slots=True)
class ResolvedConfig:
    """A run's settings with its problems and grader, all checked against each other."""

    config: Config
    mix: Mix
    data: Datasets
    history: History
    """Of the model, once it has been trained on this data too."""
    eval_families: Sequence[str]
    families: Sequence[str] = ()
    """Those to train with."""

    @property
    def steps(self) -> int:
        config = self.config
        if not config.epochs:
            return config.steps
        return math.ceil(round(config.epochs * len(self.data.train) / config.rollout.prompts, 9))

    @property
    def hashes(self) -> dict[str, list[str]]:
        return self.data.hashes | code_hashes(self.config)

    @property
    def graders(self) -> dict[str, str]:
        """What grades each evaluation set."""
        sets = {name: {p.kind: p for p in members} for name, members in self.data.sets.items()}
        sets |= {p.source: {p.kind: p} for p in self.data.sets.get(MAIN_SET, []) if p.source}
        return {
            name: " and ".join(sorted({self.mix[p.task].grader.name(p) for p in kinds.values()}))
            for name, kinds in sets.items()
        }

    @property
    def task_name(self) -> str:
        """What task.name has come to or, for a mix, the names of its tasks."""
        problems = self.data.train or next(iter(self.data.sets.values()))
        return "+".join(self.config.tasks) or problems[0].kind

    def all_problems(self) -> Iterator[Problem]:
        """The training problems, and then those that are evaluated on."""
        return chain(self.data.train, *self.data.sets.values())

    def problems_by_task(self) -> dict[str, list[Problem]]:
        return group_by(self.all_problems(), lambda problem: problem.task)


@contextmanager
def resolve_config(
    config: Config, *, training: bool, run: RunFolder | None = None
) -> Iterator[ResolvedConfig]:
    """For an evaluation, `run` is the one that trained the model, if its path does not say so."""
    config = with_absolute_paths(config)
    if training:  # A run that is resumed has a say in its split, and may be named for its task.
        task = config.task
        likely = (implied_task(task) or "countdown") if task.name == "auto" else task.name
        run = _begun_run(config, "+".join(config.tasks) or likely)
    else:
        run = run or run_of(config.model)
    with _resolve(config, run, training=training) as resolved:
        actual = _begun_run(config, resolved.task_name) if training else run
        if (actual and actual.path) == (run and run.path):
            yield resolved
            return
    with _resolve(config, actual, training=training) as resolved:  # The data showed another task.
        yield resolved


@contextmanager
def open_data(config: Config) -> Iterator[tuple[dict[str, Tasks], Datasets]]:
    """Each task's kinds of problem, and the problems. No reward is loaded."""
    tables = config.task_configs()
    with ExitStack() as stack:
        kinds = {name: stack.enter_context(open_tasks(config.for_task(name))) for name in tables}
        sets, category = config.eval.sets, config.curriculum.category
        data = load_mix(config.task, kinds, sets, category, History(), training=True)
        check_category_column(category, data.train)
        yield kinds, data


def _begun_run(config: Config, task: str) -> RunFolder | None:
    folder = RunFolder(run_path(config, task))
    return folder if folder.has_begun() else None


@contextmanager
def _resolve(config: Config, run: RunFolder | None, *, training: bool) -> Iterator[ResolvedConfig]:
    """`run` is the one that is resumed, or whose model is evaluated."""
    if training:
        config = as_begun(config, run)
        check_training_settings(config)
    check_requirements(config, training=training)
    history = run_history(run) if run else model_history(config.model)
    if run and not training and Path(config.model) == run.best.absolute():
        history = replace(history, trained_on=model_history(config.model).trained_on)
    if training:
        history = as_study_began(history, runs_of_study(Path(config.out).expanduser()))
    is_migrated = bool(history.former_hashes)
    with open_mix(config, run.path if run else None) as mix:
        kinds, category = {n: task.kinds for n, task in mix.items()}, config.curriculum.category
        data = load_mix(config.task, kinds, config.eval.sets, category, history, training=training)
        if not all(problem.graded for problem in chain(data.train, *data.sets.values())):
            config, data = _without_grader(config, data, training=training)
        if training and not data.sets and data.skipped:  # Under TRL, all were trained on.
            config = load_config(config, {"eval.every": 0})
            check_training_settings(config)
        if not data.sets and (config.eval.every or not training):
            raise UsageError(
                "task.holdout is 0, which leaves nothing to evaluate. Set eval.every to 0."
                if training or config.task.holdout == 0
                else NO_GRADER
            )
        problems = data.train or next(iter(data.sets.values()))
        if training or run is None:  # A run's column may be in its training problems alone.
            check_category_column(category, problems)
        held = data.eval_problems(config.tasks)
        asked = config.eval.families
        families = mix.families(held or problems, asked, "eval.families") if asked else []
        data = limit_eval_sets(data, config.eval.problems, config.task.seed, history.evaluated)
        history = History(
            history.trained_on | all_keys(data.train),
            data.held_out,
            frozenset(problem.key for members in data.sets.values() for problem in members),
        )
        resolved = ResolvedConfig(config, mix, data, history, families)
        for name, graded_by in resolved.graders.items():
            log.info("The %s problems are graded by %s.", name or "held-out", graded_by)
        if mix.judge and training:
            mix.judge.rulings.keep_in(run_path(config, resolved.task_name))
        prepare_grading(resolved, run, training=training)
        if training:
            resolved = _resolve_training(resolved, is_migrated=is_migrated)
        else:
            for warning in eval_warnings(config):
                log.warning(warning)
        yield without_long_prompts(resolved) if config.rollout.max_prompt_tokens else resolved


def check_requirements(config: Config, *, training: bool) -> None:
    """What can be refused before any data is read."""
    _check_extras(config, training=training)
    _check_backslashes(config)
    check_adapter_base(config.model)


def prepare_grading(resolved: ResolvedConfig, run: RunFolder | None, *, training: bool) -> None:
    """Gives each task its referee, and refuses problems that it cannot play or grade."""
    config, mix = resolved.config, resolved.mix
    if mix.judge:
        _check_judge(resolved, mix.judge)
    for name, members in resolved.problems_by_task().items():
        with naming_task(name):
            _check_episodes(config, mix[name].config, members)
            mix[name].kinds.warn_of_unused_settings()
            mix[name].referee = build_referee(config, name, run, training=training)
            try_grader(config, mix[name], members[0], resolved.steps)


def _check_judge(resolved: ResolvedConfig, judge: Judge) -> None:
    for name, problems in resolved.problems_by_task().items():
        with naming_task(name):
            for problem in distinct(problems):
                if (task := resolved.mix[name].kinds[problem.kind]).config.is_judged():
                    read_case(judge, task, problem, Trajectory())
    judge.try_out()


def _check_backslashes(config: Config) -> None:
    is_strict = all(table.strict for table in config.task_configs().values())
    for key, value in flatten(config.model_dump()).items() if is_strict else ():
        texts = value.values() if isinstance(value, dict) else [value]
        if fault := next(filter(None, map(lost_backslash, texts)), None):
            raise UsageError(f"{key} has {fault}")


def _check_episodes(config: Config, task: TaskConfig, problems: Sequence[Problem]) -> None:
    if not task.has_episodes():
        return
    if rendered := next((p for p in problems if p.form == "rendered"), None):
        raise UsageError(
            f"The prompt of {rendered.id} has been through a chat template already, so no turn can "
            "be added to it. Give the question as text or as messages."
        )
    if task.opener() and config.rollout.max_prompt_tokens:
        raise UsageError(
            "The prompt of an environment or an agent is known only once it plays, so "
            "rollout.max_prompt_tokens cannot leave out long ones. Set it to 0."
        )


def _without_grader(config: Config, data: Datasets, *, training: bool) -> tuple[Config, Datasets]:
    """A run that needs no reward can do without one, but it is then not evaluated."""
    if not training or config.checkpoint.best or resolve_algorithm(config).policy_weight:
        raise UsageError(NO_GRADER)
    graded = {name: members for name, members in data.sets.items() if members[0].graded}
    if config.tasks and graded:
        return config, replace(data, sets=graded)
    if config.eval.every:
        say = log.warning if data.sets else log.info
        say("There is no grader, so nothing is evaluated. See task.name and task.reward.")
    return load_config(config, {"eval.every": 0}), replace(data, sets={})


def check_training_settings(config: Config) -> None:
    if config.eval.responses:
        raise UsageError("eval.responses is for `ramet eval`. Training evaluates its own model.")
    if config.tasks:
        _check_mix(config)
    if config.checkpoint.best:
        _check_best_by(config)
    can_split = ENGINES[config.rollout.engine].is_external and config.cluster.mode == "async"
    if config.rollout.tensor_parallel > 1 and not can_split:
        raise UsageError(
            "rollout.tensor_parallel is for vLLM in rollout workers. Set rollout.engine to vllm "
            "and cluster.mode to async, or leave it out."
        )
    if config.optim.states == "8bit" and rank_count(config.cluster) > 1:
        raise UsageError("8-bit moments cannot be sharded among ranks. Set optim.states to fp32.")
    check_algorithm(config)


def _check_mix(config: Config) -> None:
    if config.epochs:
        raise UsageError("A mix is drawn by its weights, so it has no epochs. Give `steps`.")
    tables = [table for name, table in config.task_configs().items() if name]
    for key in config.task.model_dump(exclude_defaults=True):
        shared = getattr(config.task, key)
        if key in MERGED_KEYS or any(getattr(table, key) == shared for table in tables):
            continue
        unused = f"Every [tasks.NAME] has its own `{key}`, so task.{key} is not used."
        if key == "train":
            raise UsageError(f"{unused} Give those problems a table too, or leave them out.")
        log.warning(unused, extra={"once": f"task.{key}"})


def _check_best_by(config: Config) -> None:
    """A name without @k may depend on the data, and is checked at the first evaluation."""
    if not config.eval.every:
        raise UsageError("checkpoint.best needs evaluations to go by. Set eval.every above 0.")
    kinds = ("pass", "max", "clusters", "correct_clusters", "solutions", "valid")
    known = [f"{kind}@{k}" for kind in kinds for k in config.eval.ks()]
    where, _, metric = config.checkpoint.best_by.removeprefix("eval/").rpartition("/")
    if config.tasks and not where and metric != "auto":
        raise UsageError(
            f"A mix is scored by task. Set checkpoint.best_by to {MEAN}/{metric} or TASK/{metric}."
        )
    if "@" in metric and re.sub("_(?:low|high|gain)@", "@", metric) not in known:
        raise UsageError(
            f"checkpoint.best_by is {metric!r}, which evaluation does not measure."
            f"{suggestion(metric, known)} It measures: {', '.join(known)}."
        )


def without_long_prompts(resolved: ResolvedConfig) -> ResolvedConfig:
    from ramet.launch.tower import read_model
    from ramet.rollout.renderer import Renderer

    config, data, limit = resolved.config, resolved.data, resolved.config.rollout.max_prompt_tokens
    with quietly():
        _, info = read_model(config, resolved.all_problems())
        renderers = {
            n: Renderer(t.kinds, info, t.environments.tools) for n, t in resolved.mix.items()
        }

    def keep(what: str, problems: list[Problem], families: Sequence[str]) -> list[Problem]:
        long = {
            id(problem)
            for task, members in groupby(problems, lambda problem: problem.task)
            for problem, _ in renderers[task].longer_than([*members], limit, families)
        }
        kept = [problem for problem in problems if id(problem) not in long]
        if emptied := sorted({p.task for p in problems} - {p.task for p in kept}):
            whose = f"{emptied[0]} {what}".strip()
            raise UsageError(
                f"Every {whose} prompt has over {limit} tokens. Raise rollout.max_prompt_tokens."
            )
        if count := len(problems) - len(kept):
            log.warning(f"Left out {count} {what} problems whose prompt has over {limit} tokens.")
        return kept

    train = keep("training", data.train, resolved.families)
    families = [DEFAULT_FAMILY, *resolved.eval_families]
    sets = {
        name: keep(name or "held-out", members, families) for name, members in data.sets.items()
    }
    skipped = {name: data.skipped[name] + len(data.sets[name]) - len(sets[name]) for name in sets}
    bad_rows = data.bad_rows + len(data.train) - len(train)
    return replace(
        resolved, data=replace(data, train=train, sets=sets, skipped=skipped, bad_rows=bad_rows)
    )


def _check_extras(config: Config, *, training: bool) -> None:
    package = ENGINES[config.rollout.engine].package
    needs = [
        ("bitsandbytes", "lora.quantize", config.lora.quantize != "off"),
        (package, f"rollout.engine {config.rollout.engine}", bool(package)),
        ("ray", "cluster.mode async", training and config.cluster.mode == "async"),
        ("bitsandbytes", "optim.states 8bit", training and config.optim.states == "8bit"),
        *((name, "log.to", training) for name in config.log.to),
    ]
    for extra, feature, is_used in needs:
        if is_used:
            require(extra, feature)


def _resolve_training(resolved: ResolvedConfig, *, is_migrated: bool) -> ResolvedConfig:
    config, train = resolved.config, resolved.data.train
    algorithm = resolve_algorithm(config)
    check_feedback_column(config, algorithm, train)
    families = training_families(config, resolved.mix, train)
    warn_about_categories(config.curriculum, train, resolved.data.sets.get(MAIN_SET, []))
    counts = count_responses(config, resolved.steps, sum(map(len, resolved.data.sets.values())))
    doubts = [] if is_migrated else config_warnings(config)  # It has former defaults.
    for warning in filter(None, [*doubts, cost_warning(*counts)]):
        log.warning(warning)
    return replace(resolved, families=families)


def with_absolute_paths(config: Config) -> Config:
    """So that a stored config.toml works from any folder."""
    return load_config(None, anchor_paths(flatten(stored_values(config)), Path.cwd()))


def training_families(config: Config, mix: Mix, problems: Sequence[Problem]) -> list[str]:
    families = mix.families(problems, config.prompting.use, "prompting.use")
    if config.prompting.mode == "off":
        return [DEFAULT_FAMILY]
    if len(families) == 1:
        log.warning(f"{families[0]} is the only prompt family. Add others in prompting.families.")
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
